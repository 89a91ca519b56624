"""What a front end provides. It subclasses `EagerKind`, or `Kind` if its arrays have no address until they run.

The abstract methods tell `_operations` about arrays. `wkv7`, `vjp`, `advance` and `states` are the public calls, which
a front end overrides to put its framework's autodiff and tracing between `check` and the operation.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .. import _checks, _cpu, _launch, _operations, _plan
from .._checks import CPU, Description
from .._operations import Array, Results
from .._problem import Problem
from ..reference import Gradients
from . import dlpack


class Kind(ABC):
    name: str  # as in "a NumPy array"
    array_type: Any  # for isinstance
    widest_integer = "int64"

    @abstractmethod
    def describe(self, x: Array) -> Description:
        """Return the shape (any tuple), the dtype's name, and `CPU` or the GPU's ordinal."""

    @abstractmethod
    def dense(self, x: Array, dtype: str, alignment: int = 1) -> Array:
        """Return `x` in `dtype`, contiguous and at a multiple of `alignment` bytes: itself if it is so already."""

    @abstractmethod
    def total(self, x: Array, dtype: str) -> Array:
        """Sum over the first axis, with the same bits every time, and then cast to `dtype`."""

    @abstractmethod
    def to_numpy(self, x: Array) -> np.ndarray:
        """Return a view of a CPU array, through which results are written, or a copy of a GPU array."""

    @abstractmethod
    def from_numpy(self, values: np.ndarray, like: Array) -> Array:
        """Put integers on the device of `like`, in the current stream's order."""

    @abstractmethod
    def execute(
        self, operation: str, problem: Problem, inputs: dict[str, Array], integers: dict[str, int], results: Results
    ) -> dict[str, Array]:
        """Run an operation on inputs in the kernels' form, and return its results by name."""

    @abstractmethod
    def saved_bytes(self, problem: Problem, like: Array) -> int:
        """How much a forward pass on the device of `like` keeps for the backward pass."""

    def is_tracing(self) -> bool:
        """Whether lengths may be symbolic, so that no cache can be keyed on them."""
        return False

    def is_concrete(self, x: Array) -> bool:
        """Whether `to_numpy` can read `x`."""
        return True

    def is_capturing(self, like: Array) -> bool:
        """Whether work on the device of `like` is being recorded in a CUDA graph."""
        return False

    def adopt(self, *arguments: Any) -> Sequence[Any]:
        """View as this kind those arguments that it takes through DLPack, and leave the rest as they are."""
        return arguments

    def adopt_indices(self, name: str, x: Any) -> Array | None:
        """Return `cu_seqlens` or `slots` as an array of this kind or of NumPy's."""
        if x is None or isinstance(x, self.array_type):
            return x
        if dlpack.is_foreign(x) and not dlpack.is_on_gpu(x):
            x = dlpack.to_numpy(x)
        (x,) = self.adopt(x)
        return x if isinstance(x, self.array_type) else _checks.host_integers(name, x)

    def describe_indices(self, x: Array) -> Description:
        return self.describe(x) if isinstance(x, self.array_type) else (x.shape, x.dtype.name, CPU)

    def describe_argument(self, name: str, x: Any) -> Description:
        if not isinstance(x, self.array_type):
            raise TypeError(
                f"{name} is a {_checks.type_name(x)}, but must be a {self.name} array like the first input: "
                "a call takes one kind of array"
            )
        return self.describe(x)

    def check(
        self,
        operation: str,
        tokens: Sequence[Array],
        state: Array | None,
        decay: str,
        mask: Array | None = None,
        offsets: Array | None = None,
        slots: Array | None = None,
        kernel: str = "auto",
        reverse: bool = False,
        every: int = 0,
    ) -> Problem:
        """Validate a call to an operation in `_checks.TOKENS`, without reading any array's values."""
        return (_checks.check if self.is_tracing() else _checks.cached_check)(
            operation,
            tuple(map(self.describe_argument, _checks.TOKENS[operation], tokens)),
            None if state is None else self.describe_argument("state", state),
            None if mask is None else self.describe_argument("mask", mask),
            None if offsets is None else self.describe_indices(offsets),
            None if slots is None else self.describe_indices(slots),
            decay,
            kernel,
            reverse,
            every,
        )

    def wkv7(
        self,
        tokens: Sequence[Array],
        state: Array | None,
        decay: str,
        mask: Array | None,
        offsets: Array | None,
        reverse: bool,
        return_state: bool,
        kernel: str,
    ) -> tuple[Array, Array | None]:
        problem = self.check("forward", tokens, state, decay, mask, offsets, None, kernel, reverse)
        call = (self, problem, tokens, state, mask, offsets)
        return _operations.forward(*call, return_state=return_state, save=False)[:2]

    def vjp(
        self,
        tokens: Sequence[Array],
        state: Array | None,
        decay: str,
        mask: Array | None,
        offsets: Array | None,
        reverse: bool,
        return_state: bool,
        kernel: str,
    ) -> tuple[Array, Array | None, Callable[..., Gradients]]:
        problem = self.check("forward", tokens, state, decay, mask, offsets, None, kernel, reverse)
        call = (self, problem, tokens, state, mask, offsets)
        y, final, saved = _operations.forward(*call, return_state=return_state, save=True)
        _, _, device = self.describe(y)

        def backward(dy: Array, dstate: Array | None = None) -> Gradients:
            """Return the inputs' gradients, given those of `y` and of the final state."""
            dy, dstate = self.adopt(dy, dstate)
            _checks.check_gradient("dy", self.describe_argument("dy", dy), problem[:4], device)
            if dstate is not None:
                shape = _operations.state_shape(problem)
                _checks.check_gradient("dstate", self.describe_argument("dstate", dstate), shape, device)
            return _operations.backward(*call, saved, dy, dstate)

        return y, final, backward

    @abstractmethod
    def advance(
        self,
        tokens: Sequence[Array],
        pool: Array,
        decay: str,
        mask: Array | None,
        offsets: Array | None,
        slots: Array | None,
        kernel: str,
    ) -> Array: ...

    def states(self, tokens: Sequence[Array], state: Array | None, decay: str, mask: Array | None, every: int) -> Array:
        problem = self.check("states", tokens, state, decay, mask, every=every)
        return _operations.states(self, problem, tokens, state, mask)


