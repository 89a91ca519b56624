"""The kernel for sequences of a few tokens, kernels/scan/step.cuh, which is built for each type and layout of state."""

from __future__ import annotations

from typing import NamedTuple

from ..._core.plan import ceil_div
from ..._cuda.device import shared_room
from ..._cuda.program import ELEMENT_TYPES, Program
from .family import Build
from .scan import WARPGROUP, layout

_SMALLEST_BYTES = 16  # of anything in shared memory that is aligned for vectors


class Stepper(NamedTuple):
    name: str = "scan_step"
    kept_rows: int = 0  # of floats, which a token's operands leave for its result
    tokens: int = 0  # if it takes fewer than `most_tokens`

    def program(self, build: Build, state_dtype: str, transposed: bool) -> Program:
        padded, lines, owned = layout(build.size)
        row, end_slot = 4 * padded, 8
        token = 8 * row + _SMALLEST_BYTES  # six operands, y and u, and whether it is live
        kept = max(self.kept_rows * row, _SMALLEST_BYTES)
        staged = transposed and state_dtype != "float32" and build.size == 64 and build.capability >= 80
        staged_state = 2 * build.size**2 if staged else _SMALLEST_BYTES
        tokens = self.tokens or most_tokens(build.size)
        shared = staged_state + tokens * (token + kept) + ceil_div(tokens * end_slot, _SMALLEST_BYTES) * _SMALLEST_BYTES
        wanted = 8 if padded <= 64 else 4 if padded == 128 else 2
        resident = max(count for count in range(1, wanted + 1) if shared <= shared_room(build.capability, count))
        constants = {
            "PADDED": padded,
            "LINES": lines,
            "MEMBER_STRIDE": 4 if transposed else 2,
            "SPAN": padded // 32,
            "LANES": 32,
        }
        constants |= {"POOL_TYPE": ELEMENT_TYPES.index(state_dtype), "TRANSPOSED": transposed, "STAGED": staged}
        launch = WARPGROUP, shared, ceil_div(build.size, owned), resident
        return build.program(self.name, *launch, **constants, STEP_TOKENS=tokens)

    def programs(self, build: Build) -> tuple[Program, ...]:
        return tuple(self.program(build, dtype, transposed) for dtype in ELEMENT_TYPES for transposed in (False, True))


def most_tokens(size: int) -> int:
    return 8 if size <= 128 else 4


STEPPER = Stepper()
