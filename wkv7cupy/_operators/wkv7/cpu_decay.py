"""Each form of the decay d on the CPU, in the dtype of w."""

from __future__ import annotations

import math

import numpy as np

_MOST_LOGLOG = 80  # d has long been 0 by then, and inf * 0 is NaN


def sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def logarithm(w: np.ndarray, form: str) -> np.ndarray:
    if form == "logit":
        return -math.exp(-0.5) / (1 + np.exp(-w))
    if form == "loglog":
        return -np.exp(np.minimum(w, _MOST_LOGLOG))
    return np.log(w) if form == "factor" else w


def factor(w: np.ndarray, form: str) -> np.ndarray:
    """An error in a factor near 1 compounds over thousands of tokens, and NumPy's float32 `exp` is two bits off."""
    return w if form == "factor" else np.exp(logarithm(w, form), dtype=np.float64).astype(w.dtype)


def from_logarithm(dlog: np.ndarray, w: np.ndarray, form: str) -> np.ndarray:
    """The gradient of w, from that of log d."""
    if form == "logit":
        return dlog * logarithm(w, form) * sigmoid(-w)
    if form == "loglog":
        return dlog * logarithm(w, form)
    return dlog / w if form == "factor" else dlog


def from_factor(dd: np.ndarray, w: np.ndarray, form: str) -> np.ndarray:
    """The gradient of w, from that of d."""
    return dd if form == "factor" else from_logarithm(dd * factor(w, form), w, form)
