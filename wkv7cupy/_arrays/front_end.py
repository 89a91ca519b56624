"""From a public call to the executor. A framework overrides this, to put its autodiff and tracing in between."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from .._core import values
from .._core.execute import execute
from .._core.kind import Kind
from .._core.operator import INDICES, Array, Call, Operator, Role
from . import dlpack


class FrontEnd(Kind):
    autodiff = ""  # what to use in place of `vjp`, if the arrays have their own

    @abstractmethod
    def resize(self, x: Any, axis: int, length: int, repeat: bool = False) -> Any:
        """Return `x` contiguous, with one axis cut short or else extended: by zeros, or to `repeat` its last entry."""

    def view(self, x: Any) -> Any:
        """Return another library's array as one of this kind, or as it is if that cannot be."""
        return x

    def adopt(self, operator: Operator, arrays: Sequence[Any]) -> Sequence[Any]:
        """View arrays through DLPack. Indices become arrays of this kind, or of NumPy's."""
        own = self.array_type
        return [
            x if x is None or isinstance(x, own) else self._adopt(spec, x) for spec, x in zip(operator.inputs, arrays)
        ]

    def _adopt(self, spec: Array, x: Any) -> Any:
        name = spec.label or spec.name
        if spec.role in INDICES:
            return self.adopt_indices(name, x)
        if not dlpack.is_foreign(x):
            return x
        viewed = self.view(dlpack.InPlace(name, x) if spec.role is Role.POOL else x)
        return viewed if isinstance(viewed, self.array_type) else x

    def adopt_indices(self, name: str, x: Any) -> Any:
        if dlpack.is_foreign(x):
            x = self.view(x) if dlpack.is_on_gpu(x) else dlpack.to_numpy(x)
        return x if isinstance(x, self.array_type) else values.host_integers(name, x)

    def call(self: Any, call: Call) -> dict[str, Any]:
        return execute(self, call)

    def vjp(self: Any, call: Call) -> tuple[dict, Callable[..., dict]]:
        if self.autodiff:
            raise TypeError(
                f"{call.operator.inputs[0].name} is a {self.name} array, but the vjp calls are for arrays with no "
                f"autodiff: use {self.autodiff}"
            )
        results = execute(self, call.saving())
        saved = results.pop("saved")

        def pull_back(*incoming: Any) -> dict[str, Any]:
            backward = call.backward(saved, incoming)
            gradients = execute(self, backward.on(self.adopt(backward.operator, backward.arrays)))
            return {spec.name.removeprefix("d"): gradients.get(spec.name) for spec in backward.operator.results}

        return results, pull_back
