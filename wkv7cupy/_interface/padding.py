"""Keys and values of unequal size, on operators that know one head size: the smaller is padded, and the results cut.

Zeros in `v` give rows of the state that stay zero, and zeros in `k` and `b` such columns. Any decay would do for those
columns, but a strong one would put the tile kernels on their slow path. So `w` repeats its last channel, which in
every form of decay is no stronger than what the head already has.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from .. import _arrays
from .._arrays.front_end import FrontEnd
from .._core.execute import check
from .._core.operator import Operator
from .._operators.wkv7 import BACKWARD, FORWARD, STATES
from .._operators.wkv7.problem import Sizes, measure, with_sizes


def _unpadded(operator: Operator) -> Operator:
    """The operator as the caller sees it, so that errors speak of the caller's shapes. It is checked, and never run."""
    seen = copy.copy(operator)
    seen.inputs, seen.pose = tuple(map(with_sizes, operator.inputs)), measure
    return seen


_OPERATORS = FORWARD, BACKWARD, STATES
_UNPADDED = {operator.name: _unpadded(operator) for operator in _OPERATORS}
_AXES = {spec.name: with_sizes(spec).axes for operator in _OPERATORS for spec in (*operator.inputs, *operator.results)}


def is_needless(k: Any, v: Any) -> bool:
    """Every call asks this. An array that offers only DLPack has no shape until a front end has adopted it."""
    return getattr(k, "shape", "k") == getattr(v, "shape", "v")


def call(operator: Operator, arrays: Sequence[Any], *options: Any) -> dict[str, Any]:
    """As `_arrays.call`. The first option is the decay."""
    kind, given = _adopt(operator, arrays)
    if is_needless(given["k"], given["v"]):
        return _arrays.call(operator, [*given.values()], *options)
    sizes = _check(kind, operator, given, options)
    return _cut(kind, sizes, _arrays.call(operator, _pad(kind, sizes, given), *options))


def vjp(operator: Operator, arrays: Sequence[Any], *options: Any) -> tuple[dict[str, Any], Callable[..., dict]]:
    """As `_arrays.vjp`."""
    kind, given = _adopt(operator, arrays)
    if is_needless(given["k"], given["v"]):
        return _arrays.vjp(operator, [*given.values()], *options)
    sizes = _check(kind, operator, given, options)
    results, padded_pull_back = _arrays.vjp(operator, _pad(kind, sizes, given), *options)

    def pull_back(dy: Any, dfinal: Any) -> dict[str, Any]:
        _, later = _adopt(BACKWARD, (*given.values(), None, dy, dfinal))
        _check(kind, BACKWARD, later, options)
        return _cut(kind, sizes, padded_pull_back(*_pad(kind, sizes, {"dy": later["dy"], "dfinal": later["dfinal"]})))

    return _cut(kind, sizes, results), pull_back


def _adopt(operator: Operator, arrays: Sequence[Any]) -> tuple[FrontEnd, dict[str, Any]]:
    kind = _arrays.kind_of(operator.inputs[0].name, arrays[0])
    return kind, {spec.name: x for spec, x in zip(operator.inputs, kind.adopt(operator, arrays))}


def _check(kind: FrontEnd, operator: Operator, given: Mapping[str, Any], options: tuple) -> Sizes:
    return cast(Sizes, check(kind, _UNPADDED[operator.name], [*given.values()], options[:1]))


def _pad(kind: FrontEnd, sizes: Sizes, arrays: Mapping[str, Any]) -> list[Any]:
    smaller, length = ("K", sizes.V) if sizes.K < sizes.V else ("V", sizes.K)
    return [_resize(kind, name, x, smaller, length, repeat=name == "w") for name, x in arrays.items()]


def _cut(kind: FrontEnd, sizes: Sizes, arrays: Mapping[str, Any]) -> dict[str, Any]:
    smaller, length = ("K", sizes.K) if sizes.K < sizes.V else ("V", sizes.V)
    return {name: _resize(kind, name, x, smaller, length, repeat=False) for name, x in arrays.items()}


def _resize(kind: FrontEnd, name: str, x: Any, axis: str, length: int, repeat: bool) -> Any:
    axes = _AXES[name]
    if x is None or axis not in axes:
        return x
    return kind.resize(x, axes.index(axis) - len(axes) + len(x.shape), length, repeat)  # a shared state lacks an axis
