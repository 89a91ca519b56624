"""A batch of sequences, each of which runs through every rank."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._arrays.torch.operators import refuse_second_derivative
from .._arrays.torch.tensors import TENSORS
from .._core.execute import execute
from .._core.operator import Call
from .._operators.wkv7 import BACKWARD, FORWARD, SUMMARIZE, SUMMARIZE_ADJOINT
from ._exchange import Group, chain, dense, gather_summaries


class Piece(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, decay: str, group: Group, save: bool, mask: Tensor | None, initial: Tensor, *given: Tensor
    ) -> tuple[Tensor, Tensor]:
        tokens, rank = dense(given), dist.get_rank(group)
        summary = execute(TENSORS, Call(SUMMARIZE, (*tokens[1:], mask), (decay, "auto")))["summary"]
        Z, M = gather_summaries(summary, group)
        start = chain(initial, M, Z, range(rank))
        final = chain(start, M, Z, range(rank, len(Z)))
        start, final = (x.to(initial.dtype, memory_format=torch.contiguous_format, copy=True) for x in (start, final))
        results = execute(TENSORS, Call(FORWARD, (*tokens, start, mask, None), (decay, "auto", False, False), save))
        if save:
            ctx.decay, ctx.group = decay, group
            ctx.save_for_backward(mask, start, results["saved"], M[rank + 1 :].to(initial.dtype, copy=True), *given)
        return results["y"], final

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, dy: Tensor, dfinal: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            refuse_second_derivative()
        mask, start, saved, later_M, *given = ctx.saved_tensors
        options, rank = (ctx.decay, "auto"), dist.get_rank(ctx.group)
        r, w, k, v, a, b, dy = dense((*given, dy))
        summary = execute(TENSORS, Call(SUMMARIZE_ADJOINT, (r, w, a, b, dy, mask), options))["summary"]
        summary[:, :, r.shape[3] :] = dfinal  # in place of Mᵀ, which the forward pass has delivered
        dZ, dfinals = gather_summaries(summary, ctx.group)
        dend = chain(dfinals.sum(0), later_M.double().mT, dZ[rank + 1 :], reversed(range(len(later_M))))
        arrays = r, w, k, v, a, b, start, mask, None, saved, dy, dend
        *dtokens, dstart = execute(TENSORS, Call(BACKWARD, arrays, (*options, False))).values()
        # Zeros and not None, since DDP waits for every parameter's gradient on every rank.
        return None, None, None, None, dstart if rank == 0 else dstart.zero_(), *dtokens
