"""The token shift: blends of each token with the one before it in its own sequence."""

from ..._core.operator import MASK, OFFSETS, SAVED, Operator, differentiate
from . import cpu, plan
from .plan import programs
from .problem import FINAL, LAST, MIX, MIXED, X, pose

__all__ = ["BACKWARD", "FORWARD", "OPERATORS", "programs"]

FORWARD = Operator(
    "token_shift",
    inputs=(X, MIX, LAST, MASK, OFFSETS),
    options={"reverse": bool},
    flags=("save",),
    results=(*MIXED, FINAL, SAVED),
    pose=pose,
    plan=plan.forward,
    on_cpu=cpu.forward,
)
BACKWARD = differentiate(FORWARD, "token_shift_backward", kept=lambda _: {}, plan=plan.backward, on_cpu=cpu.backward)
OPERATORS = (FORWARD, BACKWARD)
