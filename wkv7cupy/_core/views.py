"""NumPy views of host memory that is laid out as an earlier array was. A front end takes longer to make them."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np


class Layout(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    strides: tuple[int, ...]
    memory: Any  # the ctypes type of all the bytes that the array spans


def layout(x: np.ndarray) -> Layout:
    """`x` has no negative stride."""
    last = sum((length - 1) * stride for length, stride in zip(x.shape, x.strides))
    return Layout(x.shape, x.dtype, x.strides, ctypes.c_char * (last + x.itemsize if x.size else 0))


def at(addresses: Mapping[str, int], layouts: Mapping[str, Layout]) -> dict[str, np.ndarray]:
    """The views do not keep the memory's owners alive."""
    return {
        name: np.ndarray(shape, dtype, memory.from_address(addresses[name]), 0, strides)
        for name, (shape, dtype, strides, memory) in layouts.items()
    }
