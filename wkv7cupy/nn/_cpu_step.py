"""Short cuts for one token on the CPU, whose time is that of reading the matrices and of Python."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._arrays.torch.private import is_plain
from .._arrays.torch.tensors import is_unobserved


def applies(x: Tensor) -> bool:
    """To these `[B, T, C]` tokens."""
    if x.is_cuda or torch.is_grad_enabled() or not is_unobserved([x]) or torch.is_autocast_enabled("cpu"):
        return False
    return x.dim() == 3 and x.shape[1] == 1 and x.dtype == torch.float32


def shift(x: Tensor, mixes: list[Tensor], pool: Tensor) -> list[Tensor]:
    """`token_shift_advance`, where each sequence has its own slot."""
    last = pool[: len(x), None]
    change = last - x
    last.copy_(x)
    return [torch.addcmul(x, change, mix) for mix in mixes]


def project_active(linear: nn.Linear, h: Tensor) -> Tensor:
    """`linear(h)`. After `lay_out_for_decoding`, it reads only the rows whose input is not zero."""
    if not (applies(h) and len(h) == 1 and is_plain(linear, nn.Linear) and linear.bias is None):
        return linear(h)
    if not is_unobserved([linear.weight]) or linear.weight.stride(0) != 1 or linear.weight.dtype != h.dtype:
        return linear(h)
    active = (h := h.flatten()).nonzero().T
    if not active.numel():
        return h.new_zeros(1, 1, linear.weight.shape[0])
    return F.embedding_bag(active, linear.weight.T, per_sample_weights=h[active], mode="sum")[None]
