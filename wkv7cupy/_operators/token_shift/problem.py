"""The token shift's arrays, and the checked description of a call."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..._core import checks
from ..._core.checks import Argument
from ..._core.operator import Array, Role

MOST_MIXES = 8

X = Array("x", ("batch", "length", "width"))
MIX = Array("mix", ("mixes", "width"), "mix_dtype", Role.PRECISE)
LAST = Array("last", ("sequences", "width"), optional=True)
POOL = Array("pool", LAST.axes, role=Role.POOL, label="last", aligned=False)
FINAL = LAST._replace(name="final", label="last")


def _mixed(m: int) -> Array:
    return X._replace(name=f"mixed{m}", label=f"mixed[{m}]", optional=True, when=lambda problem, _: m < problem.mixes)


# Each is an array of its own, since autograd would copy the gradients of one array's parts together.
MIXED = tuple(map(_mixed, range(MOST_MIXES)))


class TokenShiftGradients(NamedTuple):
    """The gradient of each input. `last` is None if none was given."""

    x: Any
    mix: Any
    last: Any


class Problem(NamedTuple):
    batch: int
    length: int
    width: int
    mixes: int
    dtype: str
    mix_dtype: str
    sequences: int
    packed: bool
    reverse: bool

    def counts(self) -> dict[str, int]:
        return {"T": self.length, "C": self.width, "the number of sequences": self.sequences}


def pose(given: Mapping[str, Argument], reverse: bool = False) -> Problem:
    x, mix = given["x"], given["mix"]
    if len(x.shape) != 3:
        raise ValueError(f"x has shape {x.shape}, but must be [B, T, C]")
    checks.check_element_type(x)
    batch, length, width = x.shape
    if len(mix.shape) != 2 or mix.shape[1] != width or not 1 <= mix.shape[0] <= MOST_MIXES:
        raise ValueError(
            f"mix has shape {mix.shape}, but must be [M, C] = (M, {width}) with M from 1 to {MOST_MIXES}: "
            "stack the vectors, and pass them as .reshape(M, C)"
        )
    if mix.dtype not in (x.dtype, "float32"):
        raise TypeError(f"mix has dtype {mix.dtype}, but must be {x.dtype}, like x, or float32")
    sequences = checks.count_sequences(given, x)
    if "last" in given:
        checks.check_shape(LAST, given["last"], (sequences, width))
        if given["last"].dtype != x.dtype:
            raise TypeError(f"last has dtype {given['last'].dtype}, but must be {x.dtype}, like x")
    return Problem(batch, length, width, mix.shape[0], x.dtype, mix.dtype, sequences, "offsets" in given, reverse)


def check_count(dmixed: Any, mixes: int) -> list[Any]:
    if not hasattr(dmixed, "__len__") or len(dmixed) != mixes:
        raise ValueError(f"dmixed must be a sequence of {mixes} arrays, one for each of mixed")
    return [dmixed[m] for m in range(mixes)]
