"""The launch of kernels/decode/step.cu."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.indices import check_pool_strides
from ..._core.plan import ceil_div
from ..._cuda.device import Device, shared_room
from ..._cuda.program import Program
from ..._operators.time_mix import plan
from ..._operators.time_mix.fused import FUSED_STEPPER
from ..._operators.time_mix.problem import WEIGHTS, Problem
from ..._operators.wkv7.family import Build
from .._kernels import light
from .products import UNIT_BYTES, UNIT_INPUTS, UNIT_OUTPUTS, describe, is_aligned

_STEPPER = FUSED_STEPPER._replace(name="decode_step", tokens=1)
_PROJECTIONS, _WARPS = 4, 4
_SUMS_BYTES = _WARPS * _PROJECTIONS * UNIT_OUTPUTS * 4
_MOST_UNITS = 26  # two blocks of which share one of Hopper's multiprocessors
_NO_MATRIX = {f"up{p}_{name}": 0 for p in range(_PROJECTIONS) for name in ("inputs", "outputs", "by_input")}
WAVES = 1


def units_for(device: Device, heads: int, ranks: Sequence[int]) -> int:
    """Each block fetches its head's part of the matrices, so that pays only while the blocks are few. Otherwise 0."""
    units = sum(ceil_div(rank, UNIT_INPUTS) for rank in ranks)
    fits = units <= _MOST_UNITS and (units + 4) * UNIT_BYTES <= shared_room(device.capability, 1)
    return units if fits and heads <= WAVES * device.multiprocessors else 0


def step(
    device: Device,
    tokens: Mapping[str, Tensor | None],
    vectors: Sequence[Tensor | None],
    eps: float,
    batch: Mapping[str, Any],
    units: int,
    ups: Sequence[tuple[Tensor, Tensor]],
) -> None:
    """`tokens` has the kernel's arrays by name. With `units`, it makes four of them itself, from `ups`' products."""
    pool, r = batch["pool"], tokens["r"]
    assert r is not None
    (_, heads, size, _), (_, transposed) = pool.shape, check_pool_strides("pool.wkv", pool.shape, pool.stride())
    fields = {**_constants(device, len(r), heads, size, r.dtype, pool.dtype, transposed), **batch, **_NO_MATRIX}
    for p, (inner, matrix) in enumerate(ups):
        fields |= {f"inner{p}": inner} | describe(matrix, f"up{p}")
    aligned = not ups or (not size % 8 and all(is_aligned(matrix) for _, matrix in ups))
    kernel = build(size, r.dtype, device.capability, pool.dtype, transposed, units, aligned)
    light.run(kernel, len(r) * heads, **tokens, **dict(zip(WEIGHTS, vectors)), **fields | {"eps": eps})


@functools.cache
def build(
    size: int, dtype: torch.dtype, capability: int, pool: torch.dtype, transposed: bool, units: int, aligned: bool
) -> Program:
    base = _STEPPER.program(Build(size, light.name_of(dtype), capability), light.name_of(pool), transposed)
    shared, resident = (base.shared_bytes + units * UNIT_BYTES + _SUMS_BYTES, 2) if units else (base.shared_bytes, 8)
    resident = min(resident, shared_room(capability, 1) // shared)
    defines = dict(base.defines) | {"UNITS": units, "IN_RUNS": int(aligned)}
    defines |= {"SHARED_BYTES": shared, "RESIDENT_BLOCKS": resident}
    return base._replace(defines=tuple(defines.items()), shared_bytes=shared, resident_blocks=resident, overlaps=True)


@functools.lru_cache(maxsize=256)
def _constants(
    device: Device, sequences: int, heads: int, size: int, dtype: torch.dtype, pool: torch.dtype, transposed: bool
) -> Mapping[str, float]:
    """Those of the operator's own step."""
    name = light.name_of(dtype)
    sizes = sequences, 1, heads, size, name, "auto", sequences
    problem = Problem(*sizes, False, False, light.name_of(pool), name, True, 1.0, transposed=transposed)
    return plan.advance(problem, device, False).launches[0].constants
