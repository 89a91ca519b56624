"""The public calls: their signatures and documentation. Each hands an operator and its arguments to a front end."""
