"""`torch.func`. Its transforms need an `autograd.Function` of the newer form, which is too slow for a plain call.

Under `vmap`, a forward pass joins its elements and saves what that one call needs, with no mapped axis. The backward
pass sees the same inputs, so it joins them in the same way.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..._core import checks, cuts
from ..._core.cuts import Arrays
from ..._core.execute import problem_of
from ..._core.operator import Call, Operator
from . import derivatives, operators, private
from .tensors import TENSORS, has_dtensor, needs_gradient, refuse_forward_mode, refuse_transformed_dtensor

_Results = tuple[Tensor | None, ...]
# `torch.moveaxis` has no rule for `vmap`.
_ARRAY_FUNCTIONS = SimpleNamespace(broadcast_to=torch.broadcast_to, moveaxis=torch.movedim)


def apply(call: Call, inner_gradient: bool = False) -> dict[str, Tensor]:
    """Each level decides anew whether to save. An `inner_gradient` is that of a transform inside a `vmap`."""
    problem_of(TENSORS, call)
    results = _apply(call.operator.name, *call.saving(inner_gradient).arguments())
    return {spec.name: x for spec, x in zip(call.operator.results, results) if x is not None}


@torch.compiler.allow_in_graph  # Dynamo would trace the function's passes, and lose its rule for `vmap`
def _apply(name: str, *arguments: Any) -> _Results:
    operator, transform = operators.BY_NAME[name], private.innermost_transform()
    call, function = Call.from_arguments(operator, arguments), _function(operator)
    run = function.forward if transform == private.FUNCTIONALIZE else function.apply  # it takes only operators
    if operator.backward and not call.save and transform != private.VMAP and needs_gradient(operator, call.arrays):
        *outputs, _ = run(*call.saving().arguments())
        return *outputs, None
    return run(*arguments)


def _in_order(operator: Operator, results: Arrays) -> _Results:
    return tuple(results.get(spec.name) for spec in operator.results)


def _forward(operator: Operator, *arguments: Any) -> _Results:
    if has_dtensor(arguments):  # which the transforms' wrappers hid until now
        refuse_transformed_dtensor()
    return _in_order(operator, operators.dispatch(Call.from_arguments(operator, arguments)))


def _keep(operator: Operator, ctx: Any, inputs: Sequence[Any], output: _Results) -> None:
    if operator.backward:
        derivatives.keep(ctx, Call.from_arguments(operator, inputs), output)
    elif not operator.forward:
        ctx.mark_non_differentiable(*output)


def _backward(operator: Operator, ctx: Any, *incoming: Tensor | None) -> _Results:
    if not operator.backward:
        operators.refuse_second_derivative()
    return derivatives.differentiate(apply, ctx, *incoming)


def _vmap(operator: Operator, info: Any, axes: Sequence[int | None], *arguments: Any) -> tuple[_Results, tuple]:
    call, count, forward = Call.from_arguments(operator, arguments), info.batch_size, operator.forward or operator
    given = [(spec.name, x, axis) for spec, x, axis in zip(operator.inputs, arguments, axes) if x is not None]
    arrays = {name: x if axis is None else x.movedim(axis, 0) for name, x, axis in given}
    mapped = {name for name, _, axis in given if axis is not None}
    described = [_element(arrays.get(spec.name), spec.name in mapped) for spec in operator.inputs]
    problem = checks.check(operator, described, call.options)

    # A gradient inside this `vmap` is each element's own, even that of an input which they share.
    inner_gradient = operator.forward is not None or call.save
    own = {forward.inputs[place].name for place in forward.differentiable if inner_gradient} & arrays.keys()
    cut = cuts.joint(forward, problem, mapped | own)

    def run(arrays: Arrays) -> Arrays:
        return apply(call.on([arrays.get(spec.name) for spec in operator.inputs]), inner_gradient)

    def run_all(arrays: Arrays, mapped: set[str]) -> Arrays:
        if cut is None:
            return _loop(run, arrays, mapped, count)
        specs = {spec.name: spec for spec in (*operator.inputs, *operator.results)}
        return cuts.join(_ARRAY_FUNCTIONS, run, arrays, mapped, count, cut, operator, specs, problem)

    if not operator.forward:
        results = run_all(arrays, mapped)
    else:
        if mapped.isdisjoint(spec.name for spec in forward.inputs):
            arrays.pop("saved", None)  # as in `jacrev`, the forward pass ran alone, so it must be repeated
        arrays |= {name: arrays[name].expand(count, *arrays[name].shape) for name in own - mapped}
        gradients = run_all(arrays, mapped | own)
        results = {f"d{name}": _summed(gradients[f"d{name}"], arrays[name].shape) for name in own}
    has_axis = {name: 0 for name in results if name != "saved" or cut is None}
    return _in_order(operator, results), _in_order(operator, has_axis)


def _loop(run: Callable[[Arrays], Arrays], arrays: Arrays, mapped: set[str], count: int) -> Arrays:
    elements = {name: arrays[name].unbind() for name in mapped}
    each = [run(arrays | {name: elements[name][n] for name in mapped}) for n in range(count)]
    return {name: torch.stack([results[name] for results in each]) for name in each[0]}


def _summed(gradient: Tensor, shape: torch.Size) -> Tensor:
    """To join an element's shared state, each of its sequences got a copy."""
    return gradient if gradient.shape == shape else gradient.sum(1).reshape(shape)


def _element(x: Tensor | None, is_mapped: bool) -> checks.Description | None:
    if x is None:
        return None
    shape, dtype, device = TENSORS.describe(x)
    return shape[is_mapped:], dtype, device


@cache
def _function(operator: Operator) -> Any:
    methods: dict[str, Any] = {"forward": _forward, "setup_context": _keep, "backward": _backward, "vmap": _vmap}
    members: dict[str, Any] = {name: staticmethod(partial(method, operator)) for name, method in methods.items()}
    members["jvp"] = staticmethod(refuse_forward_mode)
    return type(f"wkv7cupy_{operator.name}", (torch.autograd.Function,), members)
