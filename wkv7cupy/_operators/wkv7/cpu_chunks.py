"""WKV7 on the CPU, 16 tokens at a time, as matrix products. It divides by decays, so they must not be small.

With P the product of a chunk's decays up to a token, and P' up to the token before, the state S / P has no decay:

    Q = [a P'; r P]        K = [b / P; k / P]        W = [u; v]        M = Q Kᵀ, where a token sees only the past
    [u; y] = Q Z + M W     Z ← P (Z + Kᵀ W)          for Z = Sᵀ

Each of Q, K and W has a row for each token in each half. u is on both sides, so it takes a triangular inverse.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..._core.spans import Arrays, Passed
from . import cpu_decay

CHUNK = 16
LEAST_DECAY = 1 / 4  # The gradient of d loses a factor of about 1 / d to cancellation.
# OpenBLAS starts its own threads for a larger product. They spin afterwards, on the cores that PyTorch's need.
_MOST_MULTIPLICATIONS = 2**18

_FIRST, _SECOND = np.s_[..., :CHUNK, :], np.s_[..., CHUNK:, :]
_UP_TO, _BEFORE = np.tri(CHUNK, dtype=np.float32), np.tri(CHUNK, k=-1, dtype=np.float32)
_PAST = np.block([[_BEFORE, _BEFORE], [_UP_TO, _UP_TO]])
_DECAYED = np.block([[_BEFORE] * 2] * 2)  # the same, but for the terms of y that have met no decay
_DISTANCE = np.arange(CHUNK)[:, None] ^ np.arange(CHUNK)
_CORNERS = [_BEFORE * (_DISTANCE // size == 1) for size in (1, 2, 4, 8)]  # between neighbouring blocks of each size


def _t(x: np.ndarray) -> np.ndarray:
    return x.swapaxes(-1, -2)


def _product(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    rows = _MOST_MULTIPLICATIONS // (y.shape[-2] * y.shape[-1])
    if x.shape[-2] <= rows:
        return x @ y
    return np.concatenate([x[..., row : row + rows, :] @ y for row in range(0, x.shape[-2], rows)], axis=-2)


def _inverse(lower: np.ndarray) -> np.ndarray:
    """(I − lower)⁻¹, from that of diagonal blocks that double in size. A power series would cancel badly."""
    inverse = lower * _CORNERS[0] + np.eye(CHUNK, dtype=lower.dtype)
    for corner in _CORNERS[1:]:
        inverse += inverse @ (lower * corner) @ inverse
    return inverse


def _chunked(x: np.ndarray) -> np.ndarray:
    """From [S, L, H, N] to [chunks, S, H, CHUNK, N]. Tokens of zeros, which change nothing, fill the last chunk."""
    count, length, heads, size = x.shape
    if length % CHUNK:
        x = np.concatenate([x, np.zeros((count, -length % CHUNK, heads, size), x.dtype)], axis=1)
    return x.reshape(count, -1, CHUNK, heads, size).transpose(1, 0, 3, 2, 4)


def _unchunked(x: np.ndarray, length: int) -> np.ndarray:
    return x.transpose(1, 0, 3, 2, 4).reshape(x.shape[1], -1, x.shape[2], x.shape[4])[:, :length]


def _halves(like: np.ndarray) -> np.ndarray:
    """Room for two halves. It lies in memory token by token, as the inputs do, which makes NumPy's loops long."""
    chunks, count, heads, _, size = like.shape
    return np.empty((count, chunks, 2 * CHUNK, heads, size), like.dtype).transpose(1, 0, 3, 2, 4)


def run(start: np.ndarray, x: Arrays, form: str) -> Passed:
    length = x["r"].shape[1]
    r, log_d, k, v, a, b = map(_chunked, (x["r"], cpu_decay.logarithm(x["w"], form), x["k"], x["v"], x["a"], x["b"]))
    P, Q, K, W = (_halves(r) for _ in range(4))
    np.exp(np.matmul(_PAST[:, :CHUNK], log_d, out=P), out=P)
    last = _t(P[..., -1:, :])
    np.multiply(a, P[_FIRST], out=Q[_FIRST])
    np.multiply(r, P[_SECOND], out=Q[_SECOND])
    np.divide(b, P[_SECOND], out=K[_FIRST])
    np.divide(k, P[_SECOND], out=K[_SECOND])
    W[_SECOND] = v
    M = Q @ _t(K)
    M *= _PAST
    inverse, from_v = _inverse(M[..., :CHUNK, :CHUNK]), M[..., :CHUNK, CHUNK:] @ v

    y, states = np.empty_like(v), [np.ascontiguousarray(_t(start))]
    for n in range(len(r)):
        from_state = _product(Q[n], states[n])
        np.matmul(inverse[n], from_state[_FIRST] + from_v[n], out=W[n][_FIRST])
        np.add(from_state[_SECOND], M[n][_SECOND] @ W[n], out=y[n])
        Z = _product(_t(K[n]), W[n])
        Z += states[n]
        Z *= last[n]
        states.append(Z)

    def pull_back(doutputs: Sequence[np.ndarray], dS: np.ndarray) -> tuple[Arrays, np.ndarray]:
        dy, dv, dlast = _chunked(doutputs[0]), np.empty_like(v), np.empty_like(_t(last))
        dO, dQ, dK = (_halves(r) for _ in range(3))  # O is [u; y]
        dO[_SECOND], dZ = dy, np.ascontiguousarray(_t(dS))
        for n in reversed(range(len(r))):
            dlast[n, :, :, 0] = np.einsum("shji,shji->shj", dZ, states[n + 1])
            dZ = dZ * last[n]
            dW = _product(K[n], dZ) + _t(M[n][_SECOND]) @ dy[n]
            du = np.matmul(_t(inverse[n]), dW[_FIRST], out=dO[n][_FIRST])
            np.add(dW[_SECOND], _t(M[n, ..., :CHUNK, CHUNK:]) @ du, out=dv[n])
            dM = dO[n] @ _t(W[n]) * _DECAYED
            np.add(_product(dO[n], _t(states[n])), dM @ K[n], out=dQ[n])
            np.add(_product(W[n], _t(dZ)), _t(dM) @ Q[n], out=dK[n])
            dZ += _product(_t(Q[n]), dO[n])
        dlog_P, through_K = Q * dQ, K * dK
        dlog_P[_SECOND] -= through_K[_FIRST] + through_K[_SECOND]
        dlog_d = _t(_PAST[:, :CHUNK]) @ dlog_P + dlast
        # A token's part in its own y comes only now. It can be far the largest, and above it would only cancel.
        dy_u, dy_v = (np.einsum("...i,...i", dy, W[half])[..., None] for half in (_FIRST, _SECOND))
        dr, da = dQ[_SECOND] * P[_SECOND] + dy_u * b + dy_v * k, dQ[_FIRST] * P[_FIRST]
        dk, db = dK[_SECOND] / P[_SECOND] + dy_v * r, dK[_FIRST] / P[_SECOND] + dy_u * r
        named = {name: _unchunked(each, length) for name, each in zip("rwkvab", (dr, dlog_d, dk, dv, da, db))}
        return named | {"w": cpu_decay.from_logarithm(named["w"], x["w"], form)}, _t(dZ)

    return [_unchunked(y, length)], _t(states[-1]), pull_back
