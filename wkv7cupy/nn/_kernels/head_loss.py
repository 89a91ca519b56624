"""A linear head and its cross-entropy, a piece of the rows at a time, on any device.

Each piece's logits are overwritten by their gradient, which two more products pass on. The loop lies inside an
operator, so that a compiler sees neither its length nor which rows count.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ..._arrays.torch.tensors import TENSORS
from . import light
from .cross_entropy import IGNORED, loss_dtype, overwrite

# In a piece. On a GPU that is 4,096 rows of World's vocabulary, which is enough for the products' full speed.
MOST_LOGITS = {"cuda": 2**28, "cpu": 2**24}
_HAS_OUT_DTYPE = torch.__version__ >= "2.8"


def rows_in_piece(hidden: Tensor, vocab_size: int) -> int:
    most = MOST_LOGITS["cuda" if hidden.is_cuda else "cpu"]
    return max(most // vocab_size // 128, 1) * 128


def each_loss(hidden: Tensor, weight: Tensor, targets: Tensor, l2wrap: float) -> Tensor:
    """The `[rows]` losses. Only the backward pass knows how much each weighs, so it finds the logits again."""
    return _EACH(hidden, weight, targets, l2wrap)


def total_loss(hidden: Tensor, weight: Tensor, targets: Tensor, l2wrap: float, scale: Tensor) -> Tensor:
    """Their sum times `scale`. Its gradients are found with it, except in float16, where they need the loss's scale."""
    wanted = [torch.is_grad_enabled() and x.requires_grad for x in (hidden, weight)]
    if hidden.dtype == torch.float16 or not any(wanted):
        return each_loss(hidden, weight, targets, l2wrap).sum() * scale
    return _TOTAL(hidden, weight, targets, scale, l2wrap, *wanted)[0]


def _in_pieces(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    l2wrap: float,
    dlosses: Tensor | None = None,
    wants_dhidden: bool = False,
    wants_dweight: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the losses, and the gradients that are wanted. That of `weight` is in float32."""
    losses = hidden.new_zeros(hidden.shape[0], dtype=loss_dtype(hidden))
    dhidden = hidden.new_empty(hidden.shape if wants_dhidden else 0)
    dweight = losses.new_zeros(weight.shape if wants_dweight else 0)
    if light.is_fake(hidden):
        return losses, dhidden, dweight
    weight, rows = weight.to(hidden.dtype), rows_in_piece(hidden, len(weight))
    pieces: list = [slice(first, first + rows) for first in range(0, len(hidden), rows)]
    # To leave rows out, the host must wait for their number. That pays only for many, and a graph cannot do it.
    if len(pieces) > 1 and not _is_capturing(hidden):
        counted = (targets != IGNORED).nonzero()[:, 0]
        if len(counted) < 0.98 * len(hidden):
            pieces = [counted[first : first + rows] for first in range(0, len(counted), rows)]
            dhidden.zero_()
    room = hidden.new_empty(min(rows, len(hidden)), len(weight))
    for piece in pieces:
        x = hidden[piece]
        logits = torch.mm(x, weight.T, out=room[: len(x)])
        losses[piece] = overwrite(logits, targets[piece], None if dlosses is None else dlosses[piece], l2wrap)
        if wants_dhidden and isinstance(piece, slice):
            torch.mm(logits, weight, out=dhidden[piece])
        elif wants_dhidden:
            dhidden[piece] = torch.mm(logits, weight, out=x.new_empty(x.shape))
        if wants_dweight:
            _add_product(dweight, logits.T, x)
    return losses, dhidden, dweight


def _is_capturing(x: Tensor) -> bool:
    return x.is_cuda and TENSORS.is_capturing(x)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    elif _HAS_OUT_DTYPE and total.device.type == "cuda" and light.gpu(total).capability >= 80:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total += torch.mm(left, right, out=left.new_empty(total.shape))


def _each(hidden: Tensor, weight: Tensor, targets: Tensor, l2wrap: float) -> Tensor:
    return _in_pieces(hidden, weight, targets, l2wrap)[0]


def _each_backward(
    hidden: Tensor, weight: Tensor, targets: Tensor, l2wrap: float, dlosses: Tensor | None, needs: list[bool]
) -> tuple[Tensor, Tensor]:
    dlosses = hidden.new_zeros(targets.shape, dtype=loss_dtype(hidden)) if dlosses is None else dlosses
    _, dhidden, dweight = _in_pieces(hidden, weight, targets, l2wrap, dlosses, *needs[:2])
    return dhidden, dweight.to(weight.dtype)


def _total(
    hidden: Tensor, weight: Tensor, targets: Tensor, scale: Tensor, l2wrap: float, for_hidden: bool, for_weight: bool
) -> tuple[Tensor, Tensor, Tensor]:
    dlosses = scale.expand(targets.shape)
    losses, by_hidden, by_weight = _in_pieces(hidden, weight, targets, l2wrap, dlosses, for_hidden, for_weight)
    return losses.sum() * scale, by_hidden, by_weight


def _total_backward(
    weight: Tensor, by_hidden: Tensor, by_weight: Tensor, dloss: Tensor | None
) -> tuple[Tensor, Tensor]:
    factor = by_weight.new_zeros(1) if dloss is None else dloss[None]  # with no axis, it would be rounded to 16 bits
    dhidden, dweight = by_hidden.new_empty(by_hidden.shape), weight.new_empty(by_weight.shape)
    if not light.is_fake(dhidden):
        torch.mul(by_hidden, factor, out=dhidden)
        torch.mul(by_weight, factor, out=dweight)
    return dhidden, dweight


_EACH = light.Kernel(_each, gives=["losses"])
_EACH.differentiate(_each_backward, gives=["dhidden", "dweight"])
_TOTAL = light.Kernel(_total, gives=["loss", "by_hidden", "by_weight"])
_TOTAL.differentiate(_total_backward, gives=["dhidden", "dweight"])
