"""All that a graph of a model depends on. A graph reads the weights' values anew, but runs none of the Python."""

from __future__ import annotations

from collections.abc import Hashable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from .._arrays.torch import private
from .._arrays.torch.tensors import is_unobserved

_PLAIN_MODULES = (nn.Embedding, nn.GroupNorm, nn.Identity, nn.LayerNorm, nn.Linear, nn.ModuleList)
_PLAIN_VALUES = (bool, int, float, str, type(None), torch.dtype, torch.device)


class Snapshot:
    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        attributes = [vars(module) for module in modules]
        inner = [x for each in attributes for name, x in each.items() if "hook" not in name or "forward" in name]
        self._containers: list[Any] = [x.values() for x in (*attributes, *inner) if isinstance(x, dict)]
        self._containers += [x for x in inner if isinstance(x, list)]
        self._values = list(chain.from_iterable(self._containers))
        self._tensors = [x for x in self._values if isinstance(x, Tensor)]
        # A hook is Python, which must run at every step.
        is_hooked = private.has_global_hooks() or any(private.has_hooks(x) or "forward" in vars(x) for x in modules)
        self.may_capture = not is_hooked and is_unobserved(self._tensors)
        self._addresses = self._locate()
        # Code that is not ours may read anything, so a graph of that lasts only for its call.
        is_ours = all(type(x) in _PLAIN_MODULES or type(x).__module__.startswith(__package__) for x in modules)
        is_known = self.may_capture and is_ours and not any(map(_is_code, self._values))
        self.key: Hashable = (*map(_described, self._values), _precision()) if is_known else None

    def is_current(self) -> bool:
        """Quick enough to ask at every token."""
        try:
            is_same = list(chain.from_iterable(self._containers)) == self._values  # which tries identity first
        except (RuntimeError, ValueError):  # an array has been replaced
            return False
        return is_same and self._locate() == self._addresses and not private.has_global_hooks()

    def _locate(self) -> list[int]:
        return list(map(Tensor.data_ptr, self._tensors)) if self.may_capture else []


def _is_code(x: Any) -> bool:
    return callable(x) and not isinstance(x, nn.Module)


def _described(x: Any) -> Hashable:
    """It holds no module or tensor, so it keeps no memory from being freed."""
    if isinstance(x, Tensor):
        return x.data_ptr(), x.dtype, x.shape, x.stride()
    if isinstance(x, nn.Module):
        return type(x).forward
    return x if isinstance(x, _PLAIN_VALUES) else None


def _precision() -> Hashable:
    """Of matrix products. Newer versions may refuse to give `allow_tf32`."""
    matmul = torch.backends.cuda.matmul
    reductions = matmul.allow_bf16_reduced_precision_reduction, matmul.allow_fp16_reduced_precision_reduction
    return getattr(matmul, "fp32_precision", None) or matmul.allow_tf32, reductions
