"""The specifications: plain float64 NumPy, which CPU arrays also run on. Each lies in its operator's folder."""

from ._operators.time_mix.reference import time_mix, time_mix_vjp
from ._operators.token_shift.reference import token_shift, token_shift_vjp
from ._operators.wkv7.reference import Gradients, vjp, wkv7

__all__ = ["Gradients", "time_mix", "time_mix_vjp", "token_shift", "token_shift_vjp", "vjp", "wkv7"]
