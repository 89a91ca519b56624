"""Checks of where a call reads and writes: offsets, slots and `save_to` that the host can see, and a pool's strides."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from .operator import Problem


def check_offsets(offsets: np.ndarray, length: int) -> None:
    if offsets[0] != 0:
        raise ValueError(f"cu_seqlens starts at {offsets[0]}, but must start at 0")
    (falls,) = np.nonzero(offsets[1:] < offsets[:-1])
    if falls.size:
        i = falls[0] + 1
        raise ValueError(f"cu_seqlens falls from {offsets[i - 1]} to {offsets[i]} at index {i}, but must not decrease")
    if int(offsets[-1]) > length:
        raise ValueError(f"cu_seqlens ends at {offsets[-1]}, but must not pass the {length} tokens given")


def check(given: Mapping[str, np.ndarray | None], problem: Problem, pool_size: int) -> None:
    """`given` has each of the call's indices by name, or None for one that is on a GPU."""
    offsets, slots, save_to = map(given.get, ("offsets", "slots", "save_to"))
    if offsets is not None:
        check_offsets(offsets, problem.length)
    if slots is not None:
        _check_slots("slots", slots, pool_size, may_repeat="save_to" in given)
    if save_to is None:
        return
    if any(x is None for x in given.values()):
        return _check_slots("save_to", save_to, pool_size)

    starts = np.arange(problem.sequences) if slots is None else slots.astype(np.int64)
    owners = sequence_of_tokens(problem, offsets)
    own_start = np.append(starts, -1)[owners]
    _check_slots("save_to", targets := save_to.ravel()[own_start >= 0], pool_size)
    # How many sequences start from each target, beside the one that writes it.
    targets, ordered = targets.astype(np.int64), np.sort(starts)
    others = np.searchsorted(ordered, targets, "right") - np.searchsorted(ordered, targets)
    clashes = targets[(targets >= 0) & (others > (targets == own_start[own_start >= 0]))]
    if clashes.size:
        raise ValueError(
            f"save_to holds {clashes[0]}, from which another sequence starts, but a sequence may write only a slot "
            "that no other reads"
        )


def sequence_of_tokens(problem: Problem, offsets: np.ndarray | None) -> np.ndarray:
    """For each of the B T tokens. Past the last offset it is one more than the last sequence."""
    ends = np.arange(1, problem.batch + 1) * problem.length if offsets is None else offsets[1:].astype(np.int64)
    return np.searchsorted(ends, np.arange(problem.batch * problem.length), "right")


def _check_slots(name: str, slots: np.ndarray, pool_size: int, may_repeat: bool = False) -> None:
    used = np.sort(slots[slots >= 0])
    if used.size and int(used[-1]) >= pool_size:
        raise ValueError(f"{name} holds {used[-1]}, but must stay below the pool's size, {pool_size}")
    repeated = used[1:][used[1:] == used[:-1]]
    if repeated.size and not may_repeat:
        raise ValueError(f"{name} holds {repeated[0]} more than once, but only negative slots may repeat")


def check_pool_strides(name: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, bool]:
    """Return the distance between slots, in elements like `strides`, and whether a pool's matrices are transposed."""
    count, slot = shape[0], math.prod(shape[1:])
    if count == 0 or slot == 0:
        return slot, False
    transposed = len(shape) > 2 and shape[-1] > 1 and strides[-2] == 1
    steps = (*strides[:-2], strides[-1], strides[-2]) if transposed else strides
    if any(shape[axis] > 1 and steps[axis] != math.prod(shape[axis + 1 :]) for axis in range(1, len(shape))):
        raise ValueError(
            f"{name} has shape {tuple(shape)} and strides {tuple(strides)} in elements, but a pool is updated in "
            f"place, so each slot must be contiguous{', as it is or with its last two axes swapped' * (len(shape) > 2)}"
        )
    if count > 1 and abs(strides[0]) < slot:
        raise ValueError(f"{name}'s slots are {strides[0]} elements apart, but must not overlap: each holds {slot}")
    return strides[0] if count > 1 else slot, transposed
