"""The two halves of a differentiable operator's rule for autograd, which every form of that rule shares."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import Tensor

from ..._core.execute import problem_of
from ..._core.operator import Call, shape_of
from .tensors import TENSORS


def keep(ctx: Any, call: Call, results: Sequence[Tensor | None], absent: Collection[int] = ()) -> None:
    """`absent` has the places of the outputs that do not exist, if empty tensors stand for them."""
    *outputs, saved = results
    ctx.operator, ctx.options, ctx.absent = call.operator, call.options, absent
    ctx.save_for_backward(
        *call.arrays, saved if call.save else None
    )  # a graph traced for inference can still be trained
    ctx.set_materialize_grads(False)
    if absent:
        ctx.mark_non_differentiable(*(outputs[place] for place in absent))


def differentiate(run: Callable[[Call], dict], ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
    """Return a gradient or None for each of the schema's arguments. `run` makes the backward pass."""
    *arrays, saved = ctx.saved_tensors
    operator, given = ctx.operator, []
    call = Call(operator, arrays, ctx.options)
    for place, (spec, gradient) in enumerate(zip(operator.outputs, incoming)):
        if gradient is None and not spec.optional:
            gradient = arrays[0].new_zeros(shape_of(spec, problem_of(TENSORS, call)))
        given.append(None if place in ctx.absent else gradient)
    gradients = run(call.backward(saved, given))
    wanted = {operator.inputs[place].name for place in operator.differentiable if arrays[place] is not None}
    return tuple(gradients[f"d{name}"] if name in wanted else None for name in operator.schema)
