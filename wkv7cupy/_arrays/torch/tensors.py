"""PyTorch tensors as memory: what an operation needs of them once autograd and tracing are behind it."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..._core.checks import CPU, FLOAT_TYPES, INTEGER_TYPES, META, Description
from ..._core.kind import EagerKind
from ..._core.operator import Operator
from ..dlpack import view_memory
from . import private

DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in ("bool", *INTEGER_TYPES, *FLOAT_TYPES)}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_ORDINARY = frozenset((Tensor, torch.nn.Parameter, type(None)))
_SPARE_BYTES = 16


class Tensors(EagerKind):
    name = "PyTorch"
    array_type = Tensor

    def is_tracing(self) -> bool:
        return torch.compiler.is_compiling()

    def describe(self, x: Tensor) -> Description:
        if x.is_cuda:
            device = x.get_device()
        elif x.is_cpu:
            device = CPU
        elif x.is_meta:
            device = META
        else:
            raise TypeError(f"a PyTorch tensor is on {x.device}, but must be on the CPU or a CUDA GPU")
        return x.shape, _NAMES.get(x.dtype) or str(x.dtype), device

    def dense(self, x: Tensor, dtype: str, alignment: int = 1) -> Tensor:
        if x.dtype is DTYPES[dtype] and x.is_contiguous() and _is_stored(x) and not x.data_ptr() % alignment:
            return x
        return torch.empty(x.shape, dtype=DTYPES[dtype], device=x.device).copy_(x)

    def why_unwritable(self, x: Tensor) -> str | None:
        return None if _is_stored(x) else "a negated view or a tensor of zeros with no memory"

    def total(self, x: Tensor, dtype: str) -> Tensor:
        return x.sum(0).to(DTYPES[dtype])

    def to_numpy(self, x: Tensor) -> np.ndarray:
        # `Tensor.numpy` refuses bfloat16, and forbids the storage ever to be resized, which is how FSDP frees it.
        x = (x if _is_stored(x) else self.dense(x, _NAMES[x.dtype])).cpu()
        return view_memory(x.data_ptr(), tuple(x.shape), x.stride(), np.dtype(_NAMES[x.dtype]), owner=x)

    def from_numpy(self, values: np.ndarray, like: Tensor) -> Tensor:
        return torch.from_numpy(values).to(like.device, non_blocking=True)

    def empty(self, shape: tuple[int, ...], dtype: str, like: Tensor) -> Tensor:
        return like.new_empty(size=shape, dtype=DTYPES[dtype])  # PyTorch parses a positional shape more slowly

    # These are on the path of every call.
    empty_like: Any = staticmethod(torch.empty_like)
    address: Any = staticmethod(Tensor.data_ptr)
    stream: Any = staticmethod(private.current_stream)

    def layouts(self, arrays: Sequence[Any]) -> Hashable:
        if not arrays[0].is_cuda and any(x is not None and x.is_meta for x in arrays):
            return None  # `get_device` does not tell it from the CPU
        return tuple(
            [
                x if x is None else (x.shape, x.is_contiguous() or x.stride(), x.dtype, x.get_device(), x.is_neg())
                for x in arrays
            ]
        )

    def saved_bytes(self, needed: int, device: int) -> int:
        # Never empty on a GPU, or torch.compile would need a second graph for lengths below the first checkpoint.
        return needed + _SPARE_BYTES if device > CPU else 0

    def strides(self, x: Tensor) -> tuple[int, ...]:
        return x.stride()


def is_unobserved(arrays: Sequence[Any]) -> bool:
    """Whether these are plain memory, with no compiler, tracer, mode or transform waiting to see an operator."""
    return (
        not torch.compiler.is_compiling()
        and _ORDINARY.issuperset(map(type, arrays))
        and not arrays[0].is_meta
        and not private.count_modes()
        and not private.is_jit_tracing()
        and not private.is_transformed()
    )


def has_dtensor(arrays: Sequence[Any]) -> bool:
    return any(hasattr(x, "device_mesh") for x in arrays)  # importing the class takes seconds


def refuse_transformed_dtensor() -> NoReturn:
    raise TypeError("an input is a DTensor, but wkv7cupy takes none under torch.func: use torch.autograd")


def needs_gradient(operator: Operator, arrays: Sequence[Tensor | None]) -> str | None:
    """Return the name of an input that does, if any."""
    # PyTorch would take an operator with no forward derivative for a constant.
    if private.is_in_forward_mode() and any(isinstance(x, Tensor) and _has_tangent(x) for x in arrays):
        refuse_forward_mode()
    if torch.is_grad_enabled():
        for place in operator.differentiable + operator.pools:
            if getattr(arrays[place], "requires_grad", False):
                return operator.inputs[place].label or operator.inputs[place].name
    return None


def refuse_forward_mode(*_: Any) -> NoReturn:
    raise NotImplementedError("wkv7cupy has no forward-mode derivative: use torch.autograd.grad or backward()")


def _has_tangent(x: Tensor) -> bool:
    return forward_ad.unpack_dual(x).tangent is not None


def _is_stored(x: Tensor) -> bool:
    """Whether its memory holds its values. PyTorch can negate a tensor, or make one of zeros, by a flag alone."""
    return not x.is_neg() and not private.is_zero_tensor(x)


TENSORS = Tensors()
