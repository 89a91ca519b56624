"""What JAX's types say about sharding while a call is traced."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from ..._core import cuts
from ..._core.cuts import Arrays
from . import private
from .step import Step


def mesh_of(arrays: Sequence[Any]) -> Any:
    """The mesh that the arrays' types or the context name. It may be empty."""
    types = (jax.typeof(x) if isinstance(x, jax.Array) else x for x in arrays if x is not None)
    return next((x.sharding.mesh for x in types if not x.sharding.mesh.empty), jax.sharding.get_abstract_mesh())


def may_divide(mesh: Any) -> bool:
    return not mesh.empty and mesh.size > 1 and AxisType.Manual not in mesh.axis_types


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def on_explicit_mesh(mesh: Any, function: Callable[[Step, tuple], Arrays], step: Step, arrays: tuple) -> Arrays:
    """Where sharding is part of a type, leave it to XLA inside `function`, and let the results follow the tokens."""
    if AxisType.Manual in mesh.axis_types:  # XLA gathers what `shard_map` left sharded, and the gradients need to know
        return function(step, _newer("reshard")(arrays, NamedSharding(mesh, PartitionSpec())))
    inputs = {spec.name: x for spec, x in zip(step.operator.inputs, arrays) if x is not None}
    problem, first = step.pose(inputs), step.operator.inputs[0]
    crossings = {name: cuts.crossing(step.operator, spec, problem) for name, spec in step.specs(problem).items()}
    chosen = dict(zip(crossings[first.name], jax.typeof(arrays[0]).sharding.spec))
    shardings = {
        name: NamedSharding(mesh, PartitionSpec(*(cut and chosen[cut] for cut in crossings[name])))
        for name in step.results(inputs)
    }
    # Under `vmap`, JAX cannot reshard a gradient back to a type that names no mesh.
    with private.use_abstract_mesh(mesh):
        arrays = jax.tree.map(lambda x: x * jnp.ones((), bool) if jax.typeof(x).sharding.mesh.empty else x, arrays)
    explicit = tuple(name for name, kind in zip(mesh.axis_names, mesh.axis_types) if kind == AxisType.Explicit)
    return _newer("auto_axes")(functools.partial(function, step), axes=explicit, out_sharding=shardings)(arrays)


def vary(tree: Any, like: Any) -> Any:
    """Inside `shard_map`, mark each array as varying over every mesh axis over which one of `like` does.

    JAX then sums the gradient of an input that was replicated, and accepts the results as those of its shard.
    """
    axes = frozenset().union(*map(_varying_axes, jax.tree.leaves(like)))
    return jax.tree.map(lambda x: _mark_varying(x, tuple(sorted(axes - _varying_axes(x)))), tree) if axes else tree


# Python 3.10 stops at JAX 0.6, which has older names for these.


def _newer(name: str) -> Any:
    module = jax.sharding if hasattr(jax.sharding, name) else importlib.import_module("jax.experimental.shard")
    return getattr(module, name)


def _varying_axes(x: Any) -> frozenset[str]:
    aval = jax.typeof(x)
    return aval.manual_axis_type.varying if hasattr(aval, "manual_axis_type") else aval.vma


def _mark_varying(x: Any, axes: tuple[str, ...]) -> Any:
    lax: Any = jax.lax
    return lax.pcast(x, axes, to="varying") if hasattr(lax, "pcast") else lax.pvary(x, axes)
