"""The time mix: WKV7 with its gates, key norm, group norm and bonus."""

from ..._core.operator import MASK, OFFSETS, SAVE_TO, SAVED, SLOTS, Array, Operator, differentiate
from ..wkv7 import SEPARABLE, SPACING, flops
from ..wkv7.problem import FINAL, POOL, STATE, TOKEN_AXES
from . import cpu, plan
from .plan import programs
from .problem import INPUTS, pose

__all__ = ["ADVANCE", "BACKWARD", "FORWARD", "OPERATORS", "programs"]

_OUT = Array("out", TOKEN_AXES)

FORWARD = Operator(
    "time_mix",
    inputs=(*INPUTS, STATE, MASK, OFFSETS),
    options={"eps": float, "kernel": str, "reverse": bool},
    flags=("return_state",),
    results=(_OUT, FINAL, SAVED),
    separable=SEPARABLE,
    pose=pose,
    plan=plan.forward,
    on_cpu=cpu.forward,
    flops=flops,
)
BACKWARD = differentiate(
    FORWARD, "time_mix_backward", kept=plan.kept, spacing=SPACING, plan=plan.backward, on_cpu=cpu.backward
)
ADVANCE = Operator(
    "time_mix_advance",
    inputs=(*INPUTS, POOL, MASK, OFFSETS, SLOTS, SAVE_TO),
    options={"eps": float, "kernel": str},
    results=(_OUT,),
    separable=SEPARABLE,
    pose=pose,
    plan=plan.advance,
    on_cpu=cpu.advance,
    flops=flops,
)
OPERATORS = (FORWARD, BACKWARD, ADVANCE)
