"""Registers each operator in `torch.ops.wkv7cupy`, with its schema, its results' shapes and its derivative.

A registered operator returns tensors only, so a result that does not exist is an empty one. Each validates its own
arguments, since a traced graph can be run on others than it was traced with.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils import flop_counter
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from ... import _operators
from ..._core.execute import check, execute, result_shapes
from ..._core.operator import SAVE_TO, Operator, Role, shape_of
from . import inductor
from .tensors import DTYPES, TENSORS, is_unobserved

_SCHEMA_TYPES = {str: "str", bool: "bool", int: "SymInt", float: "float"}
_functions: dict[Operator, Any] = {}


def observed(operator: Operator, arrays: Sequence[Any], options: tuple) -> dict[str, Tensor]:
    """Call in the form that a transform needs, or else any other observer."""
    if torch._C._are_functorch_transforms_active():
        import wkv7cupy._arrays.torch.transforms as transforms  # which loads Dynamo

        return transforms.call(operator, arrays, options)
    return dispatch(operator, arrays, options)


def dispatch(operator: Operator, arrays: Sequence[Any], options: tuple) -> dict[str, Tensor]:
    """Call the registered operator."""
    problem = check(TENSORS, operator, arrays, options)  # its own complaints about a wrong type would be obscure
    given = dict(zip(operator.parameters, (*arrays, *options)))
    if not torch.compiler.is_compiling():
        _update_flop_counters()
    results = getattr(torch.ops.wkv7cupy, operator.name).default(*[given[name] for name in operator.schema])
    named = zip(operator.results, results if len(operator.results) > 1 else [results])
    return {spec.name: x for spec, x in named if spec.when is None or spec.when(problem, given)}


def apply(operator: Operator, arrays: Sequence[Any], options: tuple) -> dict[str, Tensor]:
    """Call a differentiable operator with autograd, but not the dispatcher."""
    results = _functions[operator].apply(*arrays, *options)
    return {spec.name: x for spec, x in zip(operator.results, results) if x is not None}


def run(
    operator: Operator, arrays: Sequence[Any], options: tuple, into: Mapping[str, Tensor] = {}
) -> dict[str, Tensor]:
    """Execute. A backward pass for which nothing was saved first repeats the forward pass."""
    forward = operator.forward
    if forward is not None and arrays[count := len(forward.inputs)] is None:
        flags = [flag == "save" for flag in forward.flags]
        saved = execute(TENSORS, forward, arrays[:count], (*options, *flags))["saved"]
        arrays = (*arrays[:count], saved, *arrays[count + 1 :])
    return execute(TENSORS, operator, arrays, options, into)


def refuse_second_derivative(*_: Any) -> NoReturn:
    raise RuntimeError("wkv7cupy has no second derivative: its gradients cannot be differentiated again")


def _schema(operator: Operator) -> str:
    types = {name: _SCHEMA_TYPES[kind] for name, kind in operator.options.items()} | dict.fromkeys(
        operator.flags, "bool"
    )
    for place, spec in enumerate(operator.inputs):
        types[spec.name] = f"Tensor(a{place}!)" if spec.role is Role.POOL else "Tensor" + "?" * spec.optional
    results = ", ".join(["Tensor"] * len(operator.results))
    arguments = (f"{types[name]} {name}" + "=None" * (name == SAVE_TO.name) for name in operator.schema)
    return f"({', '.join(arguments)}) -> ({results})"


def _split(operator: Operator, arguments: Sequence[Any]) -> tuple[list[Any], tuple]:
    """From the schema's order to arrays and options."""
    given = dict(zip(operator.schema, arguments))
    ordered = [given.get(name) for name in operator.parameters]
    return ordered[: len(operator.inputs)], tuple(ordered[len(operator.inputs) :])


def _returned(operator: Operator, results: dict[str, Tensor], like: Tensor) -> Any:
    every = [results[spec.name] if spec.name in results else like.new_empty(0) for spec in operator.results]
    return tuple(every) if len(every) > 1 else every[0]


def _real(operator: Operator, *arguments: Any) -> Any:
    return _returned(operator, run(operator, *_split(operator, arguments)), arguments[0])


