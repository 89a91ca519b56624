"""One front end for each kind of array. They know arrays and autodiff, and no operator by name."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._core.operator import Call, Operator
from .._core.values import type_name
from . import dlpack
from .front_end import FrontEnd
from .numpy import KIND as NUMPY


def call(operator: Operator, arrays: Sequence[Any], *options: Any) -> dict[str, Any]:
    """Return an operator's results by name. The front end decides whether to save for a backward pass."""
    kind = kind_of(operator.inputs[0].name, arrays[0])
    return kind.call(Call(operator, kind.adopt(operator, arrays), options))


def vjp(operator: Operator, arrays: Sequence[Any], *options: Any) -> tuple[dict[str, Any], Callable[..., dict]]:
    """Also return a function from the results' gradients, in order, to the inputs', by the inputs' names."""
    kind = kind_of(operator.inputs[0].name, arrays[0])
    return kind.vjp(Call(operator, kind.adopt(operator, arrays), options))


def kind_of(name: str, x: Any) -> FrontEnd:
    """Return the front end for `x`. Whoever holds a library's array has imported that library, so we need not."""
    # torch.compile traces this. It cannot safely trace `sys.modules`, and in 2.5 sees no methods on a computed tensor.
    if hasattr(x, "is_mkldnn"):
        import wkv7cupy._arrays.torch as torch_arrays

        return torch_arrays.KIND
    if isinstance(x, np.ndarray):
        return NUMPY
    if "jax" in sys.modules and isinstance(x, sys.modules["jax"].Array):
        import wkv7cupy._arrays.jax as jax_arrays

        return jax_arrays.kind_for(x)
    if not hasattr(x, "__dlpack__"):
        raise TypeError(
            f"{name} is a {type_name(x)}, but must be a NumPy, CuPy, PyTorch or JAX array, or have __dlpack__"
        )
    is_cupy = "cupy" in sys.modules and isinstance(x, sys.modules["cupy"].ndarray)
    if not is_cupy and not dlpack.is_on_gpu(x):
        return NUMPY
    import wkv7cupy._arrays.cupy as cupy_arrays

    return cupy_arrays.KIND
