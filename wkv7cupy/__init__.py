"""RWKV-7's WKV7 operator for NumPy, CuPy, PyTorch and JAX arrays, on CUDA kernels that CuPy compiles."""

from . import reference
from ._info import info
from ._interface.wkv7 import advance, states, vjp, wkv7
from ._precompile import precompile
from ._precompile import precompile_at_import as _precompile_at_import

__all__ = ["advance", "info", "precompile", "reference", "states", "vjp", "wkv7"]

_precompile_at_import()
