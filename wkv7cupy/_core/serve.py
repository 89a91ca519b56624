"""An operator on a pool, on the CPU: its reference, run from one saved token to the next."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from .indices import sequence_of_tokens
from .operator import Buffers, Problem


def serve(problem: Problem, x: Buffers, tokens: np.ndarray, run: Callable[..., tuple[Any, ...]]) -> np.ndarray:
    """Update the pool, and return the outputs of `run(states, mask=, cu_seqlens=)`. `tokens` seed the rounding."""
    pool, slots = x["pool"], x.get("slots", np.arange(problem.sequences))
    states = np.zeros((problem.sequences, *pool.shape[1:]))
    states[slots >= 0] = pool[slots[slots >= 0]]
    owners = sequence_of_tokens(problem, x.get("offsets"))
    own_slot = np.append(slots, -1)[owners]
    live = (own_slot >= 0) & (x["mask"].ravel() if "mask" in x else True)
    is_last = owners != np.append(owners[1:], -1)
    targets = np.where(own_slot >= 0, x["save_to"].ravel(), -1) if "save_to" in x else np.where(is_last, own_slot, -1)
    # Each round takes every sequence up to its next token that saves, or else to its end.
    saves_before: np.ndarray = np.cumsum(targets >= 0) - (targets >= 0)
    rounds = saves_before - saves_before[np.searchsorted(owners, owners)]
    outputs: Any = 0
    for turn in range(rounds.max(initial=0) + 1):
        mask = (live & (rounds == turn)).reshape(problem.batch, problem.length)
        part, states, *_ = run(states, mask=mask, cu_seqlens=x.get("offsets"))
        outputs = outputs + np.asarray(part)
        for token in np.flatnonzero((targets >= 0) & (rounds == turn)):
            salt = tokens[divmod(token, problem.length)].tobytes() if live[token] else b""
            pool[targets[token]] = _rounded(states[owners[token]], pool.dtype, salt)
    return outputs


@np.errstate(all="ignore")
def _rounded(state: np.ndarray, dtype: np.dtype, salt: bytes) -> np.ndarray:
    """To 16 bits at random and with no bias, for the reason in kernels/common/pool.cuh."""
    if dtype.itemsize > 2:
        return state
    limits = ml_dtypes.finfo(dtype)
    step = np.ldexp(float(limits.eps), np.maximum(np.frexp(state)[1] - 1, limits.minexp))
    noise = np.random.default_rng(zlib.crc32(state.tobytes() + salt)).random(state.shape, np.float32)
    size = np.minimum(np.floor(np.abs(state) / step + noise) * step, float(limits.max))
    return np.where(np.isfinite(state), np.copysign(size, state), state)
