"""The channel mix's activation, h = max(x, 0)². Its derivative is 2 √h, so only h is kept."""

from __future__ import annotations

import functools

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


def grid(dtype: torch.dtype, count: int) -> tuple[Program, int]:
    return _program(dtype), ceil_div(count, _THREADS * _SPAN)


@functools.cache
def _program(dtype: torch.dtype) -> Program:
    return program("model_squared_relu", _THREADS, ELEMENT=light.ELEMENTS[dtype], SPAN=_SPAN)


def _launch(x: Tensor, dh: Tensor | None) -> Tensor:
    out = light.like(x)
    light.run(*grid(x.dtype, x.numel()), x=light.dense(x), dh=light.dense(dh), out=out, count=x.numel())
    return out


def _forward(x: Tensor) -> Tensor:
    return _launch(x, None)


def _backward(h: Tensor, dh: Tensor | None) -> Tensor:
    return torch.zeros_like(h) if dh is None else _launch(h, dh)


_KERNEL = light.Kernel(_forward, gives=["h"])
_KERNEL.differentiate(_backward, gives=["dx"])
light.ahead(lambda sizes: [_program(sizes.dtype)])
