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
from .split import CHECKPOINT_TOKENS

_LARGEST_WHOLE_HEAD = 64  # above it the backward pass is two kernels
_OWNED_KEYS = 64  # of a block in the second of those
_CHUNK = 16
_WINDOW = CHECKPOINT_TOKENS // _CHUNK
_MATRICES_BYTES = 4 * _CHUNK * _CHUNK * 2
_TOKENS_BYTES = 24  # a `Tokens`


class Io(NamedTuple):
    """A kernel's way of making operands and writing results: its folder, and what it adds to the plain one."""

    folder: str = "tile"
    slot_bytes: int = 0
    block_bytes: int = 0
    constants: Mapping[str, int] = {}


_PLAIN = Io()


class Tile(Family):
    name, product_dtype, kept_width = "tile", "bfloat16", 2
    oldest_gpu = 80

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
    return _CHUNK * width * 2


def _is_grouped(build: Build) -> bool:
    """Whether four warps may do their products together, as kernels/tile/products.cuh says."""
    return build.capability == 90 and build.size >= 64


def _alignment(build: Build) -> int:
    return 1024 if _is_grouped(build) else 128


def _padded(build: Build, size: int) -> int:
    return ceil_div(size, _alignment(build)) * _alignment(build)


def _key_tiles_bytes(build: Build, width: int) -> int:
    operands, total_decay, strong_flag = 4 * tile_bytes(width), 4 * width, 1  # the first are r, k, a and b
    return _padded(build, operands + total_decay + _TOKENS_BYTES + strong_flag)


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
    w, after_w = tile_bytes(size), _MATRICES_BYTES + keeps_solved * values
    slot = _key_tiles_bytes(build, size) + values + max(w, after_w)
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
    tiles, solved = 4 * tile_bytes(size), 2 * tile_bytes(size)  # w, v, dv and dy; u and x
    in_slot, handed_over = (solved, 0) if _is_grouped(build) else (0, solved)
    window = _WINDOW * (_key_tiles_bytes(build, size) + tiles + in_slot + _MATRICES_BYTES + io.slot_bytes)
    state = 2 * size**2
    handover = 2 * state + handed_over  # S and G
    resident = 2 if size < 64 and ring(window, 1) + ring(handover, 2) <= shared_room(capability, 2) else 1
    room = shared_room(capability, resident) - io.block_bytes
    handovers = fit(handover, room - ring(window, 1), 2)
    windows = fit(window, room - ring(handover, handovers), 2)
    shared = ring(window, windows) + ring(handover, handovers) + io.block_bytes
    constants = {"WINDOWS": windows, "HANDOVERS": handovers, **io.constants}
    return _program(build, f"{io.folder}_backward", 128 + 4 * size, shared, 1, resident, **constants)


def _keys(build: Build) -> Program:
    w, values = tile_bytes(_OWNED_KEYS), 4 * tile_bytes(build.size)  # the latter are u, v, x and dy
    stage = _key_tiles_bytes(build, _OWNED_KEYS) + w + values
    shared = 2 * stage + _MATRICES_BYTES
    resident = 2 if build.size == 128 and shared <= shared_room(build.capability, 2) else 1  # as registers allow
    states = (_WINDOW - 1) * _OWNED_KEYS * build.size * 2  # those that are kept within a window
    fit = shared + states <= shared_room(build.capability, resident)
    launch = build.size, shared + fit * states, build.size // _OWNED_KEYS, resident
    return _program(build, "tile_keys", *launch, KEPT_IN_SHARED=fit)


TILE = Tile()