class EagerKind(Kind):
    """A kind whose arrays are memory that exists now."""

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: str, like: Array) -> Array:
        """Allocate on the device of `like`, for the current stream, at a multiple of 16 bytes."""

    @abstractmethod
    def address(self, x: Array) -> int: ...

    @abstractmethod
    def strides(self, x: Array) -> tuple[int, ...]:
        """In elements."""

    @abstractmethod
    def stream(self, device: int) -> int:
        """Return the handle of the caller's current stream on a GPU."""

    def check_writable(self, name: str, x: Array) -> None:
        """Raise unless writing to the address of `x` sets its values."""

    def launch(self, launches: Sequence[Any], arrays: dict[str, Array], integers: dict[str, int], device: int) -> None:
        addresses = dict(zip(arrays, map(self.address, arrays.values())), **integers)
        _launch.enqueue(launches, addresses, device, self.stream(device))

    def saved_bytes(self, problem: Problem, like: Array) -> int:
        return 0 if self.describe(like)[2] == CPU else _plan.saved_bytes(problem)

    def is_capturing(self, like: Array) -> bool:
        _, _, device = self.describe(like)
        return device != CPU and _launch.is_capturing(device, self.stream(device))

    def execute(
        self, operation: str, problem: Problem, inputs: dict[str, Array], integers: dict[str, int], results: Results
    ) -> dict[str, Array]:
        like = inputs["w"]
        _, _, device = self.describe(like)
        out = {name: self.empty(shape, dtype, like) for name, (shape, dtype) in results.items()}
        buffers = inputs | out
        if device == CPU:
            _cpu.run(operation, problem, {name: self.to_numpy(x) for name, x in buffers.items()})
            return out
        plan = _plan.plan(operation, problem, _launch.properties(device))
        if plan.workspace_bytes:
            buffers["workspace"] = self.empty((plan.workspace_bytes,), "uint8", like)
        # Everything is allocated by now, so running out of memory cannot leave a pool half updated.
        self.launch(plan.launches, buffers, integers, device)
        return out

    def advance(
        self,
        tokens: Sequence[Array],
        pool: Array,
        decay: str,
        mask: Array | None,
        offsets: Array | None,
        slots: Array | None,
        kernel: str,
    ) -> Array:
        problem = self.check("advance", tokens, pool, decay, mask, offsets, slots, kernel)
        return _operations.advance(self, problem, tokens, pool, mask, offsets, slots)
