"""The launch of kernels/common/copy.cu. It stands in for CuPy's own copies and casts, which compile at first use."""

from __future__ import annotations

import math

from .arguments import Launch, Place
from .program import program

# In the order of `Type` in the kernel.
TYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("bfloat16", "float16", "float32", "float64"),
)
PROGRAM = program("common_copy", 256)

_AXES = 4
_MOST_BLOCKS = 2**16


def copy(
    shape: tuple[int, ...], strides: tuple[int, ...], given: str, wanted: str, terms: int = 1, term_stride: int = 0
) -> Launch:
    """Fill a contiguous `target` from a `source` whose strides are in bytes. Each result is the sum of `terms`."""
    blocks = min(-(-math.prod(shape) // PROGRAM.threads), _MOST_BLOCKS)
    constants = {"grid_threads": blocks * PROGRAM.threads, "terms": terms, "term_stride": term_stride}
    constants |= {"source_type": TYPES.index(given), "target_type": TYPES.index(wanted)}
    axes = [(1, 0)] * (_AXES - len(shape)) + list(zip(shape, strides))
    for axis, (length, stride) in enumerate(axes):
        constants |= {f"shape{axis}": length, f"strides{axis}": stride}
    return Launch(PROGRAM, blocks, constants)


def zeros(floats: Place) -> Launch:
    """Clear an array of the workspace."""
    return copy((floats.size // 4,), (0,), "float32", "float32", terms=0)._replace(
        places=(floats._replace(field="target"),)
    )
