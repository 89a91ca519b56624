"""An operator on the CPU: its sequences, a span of tokens at a time, so that every temporary stays in the cache.

Only the tokens that count are gathered, in their order. So the arithmetic knows no mask, packing or `reverse`.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from . import indices, values
from .operator import Buffers, Problem

SPAN = 64  # tokens. The backward pass keeps a state for each span, and computes the rest again.
_MOST_ELEMENTS = 2**16  # in an array of several sequences

Arrays = dict[str, np.ndarray]
# From the gradients of the outputs and the last state, to those of the inputs by name and of the first state.
PullBack = Callable[[Sequence[Any], np.ndarray], tuple[Arrays, np.ndarray]]
Passed = tuple[Iterable[np.ndarray], np.ndarray, PullBack]  # the outputs, the last state and the backward pass


class Recurrence(NamedTuple):
    """An operator's arithmetic, and the names of its arrays."""

    run: Callable[[np.ndarray, Arrays], Passed]  # on states [S, ...] and tokens [S, L, ...], which it leaves unchanged
    tokens: Sequence[str]
    outputs: Sequence[str]
    state_shape: tuple[int, ...]  # of one sequence
    dtype: type  # of the arithmetic
    state: str = "state"
    weights: Sequence[str] = ()  # whose gradients are summed over the spans


class Run(NamedTuple):
    """Tokens that one sequence takes in turn."""

    row: int
    positions: Sequence[int]


def working_dtype(of_tokens: str) -> type:
    return np.float64 if of_tokens == "float64" else np.float32


def extents(problem: Problem, x: Buffers) -> list[Run]:
    """Each sequence's tokens, masked ones included."""
    if "offsets" not in x:
        return [Run(row, range(problem.length)) for row in range(problem.batch)]
    return [Run(0, range(start, end)) for start, end in pairwise(x["offsets"].tolist())]


def unmasked(run: Run, x: Buffers) -> Run:
    if "mask" not in x or not run.positions:
        return run
    start, stop = run.positions[0], run.positions[-1] + 1
    return Run(run.row, (start + np.flatnonzero(x["mask"][run.row, start:stop])).tolist())


def _runs(problem: Problem, x: Buffers) -> dict[int, Run]:
    # A traced call's values are first seen here.
    if "offsets" in x:
        indices.check_offsets(x["offsets"], problem.length)
    if "mask" in x and x["mask"].dtype != bool:
        values.check_mask_values(x["mask"])
    runs = (unmasked(run, x) for run in extents(problem, x))
    return {n: Run(row, at[::-1] if problem.reverse else at) for n, (row, at) in enumerate(runs)}


def batches(recurrence: Recurrence, x: Buffers, runs: Mapping[int, Run]) -> Iterator[tuple[list[int], list[Any]]]:
    """Yield a few sequences whose runs have one length, and the index of each of their spans in a `[B, T]` array."""
    by_length = defaultdict(list)
    for sequence, run in runs.items():
        by_length[len(run.positions)].append(sequence)
    width = math.prod(x[recurrence.tokens[0]].shape[2:])
    for length, alike in by_length.items():
        count = _MOST_ELEMENTS // max(math.prod(recurrence.state_shape), min(length, SPAN) * width, 1) or 1
        for first in range(0, len(alike), count):
            sequences = alike[first : first + count]
            batch = [runs[sequence] for sequence in sequences]
            yield sequences, [_index(batch, slice(start, start + SPAN)) for start in range(0, length, SPAN)]


def _index(runs: Sequence[Run], span: slice) -> Any:
    row, at = runs[0].row, runs[0].positions[span]
    if len(runs) == 1 and isinstance(at, range) and at.step == 1:
        return slice(row, row + 1), slice(at.start, at.stop)  # which copies nothing
    return np.array([[run.row] for run in runs]), np.array([run.positions[span] for run in runs])


def _run(recurrence: Recurrence, x: Buffers, state: np.ndarray, span: Any) -> Passed:
    dtype = recurrence.dtype
    return recurrence.run(state, {name: x[name][span].astype(dtype, copy=False) for name in recurrence.tokens})


def sweep(recurrence: Recurrence, x: Buffers, state: np.ndarray, spans: Sequence[Any]) -> np.ndarray:
    """Write the outputs, and return the last state."""
    for span in spans:
        outputs, state, _ = _run(recurrence, x, state, span)
        for name, output in zip(recurrence.outputs, outputs):
            x[name][span] = output
    return state


def _states(recurrence: Recurrence, given: np.ndarray | None, sequences: list[int]) -> np.ndarray:
    shape = len(sequences), *recurrence.state_shape
    if given is None:
        return np.zeros(shape, recurrence.dtype)
    is_shared = given.ndim < len(shape) or len(given) == 1
    return (np.broadcast_to(given, shape) if is_shared else given[sequences]).astype(recurrence.dtype, order="C")


def clear(x: Buffers, names: Iterable[str]) -> None:
    """Tokens that do not count get zeros."""
    if "mask" in x or "offsets" in x or "slots" in x:
        for name in names:
            x[name][...] = 0


def forward(recurrence: Recurrence, problem: Problem, x: Buffers) -> None:
    clear(x, recurrence.outputs)
    for sequences, spans in batches(recurrence, x, _runs(problem, x)):
        final = sweep(recurrence, x, _states(recurrence, x.get(recurrence.state), sequences), spans)
        if "final" in x:
            x["final"][sequences] = final


def backward(recurrence: Recurrence, problem: Problem, x: Buffers) -> None:
    clear(x, [f"d{name}" for name in recurrence.tokens])
    sums = {name: np.zeros(x[name].shape) for name in recurrence.weights}
    incoming = [x.get(f"d{name}") for name in recurrence.outputs]
    for sequences, spans in batches(recurrence, x, _runs(problem, x)):
        checkpoints = [_states(recurrence, x.get(recurrence.state), sequences)]
        for span in spans[:-1]:
            checkpoints.append(_run(recurrence, x, checkpoints[-1], span)[1])
        dstate = _states(recurrence, x.get("dfinal"), sequences)
        for span in reversed(spans):
            _, _, pull_back = _run(recurrence, x, checkpoints.pop(), span)
            doutputs = [each if each is None else each[span].astype(recurrence.dtype, copy=False) for each in incoming]
            gradients, dstate = pull_back(doutputs, dstate)
            for name in recurrence.tokens:
                x[f"d{name}"][span] = gradients[name]
            for name in sums:
                sums[name] += gradients[name]
        if recurrence.state in x:
            x[f"d{recurrence.state}"][sequences] = dstate
    for name in sums:
        x[f"d{name}"][...] = sums[name]
