"""The specification: WKV7 and its gradients as a plain float64 loop over tokens.

For each sequence and head, with state S[value, key] and per-channel decay d:

    u = S a        S ← S·diag(d) + u bᵀ + v kᵀ        y = S r

Axes: s sequence, h head, i value channel, j key channel. Each step takes one token from every sequence that has one
left. Arguments are those of `wkv7cupy.wkv7`, as NumPy arrays, and every result is float64.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..._core import host
from ..._core.values import flag
from .problem import STATE, A, B, K, R, V, W, measure, with_sizes


class Gradients(NamedTuple):
    """The gradient of each input. `state` is None if no state was given."""

    r: Any
    w: Any
    k: Any
    v: Any
    a: Any
    b: Any
    state: Any


_outer = partial(np.einsum, "shi,shj->shij")
_over_keys = partial(np.einsum, "shij,shj->shi")
_over_values = partial(np.einsum, "shij,shi->shj")


def _decay(w: np.ndarray, form: str) -> tuple[np.ndarray, np.ndarray]:
    """Return d and its derivative by w."""
    if form == "factor":
        return w, np.ones_like(w)
    if form == "log":
        return np.exp(w), np.exp(w)
    if form == "loglog":
        rate = np.exp(np.minimum(w, 700))  # d has long been 0 by then, and inf * 0 is NaN
        return np.exp(-rate), -rate * np.exp(-rate)
    sigmoid, complement = np.exp(-np.logaddexp(0, -w)), np.exp(-np.logaddexp(0, w))
    d = np.exp(-math.exp(-0.5) * sigmoid)
    return d, -math.exp(-0.5) * sigmoid * complement * d


def _step(S: np.ndarray, d: np.ndarray, k: np.ndarray, v: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    u = _over_keys(S, a)
    return S * d[:, :, None, :] + _outer(u, b) + _outer(v, k)


def wkv7(
    r: ArrayLike,
    w: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    state: ArrayLike | None = None,
    *,
    decay: str,
    mask: ArrayLike | None = None,
    cu_seqlens: ArrayLike | None = None,
    reverse: bool = False,
    return_state: bool = True,
) -> tuple[np.ndarray, Any]:
    """Return `y` and the final state."""
    call = _prepare((r, w, k, v, a, b), state, decay, mask, cu_seqlens, reverse)
    y, final, _ = _forward(call, checkpoint_every=0)
    return y, final if flag("return_state", return_state) else None


def vjp(
    r: ArrayLike,
    w: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    state: ArrayLike | None = None,
    *,
    decay: str,
    mask: ArrayLike | None = None,
    cu_seqlens: ArrayLike | None = None,
    reverse: bool = False,
    return_state: bool = True,
) -> tuple[np.ndarray, Any, Callable[..., Gradients]]:
    """Return `y`, the final state, and `backward(dy, dstate=None)`."""
    call = _prepare((r, w, k, v, a, b), state, decay, mask, cu_seqlens, reverse)
    span = math.isqrt(len(call.steps)) + 1  # so that about 2√T states are held at once
    y, final, checkpoints = _forward(call, span)

    def backward(dy: ArrayLike, dstate: ArrayLike | None = None) -> Gradients:
        dy, dS = host.incoming("dy", np.asarray(dy), y.shape), host.incoming("dstate", dstate, final.shape)
        dr, dw, dk, dv, da, db = _backward(call, checkpoints, span, dy, dS)
        if state is None:
            return Gradients(dr, dw, dk, dv, da, db, None)
        shared = np.shape(state) != dS.shape
        return Gradients(dr, dw, dk, dv, da, db, dS.sum(0).reshape(np.shape(state)) if shared else dS)

    return y, final if flag("return_state", return_state) else None, backward


class _Call(NamedTuple):
    tokens: list[np.ndarray]  # r, w, k, v, a, b
    decay: str
    start: np.ndarray  # each sequence's initial state
    steps: host.Steps


@np.errstate(all="ignore")
def _forward(call: _Call, checkpoint_every: int) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    r, w, k, v, a, b = call.tokens
    S, y, checkpoints = call.start.copy(), np.zeros(v.shape), []
    for n, (s, t) in enumerate(call.steps):
        if checkpoint_every and n % checkpoint_every == 0:
            checkpoints.append(S[s])
        d, _ = _decay(w[t], call.decay)
        S[s] = after = _step(S[s], d, k[t], v[t], a[t], b[t])
        y[t] = _over_keys(after, r[t])
    return y, S, checkpoints


@np.errstate(all="ignore")
def _backward(
    call: _Call, checkpoints: list[np.ndarray], span: int, dy: np.ndarray, dS: np.ndarray
) -> list[np.ndarray]:
    """Return the tokens' gradients, and carry `dS` in place from the final state back to the initial one."""
    r, w, k, v, a, b = call.tokens
    dr, dw, dk, dv, da, db = gradients = [np.zeros(x.shape) for x in call.tokens]
    S = np.empty(dS.shape)
    for n in reversed(range(len(checkpoints))):
        steps, states_before = call.steps[n * span : (n + 1) * span], []
        S[steps[0][0]] = checkpoints[n]
        for s, t in steps:
            states_before.append(S[s])
            d, _ = _decay(w[t], call.decay)
            S[s] = after = _step(states_before[-1], d, k[t], v[t], a[t], b[t])
            dr[t] = _over_values(after, dy[t])
        for (s, t), before in zip(reversed(steps), reversed(states_before)):
            d, slope = _decay(w[t], call.decay)
            dafter = dS[s] + _outer(dy[t], r[t])
            du = _over_keys(dafter, b[t])
            dw[t] = np.einsum("shij,shij->shj", dafter, before) * slope
            dk[t] = _over_values(dafter, v[t])
            dv[t] = _over_keys(dafter, k[t])
            da[t] = _over_values(before, du)
            db[t] = _over_values(dafter, _over_keys(before, a[t]))
            dS[s] = dafter * d[:, :, None, :] + _outer(du, a[t])
    return gradients


def _prepare(tokens: Any, state: Any, decay: str, mask: Any, offsets: Any, reverse: bool) -> _Call:
    tokens, state = [np.asarray(x, np.float64) for x in tokens], host.as_float64(state)
    arrays = dict(zip(map(with_sizes, (R, W, K, V, A, B, STATE)), (*tokens, state)))
    sizes, steps = host.walk(measure, arrays, mask, offsets, decay, flag("reverse", reverse))
    shape = (sizes.sequences, sizes.heads, sizes.V, sizes.K)
    return _Call(tokens, decay, np.broadcast_to(0.0 if state is None else state, shape), steps)
