"""The cross-entropy of each row of logits, with RWKV-LM's pull on the largest in its gradient."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._cuda.device import shared_room
from ..._cuda.program import Program, program
from . import light

IGNORED = -100
_LONGEST_ROW = 2**24  # the kernel holds a place in a float
_LONGEST_SHORT_ROW = 4096
_GROUP = 4  # vectors of 16 bytes that a thread takes in one step
_MOST_KEPT = 3  # steps that wait in shared memory for the second pass


def cross_entropy(logits: Tensor, targets: Tensor, l2wrap: float) -> Tensor:
    """From `[rows, vocab]` logits and int64 targets to `[rows]` losses: 0 if ignored, and NaN if out of range."""
    return _KERNEL(logits, targets, l2wrap) if _applies(logits, targets) else plain(logits, targets, l2wrap)


def plain(logits: Tensor, targets: Tensor, l2wrap: float) -> Tensor:
    counts, places = targets != IGNORED, targets.clamp(0, logits.shape[1] - 1)
    logits = logits.to(loss_dtype(logits)).where(counts[:, None], 0)
    losses = -logits.log_softmax(1).gather(1, places[:, None])[:, 0]
    if l2wrap:
        pull = l2wrap / 2 * logits.max(1).values.square()
        losses = losses + (pull - pull.detach())
    return losses * torch.where(counts & (places != targets), torch.nan, counts)


def overwrite(logits: Tensor, targets: Tensor, weights: Tensor | None, l2wrap: float) -> Tensor:
    """Return the losses, with no autograd. Given `weights`, replace the logits by the gradient of the weighted sum."""
    if _applies(logits, targets):
        return _launch(logits, targets, l2wrap, weights, None if weights is None else logits)
    losses = plain(logits, targets, 0)
    if weights is not None:
        wide, places = logits.to(losses.dtype), targets.clamp(0, logits.shape[1] - 1)[:, None]
        largest, first = wide.max(1, keepdim=True)
        gradient = wide.softmax(1).scatter_add_(1, first, l2wrap * largest)
        gradient.scatter_add_(1, places, -torch.ones_like(largest))
        gradient *= weights.where(~losses.isnan(), torch.nan)[:, None]
        logits.copy_(gradient.masked_fill_((targets == IGNORED)[:, None], 0))
    return losses


def loss_dtype(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def _applies(logits: Tensor, targets: Tensor) -> bool:
    return light.applies(logits, targets) and logits.shape[1] <= _LONGEST_ROW


def _program(size: int, dtype: torch.dtype, capability: int) -> Program:
    is_short, span = size <= _LONGEST_SHORT_ROW, 16 // dtype.itemsize
    threads = 64 if is_short else 512
    resident, totals_bytes, step_bytes = 1024 // threads, 3 * 4 * threads // 32, 16 * _GROUP * threads
    kept = 0 if is_short else min((shared_room(capability, resident) - totals_bytes) // step_bytes, _MOST_KEPT)
    constants = {"ELEMENT": light.ELEMENTS[dtype], "SPAN": span, "GROUP": _GROUP, "ALIGNED": size % span == 0}
    shared_bytes = totals_bytes + kept * step_bytes
    return program("model_cross_entropy", threads, shared_bytes, 1, resident, KEPT=kept, **constants)


def _launch(logits: Tensor, targets: Tensor, l2wrap: float, weights: Tensor | None, dlogits: Tensor | None) -> Tensor:
    rows, size = logits.shape
    losses = logits.new_empty(rows, dtype=torch.float32)
    if not light.is_fake(logits):
        arrays = {"logits": light.dense(logits), "dlogits": dlogits, "targets": targets.contiguous(), "losses": losses}
        arrays["weights"] = None if weights is None else weights.float().contiguous()
        kernel = _program(size, logits.dtype, light.gpu(logits).capability)
        light.run(kernel, rows, **arrays, size=size, l2wrap=l2wrap)
    return losses


def _forward(logits: Tensor, targets: Tensor, l2wrap: float) -> Tensor:
    return _launch(logits, targets, l2wrap, None, None)


def _backward(logits: Tensor, targets: Tensor, l2wrap: float, dlosses: Tensor | None) -> Tensor:
    if dlosses is None:
        return logits.new_zeros(logits.shape)
    _launch(logits, targets, l2wrap, dlosses, dlogits := logits.new_empty(logits.shape))
    return dlogits


_KERNEL = light.Kernel(_forward, gives=["losses"])
_KERNEL.differentiate(_backward, gives=["dlogits"])
light.ahead(lambda sizes: [_program(sizes.vocab_size, sizes.dtype, sizes.capability)])
