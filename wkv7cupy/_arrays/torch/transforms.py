"""`torch.func`. Its transforms need an `autograd.Function` of the newer form, which is too slow for a plain call.

Under `vmap`, a forward pass joins its elements and saves what that one call needs, with no mapped axis. The backward
pass sees the same inputs, so it joins them in the same way.
"""

from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import TransformType, peek_interpreter_stack

from ... import _operators
from ..._core import checks, cuts
from ..._core.cuts import Arrays
from ..._core.execute import check
from ..._core.operator import Operator
from . import operators
from .tensors import TENSORS, needs_gradient, refuse_forward_mode

_Results = tuple[Tensor | None, ...]
_ARRAY_FUNCTIONS = SimpleNamespace(
    broadcast_to=torch.broadcast_to, moveaxis=torch.movedim
)  # its alias cannot be mapped


def call(operator: Operator, arrays: Sequence[Any], options: tuple, inner_gradient: bool = False) -> dict[str, Tensor]:
    """The flag "save" is chosen anew at each level. An `inner_gradient` is that of a transform inside a `vmap`."""
    check(TENSORS, operator, arrays, options)
    results = _apply(operator.name, arrays, (*options[:-1], inner_gradient) if operator.backward else options)
    return {spec.name: x for spec, x in zip(operator.results, results) if x is not None}


@torch.compiler.allow_in_graph  # Dynamo would trace the function's passes, and lose its rule for `vmap`
def _apply(name: str, arrays: Sequence[Any], options: tuple) -> _Results:
    (operator, function), top = _FUNCTIONS[name], peek_interpreter_stack()
    transform = top and top.key()
    apply = function.forward if transform == TransformType.Functionalize else function.apply  # it takes only operators
    if operator.backward and not options[-1] and transform != TransformType.Vmap and needs_gradient(operator, arrays):
        return *apply(*arrays, *options[:-1], True)[:-1], None
    return apply(*arrays, *options)


def _in_order(operator: Operator, results: Arrays) -> _Results:
    return tuple(results.get(spec.name) for spec in operator.results)


def _forward(operator: Operator, *arguments: Any) -> _Results:
    count = len(operator.inputs)
    return _in_order(operator, operators.dispatch(operator, arguments[:count], arguments[count:]))


def _keep(operator: Operator, ctx: Any, inputs: Sequence[Any], output: _Results) -> None:
    if operator.backward:
        operators.keep(operator, ctx, inputs, output)
    elif not operator.forward:
        ctx.mark_non_differentiable(*output)


def _backward(operator: Operator, ctx: Any, *incoming: Tensor | None) -> _Results:
    if not operator.backward:
        operators.refuse_second_derivative()
    return operators.differentiate(operator, ctx, *incoming, through=call)


def _vmap(operator: Operator, info: Any, axes: Sequence[int | None], *arguments: Any) -> tuple[_Results, int | tuple]:
    count, forward, options = info.batch_size, operator.forward or operator, arguments[len(operator.inputs) :]
    given = [(spec.name, x, axis) for spec, x, axis in zip(operator.inputs, arguments, axes) if x is not None]
    arrays = {name: x if axis is None else x.movedim(axis, 0) for name, x, axis in given}
    mapped = {name for name, _, axis in given if axis is not None}
    problem = checks.check(operator, [_element(arrays.get(x.name), x.name in mapped) for x in operator.inputs], options)

    # A gradient inside this `vmap` is each element's own, even that of an input which they share.
    differentiated = operator.forward or (operator.backward and options[-1])
    own = {forward.inputs[place].name for place in forward.differentiable if differentiated} & arrays.keys()
    was_mapped = mapped & {spec.name for spec in forward.inputs}
    cut = cuts.joint(forward, problem, was_mapped | own)
    if operator.forward:
        arrays |= {name: arrays[name].expand(count, *arrays[name].shape) for name in own - mapped}
        mapped |= own
        if cut and not was_mapped:  # as in `jacrev`: the forward pass ran alone, so must be repeated
            arrays.pop("saved", None)

    def run(arrays: Arrays) -> Arrays:
        return call(operator, [arrays.get(spec.name) for spec in operator.inputs], options, bool(differentiated))

    if cut:
        specs = {spec.name: spec for spec in (*operator.inputs, *operator.results)}
        results = cuts.join(_ARRAY_FUNCTIONS, run, arrays, mapped, count, cut, specs, problem)
    else:
        elements = {name: arrays[name].unbind() for name in mapped}
        each = [run(arrays | {name: elements[name][n] for name in mapped}) for n in range(count)]
        results = {name: torch.stack([one[name] for one in each]) for name in each[0]}
    for name in own if operator.forward else ():
        if results[f"d{name}"].shape != arrays[name].shape:  # a shared state, of which each sequence got a copy
            results[f"d{name}"] = results[f"d{name}"].sum(1).reshape(arrays[name].shape)
    has_axis = {name: 0 for name in results if name != "saved" or not cut}
    return _in_order(operator, results), _in_order(operator, has_axis)


def _element(x: Tensor | None, is_mapped: bool) -> checks.Description | None:
    if x is None:
        return None
    shape, dtype, device = TENSORS.describe(x)
    return shape[is_mapped:], dtype, device


def _function(operator: Operator) -> Any:
    methods: dict[str, Any] = {"forward": _forward, "setup_context": _keep, "backward": _backward, "vmap": _vmap}
    members = {name: staticmethod(partial(method, operator)) for name, method in methods.items()}
    return type(
        f"wkv7cupy_{operator.name}", (torch.autograd.Function,), members | {"jvp": staticmethod(refuse_forward_mode)}
    )


_FUNCTIONS = {
    each.name: (each, _function(each)) for folder in _operators.ALL for each in folder.OPERATORS if not each.pools
}
