"""All that is static about one pass of an operator, but its arrays' shapes, which `vmap` and sharding change.

What a forward pass keeps is not one string of bytes here, since XLA may move it between devices, and `vmap` may pick
among its elements. Each kept array is [B // rows, entries, H, bytes]: what each group of `rows` rows would keep if it
were the whole batch. So it means the same however it is cut and joined, and the two passes need not be cut alike.
H is the operator's separable axis beside the batch, or 1. If it has no separable axis, the shape is [1, 1, 1, bytes].
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ..._core import checks, execute
from ..._core.cuts import Arrays
from ..._core.operator import Array, Call, Operator, Problem, Role

KEPT = "saved_"  # begins the name of each kept array


class Step(NamedTuple):
    kind: Any
    operator: Operator
    options: tuple
    rows: int
    save: bool = False
    levels: tuple[frozenset[str], ...] = ()  # for each `vmap` from the outermost, the inputs that have its axis

    def call(self, arrays: Sequence[Any]) -> Call:
        return Call(self.operator, arrays, self.options, self.save)

    def specs(self, problem: Problem) -> dict[str, Array]:
        axes = "batch", "entries", self.operator.head_axis or "one", "bytes"
        kept = (Array(name, axes, role=Role.SAVED) for name in self.kept(problem))
        return {spec.name: spec for spec in (*self.operator.inputs, *self.operator.results, *kept)}

    def levels_of(self, name: str) -> list[int]:
        """Those whose axes an input has."""
        return [level for level, mapped in enumerate(self.levels) if name in mapped]

    def pose(self, inputs: Arrays) -> Problem:
        """The problem of one element."""

        def element(name: str) -> checks.Description:
            shape, *rest = self.kind.describe(inputs[name])
            return shape[len(self.levels_of(name)) :], *rest

        described = tuple(element(spec.name) if spec.name in inputs else None for spec in self.operator.inputs)
        return checks.cached_check(self.operator, described, self.options)

    def counts(self, inputs: Arrays) -> tuple[int, ...]:
        """The length of each level's axis."""
        found = {level: count for name, x in inputs.items() for level, count in zip(self.levels_of(name), x.shape)}
        return tuple(found[level] for level in range(len(self.levels)))

    def results(self, inputs: Arrays) -> dict[str, jax.ShapeDtypeStruct]:
        problem, counts = self.pose(inputs), self.counts(inputs)
        arrays = [inputs.get(spec.name) for spec in self.operator.inputs]
        shapes = execute.result_shapes(self.kind, self.call(arrays), problem)
        if shapes.pop("saved", None):
            # JAX 0.11 crashes on an empty residual of `shard_map`.
            shapes |= {name: (shape, "uint8") for name, shape in self.kept(problem).items() if all(shape)}
        return {name: jax.ShapeDtypeStruct(counts + shape, np.dtype(dtype)) for name, (shape, dtype) in shapes.items()}

    def spacing(self, name: str) -> int:
        return (self.operator.forward or self.operator).spacing.get(name.removeprefix(KEPT), 1)

    def kept(self, problem: Problem) -> dict[str, tuple[int, ...]]:
        """The shape of each kept array. Where rows end with an entry, groups of one row lie as the kernels' do."""
        forward = self.operator.forward or self.operator
        sizes = forward.kept(problem) if self.kind.on_gpu else {}
        if not forward.separable:
            return {KEPT + name: (1, 1, 1, size) for name, size in sizes.items()}
        one_head = {forward.head_axis: 1} if forward.head_axis else {}
        heads = getattr(problem, forward.head_axis) if forward.head_axis else 1
        shapes: dict[str, tuple[int, ...]] = {}
        for name in sizes:
            spacing = self.spacing(name)
            rows = max(self.rows, 1) if problem.length % spacing else 1
            size = forward.kept(problem._replace(batch=1, length=spacing, **one_head))[name]
            shapes[KEPT + name] = problem.batch // rows, rows * problem.length // spacing, heads, size
        return shapes
