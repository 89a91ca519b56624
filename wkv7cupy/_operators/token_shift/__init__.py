"""The token shift: blends of each token with the one before it in its own sequence."""

from ..._core.operator import MASK, OFFSETS, SAVE_TO, SAVED, SLOTS, Operator, differentiate
from . import cpu, plan
from .plan import programs
from .problem import FINAL, LAST, MIX, MIXED, POOL, Problem, X, pose

__all__ = ["ADVANCE", "BACKWARD", "FORWARD", "OPERATORS", "programs"]


def _flops(problem: Problem) -> int:
    return 2 * problem.mixes * problem.batch * problem.length * problem.width


FORWARD = Operator(
    "token_shift",
    inputs=(X, MIX, LAST, MASK, OFFSETS),
    options={"reverse": bool},
    results=(*MIXED, FINAL, SAVED),
    separable=("batch", "width"),
    pose=pose,
    plan=plan.forward,
    on_cpu=cpu.forward,
    flops=_flops,
)
BACKWARD = differentiate(FORWARD, "token_shift_backward", kept=lambda _: {}, plan=plan.backward, on_cpu=cpu.backward)
ADVANCE = Operator(
    "token_shift_advance",
    inputs=(X, MIX, POOL, MASK, OFFSETS, SLOTS, SAVE_TO),
    options={},
    results=MIXED,
    separable=("batch", "width"),
    pose=pose,
    plan=plan.advance,
    on_cpu=cpu.advance,
    flops=_flops,
)
OPERATORS = (FORWARD, BACKWARD, ADVANCE)
