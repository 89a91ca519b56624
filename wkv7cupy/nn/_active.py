"""The channel mix's second product for one token on the CPU, where its time is that of reading the matrix."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._arrays.torch.private import is_plain
from .._arrays.torch.tensors import is_unobserved


def project_active(linear: nn.Linear, h: Tensor) -> Tensor:
    """`linear(h)`. After `lay_out_for_decoding`, it reads only the rows whose input is not zero."""
    is_one_token = not h.is_cuda and not torch.is_grad_enabled() and is_unobserved([h]) and h.shape[:-1] == (1, 1)
    if not (is_one_token and is_plain(linear, nn.Linear) and linear.bias is None and is_unobserved([linear.weight])):
        return linear(h)
    if linear.weight.stride(0) != 1 or not h.dtype == linear.weight.dtype == torch.float32:
        return linear(h)
    active = (h := h.flatten()).nonzero().T
    if not active.numel():
        return h.new_zeros(1, 1, linear.weight.shape[0])
    return F.embedding_bag(active, linear.weight.T, per_sample_weights=h[active], mode="sum")[None]
