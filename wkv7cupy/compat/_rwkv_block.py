"""RWKV-block's two operators, which write into their caller's tensors. Its `q`, `z` and `a` are our `r`, `a` and `b`.

The scratch tensor `s` holds what the forward pass saves. Where that does not fit, the backward pass recomputes it.
"""

import functools

import torch
from torch import Tensor

from .._arrays.torch.operators import run
from .._arrays.torch.tensors import TENSORS
from .._core.execute import ALIGNMENT, problem_of, result_shapes
from .._core.operator import Call, shape_of
from .._operators.wkv7 import FORWARD
from .._operators.wkv7.problem import STATE

_OPTIONS = "loglog", "auto", False, True  # decay, kernel, reverse and return_state


@functools.cache
def register_ops() -> None:
    """Define `torch.ops.state_wind_backstepping`, which RWKV-block then uses instead of building its own."""
    gradients = ("dw", "dq", "dk", "dv", "dz", "da")
    torch.library.custom_op("state_wind_backstepping::forward", _forward, mutates_args=("_state", "y", "s", "sa"))
    torch.library.custom_op("state_wind_backstepping::backward", _backward, mutates_args=gradients)


def _forward(
    _state: Tensor, w: Tensor, q: Tensor, k: Tensor, v: Tensor, z: Tensor, a: Tensor, y: Tensor, s: Tensor, sa: Tensor
) -> None:
    call = Call(FORWARD, (q, w, k, v, z, a, _state, None, None), _OPTIONS)
    saved = _check(call, _state, s, y=(y, v))
    targets = {"y": y} if saved is None else {"y": y, "saved": saved}
    _state.copy_(_run_into(targets, call.saving(saved is not None))["final"])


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
    call = Call(FORWARD, (q, w, k, v, z, a, _state, None, None), _OPTIONS)
    saved = _check(call, _state, s, dy=(dy, v), dw=(dw, w), dq=(dq, q), dk=(dk, k), dv=(dv, v), dz=(dz, z), da=(da, a))
    targets = {"dr": dq, "dw": dw, "dk": dk, "dv": dv, "da": dz, "db": da}
    _run_into(targets, call.backward(saved, (dy, None)))


def _check(call: Call, state: Tensor, s: Tensor, **pairs: tuple[Tensor, Tensor]) -> Tensor | None:
    """Return the part of `s` for what is saved, if that fits. A pair is a tensor and the input that it resembles."""
    problem, device = problem_of(TENSORS, call), call.arrays[0].device
    if state.shape != (shape := shape_of(STATE, problem)):
        raise ValueError(f"_state has shape {tuple(state.shape)}, but must be [B, H, N, N] = {shape}")
    for name, x in (("_state", state), ("s", s)):
        if x.dtype != torch.float32 or x.device != device:
            raise TypeError(f"{name} is {x.dtype} on {x.device}, but must be torch.float32 on {device}")
    for name, (x, like) in pairs.items():
        if TENSORS.describe(x) != TENSORS.describe(like):
            raise ValueError(
                f"{name} is {x.dtype} {tuple(x.shape)} on {x.device}, "
                f"but must be {like.dtype} {tuple(like.shape)} on {like.device}"
            )
    (count,), _ = result_shapes(TENSORS, call.saving(), problem)["saved"]
    return s.view(-1).view(torch.uint8)[:count] if s.is_contiguous() and 0 < count <= s.nbytes else None


def _run_into(targets: dict[str, Tensor], call: Call) -> dict:
    """Put results in the given tensors, with no copy where a kernel can write to those directly."""
    direct = {name: TENSORS.dense(x, TENSORS.describe(x)[1], ALIGNMENT) for name, x in targets.items()}
    results = run(call, direct)
    for name, x in targets.items():
        if direct[name] is not x:
            x.copy_(direct[name])
    return results
