"""The tile kernels: 16 tokens at a time on bf16 tensor cores. They are in kernels/tile/."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from ..._core.plan import ceil_div
from ..._cuda.device import shared_room
from ..._cuda.program import Program
from .family import Build, Family, fitting, ring_bytes
from .problem import TILE_HEAD_SIZES, Problem

_LARGEST_WHOLE_HEAD = 64  # above it the backward pass is two kernels
_MATRICES_BYTES = 4 * 16 * 16 * 2


class Io(NamedTuple):
    """A kernel's way of making operands and writing results: its folder, and what it adds to the plain one."""

    folder: str = "tile"
    slot_bytes: int = 0
    block_bytes: int = 0
    constants: Mapping[str, int] = {}


_PLAIN = Io()


class Tile(Family):
    name, product_dtype, kept_width = "tile", "bfloat16", 2
    oldest_gpu, splits = 80, True

    def supports(self, size: int, dtype: str) -> bool:
        return dtype in ("bfloat16", "float16") and size in TILE_HEAD_SIZES

    def kept(self, problem: Problem) -> dict[str, int]:
        kept = super().kept(problem)
        return kept if problem.size > _LARGEST_WHOLE_HEAD else {"checkpoints": kept["checkpoints"]}

    def forward(self, build: Build, serving: bool = False, saving: bool = False, alone: bool = False) -> Program:
        return sweep(build, serving=serving, saving=saving, alone=alone and not serving and build.size == 64)

    def backward(self, build: Build, alone: bool) -> tuple[Program, ...]:
        return (backward(build),) if build.size <= _LARGEST_WHOLE_HEAD else (sweep(build, adjoint=True), _keys(build))

    def summary(self, build: Build, adjoint: bool) -> Program:
        return sweep(build, adjoint=adjoint, summary=True)


def tile_bytes(width: int) -> int:
    return 16 * width * 2


def _is_grouped(build: Build) -> bool:
    """Whether four warps may do their products together, as kernels/tile/products.cuh says."""
    return build.capability == 90 and build.size >= 64


def _alignment(build: Build) -> int:
    return 1024 if _is_grouped(build) else 128


def _padded(build: Build, size: int) -> int:
    return ceil_div(size, _alignment(build)) * _alignment(build)


def _key_tiles_bytes(build: Build, width: int) -> int:
    return _padded(build, 4 * tile_bytes(width) + 4 * width + 25)  # P, a `Tokens` of 24 bytes, and a flag


def _program(build: Build, name: str, *launch: int, **constants: int) -> Program:
    program = build.program(name, *launch, GROUPED=_is_grouped(build), **constants)
    return program._replace(architecture="sm_90a") if _is_grouped(build) else program


def sweep(
    build: Build,
    io: Io = _PLAIN,
    *,
    adjoint: bool = False,
    summary: bool = False,
    serving: bool = False,
    saving: bool = False,
    alone: bool = False,
) -> Program:
    """A block that is `alone` on its multiprocessor would wait for four producers, so it takes up to eight."""
    size, capability = build.size, build.capability
    all_rows = 2 * size if summary else size
    rows = min(all_rows, 128)
    keeps_solved = size > _LARGEST_WHOLE_HEAD and not summary and not serving
    values = tile_bytes(min(rows, size))
    slot = _key_tiles_bytes(build, size) + values + max(tile_bytes(size), _MATRICES_BYTES + keeps_solved * values)
    slot, alignment = _padded(build, slot + io.slot_bytes), _alignment(build)
    two_fit = rows <= 64 and ring_bytes(slot, 4, alignment) + io.block_bytes <= shared_room(capability, 2)
    resident = 2 if two_fit and not alone else 1
    room = fitting(slot, shared_room(capability, resident) - io.block_bytes, 16 if alone or summary else 8, alignment)
    # Registers allow a multiprocessor 16 warps, or 12 where each carries 256 keys.
    producers = min(room, 8, (12 if size == 256 else 16) // resident - rows // 16)
    slots = producers * min(room // producers, 2)
    launch = 2 * rows + 32 * producers, ring_bytes(slot, slots, alignment) + io.block_bytes, all_rows // rows, resident
    constants = {
        "ADJOINT": adjoint,
        "SUMMARY": summary,
        "SERVING": serving,
        "SAVING": saving,
        "KEEPS_SOLVED": keeps_solved,
        **io.constants,
    }
    return _program(build, f"{io.folder}_sweep", *launch, **constants, PRODUCERS=producers, SLOTS=slots)


def backward(build: Build, io: Io = _PLAIN) -> Program:
    size, capability = build.size, build.capability
    ring, fit = (partial(function, alignment=_alignment(build)) for function in (ring_bytes, fitting))
    in_slot, handed_over = (6, 0) if _is_grouped(build) else (4, 2)  # tiles, of which u and x may be either
    window = 4 * (_key_tiles_bytes(build, size) + in_slot * tile_bytes(size) + _MATRICES_BYTES + io.slot_bytes)
    handover = (2 * size // 16 + handed_over) * tile_bytes(size)
    resident = 2 if size < 64 and ring(window, 1) + ring(handover, 2) <= shared_room(capability, 2) else 1
    room = shared_room(capability, resident) - io.block_bytes
    handovers = fit(handover, room - ring(window, 1), 2)
    windows = fit(window, room - ring(handover, handovers), 2)
    shared = ring(window, windows) + ring(handover, handovers) + io.block_bytes
    constants = {"WINDOWS": windows, "HANDOVERS": handovers, **io.constants}
    return _program(build, f"{io.folder}_backward", 128 + 4 * size, shared, 1, resident, **constants)


def _keys(build: Build) -> Program:
    stage = _key_tiles_bytes(build, 64) + tile_bytes(64) + 4 * tile_bytes(build.size)
    shared = 2 * stage + _MATRICES_BYTES
    resident = 2 if build.size == 128 and shared <= shared_room(build.capability, 2) else 1  # as registers allow
    states = 3 * 4 * tile_bytes(build.size)  # those that are kept within a window
    fit = shared + states <= shared_room(build.capability, resident)
    launch = build.size, shared + fit * states, build.size // 64, resident
    return _program(build, "tile_keys", *launch, KEPT_IN_SHARED=fit)


TILE = Tile()
