"""Autocast's copies of a layer's matrices, in one launch each way. One at a time, they would keep the GPU waiting."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..._arrays.torch import private
from ..._arrays.torch.tensors import is_unobserved
from . import light


def cast_together(x: Tensor, parts: list[Any]) -> list[Any]:
    """Return a stand-in for each of `parts`, which are matrices and linear layers that tokens like `x` will meet."""
    if not (x.is_cuda and torch.is_autocast_enabled("cuda") and torch.is_grad_enabled() and is_unobserved([x])):
        return parts
    if x.shape[:2].numel() < x.shape[2]:  # many short calls must share autocast's own copies, or they would fill memory
        return parts
    weights = [part.weight if private.is_plain(part, nn.Linear) and part.bias is None else part for part in parts]
    chosen = {place: each for place, each in enumerate(weights) if _is_trained_in_float32(each)}
    if not light.applies(x, *chosen.values()) or not chosen:
        return parts
    parts = parts.copy()
    for place, copy in zip(chosen, _Cast.apply(torch.get_autocast_dtype("cuda"), *chosen.values())):
        parts[place] = copy if isinstance(parts[place], Tensor) else partial(nn.functional.linear, weight=copy)
    return parts


def _is_trained_in_float32(x: Any) -> bool:
    return isinstance(x, Tensor) and x.requires_grad and x.dtype == torch.float32


def _copies(tensors: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, ...]:
    private.copy_each(copies := [torch.empty_like(x, dtype=dtype) for x in tensors], tensors)
    return tuple(copies)


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return _copies(weights, dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple:
        is_unusual = torch.is_grad_enabled() or any(x is None or private.is_legacy_batched(x) for x in gradients)
        if is_unusual or not is_unobserved(gradients):
            return None, *gradients  # autograd casts each itself
        return None, *_copies(gradients, torch.float32)
