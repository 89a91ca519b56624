"""The kernels with the time mix inside them: kernels/mix/sweep.cu, backward.cu and step.cu."""

from __future__ import annotations

from ..._cuda.program import Program
from ..wkv7 import tile
from ..wkv7.family import Build
from ..wkv7.step import Stepper
from .problem import WEIGHTS

_SIZE = 64
_TILE_BYTES = tile.tile_bytes(_SIZE)
_WEIGHTS_BYTES = len(WEIGHTS) * _SIZE * 4
_BONUS_BYTES = 128  # a float for each token, aligned
_VALUES_BYTES = 6 * _TILE_BYTES  # v for two steps, three inputs that make it, and g
_BACKWARD = tile.Io("mix", _BONUS_BYTES, _WEIGHTS_BYTES, {"SPAN": 8, "LANES": 8})
# The sweep's block has the values, so its slots lack their tile.
_SWEEP = _BACKWARD._replace(slot_bytes=_BONUS_BYTES - _TILE_BYTES, block_bytes=_WEIGHTS_BYTES + _VALUES_BYTES)


class FusedTile(tile.Tile):
    def supports(self, size: int, dtype: str) -> bool:
        return size == _SIZE and super().supports(size, dtype)

    def forward(self, build: Build, serving: bool = False, saving: bool = False, alone: bool = False) -> Program:
        return tile.sweep(build, _SWEEP, serving=serving, saving=saving)

    def backward(self, build: Build, alone: bool) -> tuple[Program, ...]:
        return (tile.backward(build, _BACKWARD),)

    def summary(self, build: Build, adjoint: bool) -> Program:
        return tile.sweep(build, _SWEEP, adjoint=adjoint, summary=True)


FUSED = FusedTile()
FUSED_STEPPER = Stepper("mix_step", kept_rows=2)
LARGEST_STEPPED_HEAD = 64  # above it a block does not own a whole head
