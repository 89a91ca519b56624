"""JAX arrays. Each operation is a buffer callback, which runs on XLA's own buffers and stream."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from .._core import execute
from .._core.checks import CPU, Description
from .._core.operator import Operator, Problem, Role, shape_of
from .._core.plan import lay_out
from .._cuda import launch
from . import dlpack
from .front_end import FrontEnd

Array = Any
Arrays = dict[str, Array]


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

    def saved_bytes(self, needed: int, device: int) -> int:
        return max(super().saved_bytes(needed, device), 1)  # JAX 0.11 crashes on an empty residual of `shard_map`

    def call(self, operator: Operator, arrays: Sequence[Array], options: tuple) -> Arrays:
        if operator.pools:
            raise TypeError(
                f"{operator.inputs[0].name} is a JAX array, but those are immutable and {operator.name} works in "
                "place: use the call that returns its state"
            )
        # Now, while indices from the host can still be read.
        arrays = execute.place_indices(self, operator, execute.check(self, operator, arrays, options), arrays)
        if operator.backward is None:
            return self.run(operator, jax.lax.stop_gradient(arrays), options)
        arrays = jax.tree.map(_gathered, tuple(arrays))
        return _differentiable(self, operator, options, _vary(arrays, like=arrays))

    def run(self, operator: Operator, arrays: Sequence[Array], options: tuple) -> Arrays:
        problem, inputs, integers, results = execute.prepare(self, operator, arrays, options)
        step = _Step(operator, problem, tuple(integers.items()), tuple(results.items()), self.on_gpu)
        return execute.finish(self, operator, arrays, _vary(_compiled(step)(inputs), like=inputs))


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


def _gathered(x: Array) -> Array:
    """XLA gathers a callback's operands anyway. Where sharding is part of a type, their gradients need to know."""
    sharding = jax.typeof(x).sharding
    if not any(sharding.spec) or not hasattr(jax.sharding, "reshard"):  # JAX 0.6 neither has nor needs it
        return x
    return jax.sharding.reshard(x, jax.sharding.NamedSharding(sharding.mesh, jax.sharding.PartitionSpec()))


def _vary(tree: Any, like: Any) -> Any:
    """Inside `shard_map`, mark each array as varying over every mesh axis over which one of `like` does.

    JAX then sums the gradient of an input that was replicated, and accepts the results as those of its shard.
    """
    axes = frozenset().union(*map(_varying_axes, jax.tree.leaves(like)))
    return jax.tree.map(lambda x: _mark_varying(x, tuple(sorted(axes - _varying_axes(x)))), tree) if axes else tree


# Python 3.10 stops at JAX 0.6, which has older names for these two.


def _varying_axes(x: Array) -> frozenset[str]:
    aval = jax.typeof(x)
    return aval.manual_axis_type.varying if hasattr(aval, "manual_axis_type") else aval.vma


def _mark_varying(x: Array, axes: tuple[str, ...]) -> Array:
    lax: Any = jax.lax
    return lax.pcast(x, axes, to="varying") if hasattr(lax, "pcast") else lax.pvary(x, axes)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _differentiable(kind: Jax, operator: Operator, options: tuple, arrays: tuple) -> Arrays:
    return kind.run(operator, arrays, (*options, False))


def _forward(kind: Jax, operator: Operator, options: tuple, arrays: tuple) -> tuple[Arrays, tuple]:
    results = kind.run(operator, arrays, (*options, True))
    return results, (*arrays, results.pop("saved"))


def _backward(kind: Jax, operator: Any, options: tuple, kept: tuple, incoming: Arrays) -> tuple:
    given = (*kept, *(incoming.get(spec.name) for spec in operator.results[:-1]))
    gradients = kind.run(operator.backward, given, options[: len(operator.options)])
    return (tuple(gradients.get(f"d{spec.name}") for spec in operator.inputs),)


_differentiable.defvjp(_forward, _backward)


class _Step(NamedTuple):
    """All that is static about one callback."""

    operator: Operator
    problem: Problem
    integers: tuple[tuple[str, int], ...]
    results: tuple[tuple[str, tuple[tuple[int, ...], str]], ...]
    on_gpu: bool

    def plan(self, device: int) -> Any:
        return self.operator.plan(self.problem, launch.properties(device), "saved" in dict(self.results))


@functools.lru_cache(maxsize=1024)  # with a new callback each time, every eager call would recompile
def _compiled(step: _Step) -> Callable[[Arrays], Arrays]:
    shapes = {name: jax.ShapeDtypeStruct(shape, np.dtype(dtype)) for name, (shape, dtype) in step.results}
    workspace = jax.ShapeDtypeStruct((_prepare_gpus(step) if step.on_gpu else 0,), np.uint8)
    callback = buffer_callback(functools.partial(_run, step), (shapes, workspace))
    call = jax.custom_batching.custom_vmap(lambda inputs: callback(inputs)[0])
    call.def_vmap(functools.partial(_mapped, step))
    return jax.jit(call)


def _gpus() -> list[int]:
    return [device.local_hardware_id for device in jax.local_devices(backend="gpu")]


