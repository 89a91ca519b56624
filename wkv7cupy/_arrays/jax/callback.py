"""One device's part of a step: joins what `vmap` mapped, and runs the kernels from a callback."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from ..._core import checks, cuts, execute
from ..._core.cuts import Arrays
from ..._core.operator import Problem
from ..._core.plan import Plan
from ..._cuda import launch
from ..._cuda.arguments import Place
from .. import dlpack
from .step import KEPT, Step


def compute(step: Step, inputs: Arrays, emit: Callable[..., Any] = buffer_callback) -> Arrays:
    """One call for all the elements of all levels, or if they cannot be joined, a loop over the outermost."""
    if not step.levels:
        return _call_back(step, inputs, emit)
    problem, counts, shapes = step.pose(inputs), step.counts(inputs), step.results(inputs)
    mapped = frozenset().union(*step.levels)
    cut = cuts.joint(step.operator, problem, {*mapped, *shapes})
    if cut is None:
        inner, outer = step._replace(levels=step.levels[1:]), {name: inputs[name] for name in step.levels[0]}
        return jax.lax.map(lambda element: compute(inner, inputs | element, emit), outer)

    def on_one_axis(name: str) -> Any:
        x, levels = inputs[name], step.levels_of(name)
        x = jnp.expand_dims(x, [level for level in range(len(counts)) if level not in levels])
        return jax.lax.collapse(jnp.broadcast_to(x, counts + x.shape[len(counts) :]), 0, len(counts))

    call = functools.partial(_call_back, step._replace(levels=()), emit=emit)
    arrays = inputs | {name: on_one_axis(name) for name in mapped}
    results = cuts.join(jnp, call, arrays, mapped, math.prod(counts), cut, step.operator, step.specs(problem), problem)
    return {name: results[name].reshape(x.shape) for name, x in shapes.items()} if all(counts) else _zeros(shapes)


def _zeros(shapes: Arrays) -> Arrays:
    return {name: jnp.zeros(x.shape, x.dtype) for name, x in shapes.items()}


def _call_back(step: Step, inputs: Arrays, emit: Callable[..., Any]) -> Arrays:
    arrays, wanted = [inputs.get(spec.name) for spec in step.operator.inputs], step.results(inputs)
    problem, _, integers, results = execute.prepare(step.kind, step.call(arrays))
    saves, shapes, inputs = "saved" in results, dict(wanted), dict(inputs)
    grouped, whole = step.kept(problem), step._replace(rows=problem.batch).kept(problem)
    for name, shape in whole.items():
        if saves:
            shapes[name] = jax.ShapeDtypeStruct(shape, np.uint8)
        elif step.operator.forward and not all(grouped[name]):
            inputs[name] = jnp.zeros(shape, np.uint8)
        elif step.operator.forward:
            checks.check_saved(name, inputs[name].shape, grouped[name])
            inputs[name] = _as_whole(inputs[name], shape, problem, step.spacing(name))

    plans = {device: _load(step, problem, saves, whole, device) for device in (_gpus() if step.kind.on_gpu else ())}
    workspace = max((plan.workspace_bytes for plan in plans.values()), default=0)
    shapes["workspace"] = jax.ShapeDtypeStruct((workspace,), np.uint8)
    out = emit(functools.partial(_run, step, problem, integers, plans), shapes)(inputs)
    for name in whole.keys() & wanted.keys():
        out[name] = _in_groups(out[name], grouped[name], problem, step.spacing(name))
    return {name: out[name] for name in wanted}


def _in_groups(whole: Any, shape: tuple[int, ...], problem: Problem, spacing: int) -> Any:
    """From what the kernels kept for the whole batch, to each group's entries."""
    if whole.shape == shape:
        return whole
    groups, entries, *_ = shape
    starts = jnp.arange(groups) * (problem.batch // groups * problem.length) // spacing
    return whole[0].at[starts[:, None] + jnp.arange(entries)].get(mode="promise_in_bounds")


def _as_whole(grouped: Any, shape: tuple[int, ...], problem: Problem, spacing: int) -> Any:
    """The reverse. An entry that lies between two groups is never read."""
    if grouped.shape == shape:
        return grouped
    groups, entries, *_ = grouped.shape
    tokens, entry = problem.batch // groups * problem.length, jnp.arange(shape[1])
    group = ((entry + 1) * spacing - 1) // tokens
    return grouped.at[group, jnp.minimum(entry - group * tokens // spacing, entries - 1)].get()[None]


def _gpus() -> list[int]:
    return [device.local_hardware_id for device in jax.local_devices(backend="gpu")]


def _load(step: Step, problem: Problem, saves: bool, kept: dict[str, tuple[int, ...]], device: int) -> Plan:
    """Plan with a buffer for each kept array, and compile now, since inside XLA an error is hard to read."""

    def apart(place: Place) -> Place:
        if place.buffer != "saved":
            return place
        checks.check_saved(name := KEPT + place.field, (math.prod(kept[name]),), (place.size,))
        return place._replace(buffer=name, offset=0)

    plan = step.operator.plan(problem, launch.properties(device), saves)
    launch.load_at_first_use([each.program for each in plan.launches], device)
    return plan._replace(launches=tuple(each._replace(places=tuple(map(apart, each.places))) for each in plan.launches))


def _run(
    step: Step,
    problem: Problem,
    integers: dict[str, int],
    plans: dict[int, Plan],
    context: Any,
    results: Arrays,
    inputs: Arrays,
) -> None:
    """XLA calls this, so it must not call JAX."""
    buffers, workspace = inputs | results, results["workspace"]
    if not dlpack.is_on_gpu(workspace):
        execute.run_on_cpu(step.operator, problem, {name: np.asarray(x) for name, x in buffers.items()})
        return
    if not step.kind.on_gpu:
        raise ValueError("wkv7cupy was traced for the CPU but runs on a GPU: make that GPU JAX's default device")
    _, device = workspace.__dlpack_device__()
    arguments = {name: dlpack.address(x) for name, x in buffers.items()} | integers
    launch.enqueue(plans[device].launches, arguments, device, context.stream)
