"""The cross-entropy of a head's logits, which never all exist at once."""

from __future__ import annotations

import math
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .._arrays.torch import private
from .._arrays.torch.tensors import is_unobserved
from ._kernels import head_loss, light
from ._kernels.cross_entropy import IGNORED, cross_entropy, loss_dtype
from ._sequences import Sequences
from ._shift import working_dtype


def check_request(has_targets: bool, reduction: str, l2wrap: float, hidden: bool) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction is {reduction!r}, but must be 'mean', 'sum' or 'none'")
    if not isinstance(l2wrap, Real) or not 0 <= l2wrap < math.inf:
        raise ValueError(f"l2wrap is {l2wrap!r}, but must be a finite number that is not negative")
    if has_targets and hidden:
        raise ValueError("targets asks for the loss and hidden for ln_out's output, but a call has one result")
    if not has_targets and (reduction != "mean" or l2wrap):
        raise ValueError("reduction and l2wrap describe the loss, but targets is None")


def counted(targets: Tensor, x: Tensor, sequences: Sequences, vocab_size: int) -> Tensor:
    """The targets of the tokens `x`, on their device, with those that do not count ignored.

    Those on the host are checked, unless `vocab_size` is 0.
    """
    if targets.shape != x.shape[:-1]:
        raise ValueError(f"targets has shape {tuple(targets.shape)}, but must have the tokens', {tuple(x.shape[:-1])}")
    if sequences.mask is not None:
        targets = targets.to(x.device).where(sequences.mask.bool(), IGNORED)
    if sequences.cu_seqlens is not None:
        places, offsets = torch.arange(x.shape[1], device=x.device), sequences.cu_seqlens.to(x.device)
        targets = targets.to(x.device).where((offsets[0] <= places) & (places < offsets[-1]), IGNORED)
    is_readable = vocab_size and targets.is_cpu and is_unobserved([targets])
    if is_readable and len(wrong := targets[(targets != IGNORED) & ((targets < 0) | (targets >= vocab_size))]):
        raise ValueError(f"targets holds {wrong[0]}, but the head has {vocab_size} tokens, and only -100 is ignored")
    return targets.to(x.device)


def of_head(
    head: Any, hidden: Tensor, targets: Tensor, reduction: str, l2wrap: float, vocab_size: int, count: Any = None
) -> Tensor:
    """`count` is from `head_loss.start_count`."""
    if private.is_plain(head, nn.Linear) and head.bias is None and light.is_ordinary(hidden, head.weight):
        return of_matrix(head.weight, hidden, targets, reduction, l2wrap, count)
    call = head
    if isinstance(head, nn.Module) and not torch.compiler.is_compiling() and not private.wants_plain_operators():
        # The backward pass calls it again, by when a `functional_call` around the model has put back other tensors.
        call = partial(torch.func.functional_call, head, dict([*head.named_parameters(), *head.named_buffers()]))
    if hasattr(head, "_get_fsdp_state"):  # each call is a collective, and the ranks' lengths may differ
        return of_logits(head(hidden), targets, reduction, l2wrap)
    return _by_calls(call, hidden, targets, reduction, l2wrap, vocab_size)


def of_matrix(
    weight: Tensor, hidden: Tensor, targets: Tensor, reduction: str, l2wrap: float, count: Any = None
) -> Tensor:
    if not light.is_ordinary(hidden, weight, targets) or private.wants_plain_operators():
        return _by_calls(lambda x: x @ weight.T, hidden, targets, reduction, l2wrap, weight.shape[0])
    known = head_loss.UNKNOWN if count is None else count()
    rows = hidden.flatten(0, -2).to(working_dtype(hidden)), weight, targets.flatten(), known, float(l2wrap)
    if reduction == "none":
        return head_loss.each_loss(*rows).view(targets.shape)
    return head_loss.total_loss(*rows, _scale(targets, reduction, loss_dtype(hidden)))


def of_logits(logits: Tensor, targets: Tensor, reduction: str, l2wrap: float) -> Tensor:
    return _reduced(cross_entropy(logits.flatten(0, -2), targets.flatten(), float(l2wrap)), targets, reduction)


def _by_calls(head: Any, hidden: Tensor, targets: Tensor, reduction: str, l2wrap: float, vocab_size: int) -> Tensor:
    """For a head that must be called. It gets `[1, rows, width]` pieces, and with several gets each one twice."""

    def of_piece(x: Tensor, wanted: Tensor) -> Tensor:
        return cross_entropy(head(x).flatten(0, -2), wanted, float(l2wrap))

    rows = head_loss.rows_in_piece(hidden, vocab_size)
    if targets.numel() <= rows:
        return of_logits(head(hidden), targets, reduction, l2wrap)
    recomputes = torch.is_grad_enabled() and not private.wants_plain_operators()  # transforms refuse a checkpoint
    run: Any = partial(checkpoint, of_piece, use_reentrant=False) if recomputes else of_piece
    pieces = zip(hidden.flatten(0, -2)[None].split(rows, 1), targets.flatten().split(rows))
    return _reduced(torch.cat([run(*piece) for piece in pieces]), targets, reduction)


def _reduced(losses: Tensor, targets: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return losses.view(targets.shape)
    return losses.sum() * _scale(targets, reduction, losses.dtype)


def _scale(targets: Tensor, reduction: str, dtype: torch.dtype) -> Tensor:
    if reduction == "sum":
        return targets.new_ones((), dtype=dtype)
    return 1 / (targets != IGNORED).sum().clamp(min=1).to(dtype)
