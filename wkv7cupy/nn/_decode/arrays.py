"""What the chain's plan knows of a tensor, and a launch on such tensors."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..._cuda.arguments import Bound, Launch, Place
from ..._cuda.program import Program


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    skew: int  # its address, modulo 16

    def is_dense(self, axes: tuple[int, ...] | None = None) -> bool:
        """Whether it is contiguous, if its axes are taken in this order."""
        expected = 1
        for axis in reversed(axes or range(len(self.shape))):
            if self.shape[axis] > 1 and self.strides[axis] != expected:
                return False
            expected *= self.shape[axis]
        return True


class Array(NamedTuple):
    name: str  # with a space in it, or it would also go to any field of that name
    shape: tuple[int, ...] = ()


class Matrix(NamedTuple):
    name: str
    inputs: int
    outputs: int
    by_input: bool  # whether it lies as [inputs, outputs]
    is_transposed: bool  # whether its tensor has the shape [outputs, inputs]
    is_aligned: bool

    @property
    def is_in_runs(self) -> bool:
        """Whether it, its inputs and its outputs can all be moved 16 bytes at a time."""
        return self.is_aligned and not (self.inputs % 8 or self.outputs % 8)


def bind(program: Program, blocks: int, /, **fields: Any) -> Bound:
    """Each field of the kernel's struct is an `Array`, a `Matrix`, None or a number."""
    numbers: dict[str, float] = {}
    places = []
    for field, x in fields.items():
        if isinstance(x, Matrix):
            places.append(Place(f"{field}_weight", x.name))
            numbers |= {f"{field}_{name}": getattr(x, name) for name in ("inputs", "outputs", "by_input")}
        elif isinstance(x, Array):
            places.append(Place(field, x.name))
        elif x is not None:
            numbers[field] = x
    return Launch(program, blocks, numbers, tuple(places)).bind({}, {place.buffer for place in places} - {""})


NO_MATRIX = Matrix("", 0, 0, False, False, True)
