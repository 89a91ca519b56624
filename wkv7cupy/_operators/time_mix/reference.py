"""The specification of the time mix and its gradients, in float64.

For each token and head, with σ the sigmoid and sums over the head's channels:

    v   ← v + (v_first − v) σ(v0 + v_gate)              only if the three are given
    c   = σ(a0 + rate)
    kk  = k k_k / max(‖k k_k‖, 1e-12)
    k   ← k (1 + (c − 1) k_a)
    y   = wkv7(r, w0 + w, k, v, −kk, kk c, decay="logit")
    out = ((y − mean y) / sqrt(var y + eps) norm_weight + norm_bias + (Σ r k r_k) v) g
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..._core import host
from ..._core.values import flag, number
from ..wkv7 import reference
from ..wkv7.problem import STATE
from .problem import INPUTS, TimeMixGradients, TimeMixWeights, in_order, pose

_sum = partial(np.sum, axis=-1, keepdims=True)
_mean = partial(np.mean, axis=-1, keepdims=True)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))


def time_mix(*arguments: Any, **options: Any) -> tuple[np.ndarray, Any]:
    """Return `out` and the final state. The arguments are those of `time_mix_vjp`."""
    return time_mix_vjp(*arguments, **options)[:2]


@np.errstate(all="ignore")
def time_mix_vjp(
    r: Any,
    w: Any,
    k: Any,
    v: Any,
    rate: Any,
    g: Any,
    weights: TimeMixWeights,
    state: ArrayLike | None = None,
    *,
    v_first: Any = None,
    v_gate: Any = None,
    eps: float = 64e-5,
    mask: ArrayLike | None = None,
    cu_seqlens: ArrayLike | None = None,
    reverse: bool = False,
    return_state: bool = True,
) -> tuple[np.ndarray, Any, Callable[..., TimeMixGradients]]:
    """Return `out`, the final state, and `backward(dout, dstate=None)`."""
    arrays = [*map(host.as_float64, (*in_order((r, w, k, v, rate, g, v_first, v_gate), weights), state))]
    options = number("eps", eps), "auto", flag("reverse", reverse)
    problem, steps = host.walk(pose, dict(zip((*INPUTS, STATE), arrays)), mask, cu_seqlens, *options)
    live = host.live_tokens(problem, steps)[..., None, None]
    r, w, k, v, rate, g, v_first, v_gate = (0.0 if x is None else np.where(live, x, 0) for x in arrays[:8])
    W = TimeMixWeights(*arrays[8:-1])

    share = _sigmoid(W.v0 + v_gate) if problem.residual else 0.0
    mixed_v = v + (v_first - v) * share
    c = _sigmoid(W.a0 + rate)
    length = np.sqrt(_sum((k * W.k_k) ** 2))
    kk = k * W.k_k / np.maximum(length, 1e-12)
    growth = 1 + (c - 1) * W.k_a
    sequences: dict[str, Any] = {
        "mask": mask,
        "cu_seqlens": cu_seqlens,
        "reverse": reverse,
        "return_state": return_state,
    }
    y, final, through_wkv7 = reference.vjp(
        r, W.w0 + w, k * growth, mixed_v, -kk, kk * c, state, decay="logit", **sequences
    )
    deviation = np.sqrt(_mean((y - _mean(y)) ** 2) + eps)
    normalized, bonus = (y - _mean(y)) / deviation, _sum(r * k * growth * W.r_k)
    ungated = normalized * W.norm_weight + W.norm_bias + bonus * mixed_v

    @np.errstate(all="ignore")
    def backward(dout: ArrayLike, dstate: ArrayLike | None = None) -> TimeMixGradients:
        dout = np.where(live, host.incoming("dout", np.asarray(dout), y.shape), 0)
        dungated = dout * g
        dnormalized, dbonus = dungated * W.norm_weight, _sum(dungated * mixed_v)
        dy = (dnormalized - _mean(dnormalized) - normalized * _mean(dnormalized * normalized)) / deviation
        d = through_wkv7(dy, dstate)

        dnew_k, dmixed_v, dkk = d.k + dbonus * r * W.r_k, d.v + dungated * bonus, d.b * c - d.a
        dscaled = (dkk - kk * _sum(dkk * kk) * (length > 1e-12)) / np.maximum(length, 1e-12)
        drate = (d.b * kk + dnew_k * k * W.k_a) * c * (1 - c)
        dv_gate = dmixed_v * (v_first - v) * share * (1 - share)
        by_token = d.w, drate, dscaled * k, dnew_k * k * (c - 1), dbonus * r * k * growth, dungated * normalized
        sums = [x.sum((0, 1)) for x in (*by_token, dungated, dv_gate)]
        return TimeMixGradients(
            r=d.r + dbonus * k * growth * W.r_k,
            w=d.w,
            k=dnew_k * growth + dscaled * W.k_k,
            v=dmixed_v * (1 - share),
            rate=drate,
            g=dout * ungated,
            weights=TimeMixWeights(*(sums if problem.residual else sums[:-1])),
            state=d.state,
            v_first=dmixed_v * share if problem.residual else None,
            v_gate=dv_gate if problem.residual else None,
        )

    return ungated * g, final, backward
