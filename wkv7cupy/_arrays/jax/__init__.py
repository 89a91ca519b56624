"""JAX arrays: their checks and their autodiff.

A pass is a `Step`. `primitive` shows it to `jit` and `vmap`, `partition` divides it among devices, and `callback` runs
a device's part on XLA's own buffers and stream.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._core import execute
from ..._core.checks import CPU, Description
from ..._core.cuts import Arrays
from ..._core.operator import Call
from ..front_end import FrontEnd
from . import primitive
from .mesh import may_divide, mesh_of, on_explicit_mesh, vary
from .step import Step

Array = Any


class Jax(FrontEnd):
    """A tracer has no device and JAX checks placement itself, so all of a call's arrays count as on the first's."""

    name = "JAX"
    array_type = jax.Array
    widest_integer = "int32"
    autodiff = "jax.grad or jax.vjp"

    def __init__(self, on_gpu: bool) -> None:
        self.on_gpu = on_gpu

    def describe(self, x: Array) -> Description:
        return x.shape, x.dtype.name, 0 if self.on_gpu else CPU

    def describe_indices(self, x: Array) -> Description:
        on_host = not isinstance(x, jax.Array) or (self.is_concrete(x) and _platform(x) == "cpu")
        return (x.shape, x.dtype.name, CPU) if on_host else self.describe(x)

    def is_concrete(self, x: Array) -> bool:
        return not isinstance(x, jax.core.Tracer)

    def dense(self, x: Array, dtype: str, alignment: int = 1) -> Array:
        return x.astype(dtype)  # XLA lays out and aligns a callback's operands

    def resize(self, x: Array, axis: int, length: int, repeat: bool = False) -> Array:
        if length <= x.shape[axis]:
            return jax.lax.slice_in_dim(x, 0, length, axis=axis)
        widths = [(0, length - old if each == axis else 0) for each, old in enumerate(x.shape)]
        return jnp.pad(x, widths, "edge" if repeat else "constant")

    def total(self, x: Array, dtype: str) -> Array:
        return x.sum(0).astype(dtype)

    def to_numpy(self, x: Array) -> np.ndarray:
        return np.asarray(x)

    def from_numpy(self, values: np.ndarray, like: Array) -> Array:
        return jnp.asarray(values.astype(np.int32))

    def call(self, call: Call) -> Arrays:
        operator = call.operator
        if operator.pools:
            raise TypeError(
                f"{operator.inputs[0].name} is a JAX array, but those are immutable and {operator.name} works in "
                "place: use the call that returns its state"
            )
        problem = execute.problem_of(self, call)
        arrays = tuple(execute.place_indices(self, operator, problem, call.arrays))  # while the host's can be read
        mesh = mesh_of(arrays)
        # Kept arrays can be cut between rows only if each row has its own entries, which may take a copy.
        step = Step(self, operator, call.options, rows=1 if may_divide(mesh) else problem.batch)
        function = _differentiable if operator.backward else _run
        arrays = vary(arrays, like=arrays) if operator.backward else jax.lax.stop_gradient(arrays)
        if jax.sharding.AxisType.Explicit in mesh.axis_types:
            return on_explicit_mesh(mesh, function, step, arrays)
        return function(step, arrays)


_KINDS = Jax(on_gpu=False), Jax(on_gpu=True)


def kind_for(x: Array) -> Jax:
    platform = _platform(x)
    if platform not in ("cpu", "gpu"):
        raise TypeError(f"the JAX arrays are on a {platform}, but must be on the CPU or a CUDA GPU")
    return _KINDS[platform == "gpu"]


def _platform(x: Array) -> str:
    if not isinstance(x, jax.core.Tracer):
        return next(iter(x.devices())).platform
    default = jax.default_device.value or jax.default_backend()
    return default if isinstance(default, str) else default.platform


def _run(step: Step, arrays: Sequence[Array], kept: Mapping[str, Array] = {}) -> Arrays:
    call = step.call(arrays)
    inputs = execute.prepare(step.kind, call).inputs | dict(kept)
    results = vary(primitive.compiled(step)(inputs), like=inputs)
    return results | execute.finish(step.kind, call, results)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(step: Step, arrays: tuple) -> Arrays:
    return _run(step, arrays)


def _forward(step: Step, arrays: tuple) -> tuple[Arrays, tuple]:
    kept = _run(step._replace(save=True), arrays)
    results = {spec.name: kept.pop(spec.name) for spec in step.operator.results if spec.name in kept}
    return results, (arrays, kept)


def _backward(step: Step, residuals: tuple, incoming: Arrays) -> tuple:
    (arrays, kept), forward = residuals, step.operator
    call = step.call(arrays).backward(None, [incoming.get(spec.name) for spec in forward.outputs])
    gradients = _run(step._replace(operator=call.operator, options=call.options), call.arrays, kept)
    return (tuple(gradients.get(f"d{spec.name}") for spec in forward.inputs),)


_differentiable.defvjp(_forward, _backward)
