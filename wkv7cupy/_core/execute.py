"""The one executor: checks a call, puts its inputs in the kernels' form, allocates its results, and runs it.

Checks and plans depend only on how the arguments are laid out. So a call laid out as an earlier one was repeats that
one's launches at its own addresses. Otherwise the host would take longer over a step of decoding than the GPU does.
On the CPU it repeats that one's views of memory.
"""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._cuda import launch
from .._cuda.arguments import Bound
from . import checks, indices, values, views
from .checks import CPU
from .kind import EagerKind, Kind
from .operator import INDICES, Array, Call, Operator, Problem, Role, shape_of
from .plan import lay_out

Shapes = dict[str, tuple[tuple[int, ...], str]]  # each result's shape and dtype, by name

ALIGNMENT = 16
_MOST_RECORDS = 4096


class Task(NamedTuple):
    """A call in the kernels' terms."""

    problem: Problem
    inputs: dict[str, Any]
    integers: dict[str, int]  # that say how to read those
    results: Shapes


class _OnCpu(NamedTuple):
    operator: Operator
    problem: Problem
    layouts: dict[str, views.Layout]

    def run(self, addresses: Mapping[str, int], has_indices: bool) -> None:
        buffers = views.at(addresses, self.layouts)
        if has_indices:
            names = [self.operator.inputs[place].name for place in self.operator.indices]
            found = {name: buffers[name] for name in names if name in buffers}
            indices.check(found, self.problem, len(buffers.get("pool", ())))
        run_on_cpu(self.operator, self.problem, buffers)


class _Record(NamedTuple):
    inputs: tuple[tuple[str, int, int], ...]  # each one's name, its place in the call, and its alignment
    allocations: tuple[tuple[str, tuple[int, ...] | None, str], ...]  # with no shape, like the first input
    launches: Sequence[Bound]
    device: int
    has_indices: bool
    on_cpu: _OnCpu | None


_records: dict[Any, _Record] = {}


def execute(kind: EagerKind, call: Call, into: Mapping[str, Any] = {}) -> dict[str, Any]:
    """Return the results by name. `into` has arrays, in the kernels' form, to use for some."""
    operator, arrays, options, save = call
    layouts = None if into else kind.layouts(arrays)
    key = operator, options, save, layouts
    try:
        record = _records.get(key)
    except TypeError:
        record = None  # an option that cannot be hashed, which the check will name
    if record and (out := _replay(kind, record, arrays)):
        return out

    task, first = prepare(kind, call), arrays[0]
    _, _, device = kind.describe(first)
    plan = None if device == CPU else operator.plan(task.problem, launch.properties(device), "saved" in task.results)
    shapes = task.results | ({"workspace": ((plan.workspace_bytes,), "uint8")} if plan and plan.workspace_bytes else {})
    out = {
        name: into[name] if name in into else kind.empty(shape, dtype, first) for name, (shape, dtype) in shapes.items()
    }
    buffers = task.inputs | out
    if plan is None:
        run_on_cpu(operator, task.problem, viewed := {name: kind.to_numpy(x) for name, x in buffers.items()})
    else:
        # Everything is allocated by now, so running out of memory cannot leave a pool half updated.
        addresses = {name: kind.address(x) for name, x in buffers.items()}
        kind.launch(plan.launches, addresses | task.integers, device, task.inputs.values(), out)
    results = finish(kind, call, out)
    given = [(spec, place) for place, spec in enumerate(operator.inputs) if arrays[place] is not None]
    as_given = all(task.inputs[spec.name] is arrays[place] for spec, place in given)
    if layouts and as_given and all(results[name] is out[name] for name in results):
        if len(_records) >= _MOST_RECORDS:
            _records.clear()
        like_first = kind.describe(first)[:2]
        _records[key] = _Record(
            tuple((spec.name, place, _alignment(spec)) for spec, place in given),
            tuple((name, None if made == like_first else made[0], made[1]) for name, made in shapes.items()),
            [each.bind(task.integers, buffers) for each in plan.launches] if plan else (),
            device,
            any(arrays[place] is not None for place in operator.indices),
            None if plan else _OnCpu(operator, task.problem, {name: views.layout(x) for name, x in viewed.items()}),
        )
    return results


def _replay(kind: EagerKind, record: _Record, arrays: Sequence[Any]) -> dict[str, Any] | None:
    # A mask needs no check here: only a bool one is taken as it is, and so recorded.
    if record.has_indices and is_checking():
        return None
    addresses, address, out, first = {}, kind.address, {}, arrays[0]
    for name, place, alignment in record.inputs:
        addresses[name] = at = address(arrays[place])
        if at % alignment or not (at or 0 in arrays[place].shape):
            return None
    for name, shape, dtype in record.allocations:
        out[name] = x = kind.empty_like(first) if shape is None else kind.empty(shape, dtype, first)
        addresses[name] = address(x)
    if record.on_cpu:
        record.on_cpu.run(addresses, record.has_indices)
    else:
        kind.launch(record.launches, addresses, record.device, arrays, out)
        out.pop("workspace", None)
    return out


def is_checking() -> bool:
    return os.environ.get("WKV7CUPY_CHECK") == "1"


def check(kind: Kind, operator: Operator, arrays: Sequence[Any], options: tuple) -> Problem:
    """Validate arguments without reading any array's values."""
    described = tuple(_describe(kind, spec, x) for spec, x in zip(operator.inputs, arrays))
    return (checks.check if kind.is_tracing() else checks.cached_check)(operator, described, options)


def problem_of(kind: Kind, call: Call) -> Problem:
    return check(kind, call.operator, call.arrays, call.options)


