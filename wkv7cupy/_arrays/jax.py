"""JAX arrays. Each operation is a buffer callback, which runs on XLA's own buffers and stream."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from .. import _cpu, _launch, _operations, _plan
from .._checks import CPU, Description
from .._operations import Array, Results
from .._problem import Problem
from .._split import CHECKPOINT_TOKENS
from . import dlpack
from .kind import Kind

Arrays = dict[str, Array]


class Jax(Kind):
    """A tracer has no device and JAX checks placement itself, so all of a call's arrays count as on the first's."""

    name = "JAX"
    array_type = jax.Array
    widest_integer = "int32"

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

    def total(self, x: Array, dtype: str) -> Array:
        return x.sum(0).astype(dtype)

    def to_numpy(self, x: Array) -> np.ndarray:
        return np.asarray(x)

    def from_numpy(self, values: np.ndarray, like: Array) -> Array:
        return jnp.asarray(values.astype(np.int32))

    def saved_bytes(self, problem: Problem, like: Array) -> int:
        needed = _plan.saved_bytes(problem) if self.on_gpu else 0
        return max(needed, 1)  # JAX 0.11's compiler crashes on an empty residual of `shard_map`

    def execute(
        self, operation: str, problem: Problem, inputs: Arrays, integers: dict[str, int], results: Results
    ) -> Arrays:
        step = _Step(operation, problem, tuple(integers.items()), tuple(results.items()), self.on_gpu)
        return _vary(_compiled(step)(inputs), like=inputs)

    def wkv7(
        self,
        tokens: Sequence[Array],
        state: Array | None,
        decay: str,
        mask: Array | None,
        offsets: Array | None,
        reverse: bool,
        return_state: bool,
        kernel: str,
    ) -> tuple[Array, Array | None]:
        problem = self.check("forward", tokens, state, decay, mask, offsets, None, kernel, reverse)
        if offsets is not None:  # now, while those from the host can still be read
            offsets, _ = _operations.place_offsets(self, problem, offsets, tokens[0])
        arrays = jax.tree.map(_gathered, (tuple(tokens), state, mask, offsets))
        return _differentiable(self, problem, return_state, _vary(arrays, like=arrays))

    def states(self, tokens: Sequence[Array], state: Array | None, decay: str, mask: Array | None, every: int) -> Array:
        problem = self.check("states", tokens, state, decay, mask, every=every)
        return _operations.states(self, problem, *jax.lax.stop_gradient((tokens, state, mask)))

    def vjp(self, *arguments: Any, **options: Any) -> NoReturn:
        raise TypeError("r is a JAX array, but vjp is for arrays with no autodiff: use jax.grad or jax.vjp on wkv7")

    def advance(self, *arguments: Any, **options: Any) -> NoReturn:
        raise TypeError("r is a JAX array, but those are immutable and advance works in place: use the state of wkv7")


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
def _differentiable(kind: Jax, problem: Problem, return_state: bool, arrays: tuple) -> tuple[Array, Array | None]:
    return _operations.forward(kind, problem, *arrays, return_state=return_state, save=False)[:2]


def _forward(kind: Jax, problem: Problem, return_state: bool, arrays: tuple) -> tuple[tuple, tuple]:
    y, final, saved = _operations.forward(kind, problem, *arrays, return_state=return_state, save=True)
    return (y, final), (*arrays, saved)


def _backward(kind: Jax, problem: Problem, return_state: bool, kept: tuple, cotangents: tuple) -> tuple:
    gradients = _operations.backward(kind, problem, *kept, *cotangents)
    return ((gradients[:6], gradients.state, None, None),)


_differentiable.defvjp(_forward, _backward)


class _Step(NamedTuple):
    """All that is static about one callback."""

    operation: str
    problem: Problem
    integers: tuple[tuple[str, int], ...]
    results: tuple[tuple[str, tuple[tuple[int, ...], str]], ...]
    on_gpu: bool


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
    plans = {device: _plan.plan(step.operation, step.problem, _launch.properties(device)) for device in _gpus()}
    for device, plan in plans.items():
        _launch.load_at_first_use([launch.program for launch in plan.launches], device)
    return max(plan.workspace_bytes for plan in plans.values())


def _run(step: _Step, context: Any, outputs: tuple[Arrays, Any], inputs: Arrays) -> None:
    """XLA calls this, so it must not call JAX."""
    results, workspace = outputs
    buffers = inputs | results | {"workspace": workspace}
    if not dlpack.is_on_gpu(workspace):
        _cpu.run(step.operation, step.problem, {name: np.asarray(x) for name, x in buffers.items()})
        return
    if not step.on_gpu:
        raise ValueError("wkv7cupy was traced for the CPU but runs on a GPU: make that GPU JAX's default device")
    _, device = workspace.__dlpack_device__()
    plan = _plan.plan(step.operation, step.problem, _launch.properties(device))
    arguments = {name: dlpack.address(x) for name, x in buffers.items()} | dict(step.integers)
    _launch.enqueue(plan.launches, arguments, device, context.stream)


def _mapped(step: _Step, count: int, batched: Sequence[dict[str, bool]], inputs: Arrays) -> tuple[Arrays, Any]:
    """The rule for `vmap`: one call on a batch `count` times as large, where that exists."""
    mapped = {name: x for name, x in inputs.items() if batched[0][name]}
    all_mapped = {name: True for name, _ in step.results}
    if step.problem.packed:  # whose batch must stay 1
        return jax.lax.map(lambda element: _compiled(step)(inputs | element), mapped), all_mapped

    problem, integers = step.problem, dict(step.integers)
    stacked = {name: x if name in mapped else jnp.broadcast_to(x, (count, *x.shape)) for name, x in inputs.items()}
    shared = {}
    if integers.get("state_stride") == 0 and "state" not in mapped:
        shared["state"] = inputs["state"]
        del stacked["state"]
    elif integers.get("state_stride") == 0:
        _, *one = shape = _operations.state_shape(problem)
        stacked["state"] = jnp.broadcast_to(stacked["state"].reshape(count, 1, *one), (count, *shape))
        integers["state_stride"] = problem.heads * problem.size**2
    joined = step._replace(
        problem=problem._replace(batch=count * problem.batch, sequences=count * problem.sequences),
        integers=tuple(integers.items()),
        results=tuple((name, ((count * shape[0], *shape[1:]), dtype)) for name, (shape, dtype) in step.results),
    )
    arrays = {name: jax.lax.collapse(x, 0, 2) for name, x in stacked.items()} | shared
    out = _compiled(joined)(arrays) if not step.on_gpu or _saves_in_rows(problem) else _recomputing(joined, arrays)
    return {name: out[name].reshape(count, *shape) for name, (shape, _) in step.results}, all_mapped


def _saves_in_rows(problem: Problem) -> bool:
    """Whether joined calls save what each would have alone, end to end: only checkpoints, and a whole number each.

    Nothing else may be kept under `vmap`, where JAX is free to pick among the rows, as it does for a `cond`.
    """
    saves_for_each_token = _plan.saved_bytes(problem._replace(batch=1, length=1)) > 0
    return problem.length % CHECKPOINT_TOKENS == 0 and not saves_for_each_token


def _recomputing(step: _Step, inputs: Arrays) -> Arrays:
    """Run a step whose forward pass saves nothing, and whose backward pass therefore starts by repeating it."""
    results = dict(step.results)
    if "saved" in results:
        shape, dtype = results.pop("saved")
        unsaved = jnp.full(shape, 0xFF, dtype)  # NaN in every float format, in case it is read outside `vmap`
        return _compiled(step._replace(results=tuple(results.items())))(inputs) | {"saved": unsaved}
    if "saved" in inputs:
        saved = (Jax(on_gpu=True).saved_bytes(step.problem, None),), "uint8"
        forward = step._replace(operation="forward", results=(("y", results["dv"]), ("saved", saved)))
        given = {name: x for name, x in inputs.items() if name not in ("saved", "dy", "dfinal")}
        inputs = inputs | {"saved": _compiled(forward)(given)["saved"]}
    return _compiled(step)(inputs)
