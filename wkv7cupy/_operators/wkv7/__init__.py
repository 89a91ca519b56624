"""WKV7, with its backward pass, its form for a pool, its states over time, and the summaries that ranks exchange."""

import math
from functools import partial

from ..._core.operator import (
    MASK,
    OFFSETS,
    SAVE_TO,
    SAVED,
    SLOTS,
    Array,
    Operator,
    Problem,
    Role,
    differentiate,
    shape_of,
)
from . import cpu, plan
from .plan import programs
from .problem import FINAL, POOL, STATE, TOKEN_AXES, A, B, K, R, V, W, pose
from .split import CHECKPOINT_TOKENS

__all__ = ["ADVANCE", "BACKWARD", "FORWARD", "OPERATORS", "STATES", "SUMMARIZE", "SUMMARIZE_ADJOINT", "programs"]

_Y = Array("y", TOKEN_AXES)
_SUMMARY = Array("summary", ("batch", "heads", "twice_size", "size"), "state_dtype")
SEPARABLE, SPACING = ("batch", "heads"), {"checkpoints": CHECKPOINT_TOKENS}


def flops(problem: Problem, products: int = 4) -> int:
    """A token has four products the size of its state: S a, u bᵀ, v kᵀ and S r."""
    return 2 * products * problem.batch * problem.length * math.prod(shape_of(STATE, problem)[1:])


FORWARD = Operator(
    "forward",
    inputs=(R, W, K, V, A, B, STATE, MASK, OFFSETS),
    options={"decay": str, "kernel": str, "reverse": bool},
    flags=("return_state",),
    results=(_Y, FINAL, SAVED),
    separable=SEPARABLE,
    pose=pose,
    plan=plan.forward,
    on_cpu=cpu.forward,
    flops=flops,
)
BACKWARD = differentiate(FORWARD, "backward", kept=plan.kept, spacing=SPACING, plan=plan.backward, on_cpu=cpu.backward)
ADVANCE = Operator(
    "advance",
    inputs=(R, W, K, V, A, B, POOL, MASK, OFFSETS, SLOTS, SAVE_TO),
    options={"decay": str, "kernel": str},
    results=(_Y,),
    separable=SEPARABLE,
    pose=pose,
    plan=plan.advance,
    on_cpu=cpu.advance,
    flops=flops,
)
STATES = Operator(
    "states",
    inputs=(W, K, V, A, B, STATE, MASK),
    options={"decay": str, "every": int},
    results=(Array("history", ("batch", "entries", "heads", "size", "size"), "state_dtype"),),
    separable=SEPARABLE,
    pose=lambda given, decay, every: pose(given, decay, every=every),
    plan=plan.states,
    on_cpu=cpu.states,
    flops=partial(flops, products=3),
    schema=("w", "k", "v", "a", "b", "state", "decay", "mask", "every"),
)
OPERATORS = (FORWARD, BACKWARD, ADVANCE, STATES)

_summary = partial(Operator, options={"decay": str, "kernel": str}, results=(_SUMMARY,), pose=pose)
# Z above M, such that S_end = S_start M + Z.
SUMMARIZE = _summary("summarize", inputs=(W, K, V, A, B, MASK), plan=plan.summarize, on_cpu=cpu.summarize)
# dZ above Mᵀ, such that dS_start = dS_end Mᵀ + dZ.
SUMMARIZE_ADJOINT = _summary(
    "summarize_adjoint",
    inputs=(R, W, A, B, Array("dy", TOKEN_AXES, role=Role.GRADIENT), MASK),
    plan=partial(plan.summarize, adjoint=True),
    on_cpu=cpu.summarize_adjoint,
)
