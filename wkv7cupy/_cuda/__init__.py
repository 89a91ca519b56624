"""Compiling and launching, through CuPy. Nothing here knows an operator or an array."""
