"""The types of the public calls' arrays."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeVar


class SupportsDLPack(Protocol):
    """As NumPy, CuPy, PyTorch and JAX arrays do."""

    def __dlpack__(self, *arguments: Any, **options: Any) -> Any: ...


Array = TypeVar("Array", bound=SupportsDLPack)  # a call's arrays and its results are of one kind
Indices = SupportsDLPack | Sequence[int] | Sequence[Sequence[int]]  # on the host or the tokens' device
