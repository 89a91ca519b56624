"""The driver's calls that CuPy lacks, or wraps in objects that belong to its own current stream."""

from __future__ import annotations

import ctypes
import functools
import sys
from typing import Any


def call(name: str, *arguments: Any) -> None:
    if error := getattr(_library(), name)(*arguments):
        raise RuntimeError(f"{name} failed with CUDA error {error}")


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
