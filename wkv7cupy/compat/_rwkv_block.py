"""RWKV-block's two operators, which write into their caller's tensors. Its `q`, `z` and `a` are our `r`, `a` and `b`.

The scratch tensor `s` holds what the forward pass saves. Where that does not fit, the backward pass recomputes it.
"""

import functools
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from .. import _operations
from .._arrays.torch_operators import run_backward, run_forward
from .._arrays.torch_tensors import TENSORS, Tensors
from .._problem import Problem


@functools.cache
def register_ops() -> None:
    """Define `torch.ops.state_wind_backstepping`, which RWKV-block then uses instead of building its own."""
    gradients = ("dw", "dq", "dk", "dv", "dz", "da")
    torch.library.custom_op("state_wind_backstepping::forward", _forward, mutates_args=("_state", "y", "s", "sa"))
    torch.library.custom_op("state_wind_backstepping::backward", _backward, mutates_args=gradients)


def _forward(
    _state: Tensor, w: Tensor, q: Tensor, k: Tensor, v: Tensor, z: Tensor, a: Tensor, y: Tensor, s: Tensor, sa: Tensor
) -> None:
    tokens = (q, w, k, v, z, a)
    problem = _check(tokens, _state, s, y=(y, v))
    saved = _saved_within(s, problem)
    kind = _Into({"y": y} if saved is None else {"y": y, "saved": saved})
    _, final, _ = run_forward(kind, *tokens, _state, None, None, "loglog", "auto", False, True, saved is not None)
    _state.copy_(cast(Tensor, final))


def _backward(
    _state: Tensor,
    w: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    z: Tensor,
    a: Tensor,
    dy: Tensor,
    s: Tensor,
    sa: Tensor,
    dw: Tensor,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    dz: Tensor,
    da: Tensor,
) -> None:
    tokens = (q, w, k, v, z, a)
    problem = _check(
        tokens, _state, s, dy=(dy, v), dw=(dw, w), dq=(dq, q), dk=(dk, k), dv=(dv, v), dz=(dz, z), da=(da, a)
    )
    kind = _Into({"dr": dq, "dw": dw, "dk": dk, "dv": dv, "da": dz, "db": da})
    run_backward(kind, *tokens, _state, None, None, "loglog", "auto", False, _saved_within(s, problem), dy, None)


def _check(tokens: Sequence[Tensor], state: Tensor, s: Tensor, **pairs: tuple[Tensor, Tensor]) -> Problem:
    """Each of `pairs` is a tensor and the input that it must resemble."""
    problem = TENSORS.check("forward", tokens, state, "loglog")
    if state.shape != (shape := _operations.state_shape(problem)):
        raise ValueError(f"_state has shape {tuple(state.shape)}, but must be [B, H, N, N] = {shape}")
    for name, x in (("_state", state), ("s", s)):
        if x.dtype != torch.float32 or x.device != tokens[0].device:
            raise TypeError(f"{name} is {x.dtype} on {x.device}, but must be torch.float32 on {tokens[0].device}")
    for name, (x, like) in pairs.items():
        if TENSORS.describe(x) != TENSORS.describe(like):
            raise ValueError(
                f"{name} is {x.dtype} {tuple(x.shape)} on {x.device}, "
                f"but must be {like.dtype} {tuple(like.shape)} on {like.device}"
            )
    return problem


def _saved_within(s: Tensor, problem: Problem) -> Tensor | None:
    count = TENSORS.saved_bytes(problem, s)
    return s.view(-1).view(torch.uint8)[:count] if s.is_contiguous() and 0 < count <= s.nbytes else None


class _Into(Tensors):
    """Puts results in the given tensors, with no copy where a kernel can write to those directly."""

    def __init__(self, targets: dict[str, Tensor]) -> None:
        self.targets = targets

    def execute(
        self,
        operation: str,
        problem: Problem,
        inputs: dict[str, Tensor],
        integers: dict[str, int],
        results: _operations.Results,
    ) -> dict[str, Tensor]:
        targets = {name: x for name, x in self.targets.items() if name in results}
        direct = {name: self.dense(x, results[name][1], _operations.TOKEN_ALIGNMENT) for name, x in targets.items()}
        others = {name: result for name, result in results.items() if name not in direct}
        out = super().execute(operation, problem, inputs | direct, integers, others)
        for name, x in targets.items():
            if direct[name] is not x:
                x.copy_(direct[name])
        return out | targets
