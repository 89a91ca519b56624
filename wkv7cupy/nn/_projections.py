"""The time mix's input projections in training, as one node for autograd.

A node for each product, view and cast would take the host longer than a small model takes the GPU.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._arrays.torch import private
from .._arrays.torch.tensors import is_unobserved
from ._kernels import light

_aten = torch.ops.aten
_TANH, _SIGMOID = (Tensor.tanh_, _aten.tanh_backward.default), (Tensor.sigmoid_, _aten.sigmoid_backward.default)
# In the order of their matrices: which of xr, xw, xk, xv, xa and xg each takes, and what lies between a rank's halves.
_LINEAR = {"r": 0, "k": 2, "v": 3}
_LOW_RANK = {"w": (1, _TANH), "rate": (4, None), "g": (5, _SIGMOID), "v_gate": (3, None)}


def together(att: Any, mixed: Sequence[Tensor]) -> dict[str, Tensor] | None:
    """Return each projection as `[B, T, H, N]`, or None if the layer must find them one by one."""
    x, linear = mixed[0], (att.receptance, att.key, att.value)
    if not (x.is_cuda and torch.is_grad_enabled() and is_unobserved([x])):
        return None
    if not all(private.is_plain(each, nn.Linear) and each.bias is None for each in linear):
        return None
    matrices = [*(each.weight for each in linear), att.w1, att.w2, att.a1, att.a2, att.g1, att.g2]
    matrices += () if att.is_first else (att.v1, att.v2)
    # Many short calls must share autocast's own copies of the matrices, or theirs would fill memory.
    may_cast = torch.is_autocast_enabled("cuda") and x.shape[0] * x.shape[1] >= x.shape[2]
    if not light.applies(x, matrices) or not (may_cast or all(each.dtype == x.dtype for each in matrices)):
        return None
    return dict(zip((*_LINEAR, *_LOW_RANK), _Projections.apply(att.r_k.shape, *mixed, *matrices)))


class _Projections(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: torch.Size, *given: Tensor) -> tuple[Tensor, ...]:
        mixed, matrices = given[:6], given[6:]
        ctx.shape, ctx.dtypes = mixed[0].shape, [each.dtype for each in matrices]
        x, W = [each.flatten(0, 1) for each in mixed], _cast(matrices, [mixed[0].dtype] * len(matrices))
        results, inner = [x[blend] @ matrix.T for blend, matrix in zip(_LINEAR.values(), W)], []
        for (blend, activation), down, up in zip(_LOW_RANK.values(), W[3::2], W[4::2]):
            inner.append(activation[0](x[blend] @ down) if activation else x[blend] @ down)
            results.append(inner[-1] @ up)
        # An input is needed only for the gradient of a matrix that it meets.
        met = [*_LINEAR.values(), *(each for blend, _ in _LOW_RANK.values() for each in (blend, None))]
        needed = {blend for blend, needs in zip(met, ctx.needs_input_grad[7:]) if needs}
        ctx.save_for_backward(*[each if blend in needed else None for blend, each in enumerate(mixed)], *W, *inner)
        return tuple(each.view(*ctx.shape[:2], *heads) for each in results)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *incoming: Tensor) -> tuple:
        saved, needs, count = ctx.saved_tensors, ctx.needs_input_grad[7:], len(ctx.dtypes)
        x: list[Any] = [each if each is None else each.flatten(0, 1) for each in saved[:6]]
        W, inner, dy = saved[6 : 6 + count], saved[6 + count :], [each.reshape(-1, ctx.shape[2]) for each in incoming]
        dx: dict[int, Tensor] = {}
        dW: list[Any] = []
        with torch.autocast("cuda", enabled=False):
            for blend, matrix, gradient, needed in zip(_LINEAR.values(), W, dy, needs):
                dx[blend] = gradient @ matrix
                dW.append(gradient.T @ x[blend] if needed else None)
            ranks = zip(_LOW_RANK.values(), W[3::2], W[4::2], inner, dy[3:], needs[3::2], needs[4::2])
            for (blend, activation), down, up, between, gradient, needs_down, needs_up in ranks:
                dinner = activation[1](gradient @ up.T, between) if activation else gradient @ up.T
                dx[blend] = dx[blend].addmm_(dinner, down.T) if blend in dx else dinner @ down.T
                dW += [x[blend].T @ dinner if needs_down else None, between.T @ gradient if needs_up else None]
        return None, *[dx[blend].view(ctx.shape) for blend in range(6)], *_cast(dW, ctx.dtypes)


def _cast(tensors: Sequence[Any], dtypes: Sequence[torch.dtype]) -> list[Any]:
    """In one launch."""
    cast = list(tensors)
    places = [place for place, x in enumerate(tensors) if x is not None and x.dtype != dtypes[place]]
    if places and not any(private.is_legacy_batched(tensors[place]) for place in places):  # autograd casts those itself
        for place in places:
            cast[place] = torch.empty_like(tensors[place], dtype=dtypes[place])
        private.copy_each([cast[place] for place in places], [tensors[place] for place in places])
    return cast