def _prepare_gpus(step: _Step) -> int:
    """Return the most workspace that a local GPU needs, and compile now, since inside XLA an error is hard to read."""
    plans = {device: step.plan(device) for device in _gpus()}
    for device, plan in plans.items():
        launch.load_at_first_use([each.program for each in plan.launches], device)
    return max(plan.workspace_bytes for plan in plans.values())


def _run(step: _Step, context: Any, outputs: tuple[Arrays, Any], inputs: Arrays) -> None:
    """XLA calls this, so it must not call JAX."""
    results, workspace = outputs
    buffers = inputs | results | {"workspace": workspace}
    if not dlpack.is_on_gpu(workspace):
        execute.run_on_cpu(step.operator, step.problem, {name: np.asarray(x) for name, x in buffers.items()})
        return
    if not step.on_gpu:
        raise ValueError("wkv7cupy was traced for the CPU but runs on a GPU: make that GPU JAX's default device")
    _, device = workspace.__dlpack_device__()
    plan = step.plan(device)
    arguments = {name: dlpack.address(x) for name, x in buffers.items()} | dict(step.integers)
    launch.enqueue(plan.launches, arguments, device, context.stream)


def _mapped(step: _Step, count: int, batched: Sequence[dict[str, bool]], inputs: Arrays) -> tuple[Arrays, Any]:
    """The rule for `vmap`: one call on a batch `count` times as large, where that exists."""
    mapped = {name: x for name, x in inputs.items() if batched[0][name]}
    all_mapped = {name: True for name, _ in step.results}
    # A backward pass that cannot be joined needs what each element would have saved alone.
    operator, saves = step.operator, "saved" in all_mapped
    apart = {spec.name for spec in (*operator.inputs, *operator.results) if not _has_rows(spec)}
    if step.problem.packed or apart & {*mapped, *all_mapped} or (saves and apart & inputs.keys()):
        return jax.lax.map(lambda element: _compiled(step)(inputs | element), mapped), all_mapped

    problem, integers = step.problem, dict(step.integers)
    shared = {name: x for name, x in inputs.items() if name in apart}
    stacked = {name: x if name in mapped else jnp.broadcast_to(x, (count, *x.shape)) for name, x in inputs.items()}
    for spec in operator.inputs:
        if spec.role is Role.STATE and integers.get(f"{spec.name}_stride") == 0:
            _, *one = shape = shape_of(spec, problem)
            if spec.name in mapped:
                stacked[spec.name] = jnp.broadcast_to(stacked[spec.name].reshape(count, 1, *one), (count, *shape))
                integers[f"{spec.name}_stride"] = math.prod(one)
            else:
                shared[spec.name] = inputs[spec.name]
    joined = step._replace(
        problem=problem._replace(batch=count * problem.batch, sequences=count * problem.sequences),
        integers=tuple(integers.items()),
        results=tuple((name, ((count * shape[0], *shape[1:]), dtype)) for name, (shape, dtype) in step.results),
    )
    arrays = {name: jax.lax.collapse(x, 0, 2) for name, x in stacked.items() if name not in shared} | shared
    in_rows = not step.on_gpu or _saves_in_rows(operator.forward or operator, problem)
    out = _compiled(joined)(arrays) if in_rows else _recomputing(joined, arrays)
    return {name: out[name].reshape(count, *shape) for name, (shape, _) in step.results}, all_mapped


def _has_rows(spec: Any) -> bool:
    return spec.axes[:1] in (("batch",), ("sequences",))


def _saves_in_rows(operator: Operator, problem: Problem) -> bool:
    """Whether joined calls save what each would have alone, end to end: one array, in exact proportion to the batch.

    Nothing else may be kept under `vmap`, where JAX is free to pick among the rows, as it does for a `cond`.
    """
    many = problem._replace(batch=1024 * problem.batch, sequences=1024 * problem.sequences)
    alone, joined = (lay_out("saved", operator.kept(each))[1] for each in (problem, many))
    return len(operator.kept(problem)) <= 1 and joined == 1024 * alone


def _recomputing(step: _Step, inputs: Arrays) -> Arrays:
    """Run a step whose forward pass saves nothing, and whose backward pass therefore starts by repeating it."""
    results = dict(step.results)
    if "saved" in results:
        shape, dtype = results.pop("saved")
        unsaved = jnp.full(shape, 0xFF, dtype)  # NaN in every float format, in case it is read outside `vmap`
        return _compiled(step._replace(results=tuple(results.items())))(inputs) | {"saved": unsaved}
    if "saved" in inputs and (forward := step.operator.forward):
        given = {spec.name: inputs[spec.name] for spec in forward.inputs if spec.name in inputs}
        arrays = [given.get(spec.name) for spec in forward.inputs]
        options = (*forward.options, *(flag == "save" for flag in forward.flags))
        shapes = execute.result_shapes(_KINDS[True], forward, step.problem, arrays, options)
        repeated = step._replace(operator=forward, results=tuple(shapes.items()))
        inputs = inputs | {"saved": _compiled(repeated)(given)["saved"]}
    return _compiled(step)(inputs)
