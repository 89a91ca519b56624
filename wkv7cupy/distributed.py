"""Sequence parallelism on torch.distributed: each rank runs one consecutive piece of the same sequences.

Over a piece the recurrence is affine, so a rank can summarise its own without waiting for another:

    S_end = S_start M + Z        dS_start = dS_end Mᵀ + dZ

The ranks gather the summaries, chain them to find the state at their own boundary, and run their piece from there.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ._arrays.torch import autocast, needs_gradient
from ._arrays.torch.operators import refuse_second_derivative
from ._arrays.torch.tensors import DTYPES, TENSORS
from ._core.checks import FLOAT_TYPES
from ._core.execute import check, execute, is_checking
from ._core.operator import shape_of
from ._core.values import type_name
from ._operators.wkv7 import BACKWARD, FORWARD, SUMMARIZE, SUMMARIZE_ADJOINT
from ._operators.wkv7.problem import DECAY_FORMS, STATE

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
    checking = is_checking()
    try:
        *tokens, _, _, _ = arrays = autocast(FORWARD, (r, w, k, v, a, b, state, mask, None))
        problem = check(TENSORS, FORWARD, arrays, (decay, "auto", False))
    except (TypeError, ValueError):
        if checking:
            _gather(torch.full((len(_TERMS),), _REFUSED, device=r.device), group)
        raise
    save = needs_gradient(FORWARD, arrays) is not None
    if checking:
        terms = problem.batch, problem.heads, problem.size, problem.dtype, decay, state is not None, save
        _check_agreement(terms, r.device, group)

    shape, dtype = shape_of(STATE, problem), DTYPES[problem.state_dtype]
    initial = r.new_zeros(shape, dtype=dtype) if state is None else state.to(dtype).expand(shape)
    return _Piece.apply(decay, group, save, mask, initial, *tokens)


class _Piece(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, decay: str, group: _Group, save: bool, mask: Tensor | None, initial: Tensor, *given: Tensor
    ) -> tuple[Tensor, Tensor]:
        tokens, rank = _dense(given), dist.get_rank(group)
        summary = execute(TENSORS, SUMMARIZE, (*tokens[1:], mask), (decay, "auto"))["summary"]
        Z, M = _gather_summaries(summary, group)
        start = _chain(initial, M, Z, range(rank))
        final = _chain(start, M, Z, range(rank, len(Z)))
        start, final = (x.to(initial.dtype, memory_format=torch.contiguous_format, copy=True) for x in (start, final))
        results = execute(TENSORS, FORWARD, (*tokens, start, mask, None), (decay, "auto", False, False, save))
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
        r, w, k, v, a, b, dy = _dense((*given, dy))
        summary = execute(TENSORS, SUMMARIZE_ADJOINT, (r, w, a, b, dy, mask), options)["summary"]
        summary[:, :, r.shape[3] :] = dfinal  # in place of Mᵀ, which the forward pass has delivered
        dZ, dfinals = _gather_summaries(summary, ctx.group)
        dend = _chain(dfinals.sum(0), later_M.double().mT, dZ[rank + 1 :], reversed(range(len(later_M))))
        arrays = r, w, k, v, a, b, start, mask, None, saved, dy, dend
        *dtokens, dstart = execute(TENSORS, BACKWARD, arrays, (*options, False)).values()
        # Zeros and not None, since DDP waits for every parameter's gradient on every rank.
        return None, None, None, None, dstart if rank == 0 else dstart.zero_(), *dtokens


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
