"""The launch of kernels/decode/norm.cu."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.plan import ceil_div
from ..._cuda.program import Program, program
from .._kernels import light

_SPAN = 8


def normalize(
    terms: dict[str, Any],
    norm: Sequence[Tensor],
    eps: float,
    mixed: Sequence[Tensor],
    blends: Sequence[Tensor] = (),
    *,
    batch: dict[str, Any],
    overlaps: bool = True,
) -> None:
    """`terms` are the fields of the sum, and `batch` those of a `Batch`, with the pool if there are `blends`."""
    (sequences, width), pool = mixed[0].shape, batch.get("pool")
    aligned = not width % _SPAN and (pool is None or not (pool.data_ptr() % 16 or pool.stride(0) % _SPAN))
    fields = {f"mix{m}": x for m, x in enumerate(blends)} | {f"mixed{m}": x for m, x in enumerate(mixed)}
    kernel = build(mixed[0].dtype, width, aligned, overlaps)
    light.run(kernel, sequences, weight=norm[0], bias=norm[1], eps=eps, width=width, **terms, **fields, **batch)


@functools.cache
def build(dtype: torch.dtype, width: int, aligned: bool, overlaps: bool) -> Program:
    warps = ceil_div(width, 32 * _SPAN)
    constants = {"ELEMENT": light.ELEMENTS[dtype], "SPAN": _SPAN, "IN_RUNS": aligned}
    return program("decode_norm", 32 * warps, 2 * 4 * warps, **constants)._replace(overlaps=overlaps)
