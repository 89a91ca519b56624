"""Each operator on the CPU, through the reference."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from ..._core.host import sequence_options
from ..._core.operator import Buffers
from ..._core.serve import serve
from .problem import WEIGHTS, Problem, TimeMixWeights
from .reference import time_mix_vjp


def _from_state(problem: Problem, x: Buffers) -> Any:
    inputs: list[Any] = [x[name] for name in ("r", "w", "k", "v", "rate", "g")]
    inputs.append(TimeMixWeights(*map(x.get, WEIGHTS)))
    return partial(time_mix_vjp, *inputs, v_first=x.get("v_first"), v_gate=x.get("v_gate"), eps=problem.eps)


def forward(problem: Problem, x: Buffers) -> dict[str, Any]:
    return dict(zip(("out", "final"), _from_state(problem, x)(x.get("state"), **sequence_options(problem, x))))


def backward(problem: Problem, x: Buffers) -> dict[str, Any]:
    start = np.broadcast_to(x["state"], x["dstate"].shape) if "state" in x else None
    gradients = _from_state(problem, x)(start, **sequence_options(problem, x))[2](x["dout"], x.get("dfinal"))
    return {f"d{name}": gradient for name, gradient in (gradients._asdict() | gradients.weights._asdict()).items()}


def advance(problem: Problem, x: Buffers) -> dict[str, Any]:
    return {"out": serve(problem, x, x["r"], _from_state(problem, x))}
