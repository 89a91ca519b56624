"""Defines an operator in `torch.ops.wkv7cupy`, with its schema and its results' shapes.

A registered operator returns tensors only, so a result that does not exist is an empty one. Each validates its own
arguments, since a traced graph can be run on others than it was traced with.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils import flop_counter

from ..._core.execute import execute, problem_of, result_shapes
from ..._core.operator import SAVE_TO, Call, Operator, Role
from . import inductor, private
from .tensors import DTYPES, TENSORS

_SCHEMA_TYPES = {str: "str", bool: "bool", int: "SymInt", float: "float"}
BY_NAME: dict[str, Operator] = {}


def dispatch(call: Call) -> dict[str, Tensor]:
    """Call the registered operator."""
    operator, given = call.operator, call.by_name()
    problem = problem_of(TENSORS, call)  # its own complaints about a wrong type would be obscure
    if not torch.compiler.is_compiling():
        _update_flop_counters()
    results = getattr(torch.ops.wkv7cupy, operator.name).default(*[given[name] for name in operator.schema])
    named = zip(operator.results, results if len(operator.results) > 1 else [results])
    return {spec.name: x for spec, x in named if spec.when is None or spec.when(problem, given)}


def run(call: Call, into: Mapping[str, Tensor] = {}) -> dict[str, Tensor]:
    """Execute. A backward pass for which nothing was saved first repeats the forward pass."""
    forward, arrays = call.operator.forward, call.arrays
    if forward is not None and arrays[count := len(forward.inputs)] is None:
        options = *call.options, *[False] * len(forward.flags)
        saved = execute(TENSORS, Call(forward, arrays[:count], options, save=True))["saved"]
        call = call.on((*arrays[:count], saved, *arrays[count + 1 :]))
    return execute(TENSORS, call, into)


def refuse_second_derivative(*_: Any) -> NoReturn:
    raise RuntimeError("wkv7cupy has no second derivative: its gradients cannot be differentiated again")


def _schema(operator: Operator) -> str:
    types = {name: _SCHEMA_TYPES[operator.options.get(name, bool)] for name in operator.parameters}
    for place, spec in enumerate(operator.inputs):
        types[spec.name] = f"Tensor(a{place}!)" if spec.role is Role.POOL else "Tensor" + "?" * spec.optional
    results = ", ".join(["Tensor"] * len(operator.results))
    arguments = (f"{types[name]} {name}" + "=None" * (name == SAVE_TO.name) for name in operator.schema)
    return f"({', '.join(arguments)}) -> ({results})"


def from_schema(operator: Operator, arguments: Sequence[Any]) -> Call:
    given = dict(zip(operator.schema, arguments))
    return Call.from_arguments(operator, [given.get(name) for name in operator.parameters])


def _returned(operator: Operator, results: dict[str, Tensor], like: Tensor) -> Any:
    every = [results[spec.name] if spec.name in results else like.new_empty(0) for spec in operator.results]
    return tuple(every) if len(every) > 1 else every[0]


def _real(operator: Operator, *arguments: Any) -> Any:
    return _returned(operator, run(from_schema(operator, arguments)), arguments[0])


def _fake(operator: Operator, *arguments: Any) -> Any:
    call = from_schema(operator, arguments)
    problem, first = problem_of(TENSORS, call), call.arrays[0]
    if operator.forward:
        inputs = zip(operator.results, (call.arrays[place] for place in operator.differentiable))
        return _returned(operator, {spec.name: x.new_empty(x.shape) for spec, x in inputs if x is not None}, first)
    shapes = result_shapes(TENSORS, call, problem).items()
    made = {name: first.new_empty([*map(_exportable, shape)], dtype=DTYPES[dtype]) for name, (shape, dtype) in shapes}
    return _returned(operator, made, first)


def _exportable(length: Any) -> Any:
    """Export would assume that a length like `len(cu_seqlens) - 1` is never 1. It assumes nothing of an unknown one."""
    is_exporting = getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)  # its meaning in PyTorch 2.5
    if isinstance(length, torch.SymInt) and is_exporting() and private.expression(length + 1).is_Symbol:
        return torch.library.get_ctx().new_dynamic_size(min=1)
    return length


def _flops(operator: Operator, *arguments: Any, out_val: Any = None) -> int:
    return operator.flops(problem_of(TENSORS, from_schema(operator, arguments)))


def _update_flop_counters() -> None:
    """A counter copies the formulas when it is made, which may be before the first call has registered these."""
    for mode in private.modes():
        if isinstance(counter := getattr(mode, "counter", mode), flop_counter.FlopCounterMode):
            counter.flop_registry = flop_counter.flop_registry | counter.flop_registry


def _refuse_vmap(operator: Operator, *_: Any) -> NoReturn:
    raise RuntimeError(
        f"{operator.name} works in place, so cannot run under vmap: fold the mapped axis into the batch, or use the "
        "call that returns its state"
    )


def define(operator: Operator) -> Any:
    """Return the `custom_op`, which has no derivative yet."""
    BY_NAME[operator.name] = operator
    mutated = [operator.inputs[place].name for place in operator.pools]
    registered = torch.library.custom_op(
        f"wkv7cupy::{operator.name}",
        lambda *arguments: _real(operator, *arguments),
        mutates_args=mutated,
        schema=_schema(operator),
    )
    registered.register_fake(lambda *arguments: _fake(operator, *arguments))
    flop_counter.register_flop_formula(getattr(torch.ops.wkv7cupy, operator.name), True)(partial(_flops, operator))
    if operator.pools:
        registered.register_vmap(partial(_refuse_vmap, operator))
        inductor.protect(operator.name)
    return registered
