"""The public calls on PyTorch tensors: autocast, and the choice between a registered operator and its eager twin."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _checks
from . import torch_eager as eager
from . import torch_operators as operators
from .torch_tensors import Tensors

_CASTABLE = (torch.float32, torch.bfloat16, torch.float16)


class Torch(Tensors):
    """Each call validates before it reaches an operator, whose own complaints about a wrong type would be obscure."""

    def is_tracing(self) -> bool:
        return torch.compiler.is_compiling()

    def adopt_indices(self, name: str, x: Any) -> Any:
        if x is None or isinstance(x, Tensor):
            return x
        if self.is_tracing():
            return torch.tensor(x, device="cpu")  # `as_tensor` would fix the values
        values: Any = super().adopt_indices(name, x)
        return torch.from_numpy(values.astype(values.dtype.name)) if values.dtype.kind in "iu" else values

    def wkv7(
        self,
        tokens: Sequence[Tensor],
        state: Tensor | None,
        decay: str,
        mask: Tensor | None,
        offsets: Tensor | None,
        reverse: bool,
        return_state: bool,
        kernel: str,
    ) -> tuple[Tensor, Tensor | None]:
        tokens = autocast("forward", tokens)
        arrays, options = (*tokens, state, mask, offsets), (decay, kernel, reverse, return_state)
        if not eager.is_unobserved(arrays):
            self.check("forward", tokens, state, decay, mask, offsets, None, kernel, reverse)
            y, final, _ = operators.forward(*arrays, *options, needs_gradient(arrays[:7]))
            return y, final if return_state else None
        if needs_gradient(arrays[:7]):
            return operators.WKV7.apply(options, *arrays)
        out = eager.run(operators.run_forward, arrays, (*options, False))
        return out["y"], out.get("final")

    def vjp(self, *arguments: Any, **options: Any) -> NoReturn:
        raise TypeError("r is a PyTorch tensor, but vjp is for arrays with no autodiff: use torch.autograd on wkv7")

    def advance(
        self,
        tokens: Sequence[Tensor],
        pool: Tensor,
        decay: str,
        mask: Tensor | None,
        offsets: Tensor | None,
        slots: Tensor | None,
        kernel: str,
    ) -> Tensor:
        tokens = autocast("advance", tokens)
        arrays = (*tokens, pool, mask, offsets, slots)
        if eager.is_unobserved(arrays) and not needs_gradient(arrays[:7]):
            y = eager.run(operators.run_advance, arrays, (decay, kernel))["y"]
            torch._C._increment_version((pool,))  # so that autograd notices if it had kept the old contents
            return y
        self.check("advance", tokens, pool, decay, mask, offsets, slots, kernel)
        if needs_gradient(arrays[:7]):
            name = next(name for name, x in zip((*"rwkvab", "state"), (*tokens, pool)) if x.requires_grad)
            raise ValueError(f"{name} requires a gradient, but advance has none: use torch.no_grad(), or call wkv7")
        return operators.advance(*arrays, decay, kernel)

    def states(
        self, tokens: Sequence[Tensor], state: Tensor | None, decay: str, mask: Tensor | None, every: int
    ) -> Tensor:
        with torch.no_grad():
            tokens = autocast("states", tokens)
            self.check("states", tokens, state, decay, mask, every=every)
            return operators.states(*tokens, state, decay, mask, every)


def autocast(operation: str, tokens: Sequence[Tensor]) -> Sequence[Tensor]:
    """Cast as for a matmul, but keep a float32 `w`: in 16 bits, a decay close to 1 becomes 1."""
    device = "cuda" if tokens[0].is_cuda else "cpu"
    if not torch.is_autocast_enabled(device):
        return tokens
    dtype = torch.get_autocast_dtype(device)
    return [
        x.to(dtype) if isinstance(x, Tensor) and x.dtype in (_CASTABLE[1:] if name == "w" else _CASTABLE) else x
        for name, x in zip(_checks.TOKENS[operation], tokens)
    ]


def needs_gradient(inputs: Sequence[Tensor | None]) -> bool:
    # PyTorch would take an operator with no forward derivative for a constant.
    if forward_ad._current_level >= 0 and any(x is not None and _has_tangent(x) for x in inputs):
        raise NotImplementedError("wkv7 has no forward-mode derivative: use torch.autograd.grad or backward()")
    if torch.is_grad_enabled():
        for x in inputs:
            if x is not None and x.requires_grad:
                return True
    return False


def _has_tangent(x: Tensor) -> bool:
    return forward_ad.unpack_dual(x).tangent is not None


KIND = Torch()
