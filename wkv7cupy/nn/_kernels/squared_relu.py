"""The channel mix's activation, h = max(x, 0)². Its derivative is 2 √h, so only h is kept."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._core.plan import ceil_div
from ..._cuda.program import Program, program
from . import light

_THREADS, _SPAN = 256, 8


def squared_relu(x: Tensor) -> Tensor:
    return _KERNEL(x) if light.applies(x) else plain(x)


def plain(x: Tensor) -> Tensor:
    active = x.relu()
    return active * active  # autocast would run `square` in float32


def _program(dtype: torch.dtype) -> Program:
    return program("model_squared_relu", _THREADS, ELEMENT=light.ELEMENTS[dtype], SPAN=_SPAN)


def _launch(x: Tensor, dh: Tensor | None) -> Tensor:
    out, blocks = x.new_empty(x.shape), ceil_div(x.numel(), _THREADS * _SPAN)
    light.run(_program(x.dtype), blocks, x=light.dense(x), dh=light.dense(dh), out=out, count=x.numel())
    return out


def _forward(x: Tensor) -> Tensor:
    return _launch(x, None)


def _backward(h: Tensor, dh: Tensor | None) -> Tensor:
    return torch.zeros_like(h) if dh is None else _launch(h, dh)


_KERNEL = light.Kernel(_forward, gives=["h"])
_KERNEL.differentiate(_backward, gives=["dx"])
light.ahead(lambda sizes: [_program(sizes.dtype)])