def _fake(operator: Operator, *arguments: Any) -> Any:
    arrays, options = _split(operator, arguments)
    problem, first = check(TENSORS, operator, arrays, options), arrays[0]
    if operator.pools and type(first) is not Tensor:
        inductor.repair()
    if operator.forward:
        inputs = zip(operator.results, (arrays[place] for place in operator.differentiable))
        return _returned(operator, {spec.name: x.new_empty(x.shape) for spec, x in inputs if x is not None}, first)
    shapes = result_shapes(TENSORS, operator, problem, arrays, options).items()
    made = {name: first.new_empty([*map(_exportable, shape)], dtype=DTYPES[dtype]) for name, (shape, dtype) in shapes}
    return _returned(operator, made, first)


def _exportable(length: Any) -> Any:
    """Export would assume that a length like `len(cu_seqlens) - 1` is never 1. It assumes nothing of an unknown one."""
    is_exporting = getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)  # its meaning in PyTorch 2.5
    if isinstance(length, torch.SymInt) and is_exporting() and (length + 1).node.expr.is_Symbol:
        return torch.library.get_ctx().new_dynamic_size(min=1)
    return length


def keep(operator: Operator, ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
    arrays, options = _split(operator, inputs)
    *results, saved = output
    ctx.options = options
    ctx.save_for_backward(*arrays, saved if options[-1] else None)  # a graph traced for inference can still be trained
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*(x for x in results if x is not None and x.dim() == 1))  # those that do not exist


def differentiate(
    operator: Operator, ctx: Any, *incoming: Tensor | None, through: Callable[..., dict] | None = None
) -> tuple[Tensor | None, ...]:
    *arrays, saved = ctx.saved_tensors
    backward, options = operator.backward, ctx.options[: len(operator.options)]
    assert backward is not None
    given = [*arrays, saved]
    for spec, gradient in zip(operator.results[:-1], incoming):
        if gradient is None and not spec.optional:
            gradient = arrays[0].new_zeros(shape_of(spec, check(TENSORS, operator, arrays, ctx.options)))
        given.append(None if gradient is None or gradient.dim() == 1 else gradient)
    direct = is_unobserved(given) and not torch.is_grad_enabled() and not _is_batched(incoming)
    gradients = (through or (run if direct else observed))(backward, given, options)
    wanted = {operator.inputs[place].name for place in operator.differentiable if arrays[place] is not None}
    return tuple(gradients[f"d{name}"] if name in wanted else None for name in operator.schema)


def _is_batched(gradients: Sequence[Tensor | None]) -> bool:
    """`is_grads_batched` uses an older vmap, whose tensors look ordinary but have no memory of their own."""
    return any(x is not None and torch._C._functorch.is_legacy_batchedtensor(x) for x in gradients)


def _undispatched(operator: Operator, ctx: Any, *arguments: Any) -> tuple[Tensor | None, ...]:
    results = execute(TENSORS, operator, arguments[: len(operator.inputs)], arguments[len(operator.inputs) :])
    keep(operator, ctx, arguments, output := [results.get(spec.name) for spec in operator.results])
    return tuple(output[:-1])


def _flops(operator: Operator, *arguments: Any, out_val: Any = None) -> int:
    return operator.flops(check(TENSORS, operator, *_split(operator, arguments)))


def _update_flop_counters() -> None:
    """A counter copies the formulas when it is made, which may be before the first call has registered these."""
    for mode in _get_current_dispatch_mode_stack():
        if isinstance(counter := getattr(mode, "counter", mode), flop_counter.FlopCounterMode):
            counter.flop_registry = flop_counter.flop_registry | counter.flop_registry


def _refuse_vmap(operator: Operator, *_: Any) -> NoReturn:
    raise RuntimeError(
        f"{operator.name} works in place, so cannot run under vmap: fold the mapped axis into the batch, or use the "
        "call that returns its state"
    )


def _register(operator: Operator) -> None:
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
    if operator.forward:
        registered.register_autograd(refuse_second_derivative)
    if operator.backward:
        registered.register_autograd(partial(differentiate, operator), setup_context=partial(keep, operator))
        methods = {"forward": partial(_undispatched, operator), "backward": partial(differentiate, operator)}
        members = {name: staticmethod(method) for name, method in methods.items()}
        _functions[operator] = type(f"wkv7cupy_{operator.name}", (torch.autograd.Function,), members)


for _folder in _operators.ALL:
    for _operator in _folder.OPERATORS:
        _register(_operator)
