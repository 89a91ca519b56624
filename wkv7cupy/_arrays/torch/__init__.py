"""Calls on PyTorch tensors: autocast, and the choice between a registered operator and the executor itself.

A call that nothing observes skips PyTorch's dispatcher, which costs the host more than all the rest.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.execute import execute
from ..._core.operator import Call, Operator, Role
from ..front_end import FrontEnd
from . import autograd, operators, private
from .tensors import Tensors, has_dtensor, is_unobserved, needs_gradient

_CASTABLE = (torch.float32, torch.bfloat16, torch.float16)


class Torch(FrontEnd, Tensors):
    autodiff = "torch.autograd"

    def adopt(self, operator: Operator, arrays: Sequence[Any]) -> Sequence[Any]:
        for place in operator.indices:
            if (x := arrays[place]) is not None and not isinstance(x, Tensor):
                spec = operator.inputs[place]
                arrays = (*arrays[:place], self.adopt_indices(spec.label or spec.name, x), *arrays[place + 1 :])
        return autocast(operator, arrays)

    def adopt_indices(self, name: str, x: Any) -> Any:
        if self.is_tracing():
            return torch.tensor(x, device="cpu")  # `as_tensor` would fix the values
        values = super().adopt_indices(name, x)
        return torch.from_numpy(values.astype(values.dtype.name)) if values.dtype.kind in "iu" else values

    def resize(self, x: Tensor, axis: int, length: int, repeat: bool = False) -> Tensor:
        old = x.shape[axis]
        resized = torch.nn.functional.pad(x, (0, 0) * (x.dim() - 1 - axis) + (0, length - old)).contiguous()
        if repeat:
            resized.narrow(axis, old, length - old).copy_(x.narrow(axis, old - 1, 1))
        return resized

    def call(self, call: Call) -> dict[str, Any]:
        operator, arrays = call.operator, call.arrays
        unobserved = is_unobserved(arrays)
        if not unobserved and has_dtensor(arrays):
            import wkv7cupy._arrays.torch.dtensor as dtensor

            return dtensor.on_each_rank(self.call, call)
        if operator.backward is not None:
            save = needs_gradient(operator, arrays) is not None
            if not unobserved:
                return autograd.observed(call.saving(save))
            return autograd.apply(call) if save else execute(self, call)
        if not operator.pools:
            with torch.no_grad():
                return execute(self, call) if unobserved else autograd.observed(call)
        if name := needs_gradient(operator, arrays):
            raise ValueError(f"{name} requires a gradient, but {operator.name} has none: use torch.no_grad()")
        if not unobserved:
            return operators.dispatch(call)
        results = execute(self, call)
        private.increment_versions([arrays[operator.pools[0]]])  # for autograd, if it kept the old contents
        return results


def autocast(operator: Operator, arrays: Sequence[Any]) -> Sequence[Any]:
    """Cast as for a matmul."""
    device = "cuda" if arrays[0].is_cuda else "cpu"
    if not torch.is_autocast_enabled(device):
        return arrays
    dtype, castable = torch.get_autocast_dtype(device), {Role.DATA: _CASTABLE, Role.PRECISE: _CASTABLE[1:]}
    return [
        x.to(dtype) if isinstance(x, Tensor) and x.dtype in castable.get(spec.role, ()) else x
        for spec, x in zip(operator.inputs, arrays)
    ]


KIND = Torch()
