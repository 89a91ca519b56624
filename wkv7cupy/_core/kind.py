"""What the executor needs to know of a kind of array."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from .._cuda import launch
from .._cuda.arguments import Launches
from .checks import CPU, Description


class Kind(ABC):
    name: str  # as in "a NumPy array"
    array_type: Any  # for isinstance
    widest_integer = "int64"

    @abstractmethod
    def describe(self, x: Any) -> Description:
        """Return the shape (any tuple), the dtype's name, and `CPU` or the GPU's ordinal."""

    @abstractmethod
    def dense(self, x: Any, dtype: str, alignment: int = 1) -> Any:
        """Return `x` in `dtype`, contiguous and at a multiple of `alignment` bytes: itself if it is so already."""

    @abstractmethod
    def total(self, x: Any, dtype: str) -> Any:
        """Sum over the first axis, with the same bits every time, and then cast to `dtype`."""

    @abstractmethod
    def to_numpy(self, x: Any) -> np.ndarray:
        """Return a view of a CPU array, through which results are written, or a copy of a GPU's indices or mask."""

    @abstractmethod
    def from_numpy(self, values: np.ndarray, like: Any) -> Any:
        """Put integers on the device of `like`, in the current stream's order."""

    def describe_indices(self, x: Any) -> Description:
        return self.describe(x) if isinstance(x, self.array_type) else (x.shape, x.dtype.name, CPU)

    def saved_bytes(self, needed: int, device: int) -> int:
        """How many bytes a forward pass leaves, if its kernels need so many. The CPU path saves nothing."""
        return needed if device > CPU else 0

    def is_tracing(self) -> bool:
        """Whether lengths may be symbolic, so that no cache can be keyed on them."""
        return False

    def is_concrete(self, x: Any) -> bool:
        """Whether `to_numpy` can read `x`."""
        return True

    def is_capturing(self, like: Any) -> bool:
        """Whether work on the device of `like` is being recorded in a CUDA graph."""
        return False


class EagerKind(Kind):
    """A kind whose arrays are memory that exists now."""

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: str, like: Any) -> Any:
        """Allocate on the device of `like`, for the current stream, at a multiple of 16 bytes."""

    @abstractmethod
    def address(self, x: Any) -> int: ...

    @abstractmethod
    def stream(self, device: int) -> int:
        """Return the handle of the caller's current stream on a GPU."""

    def empty_like(self, x: Any) -> Any:
        """`x` is contiguous."""
        return self.empty(*self.describe(x)[:2], x)

    def strides(self, x: Any) -> tuple[int, ...]:
        """In elements."""
        return tuple(stride // x.itemsize for stride in x.strides)

    def layouts(self, arrays: Sequence[Any]) -> Hashable:
        """All that decides how these arrays are checked and read, but their addresses. None if that is not known."""
        return None

    def why_unwritable(self, x: Any) -> str | None:
        """What `x` is, if writing to its address would not set its values."""
        return None

    def is_capturing(self, like: Any) -> bool:
        _, _, device = self.describe(like)
        return device != CPU and launch.is_capturing(device, self.stream(device))

    def launch(
        self, launches: Launches, arguments: dict[str, int], device: int, inputs: Iterable[Any], results: dict[str, Any]
    ) -> None:
        """The inputs and results own the addresses among the arguments."""
        launch.enqueue(launches, arguments, device, self.stream(device))
