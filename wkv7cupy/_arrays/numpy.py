"""NumPy arrays, and host arrays that DLPack can view as such."""

from __future__ import annotations

import functools
from typing import Any

import ml_dtypes  # noqa: F401 (gives NumPy the name "bfloat16")
import numpy as np

from .._core.checks import CPU, Description
from .._core.kind import EagerKind
from . import dlpack
from .front_end import FrontEnd


@functools.cache
def dtype_name(dtype: np.dtype) -> str:
    """NumPy builds `dtype.name` anew in Python each time, which costs microseconds."""
    return dtype.name


class NumPy(FrontEnd, EagerKind):
    name = "NumPy"
    array_type = np.ndarray

    def view(self, x: Any) -> Any:
        return x if dlpack.is_on_gpu(x) else dlpack.to_numpy(x)

    def describe(self, x: np.ndarray) -> Description:
        return x.shape, dtype_name(x.dtype), CPU

    def dense(self, x: np.ndarray, dtype: str, alignment: int = 1) -> np.ndarray:
        x = np.ascontiguousarray(x, dtype)
        return x.copy() if self.address(x) % alignment else x

    def resize(self, x: np.ndarray, axis: int, length: int, repeat: bool = False) -> np.ndarray:
        resized = x.take(range(length), axis, mode="clip")
        if not repeat:
            resized.swapaxes(0, axis)[x.shape[axis] :] = 0
        return resized

    def total(self, x: np.ndarray, dtype: str) -> np.ndarray:
        return x.sum(0, np.float64).astype(dtype)

    def to_numpy(self, x: np.ndarray) -> np.ndarray:
        return x

    def from_numpy(self, values: np.ndarray, like: np.ndarray) -> np.ndarray:
        return values

    def empty(self, shape: tuple[int, ...], dtype: str, like: np.ndarray) -> np.ndarray:
        return np.empty(shape, dtype)

    def address(self, x: np.ndarray) -> int:
        return x.ctypes.data

    def stream(self, device: int) -> int:
        return 0

    def why_unwritable(self, x: np.ndarray) -> str | None:
        return None if x.flags.writeable else "read-only"


KIND = NumPy()
