"""Sequence parallelism on torch.distributed: each rank runs one consecutive piece of the same sequences.

Over a piece the recurrence is affine, so a rank can summarise its own without waiting for another:

    S_end = S_start M + Z        dS_start = dS_end Mᵀ + dZ

The ranks gather the summaries, chain them to find the state at their own boundary, and run their piece from there.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import _operations
from ._arrays.torch import autocast, needs_gradient
from ._arrays.torch_operators import refuse_second_derivative
from ._arrays.torch_tensors import DTYPES, TENSORS
from ._checks import FLOAT_TYPES, type_name
from ._problem import DECAY_FORMS, Problem

__all__ = ["wkv7"]

_Group = dist.ProcessGroup | None

# What the ranks must agree on, each with the values that its code stands for, unless it is a number itself.
_TERMS: dict[str, Sequence[object] | None] = {
    "B": None,
    "H": None,
    "N": None,
    "dtype": FLOAT_TYPES,
    "decay": DECAY_FORMS,
    "whether state is given": (False, True),
    "whether a gradient is needed": (False, True),
}
_REFUSED = -1


@torch.compiler.disable
def wkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    state: Tensor | None = None,
    *,
    decay: str,
    mask: Tensor | None = None,
    group: _Group = None,
) -> tuple[Tensor, Tensor]:
    """Run `wkv7cupy.wkv7` on sequences that are cut along T, and return this rank's `y` and their final state.

    Every rank of `group` passes its piece, in rank order. Pieces may be unequal or empty. `state` is the initial state
    of the whole sequences, the same on every rank, as is the final state.

    The loss is taken to be the sum of the ranks' losses, and the ranks' gradients for `state` sum to the true one.
    Each direction is one collective, so if one rank runs the backward pass, all must.
    """
    if not isinstance(r, Tensor):
        raise TypeError(f"r is a {type_name(r)}, but wkv7cupy.distributed takes PyTorch tensors")
    if dist.get_rank(group) < 0:
        raise ValueError(f"group does not include this process, rank {dist.get_rank()}")
    checking = os.environ.get("WKV7CUPY_CHECK") == "1"
    try:
        tokens = autocast("forward", (r, w, k, v, a, b))
        problem = TENSORS.check("forward", tokens, state, decay, mask)
    except (TypeError, ValueError):
        if checking:
            _gather(torch.full((len(_TERMS),), _REFUSED, device=r.device), group)
        raise
    save = needs_gradient((*tokens, state))
    if checking:
        terms = problem.batch, problem.heads, problem.size, problem.dtype, decay, state is not None, save
        _check_agreement(terms, r.device, group)

    shape, dtype = _operations.state_shape(problem), DTYPES[_operations.state_dtype(problem)]
    initial = r.new_zeros(shape, dtype=dtype) if state is None else state.to(dtype).expand(shape)
    return _Piece.apply(problem, group, save, mask, initial, *tokens)


class _Piece(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, problem: Problem, group: _Group, save: bool, mask: Tensor | None, initial: Tensor, *given: Tensor
    ) -> tuple[Tensor, Tensor]:
        tokens, rank = _dense(given), dist.get_rank(group)
        summary = _operations.summarize(TENSORS, problem, tokens[1:], mask)
        Z, M = _gather_summaries(summary, group)
        start = _chain(initial, M, Z, range(rank))
        final = _chain(start, M, Z, range(rank, len(Z)))
        start, final = (x.to(initial.dtype, memory_format=torch.contiguous_format, copy=True) for x in (start, final))
        y, _, saved = _operations.forward(TENSORS, problem, tokens, start, mask, None, return_state=False, save=save)
        if save:
            ctx.problem, ctx.group = problem, group
            ctx.save_for_backward(mask, start, saved, M[rank + 1 :].to(initial.dtype, copy=True), *given)
        return y, final

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, dy: Tensor, dfinal: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            refuse_second_derivative()
        mask, start, saved, later_M, *given = ctx.saved_tensors
        problem, rank = ctx.problem, dist.get_rank(ctx.group)
        r, w, k, v, a, b, dy = _dense((*given, dy))
        summary = _operations.summarize_adjoint(TENSORS, problem, (r, w, a, b, dy), mask)
        summary[:, :, problem.size :] = dfinal  # in place of Mᵀ, which the forward pass has delivered
        dZ, dfinals = _gather_summaries(summary, ctx.group)
        dend = _chain(dfinals.sum(0), later_M.double().mT, dZ[rank + 1 :], reversed(range(len(later_M))))
        gradients = _operations.backward(TENSORS, problem, (r, w, k, v, a, b), start, mask, None, saved, dy, dend)
        # Zeros and not None, since DDP waits for every parameter's gradient on every rank.
        dinitial = gradients.state if rank == 0 else gradients.state.zero_()
        return None, None, None, None, dinitial, *gradients[:6]


def _dense(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Two operations read each of these, and would each make their own copy."""
    return [x.contiguous() for x in tensors]


def _gather(x: Tensor, group: _Group) -> Tensor:
    gathered = x.new_empty((dist.get_world_size(group), *x.shape))
    dist.all_gather(list(gathered), x, group)
    return gathered


def _gather_summaries(summary: Tensor, group: _Group) -> Sequence[Tensor]:
    """Return the upper and the lower halves. In float64, since autocast and TF32 round a float32 product's operands."""
    return _gather(summary, group).double().split(summary.shape[-1], dim=-2)


def _chain(S: Tensor, M: Tensor, Z: Tensor, pieces: Iterable[int]) -> Tensor:
    """S ← S M + Z for each of `pieces`, in one launch each, which overwrites that Z."""
    shape, S = S.shape, S.double().flatten(0, 1)
    for i in pieces:
        S = Z[i].flatten(0, 1).baddbmm_(S, M[i].flatten(0, 1))
    return S.reshape(shape)


def _check_agreement(terms: Sequence[Any], device: torch.device, group: _Group) -> None:
    codes = [term if values is None else values.index(term) for term, values in zip(terms, _TERMS.values())]
    ranks = _gather(torch.tensor(codes, device=device), group).tolist()
    if refused := [rank for rank, theirs in enumerate(ranks) if _REFUSED in theirs]:
        raise ValueError(f"rank {refused[0]} passed arguments that are not valid, and its own error says why")
    for (name, values), column in zip(_TERMS.items(), zip(*ranks)):
        if len(set(column)) > 1:
            found = (f"rank {rank} has {code if values is None else values[code]}" for rank, code in enumerate(column))
            raise ValueError(f"the ranks must agree on {name}, but {', '.join(found)}")
