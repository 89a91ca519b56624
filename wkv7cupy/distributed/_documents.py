"""Packed documents. At most one crosses each boundary between ranks, so a rank summarises only its part of that one.

rank        0           1           2
documents   A A B B B | B B B B B | B C C D
forward         tail  |   tail    |             summaries for the ranks after
backward              |   head    | head        and for the ranks before
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from .._arrays.torch.operators import refuse_second_derivative
from .._arrays.torch.tensors import TENSORS
from .._core.execute import execute
from .._core.operator import Call
from .._operators.wkv7 import BACKWARD, FORWARD, SUMMARIZE, SUMMARIZE_ADJOINT
from ._exchange import Group, chain, dense, gather_summaries


class Share(NamedTuple):
    """The documents that begin on a rank, end on it or pass through it."""

    total: int  # on all ranks
    documents: slice
    offsets: np.ndarray  # into the rank's piece
    earlier: range  # the other ranks that hold the first of them
    later: range  # and the last

    @property
    def head(self) -> slice:
        return slice(int(self.offsets[1]) if self.earlier else 0)

    @property
    def tail(self) -> slice:
        return slice(int(self.offsets[-2]), None) if self.later else slice(0)


def share_of(rank: int, lengths: Sequence[int], offsets: np.ndarray) -> Share:
    """Every document, even an empty one, begins on exactly one rank and ends on exactly one."""
    offsets, ends = offsets.astype(np.int64), np.cumsum(lengths)
    begins_on = np.searchsorted(ends[:-1], offsets[:-1], "right")
    ends_on = np.maximum(np.searchsorted(ends, offsets[1:]), begins_on)
    first, stop = int(np.sum(ends_on < rank)), int(np.sum(begins_on <= rank))
    own = np.clip(offsets[first : stop + 1] - sum(lengths[:rank]), 0, lengths[rank])
    lowest, highest = (begins_on[first], ends_on[stop - 1]) if first < stop else (rank, rank)
    return Share(len(begins_on), slice(first, stop), own, range(lowest, rank), range(rank + 1, highest + 1))


class Piece(torch.autograd.Function):
    """`initial` has the states of this rank's share of the documents, and the final state those of all."""

    @staticmethod
    def forward(
        ctx: Any,
        decay: str,
        group: Group,
        save: bool,
        share: Share,
        return_state: bool,
        mask: Tensor | None,
        initial: Tensor,
        *given: Tensor,
    ) -> tuple[Tensor, Tensor | None]:
        tokens, offsets = dense(given), TENSORS.from_numpy(share.offsets, initial)
        options = decay, "auto"
        summary = execute(TENSORS, Call(SUMMARIZE, _cut((*tokens[1:], mask), share.tail), options))["summary"]
        Z, M = gather_summaries(summary, group)
        start = initial.clone(memory_format=torch.contiguous_format)
        if share.earlier:
            start[:1] = chain(start[:1], M, Z, share.earlier)
        results = execute(
            TENSORS, Call(FORWARD, (*tokens, start, mask, offsets), (*options, False, return_state), save)
        )
        if save:
            ctx.decay, ctx.group, ctx.share = decay, group, share
            ctx.save_for_backward(mask, offsets, start, results["saved"], *given)
        if not return_state:
            return results["y"], None
        final = start.new_zeros((share.total, *start.shape[1:]))
        final[share.documents] = results["final"]
        if share.later:
            final[share.documents][-1] = 0  # so that the sum has only the rank on which a document ends
        dist.all_reduce(final, group=group)
        return results["y"], final

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, dy: Tensor, dfinal: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            refuse_second_derivative()
        mask, offsets, start, saved, *given = ctx.saved_tensors
        options, share = (ctx.decay, "auto"), ctx.share
        r, w, k, v, a, b, dy = dense((*given, dy))
        head = _cut((r, w, a, b, dy, mask), share.head)
        summary = execute(TENSORS, Call(SUMMARIZE_ADJOINT, head, options))["summary"]
        dZ, Mt = gather_summaries(summary, ctx.group)
        if dfinal is None:
            dend = torch.zeros_like(start)
        else:
            dist.all_reduce(dfinal := dfinal.clone(memory_format=torch.contiguous_format), group=ctx.group)
            dend = dfinal[share.documents]
        if share.later:
            dend[-1:] = chain(dend[-1:], Mt, dZ, reversed(share.later))
        arrays = r, w, k, v, a, b, start, mask, offsets, saved, dy, dend
        *dtokens, dstart = execute(TENSORS, Call(BACKWARD, arrays, (*options, False))).values()
        if share.earlier:
            dstart[0] = 0  # the rank on which that document begins has its whole gradient
        return None, None, None, None, None, None, dstart, *dtokens


def _cut(tensors: Sequence[Tensor | None], tokens: slice) -> list[Tensor | None]:
    return [None if x is None else x[:, tokens] for x in tensors]
