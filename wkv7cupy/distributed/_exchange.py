"""Gathering the ranks' summaries, and chaining them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch.distributed as dist
from torch import Tensor

Group = dist.ProcessGroup | None


def dense(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Two operations read each of these, and would each make their own copy."""
    return [x.contiguous() for x in tensors]


def gather(x: Tensor, group: Group) -> Tensor:
    gathered = x.new_empty((dist.get_world_size(group), *x.shape))
    dist.all_gather(list(gathered), x, group)
    return gathered


def gather_summaries(summary: Tensor, group: Group) -> Sequence[Tensor]:
    """Return the upper and the lower halves. In float64, since autocast and TF32 round a float32 product's operands."""
    return gather(summary, group).double().split(summary.shape[-1], dim=-2)


def chain(S: Tensor, M: Tensor, Z: Tensor, pieces: Iterable[int]) -> Tensor:
    """S ← S M + Z for each of `pieces`, in one launch each, which overwrites that Z."""
    shape, S = S.shape, S.double().flatten(0, 1)
    for i in pieces:
        S = Z[i].flatten(0, 1).baddbmm_(S, M[i].flatten(0, 1))
    return S.reshape(shape)
