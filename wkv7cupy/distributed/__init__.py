"""Sequence parallelism on torch.distributed: each rank runs one consecutive piece of the same sequences.

Over a piece the recurrence is affine, so a rank can summarise its own without waiting for another:

    S_end = S_start M + Z        dS_start = dS_end Mᵀ + dZ

The ranks gather the summaries, chain them to find the state at their own boundary, and run their piece from there.
"""

from __future__ import annotations

from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from .._arrays.torch import autocast, needs_gradient
from .._arrays.torch.tensors import DTYPES, TENSORS
from .._core.execute import check, is_checking, place_indices
from .._core.indices import check_offsets
from .._core.values import flag, host_integers, type_name
from .._operators.wkv7 import FORWARD
from .._operators.wkv7.problem import Problem
from . import _agreement, _documents, _sequences
from ._exchange import Group

__all__ = ["wkv7"]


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
    cu_seqlens: Any = None,
    return_state: bool = True,
    group: Group = None,
) -> tuple[Tensor, Any]:
    """Run `wkv7cupy.wkv7` on sequences that are cut along T, and return this rank's `y` and their final state.

    Every rank of `group` passes its piece, in rank order. Pieces may be unequal or empty. `state` is the initial state
    of the whole sequences, the same on every rank, as is the final state. So is `cu_seqlens`, whose offsets count from
    the first token of rank 0.

    The loss is taken to be the sum of the ranks' losses, and the ranks' gradients for `state` sum to the true one.
    Each direction is collective, so if one rank runs the backward pass, all must.
    """
    if not isinstance(r, Tensor):
        raise TypeError(f"r is a {type_name(r)}, but wkv7cupy.distributed takes PyTorch tensors")
    if dist.get_rank(group) < 0:
        raise ValueError(f"group does not include this process, rank {dist.get_rank()}")
    comparing = cu_seqlens is not None or is_checking()  # to place documents, a rank needs the others' lengths anyway
    try:
        return_state = flag("return_state", return_state)
        on_host = cu_seqlens.cpu() if isinstance(cu_seqlens, Tensor) else cu_seqlens
        offsets = None if on_host is None else host_integers("cu_seqlens", on_host)
        *tokens, _, _, _ = arrays = autocast(FORWARD, (r, w, k, v, a, b, state, mask, None))
        problem = cast(Problem, check(TENSORS, FORWARD, (*tokens, state, mask, offsets), (decay, "auto", False)))
        place_indices(TENSORS, FORWARD, problem, arrays)  # for its check of the mask's values
    except (TypeError, ValueError):
        if comparing:
            _agreement.refuse(r.device, group)
        raise
    save = needs_gradient(FORWARD, arrays) is not None
    if comparing:
        flags = state is not None, return_state, save
        lengths = _agreement.compare(problem, offsets, mask, flags, r.device, group)

    one, dtype = (problem.heads, problem.size, problem.size), DTYPES[problem.state_dtype]
    initial = r.new_zeros(one, dtype=dtype) if state is None else state.to(dtype)
    if offsets is None:
        y, final = _sequences.Piece.apply(decay, group, save, mask, initial.expand(problem.batch, *one), *tokens)
        return y, final if return_state else None

    check_offsets(offsets, sum(lengths))  # they agree by now, so every rank raises or none does
    share = _documents.share_of(dist.get_rank(group), lengths, offsets)
    is_shared = initial.shape != (problem.sequences, *one)
    initial = initial.expand(len(share.offsets) - 1, *one) if is_shared else initial[share.documents]
    return _documents.Piece.apply(decay, group, save, share, return_state, mask, initial, *tokens)
