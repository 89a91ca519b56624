"""WKV7 on one span of tokens on the CPU: by chunks where they are right, and otherwise token by token."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..._core.spans import Arrays, Passed
from . import cpu_chunks, cpu_decay, cpu_steps, reference
from .problem import TOKENS

_FEWEST_TOKENS = 4  # for which a chunk is quicker


def run(start: np.ndarray, x: Arrays, form: str) -> Passed:
    if x["r"].shape[1] < _FEWEST_TOKENS or (strong := _has_strong_decay(x["w"], form)).all():
        return cpu_steps.run(start, x, form)

    def by_steps(heads: np.ndarray) -> Passed:
        return cpu_steps.run(start[heads][:, None], {name: _take(each, heads) for name, each in x.items()}, form)

    # In a chunk, a NaN would reach earlier tokens, and dividing by the decays can overflow.
    (y,), final, through_chunks = cpu_chunks.run(start, x, form)
    if (wrong := strong | _is_spoiled(y) | _is_spoiled(final.swapaxes(1, 2))).any():
        (right_y,), right_final, _ = by_steps(wrong)
        y.swapaxes(1, 2)[wrong], final[wrong] = right_y[:, :, 0], right_final[:, 0]

    def pull_back(doutputs: Sequence[np.ndarray], dfinal: np.ndarray) -> tuple[Arrays, np.ndarray]:
        gradients, dstart = through_chunks(doutputs, dfinal)
        # A NaN in any input shows in the gradient of w or in that of the state.
        if (heads := wrong | _is_spoiled(gradients["w"]) | _is_spoiled(dstart.swapaxes(1, 2))).any():
            right, right_dstart = by_steps(heads)[2]([_take(doutputs[0], heads)], dfinal[heads][:, None])
            dstart[heads] = right_dstart[:, 0]
            for name in TOKENS:
                gradients[name].swapaxes(1, 2)[heads] = right[name][:, :, 0]
        return gradients, dstart

    return [y], final, pull_back


def _has_strong_decay(w: np.ndarray, form: str) -> np.ndarray:
    """For each sequence and head."""
    if form == "logit":  # whose decays are above 0.54
        return np.zeros((w.shape[0], w.shape[2]), bool)
    strongest = w.max(1).max(2) if form == "loglog" else w.min(1).min(2)
    return cpu_decay.factor(strongest, form) < cpu_chunks.LEAST_DECAY


def _is_spoiled(x: np.ndarray) -> np.ndarray:
    """For each sequence and head of [S, any, H, N]."""
    return ~np.isfinite(np.einsum("slhn->sh", x))


def _take(x: np.ndarray, heads: np.ndarray) -> np.ndarray:
    """Those heads of [S, L, H, N], each as a sequence of one head."""
    return x.swapaxes(1, 2)[heads][:, :, None]


def by_reference(start: np.ndarray, x: Arrays, form: str) -> Passed:
    """For float64 inputs, which get the specification's own bits."""
    y, final, backward = reference.vjp(x["r"], x["w"], x["k"], x["v"], x["a"], x["b"], start, decay=form)

    def pull_back(doutputs: Sequence[np.ndarray], dfinal: np.ndarray) -> tuple[Arrays, np.ndarray]:
        *gradients, dstart = backward(doutputs[0], dfinal)
        return dict(zip(TOKENS, gradients)), dstart

    return [y], final, pull_back
