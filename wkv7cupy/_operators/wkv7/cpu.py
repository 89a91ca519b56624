"""Each operator on the CPU."""

from __future__ import annotations

from functools import partial

import numpy as np

from ..._core import spans
from ..._core.operator import Buffers
from ..._core.serve import serve
from . import cpu_span
from .problem import TOKENS, Problem


def _recurrence(problem: Problem) -> spans.Recurrence:
    run = partial(cpu_span.by_reference if problem.dtype == "float64" else cpu_span.run, form=problem.decay)
    shape = problem.heads, problem.size, problem.size
    return spans.Recurrence(run, TOKENS, ["y"], shape, spans.working_dtype(problem.dtype))


def forward(problem: Problem, x: Buffers) -> None:
    spans.forward(_recurrence(problem), problem, x)


def backward(problem: Problem, x: Buffers) -> None:
    spans.backward(_recurrence(problem), problem, x)


def advance(problem: Problem, x: Buffers) -> None:
    serve(_recurrence(problem), problem, x)


def states(problem: Problem, x: Buffers) -> None:
    """The state is carried in float64, so that each entry is rounded only once."""
    recurrence = _recurrence(problem)._replace(outputs=[], dtype=np.float64)
    final = np.empty((problem.batch, *recurrence.state_shape))
    carried = {"state": x["state"]} if "state" in x else {}
    for n in range(problem.entries):
        part = np.s_[:, n * problem.every : (n + 1) * problem.every]
        tokens = {name: x[name][part] for name in (*"wkvab", "mask") if name in x}
        tokens["r"] = tokens["k"]  # r reaches only y
        spans.forward(recurrence, problem._replace(length=problem.every), tokens | carried | {"final": final})
        x["history"][:, n] = carried["state"] = final


def _zeros(x: Buffers, *names: str) -> dict[str, np.ndarray]:
    return dict.fromkeys(names, np.zeros(x["w"].shape, np.float32))


def _transition(problem: Problem, x: Buffers, into: np.ndarray) -> None:
    identity = np.broadcast_to(np.eye(problem.size), into.shape)
    given = {**x, **_zeros(x, "r", "k", "v"), "state": identity, "final": into}
    spans.forward(_recurrence(problem)._replace(outputs=[]), problem, given)


def summarize(problem: Problem, x: Buffers) -> None:
    offset, transition = np.split(x["summary"], 2, axis=2)
    spans.forward(_recurrence(problem)._replace(outputs=[]), problem, {**x, **_zeros(x, "r"), "final": offset})
    _transition(problem, x, transition)


def summarize_adjoint(problem: Problem, x: Buffers) -> None:
    offset, transposed = np.split(x["summary"], 2, axis=2)
    unused = _zeros(x, *(f"d{name}" for name in TOKENS))
    backward(problem, {**x, **_zeros(x, "k", "v"), **unused, "state": np.zeros_like(offset), "dstate": offset})
    _transition(problem, x, transposed.swapaxes(2, 3))
