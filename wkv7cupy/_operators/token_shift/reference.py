"""The specification of the token shift and its gradients, in float64:  mixed[m] = x + (previous − x) mix[m]."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..._core import host
from ..._core.values import flag
from .problem import LAST, MIX, TokenShiftGradients, X, check_count, pose


def token_shift(*arguments: Any, **options: Any) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
    """Return `mixed` and `last`. The arguments are those of `token_shift_vjp`."""
    return token_shift_vjp(*arguments, **options)[:2]


@np.errstate(all="ignore")
def token_shift_vjp(
    x: Any,
    mix: Any,
    last: Any = None,
    *,
    mask: ArrayLike | None = None,
    cu_seqlens: ArrayLike | None = None,
    reverse: bool = False,
) -> tuple[tuple[np.ndarray, ...], np.ndarray, Callable[..., TokenShiftGradients]]:
    """Return `mixed`, `last`, and `backward(dmixed, dlast=None)`."""
    x, mix, last = map(host.as_float64, (x, mix, last))
    problem, steps = host.walk(pose, {X: x, MIX: mix, LAST: last}, mask, cu_seqlens, flag("reverse", reverse))
    live = host.live_tokens(problem, steps)[..., None]
    x, previous = np.where(live, x, 0), np.zeros(x.shape)
    final = np.zeros((problem.sequences, problem.width)) if last is None else last.copy()
    for s, t in steps:
        previous[t], final[s] = final[s], x[t]

    @np.errstate(all="ignore")
    def backward(dmixed: Any, dlast: ArrayLike | None = None) -> TokenShiftGradients:
        each = [host.incoming("dmixed", gradient, x.shape) for gradient in check_count(dmixed, len(mix))]
        dmixed, passed = np.where(live, each, 0), host.incoming("dlast", dlast, final.shape)
        dprevious = np.einsum("mbtc,mc->btc", dmixed, mix)
        dx = dmixed.sum(0) - dprevious
        for s, t in reversed(steps):
            dx[t] += passed[s]
            passed[s] = dprevious[t]
        dmix = np.einsum("mbtc,btc->mc", dmixed, previous - x)
        return TokenShiftGradients(dx, dmix, None if last is None else passed)

    return tuple(x + (previous - x) * row for row in mix), final, backward
