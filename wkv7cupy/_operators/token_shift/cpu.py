"""Each operator on the CPU, on one span of tokens at a time."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from ..._core import spans
from ..._core.operator import Buffers
from ..._core.serve import serve
from ..._core.spans import Arrays, Passed
from .problem import MIXED, Problem

_OUTPUTS = [spec.name for spec in MIXED]


def _run(mix: np.ndarray, last: np.ndarray, tokens: Arrays) -> Passed:
    x = tokens["x"]
    difference = np.concatenate([last[:, None], x[:, :-1]], axis=1) - x

    def pull_back(dmixed: Sequence[np.ndarray | None], dlast: np.ndarray) -> tuple[Arrays, np.ndarray]:
        dx, dprevious, dmix = np.zeros_like(x), np.zeros_like(x), np.zeros_like(mix)
        for m, gradient in enumerate(dmixed):
            if gradient is not None:
                dx += gradient * (1 - mix[m])
                dprevious += gradient * mix[m]
                dmix[m] = np.einsum("slc,slc->c", gradient, difference)
        dx[:, :-1] += dprevious[:, 1:]
        dx[:, -1] += dlast
        return {"x": dx, "mix": dmix}, dprevious[:, 0]

    # The backward pass never asks for the outputs, and must not keep a whole span for its last token.
    return (x + difference * row for row in mix), x[:, -1].copy(), pull_back


def _recurrence(problem: Problem, x: Buffers) -> spans.Recurrence:
    dtype = spans.working_dtype(problem.dtype)
    run = partial(_run, x["mix"].astype(dtype, copy=False))
    return spans.Recurrence(run, ["x"], _OUTPUTS[: problem.mixes], (problem.width,), dtype, "last", ["mix"])


def forward(problem: Problem, x: Buffers) -> None:
    spans.forward(_recurrence(problem, x), problem, x)


def backward(problem: Problem, x: Buffers) -> None:
    spans.backward(_recurrence(problem, x), problem, x)


def advance(problem: Problem, x: Buffers) -> None:
    serve(_recurrence(problem, x), problem, x)
