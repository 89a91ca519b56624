"""Initial values: those that RWKV-LM's constructors give each layer, and the paper's for a whole model.

They are found in float32, whatever the default dtype, and then copied to where each parameter lies. Nothing is
drawn on the meta device, where PyTorch would first spend seconds importing its compiler.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

_linspace = partial(torch.linspace, dtype=torch.float32, device="cpu")


def embedding(vocab_size: int, width: int) -> nn.Embedding:
    weight = torch.empty(vocab_size, width)
    return nn.Embedding(vocab_size, width, _weight=weight if weight.is_meta else None)


def time_mix(att: Any) -> None:
    (heads, size), width = att.r_k.shape, att.r_k.numel()
    early, late = 1 - att.layer / att.layers, att.layer / max(att.layers - 1, 1)
    for blend, power in zip((att.x_r, att.x_w, att.x_k, att.x_v, att.x_a, att.x_g), (0.2, 0.9, 0.7, 0.7, 0.9, 0.2)):
        _blend(blend, power * early)
    ramp, zigzag = _linspace(0, 1, width), _linspace(-1, 1, size).repeat(heads)
    zigzag = zigzag * zigzag.abs()
    _set(att.w0, 6 * ramp ** (1 + late**0.3) - 5.5 + 2.5 * zigzag)
    _set(att.a0, 0.4 * ramp - 0.39 + 0.3 * zigzag)
    _set(att.k_k, 0.76 - 0.1 * ramp)
    nn.init.constant_(att.k_a, 1.02)
    nn.init.constant_(att.r_k, -0.04)
    for down, up in (att.w1, att.w2), (att.a1, att.a2), (att.g1, att.g2):
        _low_rank(down, up)
    if hasattr(att, "v0"):
        value_residual(att)
    for linear, spread in (att.receptance, 0.5), (att.key, 0.05), (att.value, 0.5), (att.output, 0):
        _uniform(linear.weight, spread / width**0.5)
    att.ln_x.reset_parameters()


def value_residual(att: Any) -> None:
    _low_rank(att.v1, att.v2)
    _set(att.v0, _linspace(0.93, 0.53, att.v0.numel()))


def channel_mix(ffn: Any) -> None:
    _blend(ffn.x_k, (1 - ffn.layer / ffn.layers) ** 4)
    _uniform(ffn.key.weight, 0.5 / ffn.x_k.numel() ** 0.5)
    nn.init.zeros_(ffn.value.weight)


def whole_model(model: Any) -> None:
    """What differs from its layers' own."""
    _uniform(model.emb.weight, 1e-4)
    _orthogonal(model.head.weight, 0.5 * max(model.vocab_size / model.width, 1) ** 0.5)
    for layer, block in enumerate(model.blocks):
        nn.init.constant_(block.att.ln_x.weight, ((layer + 1) / model.layers) ** 0.7)
        _orthogonal(block.att.key.weight, 0.1)
        for linear in block.att.receptance, block.att.value, block.ffn.key:
            _orthogonal(linear.weight, 1)


def _blend(x: Tensor, power: float) -> None:
    _set(x, 1 - _linspace(0, 1, x.numel() + 1)[:-1] ** power)


def _low_rank(down: Tensor, up: Tensor) -> None:
    nn.init.zeros_(down)
    _orthogonal(up, 0.1 * max(up.shape[0] / up.shape[1], 1) ** 0.5)


def _uniform(x: Tensor, reach: float) -> None:
    if not x.is_meta:
        _set(x, _like(x).uniform_(-reach, reach))


def _orthogonal(x: Tensor, gain: float) -> None:
    if not x.is_meta:
        _set(x, nn.init.orthogonal_(_like(x), gain))


def _like(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=torch.float32, device=x.device)


@torch.no_grad()
def _set(x: Any, values: Tensor) -> None:
    values = values.view(x.shape)
    if hasattr(x, "device_mesh"):  # as under FSDP, where each rank takes its part of the first rank's values
        from torch.distributed.tensor import distribute_tensor

        values = distribute_tensor(values, x.device_mesh, x.placements)
    x.copy_(values)
