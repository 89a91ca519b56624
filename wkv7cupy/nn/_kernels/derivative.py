"""Joins a light kernel to its backward pass, both as a registered operator and as a plain `autograd.Function`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from ..._arrays.torch import private

Counts = list[int | None]  # for each value: the length of a list of tensors, 0 for one tensor, or None for all else


class Derivative:
    """`forward` and `backward` are each a `light.Kernel`, whose `differentiate` describes the arguments."""

    def __init__(self, forward: Any, backward: Any, same: Mapping[str, str]) -> None:
        self.forward, self.backward, self.same = forward, backward, same
        names = (*forward.takes, *forward.gives)
        self.kept = {name: names.index(name) for name in backward.takes if name in names}
        forward.registered.register_autograd(self.pull_dispatched, setup_context=self.keep)
        methods = {"forward": staticmethod(self.run), "backward": staticmethod(self.pull_flat)}
        self.function: Any = type(f"wkv7cupy_{forward.name}", (torch.autograd.Function,), methods)

    def apply(self, arguments: Sequence[Any], tensors: list[Tensor]) -> Any:
        """Call with autograd, but not the dispatcher. Autograd sees only tensors that lie in no list."""
        result_counts: Counts = []
        flat = self.function.apply(*tensors, arguments, result_counts)
        results = _nested(flat, result_counts)
        return tuple(results) if len(results) > 1 else results[0]

    def run(self, ctx: Any, *given: Any) -> tuple[Tensor, ...]:
        arguments, ctx.result_counts = given[-2:]
        output = self.forward.function(*arguments)
        self.keep(ctx, arguments, output)
        ctx.result_counts += _counts(results := self.forward.each(output))
        return tuple(tensors_in(results))

    def keep(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        values = (*inputs, *self.forward.each(output))
        kept = [values[place] for place in self.kept.values()]
        ctx.save_for_backward(*tensors_in(kept))
        ctx.set_materialize_grads(False)
        ctx.input_counts, ctx.kept_counts = _counts(inputs), _counts(kept)
        ctx.others = {name: x for name, x, count in zip(self.kept, kept, ctx.kept_counts) if count is None}

    def pull_flat(self, ctx: Any, *incoming: Tensor | None) -> tuple:
        needs = _nested(ctx.needs_input_grad, ctx.input_counts)
        flat: list[Tensor | None] = []
        for x, count in zip(self.pull(ctx, needs, _nested(incoming, ctx.result_counts)), ctx.input_counts):
            if count is not None:
                flat += x if count else [x]
        return *flat, None, None

    def pull_dispatched(self, ctx: Any, *incoming: Any) -> tuple:
        return self.pull(ctx, ctx.needs_input_grad, incoming)

    def pull(self, ctx: Any, needs: Sequence[Any], incoming: Sequence[Any]) -> tuple:
        """From and to a value for each result and argument."""
        forward, backward = self.forward, self.backward
        named = dict(zip(self.kept, _nested(ctx.saved_tensors, ctx.kept_counts))) | ctx.others
        named |= {f"d{name}": gradient for name, gradient in zip(forward.gives, incoming)}
        named["needs"] = needs = [any(x) if isinstance(x, (list, tuple)) else bool(x) for x in needs]
        # `is_grads_batched` uses an older vmap, whose tensors look ordinary but have no memory of their own.
        call = backward.operator if any(map(private.is_legacy_batched, tensors_in(incoming))) else backward
        found = dict(zip(backward.gives, backward.each(call(*[named[name] for name in backward.takes]))))
        found |= {name: found[other] for name, other in self.same.items() if found[name].dim() < found[other].dim()}
        blanks = [[None] * count if count else None for count in ctx.input_counts]
        return tuple(found.get(f"d{name}", x) if needed else x for name, needed, x in zip(forward.takes, needs, blanks))


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    return [x for each in values for x in (each if isinstance(each, list) else (each,)) if isinstance(x, Tensor)]


def _counts(xs: Iterable[Any]) -> Counts:
    return [(len(tensors_in(x)) or None) if isinstance(x, list) else 0 if isinstance(x, Tensor) else None for x in xs]


def _nested(flat: Iterable[Any], counts: Counts) -> list[Any]:
    rest = iter(flat)
    return [None if count is None else list(islice(rest, count)) if count else next(rest) for count in counts]
