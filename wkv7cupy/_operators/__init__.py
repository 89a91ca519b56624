"""A folder for each operator: its description, its checks, its reference and its plan."""

from . import time_mix, token_shift, wkv7

# Each has `OPERATORS`, which PyTorch registers, and `programs(head_size, dtype, capability)`, which is all they launch.
ALL = (wkv7, time_mix, token_shift)
