"""The builds of kernels/decode/norm.cu and step.cu."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..._core.plan import ceil_div
from ..._cuda.device import shared_room
from ..._cuda.program import Program, program
from ..._operators.time_mix.fused import FUSED_STEPPER
from ..._operators.wkv7.family import Build
from .._kernels import light
from .products import UNIT, UNIT_BYTES

_STEPPER = FUSED_STEPPER._replace(name="decode_step", tokens=1)
_SUMS_BYTES = 4 * 4 * UNIT * 4  # of each warp, for each projection
_MOST_UNITS = 13  # two blocks of which share one of Hopper's multiprocessors


def norm(dtype: torch.dtype, width: int, in_runs: bool, overlaps: bool = True) -> Program:
    warps = ceil_div(width, 32 * 8)
    constants = {"ELEMENT": light.ELEMENTS[dtype], "SPAN": 8, "IN_RUNS": in_runs}
    return program("decode_norm", 32 * warps, 2 * 4 * warps, **constants)._replace(overlaps=overlaps)


def step(build: Build, pool: torch.dtype, transposed: bool, units: int, in_runs: bool) -> Program:
    base = _STEPPER.program(build, light.name_of(pool), transposed)
    shared = base.shared_bytes + (units * UNIT_BYTES + _SUMS_BYTES if units else 0)
    resident = min(2 if units else base.resident_blocks, shared_room(build.capability, 1) // shared)
    defines = dict(base.defines) | {"UNITS": units, "IN_RUNS": int(in_runs or not units)}
    defines |= {"SHARED_BYTES": shared, "RESIDENT_BLOCKS": resident}
    return base._replace(defines=tuple(defines.items()), shared_bytes=shared, resident_blocks=resident, overlaps=True)


def units_in_step(capability: int, ranks: Sequence[int]) -> int:
    """Those of a head's part of the low ranks' second half, or 0 if they do not fit."""
    units = sum(ceil_div(rank, UNIT) for rank in ranks)
    return units if units <= _MOST_UNITS and (units + 2) * UNIT_BYTES <= shared_room(capability, 1) else 0
