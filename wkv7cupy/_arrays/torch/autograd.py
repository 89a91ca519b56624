"""Chooses the form of a call that autograd or an observer needs, and registers the operators with their derivatives."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import _operators
from ..._core.execute import execute, problem_of
from ..._core.operator import Call, Operator
from . import operators, private
from .derivatives import differentiate, keep
from .tensors import TENSORS, is_unobserved

_functions: dict[Operator, Any] = {}


def observed(call: Call) -> dict[str, Tensor]:
    """Call in the form that a transform needs, or else any other observer."""
    if private.is_transformed():
        import wkv7cupy._arrays.torch.transforms as transforms  # which loads Dynamo

        return transforms.apply(call)
    return operators.dispatch(call)


def apply(call: Call) -> dict[str, Tensor]:
    """Call a differentiable operator with autograd, but not the dispatcher."""
    results = _functions[call.operator].apply(*call.arrays, *call.options, True)
    return {spec.name: x for spec, x in zip(call.operator.results, results) if x is not None}


def _undispatched(operator: Operator, ctx: Any, *arguments: Any) -> tuple[Tensor | None, ...]:
    named = execute(TENSORS, call := Call.from_arguments(operator, arguments))
    keep(ctx, call, [named.get(spec.name) for spec in operator.results])
    return tuple(named.get(spec.name) for spec in operator.outputs)


def _keep_dispatched(operator: Operator, ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    call = operators.from_schema(operator, inputs)
    present = call.present(problem_of(TENSORS, call))
    keep(ctx, call, output, absent=[place for place, spec in enumerate(operator.outputs) if spec not in present])


def _run_backward(call: Call) -> dict[str, Tensor]:
    if is_unobserved(call.arrays) and not torch.is_grad_enabled() and not _is_batched(call):
        return operators.run(call)
    return observed(call)


def _is_batched(call: Call) -> bool:
    """`is_grads_batched` uses an older vmap, whose tensors look ordinary but have no memory of their own."""
    assert call.operator.forward is not None
    gradients = call.arrays[len(call.operator.forward.inputs) :]
    return any(x is not None and private.is_legacy_batched(x) for x in gradients)


def register(operator: Operator) -> None:
    registered, backward = operators.define(operator), partial(differentiate, _run_backward)
    if operator.forward:
        registered.register_autograd(operators.refuse_second_derivative)
    if operator.backward:
        registered.register_autograd(backward, setup_context=partial(_keep_dispatched, operator))
        members = {"forward": staticmethod(partial(_undispatched, operator)), "backward": staticmethod(backward)}
        _functions[operator] = type(f"wkv7cupy_{operator.name}", (torch.autograd.Function,), members)


for _folder in _operators.ALL:
    for _operator in _folder.OPERATORS:
        register(_operator)
