"""A residual sum, a layer norm and a token shift, in one kernel each way.

kernels/model/norm_shift.cuh has the equations. The plain form is `x + added`, `nn.LayerNorm` and `token_shift`.
Only the sum and two numbers a token are kept.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from ..._core.plan import ceil_div
from ..._cuda.device import shared_room
from ..._cuda.program import Program, program
from ..._operators.sums import sum_program
from . import light

SPAN, WIDEST = 8, 4096
_GROUP = 4  # tokens for a block of the forward pass
# How many tokens ahead the backward pass has the L2 cache fetch, by the bytes of the residual's dtype.
_AHEAD = {2: 2, 4: 0}
_SHORTEST_STRIP = 4
_VECTORS = ("weight", "bias", *(f"mix{m}" for m in range(6)))
# The threads that a multiprocessor's registers hold, at 128 each, or at 168 beside the shares of six mixes.
_LIGHT_THREADS, _HEAVY_THREADS = 512, 384


@functools.cache
class _Build:
    """The programs for one width, number of mixes and set of dtypes."""

    def __init__(self, width: int, mixes: int, capability: int, *dtypes: torch.dtype) -> None:
        (dtype, residual_dtype, weight_dtype), warps = dtypes, ceil_div(width, 32 * SPAN)
        common = {"ELEMENT": light.ELEMENTS[dtype], "WIDTH": width, "SPAN": SPAN}
        common |= {"WIDE_RESIDUAL": residual_dtype != dtype, "WIDE_WEIGHTS": weight_dtype != dtype}

        def build(name: str, shared_bytes: int, resident_threads: int, **constants: int) -> Program:
            resident_blocks = max(resident_threads // (32 * warps), 1)
            return program(f"model_{name}", 32 * warps, shared_bytes, 1, resident_blocks, **constants, **common)

        self.forward = build("norm_shift", 2 * (1 + _GROUP) * warps * 4, _LIGHT_THREADS, MIXES=mixes, GROUP=_GROUP)
        self.save, self.sum = build("norm_save", 0, 0), sum_program(light.name_of(dtype))

        totals_bytes, shares_bytes = 2 * 2 * warps * 4, mixes * 32 * warps * SPAN * 4
        threads = _HEAVY_THREADS if mixes > 1 else _LIGHT_THREADS
        crowded = 32 * warps > threads and totals_bytes + shares_bytes <= shared_room(capability, 1)
        constants = {"MIXES": mixes, "AHEAD": _AHEAD[residual_dtype.itemsize], "CROWDED": crowded}
        self.backward = build("norm_shift_backward", totals_bytes + crowded * shares_bytes, threads, **constants)


def _build_for(x: Tensor, vectors: list[Tensor], dtype: torch.dtype) -> _Build:
    return _Build(x.shape[2], len(vectors) - 2, light.gpu(x).capability, dtype, x.dtype, vectors[0].dtype)


def supports(width: int, dtype: torch.dtype, *others: torch.dtype) -> bool:
    """`dtype` is that of the blends, and the others are the residual's and the weights'."""
    fits = 0 < width <= WIDEST and width % SPAN == 0
    return fits and dtype in (torch.bfloat16, torch.float16) and all(x in (dtype, torch.float32) for x in others)


def _batch(total: Tensor, vectors: list[Tensor], mask: Tensor | None, **indices: Tensor | None) -> dict[str, Any]:
    """The fields that all three kernels read. `vectors` are the norm's weight and bias, and then the mixes."""
    (batch, length, _), offsets = total.shape, indices["offsets"]
    fields = {"total": total, "length": length, "tokens": batch * length, "mask": light.dense(mask)}
    fields |= {"sequences": batch if offsets is None else len(offsets) - 1, "reverse": 0}
    fields |= {"strips": 0, "strip_length": 0, "eps": 0.0}
    fields |= zip(_VECTORS, map(light.dense, vectors))
    for name, x in indices.items():
        fields |= {} if x is None else {name: x.contiguous(), f"{name}_wide": x.dtype == torch.int64}
    return fields


def _numbered(name: str, tensors: list[Tensor]) -> dict[str, Tensor]:
    return {f"{name}{m}": x for m, x in enumerate(tensors)}


def _total_and_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    return light.like(x), x.new_empty(size=(*x.shape[:2], 2), dtype=torch.float32)


def _shift(build: _Build, x: Tensor, added: Tensor | None, mixed: list[Tensor], fields: dict[str, Any]) -> None:
    inputs = {"x": light.dense(x), "added": light.dense(added)}
    light.run(build.forward, ceil_div(fields["tokens"], _GROUP), **fields, **inputs, **_numbered("mixed", mixed))


