"""Makes a compiled operator write the view that the program named, and changes nothing for any other operator.

PyTorch rebuilds a view that a custom operator mutates from its offset in the storage. Its guards and its disk cache
ignore that offset, and Inductor loses it in several ways (as in pytorch/pytorch#198068), so another layer is written.

So tracing replaces the operator by a functional twin, which takes each pool as its base and a view of that, and
returns the bases' new values. No offset in a storage is left in the graph. Inductor lowers the twin back to the
operator, on the base's own memory if the old values are not needed again.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from . import private
from .lifetimes import TWIN, may_overwrite

# Which base, the rank, the offset from the base's first element, the shape, and the strides. Those of a list follow
# one another, and None has none.
Views = list[Any]

_library = torch.library.Library("wkv7cupy", "FRAGMENT")


def _offset_in(view: Tensor, base: Tensor) -> Any:
    """An operator, because a trace of this difference would take an offset of 0 for a constant."""
    return view.storage_offset() - base.storage_offset()


_library.define("offset_in(Tensor view, Tensor base) -> SymInt")
_library.impl("offset_in", _offset_in, "CompositeExplicitAutograd")
_OFFSET_IN = torch.ops.wkv7cupy.offset_in.default
torch.library.register_fake(_OFFSET_IN, _offset_in, lib=_library)


def protect(name: str) -> None:
    """Call this once for each operator in `torch.ops.wkv7cupy` that mutates, after it is defined and has its fake.

    It may mutate any number of `Tensor`, `Tensor?` and `Tensor[]` arguments. Each result must be one new tensor.
    """
    _Twin(name)


def _guard_aliases(pool: Tensor) -> None:
    """Tie the graph being traced to the places of its inputs in `pool`'s storage, if PyTorch will merge them.

    It merges arguments that may overlap, such as `pool[:, 0]` and `pool[:, 1]`, into one, and builds their offsets
    into the graph before the twin sees it. So each set of offsets needs its own graph and key in the disk cache.
    """

    def is_alias(x: Any) -> bool:
        return x.fake_tensor is not None and private.shares_storage(x.fake_tensor, pool)

    def guard(module: Any, inputs: list[Any]) -> None:
        offsets = vars(module).setdefault("wkv7cupy_offsets", {})  # the cache's key covers the module's attributes
        places = [place for place, x in enumerate(inputs) if is_alias(x)]
        if len(places) > 1 and private.may_overlap([inputs[place].example for place in places]):
            for place in places:
                offsets[place] = inputs[place].example.storage_offset()
                private.guard_place(inputs[place].source, offsets[place], inputs[places[0]].source)

    private.on_traced_inputs(guard)


class _Twin:
    """The operator `{name}_functional`. `torch.export` can store it, so its schema must stay as it is."""

    def __init__(self, name: str) -> None:
        self.original = getattr(torch.ops.wkv7cupy, name).default
        schema = private.schema_of(self.original)
        self.parameters, self.count = schema.arguments, len(schema.returns)
        self.pools = [each.name for each in self.parameters if each.alias_info and each.alias_info.is_write]
        if not all(isinstance(each.type, torch.TensorType) for each in schema.returns):
            raise TypeError(f"{name} mutates an argument, so each of its results must be one tensor")
        typed = (
            f"{'SymInt[]' if each.name in self.pools else _spelling(each.real_type)} {each.name}"
            for each in self.parameters
        )
        _library.define(f"{name}{TWIN}(Tensor[] bases, {', '.join(typed)}) -> Tensor[]")
        _library.impl(name + TWIN, self.run, "CompositeExplicitAutograd")
        self.op = getattr(torch.ops.wkv7cupy, name + TWIN).default
        torch.library.register_fake(self.op, self.fake, lib=_library)
        private.on_functionalize(self.original, self.trace, _library)
        private.on_fake(self.original, self.guard)

    def guard(self, arguments: dict[str, Any]) -> None:
        for given in map(arguments.get, self.pools):
            for pool in [given] if isinstance(given, Tensor) else given or ():
                _guard_aliases(pool)

    def trace(self, call_and_assign: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        bases: list[Tensor] = []
        views = {name: _views(arguments[name], bases) for name in self.pools}
        results = call_and_assign(self.op, bases, bases, *(arguments | views).values())
        return tuple(results) if self.count > 1 else results[0] if self.count else None

    def run(self, bases: Sequence[Tensor], *arguments: Any) -> list[Tensor]:
        def strided(base: Tensor, offset: int, shape: list[int], strides: list[int]) -> Tensor:
            return base.as_strided(shape, strides, base.storage_offset() + offset)

        bases = [x.new_empty_strided(x.shape, x.stride()).copy_(x) for x in bases]
        return [*self._call(self.original, strided, bases, arguments), *bases]

    def fake(self, bases: Sequence[Tensor], *arguments: Any) -> list[Tensor]:
        _, lowering, V = private.inductor()
        lowering.lowerings[self.op] = self.lower
        lowering.lowerings[_OFFSET_IN] = lambda *_: private.expression(V.graph.current_node.meta["val"])
        return self.run(bases, *arguments)

    def lower(self, bases: Sequence[Any], *arguments: Any) -> list[Any]:
        ir, lowering, V = private.inductor()

        def strided(base: Any, offset: Any, shape: list[Any], strides: list[Any]) -> Any:
            storage, layout = ir.as_storage_and_layout(base)
            layout = ir.FixedLayout(layout.device, layout.dtype, shape, strides, layout.offset + offset)
            return ir.TensorBox(ir.ReinterpretView(data=storage, layout=layout))

        def writable(base: Any, source: Node) -> Any:
            base = base if may_overwrite(node, source) else lowering.clone(base)
            base.realize()
            laid_out = ir.ExternKernel.require_exact_strides(
                base, [*map(private.expression, source.meta["val"].stride())]
            )
            return base if laid_out.get_name() == base.get_name() else laid_out  # copying a base to itself is then free

        node = V.graph.current_node
        bases = [*map(writable, bases, node.args[0])]
        (_, *given), _ = lowering.constrain_to_fx_strides(node, None, *arguments)
        return [*self._call(lowering.fallback_handler(self.original, False), strided, bases, given), *bases]

    def _call(self, function: Any, strided: Callable[..., Any], bases: Sequence[Any], arguments: Sequence[Any]) -> Any:
        def rebuilt(parameter: Any, views: Views) -> Any:
            pools = []
            while views:
                place, rank, offset, *views = views
                pools.append(strided(bases[place], offset, views[:rank], views[rank : 2 * rank]))
                views = views[2 * rank :]
            return pools if isinstance(parameter.type, torch.ListType) else pools[0] if pools else None

        given = [
            (each, rebuilt(each, x) if each.name in self.pools else x) for each, x in zip(self.parameters, arguments)
        ]
        keywords = {each.name: x for each, x in given if each.kwarg_only}
        results = function(*(x for each, x in given if not each.kwarg_only), **keywords)
        return results if self.count > 1 else [results] * self.count


def _views(pool: Tensor | Sequence[Tensor] | None, bases: list[Tensor]) -> Views:
    """Pools that are views of one tensor share an entry of `bases`, which this extends."""
    if not isinstance(pool, Tensor):
        return [number for each in pool or () for number in _views(each, bases)]
    base, value = private.base_of(pool), private.value_of(pool)
    if not any(base is each for each in bases):
        bases.append(base)
    place = next(place for place, each in enumerate(bases) if each is base)
    offset = 0 if base is pool else _OFFSET_IN(value, private.value_of(base))
    return [place, value.dim(), offset, *value.shape, *value.stride()]


def _spelling(kind: Any) -> str:
    if isinstance(kind, (torch.OptionalType, torch.ListType)):
        return _spelling(kind.getElementType()) + ("?" if isinstance(kind, torch.OptionalType) else "[]")
    return "Scalar" if isinstance(kind, torch.NumberType) else str(kind)
