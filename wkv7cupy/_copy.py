"""The launch of kernels/copy.cu, which stands in for CuPy's own copies and casts because those compile at first use."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping
from typing import NamedTuple

from ._source import Program

# In the order of `Type` in the kernel.
TYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("bfloat16", "float16", "float32", "float64"),
)
PROGRAM = Program(name="copy", defines=(("THREADS", 256),), threads=256, shared_bytes=0)

_AXES = 4
_MOST_BLOCKS = 2**16
_PARAMETERS = struct.Struct(f"<2Q3q{_AXES}q{_AXES}q2i")


class Copy(NamedTuple):
    """Fills a contiguous `target` of `shape` from a strided `source`. It is launched as a plan's launches are."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # the source's, in bytes
    source_dtype: str
    target_dtype: str
    terms: int = 1  # each result is the sum of so many elements,
    term_stride: int = 0  # so many bytes apart

    @property
    def program(self) -> Program:
        return PROGRAM

    @property
    def blocks(self) -> int:
        return min(-(-math.prod(self.shape) // PROGRAM.threads), _MOST_BLOCKS)

    def parameters(self, arguments: Mapping[str, int]) -> bytes:
        missing = _AXES - len(self.shape)
        return _PARAMETERS.pack(
            *(arguments["source"], arguments["target"], self.blocks * PROGRAM.threads, self.terms, self.term_stride),
            *(*[1] * missing, *self.shape),
            *(*[0] * missing, *self.strides),
            *(TYPES.index(self.source_dtype), TYPES.index(self.target_dtype)),
        )
