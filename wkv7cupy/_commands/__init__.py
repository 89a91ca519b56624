"""What `wkv7cupy` runs from a shell. `__main__.py` has the arguments."""
