"""RWKV-7's WKV7 operator for NumPy, CuPy, PyTorch and JAX arrays, on CUDA kernels that CuPy compiles."""

from . import reference
from ._info import info
from ._interface.time_mix import TimeMixWeights, time_mix, time_mix_advance, time_mix_vjp
from ._interface.token_shift import token_shift, token_shift_advance, token_shift_vjp
from ._interface.wkv7 import advance, states, vjp, wkv7
from ._precompile import precompile
from ._precompile import precompile_at_import as _precompile_at_import

__version__ = "0.2.0"

__all__ = [
    "TimeMixWeights",
    "advance",
    "info",
    "precompile",
    "reference",
    "states",
    "time_mix",
    "time_mix_advance",
    "time_mix_vjp",
    "token_shift",
    "token_shift_advance",
    "token_shift_vjp",
    "vjp",
    "wkv7",
]

_precompile_at_import()
