"""How an operator is described, checked and executed. Nothing here knows an operator or a library of arrays."""
