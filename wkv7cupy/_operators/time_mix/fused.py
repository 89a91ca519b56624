"""The tile kernels with the time mix inside them: kernels/mix/sweep.cu and backward.cu."""

from __future__ import annotations

import os

from ..._cuda.program import Program
from ..wkv7 import tile
from ..wkv7.family import Build
from ..wkv7.step import Stepper

_WEIGHTS_BYTES = 8 * 64 * 4
_TOKEN_NUMBERS_BYTES = 128


def _constants(name: str) -> dict[str, int]:
    return {
        "SPAN": 8,
        "LANES": 8,
        "ANNOUNCES": int(os.environ.get("AN", 1)),
        "ROW_UNROLL": int(os.environ.get(name, 1)),
    }


class FusedTile(tile.Tile):
    def supports(self, size: int, dtype: str) -> bool:
        return size == 64 and super().supports(size, dtype)

    def forward(self, build: Build, serving: bool = False) -> Program:
        return self._sweep(build, serving=serving)

    def backward(self, build: Build, alone: bool) -> tuple[Program, ...]:
        return (tile.backward(build, tile.Io("mix", _TOKEN_NUMBERS_BYTES, _WEIGHTS_BYTES, _constants("UB"))),)

    def summary(self, build: Build, adjoint: bool) -> Program:
        return self._sweep(build, adjoint=adjoint, summary=True)

    def _sweep(self, build: Build, **kind: bool) -> Program:
        values = tile.tile_bytes(build.size)  # the block has two, and the slots none
        return tile.sweep(
            build,
            tile.Io("mix", _TOKEN_NUMBERS_BYTES - values, _WEIGHTS_BYTES + 2 * values, _constants("UF"), True),
            **kind,
        )


FUSED = FusedTile()
FUSED_STEPPER = Stepper("mix_step", kept_rows=2)
LARGEST_STEPPED_HEAD = 64  # above it a block does not own a whole head
