"""The public calls on PyTorch tensors: autocast, and the way to the registered operators.

The dispatcher costs more than a whole step of decoding. So a call goes straight to the operation when there is nothing
to differentiate and nothing that could tell the difference.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _checks, _operations
from . import torch_operators as operators
from .torch_tensors import Tensors

_CASTABLE = (torch.float32, torch.bfloat16, torch.float16)
_ORDINARY = frozenset((Tensor, torch.nn.Parameter, type(None)))


class Torch(Tensors):
    def is_tracing(self) -> bool:
        return torch.compiler.is_compiling()

    def adopt_indices(self, name: str, x: Any) -> Any:
        if x is None or isinstance(x, Tensor):
            return x
        return torch.as_tensor(x, device="cpu") if self.is_tracing() else _checks.host_integers(name, x)

    def wkv7(
        self,
        tokens: Sequence[Tensor],
        state: Tensor | None,
        decay: str,
        mask: Tensor | None,
        offsets: Any,
        reverse: bool,
        return_state: bool,
        kernel: str,
    ) -> tuple[Tensor, Tensor | None]:
        tokens = autocast("forward", tokens)
        problem = self.check("forward", tokens, state, decay, mask, offsets, None, kernel, reverse)
        inputs = (*tokens, state)
        save = needs_gradient(inputs)
        if not save and _is_unobserved(inputs):
            call = self, problem, tokens, state, mask, offsets
            return _operations.forward(*call, return_state=return_state, save=False)[:2]
        y, final, _ = operators.forward(*inputs, mask, _tensor(offsets), decay, kernel, reverse, return_state, save)
        return y, final if return_state else None

    def vjp(self, *arguments: Any, **options: Any) -> NoReturn:
        raise TypeError("r is a PyTorch tensor, but vjp is for arrays with no autodiff: use torch.autograd on wkv7")

    def advance(
        self,
        tokens: Sequence[Tensor],
        pool: Tensor,
        decay: str,
        mask: Tensor | None,
        offsets: Any,
        slots: Any,
        kernel: str,
    ) -> Tensor:
        tokens = autocast("advance", tokens)
        problem = self.check("advance", tokens, pool, decay, mask, offsets, slots, kernel)
        inputs = (*tokens, pool)
        if needs_gradient(inputs):
            name = next(name for name, x in zip((*"rwkvab", "state"), inputs) if x.requires_grad)
            raise ValueError(f"{name} requires a gradient, but advance has none: use torch.no_grad(), or call wkv7")
        if not _is_unobserved(inputs):
            return operators.advance(*inputs, decay, mask, _tensor(offsets), _tensor(slots), kernel)
        y = _operations.advance(self, problem, tokens, pool, mask, offsets, slots)
        torch._C._increment_version((pool,))  # so that autograd notices if it had kept the old contents
        return y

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


def _is_unobserved(inputs: Sequence[Any]) -> bool:
    """Whether these are plain memory, with no compiler, tracer, mode or transform waiting to see an operator."""
    return (
        not torch.compiler.is_compiling()
        and _ORDINARY.issuperset(map(type, inputs))
        and not inputs[0].is_meta
        and not torch._C._len_torch_dispatch_stack()
        and not torch._C._is_tracing()
        and not torch._C._are_functorch_transforms_active()
    )


def _tensor(indices: Any) -> Tensor | None:
    return indices if indices is None or isinstance(indices, Tensor) else torch.from_numpy(indices)


KIND = Torch()
