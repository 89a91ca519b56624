"""What an operator does on a GPU: launches, and the intermediate arrays that they share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from .._cuda.arguments import Launch, Place

_ALIGNMENT = 256


class Plan(NamedTuple):
    launches: tuple[Launch, ...] = ()
    workspace_bytes: int = 0


def ceil_div(x: int, y: int) -> int:
    return (x + y - 1) // y


def lay_out(buffer: str, arrays: Mapping[str, int], start: int = 0) -> tuple[tuple[Place, ...], int]:
    """Put arrays of so many bytes side by side in "saved" or "workspace". Return their places, and where they end."""
    places, end = [], start
    for field, size in arrays.items():
        places.append(Place(field, buffer, end, size))
        end += ceil_div(size, _ALIGNMENT) * _ALIGNMENT
    return tuple(places), end
