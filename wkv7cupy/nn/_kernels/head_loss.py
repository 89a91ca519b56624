"""A linear head and its cross-entropy, a piece of the rows at a time, on any device.

Each piece's logits are overwritten by their gradient, which two more products pass on. The loop lies inside an
operator, so that a compiler sees neither its length nor which rows count.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..._arrays.torch.tensors import TENSORS, is_unobserved
from . import light
from .cross_entropy import IGNORED, loss_dtype, overwrite

# In a piece. On a GPU that is 4,096 rows of World's vocabulary, which is enough for the products' full speed.
MOST_LOGITS = {"cuda": 2**28, "cpu": 2**24}
_HAS_OUT_DTYPE = torch.__version__ >= "2.8"
UNKNOWN = -1  # as a `count` of the rows that are not ignored


def rows_in_piece(hidden: Tensor, vocab_size: int) -> int:
    most = MOST_LOGITS["cuda" if hidden.is_cuda else "cpu"]
    return max(most // vocab_size // 128, 1) * 128


def start_count(targets: Tensor, vocab_size: int) -> Callable[[], int] | None:
    """Return a function that gives `count`. It waits for nothing queued after this call, so the GPU stays busy."""
    if not is_unobserved([targets]) or not _may_skip(targets, vocab_size):
        return None
    count = (targets != IGNORED).sum().to("cpu", non_blocking=True)
    arrived = torch.cuda.current_stream(targets.device).record_event() if targets.device.type == "cuda" else None

    def read() -> int:
        if arrived is not None:
            arrived.synchronize()
        return int(count)

    return read


def each_loss(hidden: Tensor, weight: Tensor, targets: Tensor, count: int, l2wrap: float) -> Tensor:
    """The `[rows]` losses. Only the backward pass knows how much each weighs, so it finds the logits again."""
    return _EACH(hidden, weight, targets, count, l2wrap)


def total_loss(hidden: Tensor, weight: Tensor, targets: Tensor, count: int, l2wrap: float, scale: Tensor) -> Tensor:
    """Their sum times `scale`. Its gradients are found with it, except in float16, where they need the loss's scale."""
    wanted = [torch.is_grad_enabled() and x.requires_grad for x in (hidden, weight)]
    if hidden.dtype == torch.float16 or not any(wanted):
        return each_loss(hidden, weight, targets, count, l2wrap).sum() * scale
    return _TOTAL(hidden, weight, targets, count, scale, l2wrap, wanted)[0]


def _in_pieces(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    count: int,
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
    if count == UNKNOWN and _may_skip(targets, len(weight)):
        count = int((targets != IGNORED).sum())
    if 0 <= count < 0.98 * len(hidden):
        counted = (targets == IGNORED).byte().argsort(stable=True)[:count]  # `nonzero` would wait for the GPU
        pieces = [counted[first : first + rows] for first in range(0, count, rows)]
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


def _may_skip(targets: Tensor, vocab_size: int) -> bool:
    """To leave rows out, the host must wait for their number. That pays only for many, and a graph cannot do it."""
    is_long = targets.numel() > rows_in_piece(targets, vocab_size)
    return is_long and not (targets.is_cuda and TENSORS.is_capturing(targets))


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    elif _HAS_OUT_DTYPE and total.device.type == "cuda" and light.gpu(total).capability >= 80:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total += torch.mm(left, right, out=left.new_empty(total.shape))


def _each(hidden: Tensor, weight: Tensor, targets: Tensor, count: int, l2wrap: float) -> Tensor:
    return _in_pieces(hidden, weight, targets, count, l2wrap)[0]


def _each_backward(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    count: int,
    l2wrap: float,
    dlosses: Tensor | None,
    needs: list[bool],
) -> tuple[Tensor, Tensor]:
    dlosses = hidden.new_zeros(targets.shape, dtype=loss_dtype(hidden)) if dlosses is None else dlosses
    _, dhidden, dweight = _in_pieces(hidden, weight, targets, count, l2wrap, dlosses, *needs[:2])
    return dhidden, dweight.to(weight.dtype)


def _total(
    hidden: Tensor, weight: Tensor, targets: Tensor, count: int, scale: Tensor, l2wrap: float, wanted: list[bool]
) -> tuple[Tensor, Tensor, Tensor]:
    dlosses = scale.expand(targets.shape)
    losses, by_hidden, by_weight = _in_pieces(hidden, weight, targets, count, l2wrap, dlosses, *wanted)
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
