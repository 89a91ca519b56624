"""One launch, and the bytes of its argument: `struct Call` in kernels/call.cuh."""

from __future__ import annotations

import struct
from operator import itemgetter
from typing import NamedTuple

from ._source import Program

_TOKENS = ("r", "w", "k", "v", "a", "b", "dy", "y", "dr", "dw", "dk", "dv", "da", "db")
_ARRAYS = (*_TOKENS, "state", "dfinal", "final", "dstate", "history", "summary", "mask", "offsets", "slots")
_INTERMEDIATES = ("checkpoints", "u", "x", "segments", "schedule", "batons", "arrivals", "tickets")
_INTEGERS = ("state_stride", "pool_size", "offsets_wide", "slots_wide")
_FIELDS = (*_ARRAYS, *_INTERMEDIATES, *_INTEGERS)


class Constants(NamedTuple):
    """The fields that the plan fixes."""

    length: int
    heads: int
    sequences: int
    decay: int
    wide_w: int
    reverse: int
    every: int
    longest_unsplit: int
    segment_length: int
    jobs: int
    split_jobs: int
    stepped: int


class Place(NamedTuple):
    """Where an intermediate array lies: in `saved` or in `workspace`."""

    field: str
    buffer: str
    offset: int
    size: int


_LAYOUT = struct.Struct(f"{len(_FIELDS)}q{len(Constants._fields)}i0q")
_UNUSED = dict.fromkeys(_FIELDS, 0)
_IN_ORDER = itemgetter(*_FIELDS)


class Launch(NamedTuple):
    program: Program
    blocks: int
    constants: Constants
    places: tuple[Place, ...]

    def parameters(self, arguments: dict[str, int]) -> bytes:
        fields = _UNUSED | arguments
        for field, buffer, offset, _ in self.places:
            if base := arguments.get(buffer):
                fields[field] = base + offset
        return _LAYOUT.pack(*_IN_ORDER(fields), *self.constants)