def _describe(kind: Kind, spec: Array, x: Any) -> checks.Description | None:
    name = spec.label or spec.name
    if x is None and spec.optional:
        return None
    if x is None and spec.role is Role.POOL:
        raise TypeError(f"{name} is None, but must be a pool to update in place")
    if spec.role in INDICES:
        return kind.describe_indices(x)
    if not isinstance(x, kind.array_type):
        raise TypeError(
            f"{name} is a {values.type_name(x)}, but must be a {kind.name} array like the first input: "
            "a call takes one kind of array"
        )
    return kind.describe(x)


def result_shapes(kind: Kind, call: Call, problem: Problem) -> Shapes:
    shapes: Shapes = {}
    for spec in call.present(problem):
        if spec.role is Role.SAVED:
            shapes[spec.name] = _saved_shape(kind, call.operator, problem, call.arrays[0]), "uint8"
        else:
            shapes[spec.name] = shape_of(spec, problem), getattr(problem, spec.dtype)
    return shapes


def _saved_shape(kind: Kind, forward: Operator, problem: Problem, first: Any) -> tuple[int]:
    _, needed = lay_out("saved", forward.kept(problem))
    return (kind.saved_bytes(needed, kind.describe(first)[2]),)


def prepare(kind: Any, call: Call) -> Task:
    operator, arrays, problem = call.operator, call.arrays, problem_of(kind, call)
    if (forward := operator.forward) and (saved := arrays[len(forward.inputs)]) is not None:
        checks.check_saved("saved", saved.shape, _saved_shape(kind, forward, problem, arrays[0]))
    integers = {}
    for place in operator.pools:
        pool, name = arrays[place], operator.inputs[place].label
        if reason := kind.why_unwritable(pool):
            raise ValueError(f"{name} is {reason}, but is updated in place")
        stride, transposed = indices.check_pool_strides(name, pool.shape, kind.strides(pool))
        integers = {"pool_size": pool.shape[0], "pool_stride": stride}
        problem = problem._replace(transposed=True) if transposed else problem
    task = Task(problem, {}, integers, result_shapes(kind, call, problem))
    arrays = place_indices(kind, operator, problem, arrays)  # first, so that bad values stop any copy
    for spec, x in zip(operator.inputs, arrays):
        if x is not None:
            task.inputs[spec.name] = _in_kernel_form(kind, spec, x, task)
    return task


def _alignment(spec: Array) -> int:
    return ALIGNMENT if spec.aligned else 1


def _in_kernel_form(kind: Kind, spec: Array, x: Any, task: Task) -> Any:
    if spec.role is Role.POOL:
        return x
    if spec.role is Role.MASK and not kind.is_concrete(x) and kind.describe(x)[2] == CPU:
        return x  # for the reference to check, once it has values
    if spec.role in INDICES:
        dtype = "int32" if kind.describe(x)[1] == "int32" else kind.widest_integer
        task.integers[f"{spec.name}_wide"] = dtype == "int64"
        return kind.dense(x, dtype)
    if spec.role is Role.STATE:
        shape = shape_of(spec, task.problem)
        task.integers[f"{spec.name}_stride"] = math.prod(shape[1:]) if tuple(x.shape) == shape else 0
    dtype = {Role.MASK: "bool", Role.SAVED: "uint8"}.get(spec.role) or getattr(task.problem, spec.dtype)
    return kind.dense(x, dtype, _alignment(spec))


def place_indices(kind: Kind, operator: Operator, problem: Problem, arrays: Sequence[Any]) -> list[Any]:
    """Validate those indices and masks that can be read, and upload indices that are on the host."""
    placed, first, on_host = list(arrays), arrays[0], []
    found: dict[str, Any] = {}
    for place, (spec, x) in enumerate(zip(operator.inputs, arrays)):
        if x is None or spec.role not in (Role.MASK, *INDICES):
            continue
        _, dtype, device = kind.describe_indices(x)
        is_readable = kind.is_concrete(x) and (device == CPU or (is_checking() and not kind.is_capturing(first)))
        if spec.role is Role.MASK:
            if is_readable and dtype != "bool":
                values.check_mask_values(kind.to_numpy(x))
        elif not is_readable:
            found[spec.name] = None
        else:
            found[spec.name] = x if isinstance(x, np.ndarray) else kind.to_numpy(x)
            is_there = isinstance(kind, EagerKind) and isinstance(x, kind.array_type) and kind.describe(first)[2] == CPU
            if device == CPU and not is_there:
                on_host.append((place, spec, found[spec.name].astype(np.int64)))
    indices.check(found, problem, len(arrays[operator.pools[0]]) if operator.pools else 0)
    for place, spec, given in on_host:
        if kind.is_capturing(first):
            raise ValueError(
                f"{spec.label or spec.name} is on the host, so a CUDA graph being captured cannot upload it: "
                "pass it as a GPU array"
            )
        placed[place] = kind.from_numpy(given, first)
    return placed


@np.errstate(all="ignore")  # infinities and NaN arise in silence, as on a GPU
def run_on_cpu(operator: Operator, problem: Problem, buffers: Mapping[str, np.ndarray]) -> None:
    operator.on_cpu(problem, buffers)


def finish(kind: Kind, call: Call, out: Mapping[str, Any]) -> dict[str, Any]:
    """Return the results alone, each gradient in its input's shape and dtype. That of a shared input is summed."""
    operator = call.operator
    results = {spec.name: out[spec.name] for spec in operator.results if spec.name in out}
    for spec, place in zip(operator.results, operator.differentiable if operator.forward else ()):
        if spec.name in results:
            x, (shape, dtype, _) = results[spec.name], kind.describe(call.arrays[place])
            results[spec.name] = kind.dense(x, dtype) if x.shape == shape else kind.total(x, dtype).reshape(shape)
    return results
