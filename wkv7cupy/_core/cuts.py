"""How a call divides into independent parts, and how many calls join into one.

A call can be cut only along the axes that its operator declares `separable`: between sequences, and between the entries
of one more axis, which this module calls heads. An array that a cut does not cross, as one between sequences does not
cross the weights, goes whole to every part, and its gradient is the sum of theirs.
Sharding divides a call at these cuts, and `vmap` joins calls at them.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from .operator import Array, Operator, Problem, Role, shape_of

SEQUENCES, HEADS = "sequences", "heads"

Arrays = dict[str, Any]


def crossing(
    operator: Operator, spec: Array, problem: Problem, shape: Sequence[int] | None = None
) -> tuple[str | None, ...]:
    """The cut, if any, across each axis of an array. Its `shape` tells whether it is a shared state."""
    if not spec.axes:
        return (None,) * len(shape or ())
    by_axis = {operator.head_axis: HEADS}
    if "batch" in operator.separable and not problem.packed:
        by_axis |= {"batch": SEQUENCES, "sequences": SEQUENCES}
    cuts = [by_axis.get(axis) for axis in spec.axes]
    if shape is not None and _is_shared(spec, problem, shape):
        return (None, *cuts[1:])[-len(shape) :]
    return tuple(cuts)


def joint(operator: Operator, problem: Problem, differing: Collection[str]) -> str | None:
    """Where calls can be joined if each has its own of the arrays so named. Between sequences, that needs no copy."""
    specs = [operator.inputs[0], *(spec for spec in (*operator.inputs, *operator.results) if spec.name in differing)]
    crossings = [crossing(operator, spec, problem) for spec in specs]
    return next((cut for cut in (SEQUENCES, HEADS) if all(cut in each for each in crossings)), None)


def join(
    xp: Any,
    call: Callable[[Arrays], Arrays],
    arrays: Arrays,
    mapped: Collection[str],
    count: int,
    cut: str,
    operator: Operator,
    specs: Mapping[str, Array],
    problem: Problem,
) -> Arrays:
    """Make `count` calls as one. The `mapped` arrays, and the results, have a first axis of that length.

    `xp` has NumPy's `broadcast_to` and `moveaxis`. What has no spec passes through as it is.
    """
    # Counted from the end, these hold for a shared state too.
    cuts = {name: crossing(operator, spec, problem) for name, spec in specs.items()}
    axes = {name: each.index(cut) - len(each) for name, each in cuts.items() if cut in each}

    def joined(name: str, x: Any) -> Any:
        if name not in axes:
            return x
        axis, shape = axes[name], x.shape[name in mapped :]
        if cut == SEQUENCES and _is_shared(specs[name], problem, shape):
            if name not in mapped:
                return x
            shape = shape_of(specs[name], problem)
            x = x.reshape(count, 1, *shape[1:])
        x = xp.moveaxis(xp.broadcast_to(x, (count, *shape)), 0, axis - 1)
        return x.reshape(*shape[:axis], count * shape[axis], *shape[axis:][1:])

    def parted(name: str, x: Any) -> Any:
        if name not in axes:
            return x
        axis = axes[name]
        length = x.shape[axis] // count if count else getattr(problem, specs[name].axes[axis])
        return xp.moveaxis(x.reshape(*x.shape[:axis], count, length, *x.shape[axis:][1:]), axis - 1, 0)

    results = call({name: joined(name, x) for name, x in arrays.items()})
    return {name: parted(name, x) for name, x in results.items()}


def _is_shared(spec: Array, problem: Problem, shape: Sequence[int]) -> bool:
    return spec.role is Role.STATE and (len(shape) < len(spec.axes) or shape[0] != problem.sequences)
