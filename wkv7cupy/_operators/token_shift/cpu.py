"""Each operator on the CPU, through the reference."""

from __future__ import annotations

from functools import partial
from typing import Any

from ..._core.host import sequence_options
from ..._core.operator import Buffers
from ..._core.serve import serve
from .problem import Problem
from .reference import token_shift_vjp


def forward(problem: Problem, x: Buffers) -> dict[str, Any]:
    mixed, final, _ = token_shift_vjp(x["x"], x["mix"], x.get("last"), **sequence_options(problem, x))
    return {f"mixed{m}": each for m, each in enumerate(mixed)} | {"final": final}


def backward(problem: Problem, x: Buffers) -> dict[str, Any]:
    _, _, pull_back = token_shift_vjp(x["x"], x["mix"], x.get("last"), **sequence_options(problem, x))
    gradients = pull_back([x.get(f"dmixed{m}") for m in range(problem.mixes)], x.get("dfinal"))
    return {f"d{name}": gradient for name, gradient in gradients._asdict().items()}


def advance(problem: Problem, x: Buffers) -> dict[str, Any]:
    mixed = serve(problem, x, x["x"], partial(token_shift_vjp, x["x"], x["mix"]))
    return {f"mixed{m}": each for m, each in enumerate(mixed)}
