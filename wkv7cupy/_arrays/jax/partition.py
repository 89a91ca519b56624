"""Divides a step among devices: at its cuts, and along the axes of `vmap`. Any other axis is gathered."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AbstractMesh

from ..._core import cuts
from ..._core.cuts import SEQUENCES, Arrays
from . import callback, private
from .step import Step

Factors = tuple[str | None, ...]  # for each axis of an array, the cut or the level of `vmap` that divides it

# Drops the mesh from a type. An explicit one would put constraints in a device's part, where nothing removes them.
_OFF_THE_MESH = Primitive("wkv7cupy_off_the_mesh")
_OFF_THE_MESH.def_abstract_eval(lambda x: jax.core.ShapedArray(x.shape, x.dtype))
mlir.register_lowering(_OFF_THE_MESH, lambda context, x: [x])


def divide(step: Step, inputs: Arrays, context: Any) -> Arrays:
    """Trace the step as an operation that XLA partitions, in the `context` of a lowering."""
    problem, results, depth = step.pose(inputs), step.results(inputs), len(step.levels)
    specs = step.specs(problem)
    by_rows = all(shape[0] == problem.batch or not all(shape) for shape in step.kept(problem).values())

    def factors_of(name: str, shape: tuple[int, ...], levels: Sequence[int]) -> Factors:
        crossing = cuts.crossing(step.operator, specs[name], problem, shape[len(levels) :])
        allowed = (cut if by_rows or cut != SEQUENCES else None for cut in crossing)
        return *(f"level{level}" for level in levels), *allowed

    names = [name for name in specs if name in inputs]  # the tokens first
    given = [factors_of(name, inputs[name].shape, step.levels_of(name)) for name in names]
    made = {name: factors_of(name, x.shape, range(depth)) for name, x in results.items()}
    # A weight's gradient is a sum over sequences. It gets that axis, and each device puts its share in its first row.
    summed = [name for name in made if SEQUENCES in given[0] and SEQUENCES not in made[name]]
    made |= {name: (SEQUENCES, *made[name]) for name in summed}
    emit = _Callbacks(context).emit

    def part(*arrays: Any) -> list[Any]:
        own = dict(zip(names, arrays))
        out, rows = callback.compute(step, own, emit), step.pose(own).batch
        for name in summed:
            out[name] = jnp.zeros_like(out[name], shape=(rows, *out[name].shape)).at[:1].set(out[name])
        return [out[name] for name in made]

    operation = _partitioned(part, given, [*made.values()], private.devices(context))
    out = dict(zip(made, operation(*(inputs[name] for name in names))))
    return out | {name: out[name].sum(0) for name in summed}


def _partitioned(part: Callable[..., Any], given: list[Factors], made: list[Factors], devices: Any) -> Any:
    def shardings(arrays: Sequence[Any], wanted: list[Factors]) -> list[Any]:
        """Of the arrays with the most factors, follow the first that is in the most parts."""
        leader = max((_Tiling(x, each, len(devices)) for x, each in zip(arrays, given + made)), key=_Tiling.rank)
        return [leader.sharding(factors, devices) for factors in wanted]

    def off_the_mesh(*arrays: Any) -> list[Any]:
        with private.use_abstract_mesh(AbstractMesh((), ())):
            return part(*map(_OFF_THE_MESH.bind, arrays))

    def partition(mesh: Any, operands: Sequence[Any], results: Sequence[Any]) -> tuple:
        arrays = [*operands, *results]
        return mesh, off_the_mesh, shardings(arrays, made), tuple(shardings(arrays, given))

    terms = [
        " ".join(factor or f"whole{i}_{axis}" for axis, factor in enumerate(factors))
        for i, factors in enumerate(given + made)
    ]
    operation = custom_partitioning(part)
    operation.def_partition(
        partition,
        sharding_rule=f"{', '.join(terms[: len(given)])} -> {', '.join(terms[len(given) :])}",
        infer_sharding_from_operands=lambda mesh, operands, results: shardings(operands, made),  # without Shardy
        decode_shardings=False,  # a reshape can leave one that no `PartitionSpec` names
    )
    return operation


class _Tiling:
    """How one array lies on the devices, and so how the others must."""

    def __init__(self, x: Any, factors: Factors, count: int) -> None:
        self.factors, self.devices = factors, np.arange(count)
        self.axes: dict[str, int] = {}  # of `devices`, for each factor that divides the array
        if tiles := private.tiles_of(x):
            self.devices = np.reshape(*tiles)
            for axis, (factor, length, parts) in enumerate(zip(factors, x.shape, self.devices.shape)):
                # XLA pads uneven parts, and the padding would count in the weights' gradients.
                if factor and 1 < parts <= length and length % parts == 0:
                    self.axes[factor] = axis

    def parts(self, factors: Factors) -> list[int]:
        return [self.devices.shape[self.axes[factor]] if factor in self.axes else 1 for factor in factors]

    def rank(self) -> tuple[int, int]:
        return sum(map(bool, self.factors)), math.prod(self.parts(self.factors))

    def sharding(self, factors: Factors, devices: Any) -> Any:
        axes, parts = [self.axes[factor] for factor in factors if factor in self.axes], self.parts(factors)
        holders = np.moveaxis(self.devices, axes, range(len(axes))).ravel().tolist() if axes else []
        return private.tiled(devices, holders, parts, copies=self.devices.size // math.prod(parts))


class _Callbacks:
    """Stands in for `buffer_callback` in a device's part.

    XLA asks for that part once it has been handed the module's callbacks, so one made then would be lost. This joins
    them beforehand, and passes each call to the part that was made for buffers of its shapes.
    """

    def __init__(self, context: Any) -> None:
        self.parts: dict[tuple, tuple[Callable[..., None], list[str], list[str]]] = {}
        self.target, index = private.add_callback(context, self.run)
        self.index = np.uint64(index)

    def emit(self, function: Callable[..., None], shapes: Arrays) -> Callable[[Arrays], Arrays]:
        def call(inputs: Arrays) -> Arrays:
            self.parts[tuple(x.shape for x in (*inputs.values(), *shapes.values()))] = function, [*inputs], [*shapes]
            return dict(
                zip(shapes, jax.ffi.ffi_call(self.target, [*shapes.values()])(*inputs.values(), index=self.index))
            )

        return call

    def run(self, context: Any, *buffers: Any) -> tuple:
        function, inputs, results = self.parts[tuple(tuple(x.shape) for x in buffers)]
        function(context, dict(zip(results, buffers[len(inputs) :])), dict(zip(inputs, buffers)))
        return ()
