"""WKV7, with its backward pass, its form for a pool, its states over time, and the summaries that ranks exchange."""

from functools import partial

from ..._core.operator import MASK, OFFSETS, SAVE_TO, SAVED, SLOTS, Array, Operator, Role, differentiate
from . import cpu, plan
from .plan import programs
from .problem import FINAL, POOL, STATE, TOKEN_AXES, A, B, K, R, V, W, pose

__all__ = ["ADVANCE", "BACKWARD", "FORWARD", "OPERATORS", "STATES", "SUMMARIZE", "SUMMARIZE_ADJOINT", "programs"]

_Y = Array("y", TOKEN_AXES)
_SUMMARY = Array("summary", ("batch", "heads", "twice_size", "size"), "state_dtype")

FORWARD = Operator(
    "forward",
    inputs=(R, W, K, V, A, B, STATE, MASK, OFFSETS),
    options={"decay": str, "kernel": str, "reverse": bool},
    flags=("return_state", "save"),
    results=(_Y, FINAL, SAVED),
    pose=pose,
    plan=plan.forward,
    on_cpu=cpu.forward,
)
BACKWARD = differentiate(FORWARD, "backward", kept=plan.kept, plan=plan.backward, on_cpu=cpu.backward)
ADVANCE = Operator(
    "advance",
    inputs=(R, W, K, V, A, B, POOL, MASK, OFFSETS, SLOTS, SAVE_TO),
    options={"decay": str, "kernel": str},
    results=(_Y,),
    pose=pose,
    plan=plan.advance,
    on_cpu=cpu.advance,
)
STATES = Operator(
    "states",
    inputs=(W, K, V, A, B, STATE, MASK),
    options={"decay": str, "every": int},
    results=(Array("history", ("batch", "entries", "heads", "size", "size"), "state_dtype"),),
    pose=lambda given, decay, every: pose(given, decay, every=every),
    plan=plan.states,
    on_cpu=cpu.states,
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
