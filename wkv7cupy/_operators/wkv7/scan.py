"""The scan: token by token in float32, on every GPU. Its kernels are in kernels/scan/."""

from __future__ import annotations

from ..._core.plan import ceil_div
from ..._cuda.device import shared_room
from ..._cuda.program import Program
from .family import BARRIER_BYTES, Build, Family, fitting, ring_bytes

_CHUNK = 8
_TEAM = 8
_MOST_STAGES = 4
WARPGROUP = 128


class Scan(Family):
    name, product_dtype, kept_width = "scan", "float32", 4
    fills_alone = True

    def forward(self, build: Build, serving: bool = False, saving: bool = False, alone: bool = False) -> Program:
        return _sweep(build, serving=serving)

    def backward(self, build: Build, alone: bool) -> tuple[Program, ...]:
        padded, lines, owned = layout(build.size)
        value_rows = 4 * _CHUNK * padded  # u, v, x and dy
        key_rows = 8 * _CHUNK * owned  # r, d, its slope, k, a, b, and two that are decayed
        projections = 4 * _CHUNK * (owned + 4 * lines)  # dr, da, db and dk, padded
        totals, token_products = 2 * owned, 4 * _CHUNK * (_CHUNK + 1)  # the former are P and the overlap
        floats = value_rows + key_rows + projections + totals + token_products
        state_gradient = padded * (padded + 4)
        # One kernel beats two if every stage fits. Wider heads take several blocks, and narrower ones gain nothing.
        shared = ring_bytes(4 * (floats + state_gradient) + BARRIER_BYTES, _MOST_STAGES, 16)  # with a third barrier
        if padded == 64 and shared <= shared_room(build.capability, 1):
            constants = _constants(build.size, _MOST_STAGES)
            return (build.program("scan_keys", 3 * WARPGROUP, shared, **constants, SWEEPS=True),)
        keys = _staged("scan_keys", build, floats, 1 if alone or padded > 64 else 2, SWEEPS=False)
        return _sweep(build, adjoint=True), keys

    def summary(self, build: Build, adjoint: bool) -> Program:
        sweep = _sweep(build, adjoint=adjoint, summary=True)
        return sweep._replace(slices=2 * sweep.slices)  # as many blocks again for M

    def history(self, build: Build) -> Program:
        return _sweep(build, history=True)

    def programs(self, build: Build) -> tuple[Program, ...]:
        return *super().programs(build), self.history(build)


def layout(size: int) -> tuple[int, int, int]:
    """The padded head size, the lines of the state that a thread has a share of, and those that a block owns."""
    padded = max(32, 1 << (size - 1).bit_length())
    lines = min(padded // 16, 256 // padded)
    return padded, lines, 16 * lines


def _constants(size: int, stages: int) -> dict[str, int]:
    padded, lines, _ = layout(size)
    return {"PADDED": padded, "LINES": lines, "MEMBER_STRIDE": 4, "STAGES": stages}


def _staged(name: str, build: Build, stage_floats: int, resident: int, **constants: int) -> Program:
    _, _, owned = layout(build.size)
    stage = 4 * stage_floats
    if ring_bytes(stage, 1, 16) > shared_room(build.capability, resident):
        resident = 1
    stages = fitting(stage, shared_room(build.capability, resident), _MOST_STAGES // resident, 16)
    launch = 2 * WARPGROUP, ring_bytes(stage, stages, 16), ceil_div(build.size, owned), resident
    return build.program(name, *launch, **_constants(build.size, stages), **constants)


def _sweep(
    build: Build, *, adjoint: bool = False, summary: bool = False, history: bool = False, serving: bool = False
) -> Program:
    padded, _, owned = layout(build.size)
    key_rows = 5 * _CHUNK * padded  # r, d, k, a and b
    value_rows = _CHUNK * owned  # v or dy, and as many for u or x
    outputs = _TEAM * (_CHUNK * owned + 16)  # each member's part, padded
    floats = key_rows + value_rows + (0 if summary else value_rows + outputs)
    constants = {"ADJOINT": adjoint, "SUMMARY": summary, "HISTORY": history, "SERVING": serving}
    return _staged("scan_sweep", build, floats, 2 if padded <= 64 else 1, **constants)


SCAN = Scan()
