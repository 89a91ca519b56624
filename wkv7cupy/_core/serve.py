"""An operator on a pool, on the CPU: each sequence runs from one saved token to the next."""

from __future__ import annotations

import zlib
from itertools import zip_longest

import ml_dtypes
import numpy as np

from . import spans
from .operator import Buffers, Problem
from .spans import Recurrence, Run

_CHOICES = frozenset(("mask", "offsets", "save_to"))


def serve(recurrence: Recurrence, problem: Problem, x: Buffers) -> None:
    """Write the outputs, and update the pool."""
    pool, slots = x["pool"], x["slots"].tolist() if "slots" in x else range(problem.sequences)
    if problem.batch == problem.length == 1 and _CHOICES.isdisjoint(x) and (slot := slots[0]) >= 0:
        # A step of decoding one sequence, where the bookkeeping below would take as long as the arithmetic.
        state = spans.sweep(recurrence, x, pool[slot : slot + 1].astype(recurrence.dtype, copy=False), [...])
        _store(pool, slot, state[0], x[recurrence.tokens[0]])
        return

    states, legs = {}, []
    for sequence, (extent, slot) in enumerate(zip(spans.extents(problem, x), slots)):
        if slot >= 0 and extent.positions:
            states[sequence] = pool[slot]
            legs.append([(sequence, *leg) for leg in _legs(extent, slot, x)])
    spans.clear(x, recurrence.outputs)
    for turn in zip_longest(*legs):  # the next leg of each sequence that has one
        runs = {sequence: spans.unmasked(run, x) for sequence, run, _ in filter(None, turn)}
        for sequences, indices in spans.batches(recurrence, x, runs):
            before: np.ndarray = np.array([states[sequence] for sequence in sequences], recurrence.dtype)
            states.update(zip(sequences, spans.sweep(recurrence, x, before, indices)))
        for sequence, _, target in filter(None, turn):
            if target >= 0:
                row, positions = runs[sequence]
                _store(pool, target, states[sequence], x[recurrence.tokens[0]][row, positions[-1:]])


def _legs(extent: Run, slot: int, x: Buffers) -> list[tuple[Run, int]]:
    """Cut a sequence after each token that saves. Each part comes with the slot for its last state, or -1."""
    if "save_to" not in x:
        return [(extent, slot)]
    row, positions = extent
    targets = x["save_to"][row, positions[0] : positions[-1] + 1]
    ends = sorted({*(np.flatnonzero(targets >= 0) + 1).tolist(), len(positions)})
    return [(Run(row, positions[start:end]), int(targets[end - 1])) for start, end in zip([0, *ends], ends)]


def _store(pool: np.ndarray, slot: int, state: np.ndarray, last_token: np.ndarray) -> None:
    pool[slot] = state if pool.itemsize > 2 else _rounded(state, pool.dtype, last_token.tobytes())


def _rounded(state: np.ndarray, dtype: np.dtype, salt: bytes) -> np.ndarray:
    """To 16 bits at random and with no bias, for the reason in kernels/common/pool.cuh. Each step is exact."""
    limits = ml_dtypes.finfo(dtype)
    exponent = np.maximum(np.frexp(state)[1] - 1, limits.minexp) - limits.nmant  # of the last bit that is kept
    units = np.ldexp(np.abs(state), -exponent)
    whole = np.floor(units)
    noise = np.random.default_rng(zlib.crc32(state.tobytes() + salt)).random(state.shape, np.float32)
    size = np.minimum(np.ldexp(whole + (noise < units - whole), exponent), float(limits.max))
    return np.where(np.isfinite(state), np.copysign(size, state), state)
