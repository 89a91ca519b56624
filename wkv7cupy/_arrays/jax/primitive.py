"""A step as a primitive, which stays whole until it is lowered. Only then is it known how many devices run it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from ..._core.cuts import Arrays
from . import callback, private
from .mesh import mesh_of
from .step import Step

_PRIMITIVE = Primitive("wkv7cupy")
_PRIMITIVE.multiple_results = True


@functools.lru_cache(maxsize=1024)  # with a new function each time, every eager call would recompile
def compiled(step: Step) -> Callable[[Arrays], Arrays]:
    @jax.custom_batching.custom_vmap
    def call(inputs: Arrays) -> Arrays:
        return dict(zip(step.results(inputs), _PRIMITIVE.bind(*inputs.values(), step=step, names=tuple(inputs))))

    @call.def_vmap
    def mapped(count: int, batched: Sequence[dict[str, bool]], inputs: Arrays) -> tuple[Arrays, dict[str, bool]]:
        level = frozenset(name for name in inputs if batched[0][name])
        results = compiled(step._replace(levels=(level, *step.levels)))(inputs)
        return results, dict.fromkeys(results, True)

    return jax.jit(call)


def _types(*operands: Any, step: Step, names: tuple[str, ...]) -> list[Any]:
    on_mesh = jax.sharding.NamedSharding(mesh_of(operands), jax.sharding.PartitionSpec())
    shapes = step.results(dict(zip(names, operands))).values()
    return [jax.core.ShapedArray(x.shape, x.dtype, sharding=on_mesh) for x in shapes]


def _evaluate(*operands: Any, step: Step, names: tuple[str, ...]) -> list[Any]:
    """With no compiler, as under `jax.disable_jit`. A callback needs XLA all the same."""
    with jax.disable_jit(False):
        results = compiled(step)(inputs := dict(zip(names, operands)))
    return [results[name] for name in step.results(inputs)]


def _lower(context: Any, *operands: Any, step: Step, names: tuple[str, ...]) -> Any:
    def lowered(*arrays: Any) -> list[Any]:
        inputs = dict(zip(names, arrays))
        if private.device_count(context) > 1:
            from . import partition  # only now, since it needs JAX's experimental modules

            results = partition.divide(step, inputs, context)
        else:
            results = callback.compute(step, inputs)
        return [results[name] for name in step.results(inputs)]

    return mlir.lower_fun(lowered, multiple_results=True)(context, *operands)


def _refuse_second_derivative(*_: Any, **__: Any) -> NoReturn:
    raise ValueError("wkv7cupy has no second derivative: its gradients cannot be differentiated again")


_PRIMITIVE.def_abstract_eval(_types)
ad.primitive_jvps[_PRIMITIVE] = _refuse_second_derivative
mlir.register_lowering(_PRIMITIVE, _lower)
_PRIMITIVE.def_impl(_evaluate)
private.ask_for_devices(_PRIMITIVE)
