"""Each operator on the CPU: the reference's equations around WKV7, on one span of tokens at a time."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from ..._core import spans
from ..._core.operator import Buffers
from ..._core.serve import serve
from ..._core.spans import Arrays, Passed
from ..wkv7 import cpu_span
from ..wkv7.cpu_decay import sigmoid
from .problem import WEIGHTS, Problem, TimeMixWeights

_TOKENS = ("r", "w", "k", "v", "rate", "g", "v_first", "v_gate")
_LEAST_LENGTH = 1e-12


def _dot(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Over each head's channels."""
    return (x[..., None, :] @ y[..., None])[..., 0]


def _over_tokens(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.einsum("slhn,slhn->hn", x, y)


def _run(W: TimeMixWeights, eps: float, start: np.ndarray, x: Arrays) -> Passed:
    r, k, v, g, size = x["r"], x["k"], x["v"], x["g"], start.shape[-1]
    if W.v0 is not None:
        share = sigmoid(W.v0 + x["v_gate"])
        v = v + (x["v_first"] - v) * share
    c, scaled = sigmoid(W.a0 + x["rate"]), k * W.k_k
    length = np.sqrt(_dot(scaled, scaled))
    kk, growth = scaled / np.maximum(length, _LEAST_LENGTH), 1 + (c - 1) * W.k_a
    new_k = k * growth
    operands = {"r": r, "w": W.w0 + x["w"], "k": new_k, "v": v, "a": -kk, "b": kk * c}
    (y,), final, through_wkv7 = cpu_span.run(start, operands, "logit")
    ones = np.ones(size, y.dtype)
    centred = y - _dot(y, ones) / size
    deviation = np.sqrt(_dot(centred, centred) / size + eps)
    normalized, bonus = centred / deviation, _dot(r * W.r_k, new_k)
    ungated = normalized * W.norm_weight + W.norm_bias + bonus * v

    def pull_back(doutputs: Sequence[np.ndarray], dfinal: np.ndarray) -> tuple[Arrays, np.ndarray]:
        dungated = doutputs[0] * g
        dnormalized, dbonus = dungated * W.norm_weight, _dot(dungated, v)
        dy = dnormalized - _dot(dnormalized, ones) / size - normalized * (_dot(dnormalized, normalized) / size)
        d, dstart = through_wkv7([dy / deviation], dfinal)

        dnew_k, dv, dkk = d["k"] + dbonus * r * W.r_k, d["v"] + dungated * bonus, d["b"] * c - d["a"]
        dscaled = (dkk - kk * (_dot(dkk, kk) * (length > _LEAST_LENGTH))) / np.maximum(length, _LEAST_LENGTH)
        dgrowth, through_bonus, complement = dnew_k * k, dbonus * new_k, sigmoid(-W.a0 - x["rate"])
        drate = (d["b"] * kk + dgrowth * W.k_a) * c * complement
        gradients = {
            "r": d["r"] + through_bonus * W.r_k,
            "w": d["w"],
            "k": dnew_k * growth + dscaled * W.k_k,
            "v": dv,
            "rate": drate,
            "g": doutputs[0] * ungated,
            "w0": d["w"].sum((0, 1)),
            "a0": drate.sum((0, 1)),
            "k_k": _over_tokens(dscaled, k),
            "k_a": -_over_tokens(dgrowth, complement),
            "r_k": _over_tokens(through_bonus, r),
            "norm_weight": _over_tokens(dungated, normalized),
            "norm_bias": dungated.sum((0, 1)),
        }
        if W.v0 is not None:
            dold_v = dv * sigmoid(-W.v0 - x["v_gate"])
            dv_gate = dold_v * (x["v_first"] - x["v"]) * share
            gradients |= {"v": dold_v, "v_first": dv * share, "v_gate": dv_gate, "v0": dv_gate.sum((0, 1))}
        return gradients, dstart

    return [ungated * g], final, pull_back


def _recurrence(problem: Problem, x: Buffers) -> spans.Recurrence:
    dtype, weights = spans.working_dtype(problem.dtype), [name for name in WEIGHTS if name in x]
    run = partial(_run, TimeMixWeights(*[x[name].astype(dtype, copy=False) for name in weights]), problem.eps)
    shape = problem.heads, problem.size, problem.size
    return spans.Recurrence(run, [name for name in _TOKENS if name in x], ["out"], shape, dtype, weights=weights)


def forward(problem: Problem, x: Buffers) -> None:
    spans.forward(_recurrence(problem, x), problem, x)


def backward(problem: Problem, x: Buffers) -> None:
    spans.backward(_recurrence(problem, x), problem, x)


def advance(problem: Problem, x: Buffers) -> None:
    serve(_recurrence(problem, x), problem, x)
