"""Each operator on the CPU, through the reference."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from ..._core.host import sequence_options
from ..._core.operator import Buffers
from ..._core.serve import serve
from . import reference
from .problem import TOKENS, Problem


def _tokens(x: Buffers) -> list[Any]:
    return [x[name] for name in TOKENS]


def _run(function: Any, problem: Problem, x: Buffers, *arrays: Any) -> Any:
    return function(*arrays, decay=problem.decay, **sequence_options(problem, x))


def forward(problem: Problem, x: Buffers) -> dict[str, Any]:
    return dict(zip(("y", "final"), _run(reference.wkv7, problem, x, *_tokens(x), x.get("state"))))


def backward(problem: Problem, x: Buffers) -> dict[str, Any]:
    start = np.broadcast_to(x["state"], x["dstate"].shape) if "state" in x else None
    _, _, pull_back = _run(reference.vjp, problem, x, *_tokens(x), start)
    return {f"d{name}": gradient for name, gradient in pull_back(x["dy"], x.get("dfinal"))._asdict().items()}


def advance(problem: Problem, x: Buffers) -> dict[str, Any]:
    return {"y": serve(problem, x, x["r"], partial(reference.wkv7, *_tokens(x), decay=problem.decay))}


def states(problem: Problem, x: Buffers) -> dict[str, Any]:
    state = x.get("state")
    for n in range(problem.entries):
        span = np.s_[:, n * problem.every : (n + 1) * problem.every]
        w, k, v, a, b = (x[name][span] for name in "wkvab")
        mask = x["mask"][span] if "mask" in x else None
        _, state = reference.wkv7(k, w, k, v, a, b, state, decay=problem.decay, mask=mask)  # r reaches only y
        x["history"][:, n] = state
    return {}


def _identities(problem: Problem) -> np.ndarray:
    return np.broadcast_to(np.eye(problem.size), (problem.sequences, problem.heads, problem.size, problem.size))


def summarize(problem: Problem, x: Buffers) -> dict[str, Any]:
    (w, k, v, a, b), zero = (x[name] for name in "wkvab"), np.zeros(x["w"].shape)
    _, offset = _run(reference.wkv7, problem, x, zero, w, k, v, a, b)
    _, transition = _run(reference.wkv7, problem, x, zero, w, zero, zero, a, b, _identities(problem))
    return {"summary": np.concatenate([offset, transition], axis=2)}


def summarize_adjoint(problem: Problem, x: Buffers) -> dict[str, Any]:
    (r, w, a, b), zero = (x[name] for name in "rwab"), np.zeros(x["w"].shape)
    _, transition, pull_back = _run(reference.vjp, problem, x, r, w, zero, zero, a, b, _identities(problem))
    return {"summary": np.concatenate([pull_back(x["dy"]).state, transition.swapaxes(2, 3)], axis=2)}
