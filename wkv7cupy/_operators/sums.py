"""The launch of kernels/common/sum.cu, which ends the backward pass of an operator that has weights."""

from __future__ import annotations

from collections.abc import Sequence

from .._core.plan import ceil_div
from .._cuda.arguments import Launch, Place
from .._cuda.program import ELEMENT_TYPES, Program, program

_THREADS = 256


def sum_program(dtype: str) -> Program:
    return program("common_sum", _THREADS, 4 * _THREADS, ELEMENT=ELEMENT_TYPES.index(dtype))


def add_up(shares: Place, terms: int, totals: Sequence[str], width: int, dtype: str, wide: bool) -> tuple[Launch, ...]:
    """`shares` is [terms, totals, width]. The results so named are in `dtype`, or in float32 if `wide`."""
    constants = {"terms": terms, "width": width, "arrays": len(totals), "wide": wide}
    places = (shares, *(Place(f"totals{i}", name) for i, name in enumerate(totals)))
    return (Launch(sum_program(dtype), len(totals) * ceil_div(width, 32), constants, places),) if width else ()
