"""What the plan asks of a family of kernels, and what the families' programs have in common.

A program depends on the head size, the element type and the GPU. Each kernel asserts at compile time that its shared
memory has the size computed for it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

from ..._core.plan import ceil_div
from ..._cuda.program import ELEMENT_TYPES, Program, program
from .problem import Problem
from .split import CHECKPOINT_TOKENS

BARRIER_BYTES = 8


class Build(NamedTuple):
    size: int
    dtype: str
    capability: int
    result: str | None = None  # the type of y, dy and the gradients, if that is not `dtype`

    def program(self, name: str, *launch: int, **constants: int) -> Program:
        constants |= {"RESULT": ELEMENT_TYPES.index(self.result)} if self.result else {}
        return program(name, *launch, HEAD_SIZE=self.size, ELEMENT=ELEMENT_TYPES.index(self.dtype), **constants)


class Family(ABC):
    name: str  # as in `kernel=`
    oldest_gpu = 0
    fills_alone = False  # whether one block keeps a multiprocessor busy, so that a second there gains little
    product_dtype: str  # of the operands of its products
    kept_width: int  # the bytes of each number that it keeps

    def supports(self, size: int, dtype: str) -> bool:
        return True

    def kept(self, problem: Problem) -> dict[str, int]:
        """The bytes of each array that its forward pass leaves for its backward pass."""
        checkpoints = problem.batch * problem.length // CHECKPOINT_TOKENS * problem.heads * problem.size**2
        return {"checkpoints": checkpoints * self.kept_width, "u": problem.elements * self.kept_width}

    @abstractmethod
    def forward(self, build: Build, serving: bool = False, saving: bool = False, alone: bool = False) -> Program:
        """`serving` is from a pool, and `saving` is that with `save_to`. `alone` is as in `backward`."""

    @abstractmethod
    def backward(self, build: Build, alone: bool) -> tuple[Program, ...]:
        """`alone` says that each head can have a multiprocessor to itself."""

    @abstractmethod
    def summary(self, build: Build, adjoint: bool) -> Program:
        """Carries [Z; M] through a sequence or a segment."""

    def programs(self, build: Build) -> tuple[Program, ...]:
        """All of the above, the slowest to compile first."""
        backward = (program for alone in (False, True) for program in self.backward(build, alone))
        serving = (self.forward(build, True, saving) for saving in (True, False))
        forward = (self.forward(build, alone=alone) for alone in (False, True))
        return (*backward, *serving, *forward, self.summary(build, False), self.summary(build, True))


def ring_bytes(buffer: int, count: int, alignment: int = 128) -> int:
    """Each buffer comes with two barriers."""
    return count * buffer + ceil_div(2 * BARRIER_BYTES * count, alignment) * alignment


def fitting(buffer: int, room: int, most: int, alignment: int = 128) -> int:
    """How many buffers a ring can have."""
    return max(count for count in range(most + 1) if ring_bytes(buffer, count, alignment) <= room)