def _forward(
    x: Tensor,
    added: Tensor | None,
    vectors: list[Tensor],
    last: Tensor | None,
    mask: Tensor | None,
    offsets: Tensor | None,
    eps: float,
    dtype: torch.dtype,
    gives_final: bool,
) -> tuple[Tensor, list[Tensor], Tensor, Tensor]:
    (total, moments), mixed = _total_and_moments(x), [light.like(x, dtype) for _ in vectors[2:]]
    sequences = x.shape[0] if offsets is None else offsets.shape[0] - 1
    final = x.new_empty((sequences, x.shape[2]) if gives_final else 0, dtype=dtype)
    if not light.is_fake(x):
        build = _build_for(x, vectors, dtype)
        fields = _batch(total, vectors, mask, offsets=offsets)
        fields |= {"moments": moments, "last": light.dense(last), "eps": eps}
        _shift(build, x, added, mixed, fields)
        if gives_final:
            light.run(build.save, sequences, **fields, final=final)
    return total, mixed, final, moments


def _advance(
    x: Tensor,
    added: Tensor | None,
    vectors: list[Tensor],
    pool: Tensor,
    mask: Tensor | None,
    offsets: Tensor | None,
    slots: Tensor | None,
    save_to: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """The blends are stacked, since PyTorch cannot compile an operator that writes in place and gives a list."""
    (total, moments), mixed = _total_and_moments(x), pool.new_empty(len(vectors) - 2, *x.shape)
    if not light.is_fake(x):
        build = _build_for(x, vectors, pool.dtype)
        fields = _batch(total, vectors, mask, offsets=offsets, slots=slots, save_to=save_to)
        fields |= {"moments": moments, "eps": eps, "pool": pool, "pool_stride": pool.stride(0), "pool_size": len(pool)}
        _shift(build, x, added, list(mixed), fields)
        if len(pool):
            if mask is not None and save_to is not None:  # a masked token may save the slot that another overwrites
                starts = pool[: fields["sequences"]] if slots is None else pool[slots.clamp(0, len(pool) - 1)]
                fields["last"] = starts.clone(memory_format=torch.contiguous_format)
            light.run(build.save, fields["sequences" if save_to is None else "tokens"], **fields)
    return total, mixed


def _backward(
    total: Tensor,
    moments: Tensor,
    vectors: list[Tensor],
    last: Tensor | None,
    mask: Tensor | None,
    offsets: Tensor | None,
    dtype: torch.dtype,
    dtotal: Tensor | None,
    dmixed: list[Tensor | None],
    dfinal: Tensor | None,
) -> tuple[Tensor, Tensor, list[Tensor], Tensor]:
    dx, dadded = light.like(total), total.new_empty(0) if total.dtype == dtype else light.like(total, dtype)
    dvectors = [light.like(x) for x in vectors]
    dlast = total.new_empty(0 if last is None else last.shape, dtype=dtype)
    if light.is_fake(total):
        return dx, dadded, dvectors, dlast

    def incoming(gradient: Tensor | None, dtype: torch.dtype) -> Tensor:
        return total.new_zeros(total.shape, dtype=dtype) if gradient is None else light.dense(gradient, dtype)

    build, width, multiprocessors = _build_for(total, vectors, dtype), total.shape[2], light.gpu(total).multiprocessors
    kernel, fields = build.backward, _batch(light.dense(total), vectors, mask, offsets=offsets)
    # Each strip leaves a share of the weights' gradients, so there are only enough to fill the GPU once.
    strip_length = max(ceil_div(fields["tokens"], multiprocessors * kernel.resident_blocks), _SHORTEST_STRIP)
    strips = ceil_div(fields["tokens"], strip_length)
    shares = total.new_empty(strips, len(vectors), width, dtype=torch.float32)
    fields |= {"moments": light.dense(moments), "last": light.dense(last), "dfinal": light.dense(dfinal)}
    fields |= {"dtotal": incoming(dtotal, total.dtype), **_numbered("dmixed", [incoming(x, dtype) for x in dmixed])}
    fields |= {"dx": dx, "dadded": dadded if dadded.numel() else None, "dlast": dlast}
    fields |= {"shares": shares, "strips": strips, "strip_length": strip_length}
    light.run(kernel, strips + len(dlast), **fields)
    sizes = {"terms": strips, "width": width, "arrays": len(vectors), "wide": vectors[0].dtype != dtype}
    blocks = len(vectors) * ceil_div(width, 32)
    light.run(build.sum, blocks, shares=shares, **_numbered("totals", dvectors), **sizes)
    return dx, dadded, dvectors, dlast


def _programs(sizes: light.Sizes) -> list[Program]:
    residual_dtype = torch.float32 if torch.is_autocast_enabled("cuda") else sizes.weight_dtype
    if not supports(sizes.width, sizes.dtype, sizes.weight_dtype):
        return []
    dtypes = sizes.dtype, residual_dtype, sizes.weight_dtype
    builds = [_Build(sizes.width, mixes, sizes.capability, *dtypes) for mixes in (1, 6)]
    return [each for x in builds for each in (x.forward, x.save, x.backward, x.sum)]


norm_shift = light.Kernel(_forward, gives=["total", "mixed", "final", "moments"])
norm_shift.differentiate(_backward, gives=["dx", "dadded", "dvectors", "dlast"], same={"dadded": "dx"})
norm_shift_advance = light.Kernel(_advance, gives=["total", "mixed"], updates=["pool"])
light.ahead(_programs)
