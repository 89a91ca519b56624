"""What the references share: checking NumPy arguments, and walking sequences."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from . import checks, indices, values
from .checks import CPU, Argument
from .operator import MASK, OFFSETS, Array, P, Problem

Steps = list[tuple[np.ndarray, tuple[np.ndarray, ...]]]  # the sequences that take each step, and their tokens


def as_float64(x: Any) -> Any:
    return None if x is None else np.asarray(x, np.float64)


def walk(
    pose: Callable[..., P], arrays: Mapping[Array, Any], mask: Any, offsets: Any, *options: Any
) -> tuple[P, Steps]:
    """Check a reference's arguments, and group the live tokens by step.

    Step n takes the n-th of each sequence, counted from its end if the problem is reversed.
    """
    mask = None if mask is None else np.asarray(mask)
    offsets = None if offsets is None else values.host_integers("cu_seqlens", offsets)
    arrays = {**arrays, MASK: mask, OFFSETS: offsets}
    described = [None if x is None else (x.shape, x.dtype.name, CPU) for x in arrays.values()]
    problem = checks.pose_and_check(pose, list(arrays), described, options)
    if offsets is None:
        offsets = np.arange(problem.batch + 1) * problem.length
    else:
        indices.check_offsets(offsets, problem.length)
    if mask is not None:
        values.check_mask_values(mask)
    live = np.ones(problem.batch * problem.length, bool) if mask is None else mask.ravel() != 0
    position = np.flatnonzero(live[: offsets[-1]])
    offsets = offsets.astype(np.int64)
    sequence = np.searchsorted(offsets, position, side="right") - 1
    bounds, rank = np.searchsorted(position, offsets), np.arange(position.size)
    step = bounds[sequence + 1] - 1 - rank if problem.reverse else rank - bounds[sequence]
    groups = np.split(np.argsort(step, kind="stable"), np.cumsum(np.bincount(step)))[:-1]
    return problem, [(sequence[group], np.divmod(position[group], problem.length)) for group in groups]


def live_tokens(problem: Problem, steps: Steps) -> np.ndarray:
    live = np.zeros((problem.batch, problem.length), bool)
    for _, tokens in steps:
        live[tokens] = True
    return live


def incoming(name: str, gradient: Any, shape: Sequence[int]) -> np.ndarray:
    """A float64 copy of a result's gradient, or zeros for None."""
    gradient = np.zeros(shape) if gradient is None else np.array(gradient, np.float64)
    checks.check_gradient(Argument(name, gradient.shape, "float64", CPU), tuple(shape))
    return gradient
