"""WKV7 on the CPU, token by token: for decoding, and for whatever chunks cannot do. It never divides by a decay."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..._core.spans import Arrays, Passed
from . import cpu_decay


def _outers(*pairs: np.ndarray) -> np.ndarray:
    """p qᵀ + s tᵀ for the rows (p, s, q, t), as one product, which is several times as fast as broadcasting."""
    rows = np.concatenate(pairs, axis=-2)
    return rows[..., :2, :].swapaxes(-1, -2) @ rows[..., 2:, :]


def run(start: np.ndarray, x: Arrays, form: str) -> Passed:
    # Each token is a row [S, H, 1, N].
    r, d, k, v, a, b = (
        each.swapaxes(0, 1)[..., None, :]
        for each in (x["r"], cpu_decay.factor(x["w"], form), x["k"], x["v"], x["a"], x["b"])
    )

    def step(S: np.ndarray, t: int) -> np.ndarray:
        after = S * d[t]
        after += _outers(a[t] @ S.swapaxes(-1, -2), v[t], b[t], k[t])
        return after

    y, S = np.empty_like(v), (start := np.ascontiguousarray(start))
    for t in range(len(r)):
        S = step(S, t)
        np.matmul(r[t], S.swapaxes(-1, -2), out=y[t])

    def pull_back(doutputs: Sequence[np.ndarray], dS: np.ndarray) -> tuple[Arrays, np.ndarray]:
        dy, states, dS = doutputs[0].swapaxes(0, 1)[..., None, :], [start], np.ascontiguousarray(dS)
        for t in range(len(r)):
            states.append(step(states[-1], t))
        dr, dd, dk, dv, da, db = gradients = np.empty((6, *r.shape), r.dtype)
        for t in reversed(range(len(r))):
            after, before = states.pop(), states[-1]
            dS = dS + np.einsum("shoi,shoj->shij", dy[t], r[t])
            u, du = a[t] @ before.swapaxes(-1, -2), b[t] @ dS.swapaxes(-1, -2)
            dr[t], dk[t], dv[t], da[t], db[t] = (
                dy[t] @ after,
                v[t] @ dS,
                k[t] @ dS.swapaxes(-1, -2),
                du @ before,
                u @ dS,
            )
            dd[t, :, :, 0] = np.einsum("shij,shij->shj", dS, before)
            dS *= d[t]
            dS += np.einsum("shoi,shoj->shij", du, a[t])
        named = dict(zip("rwkvab", gradients[..., 0, :].swapaxes(1, 2)))
        return named | {"w": cpu_decay.from_factor(named["w"], x["w"], form)}, dS

    return [y[..., 0, :].swapaxes(0, 1)], S, pull_back
