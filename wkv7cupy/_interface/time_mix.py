"""The time mix."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import _arrays
from .._core.values import flag, number
from .._operators.time_mix import ADVANCE, FORWARD
from .._operators.time_mix.problem import TimeMixGradients, TimeMixWeights, gather, in_order
from .arrays import Array, Indices


def time_mix(
    r: Array,
    w: Array,
    k: Array,
    v: Array,
    rate: Array,
    g: Array,
    weights: TimeMixWeights,
    state: Array | None = None,
    *,
    v_first: Array | None = None,
    v_gate: Array | None = None,
    eps: float = 64e-5,
    mask: Array | None = None,
    cu_seqlens: Indices | None = None,
    reverse: bool = False,
    return_state: bool = True,
    kernel: str = "auto",
) -> tuple[Array, Array | Any]:
    """Run all that a time-mix layer does between its projections, and return `out` and the final state.

    For each token and head, with σ the sigmoid and sums over the head's channels:

        v   ← v + (v_first − v) σ(v0 + v_gate)              only if the three are given, as after the first layer
        c   = σ(a0 + rate)
        kk  = k k_k / max(‖k k_k‖, 1e-12)
        k   ← k (1 + (c − 1) k_a)
        y   = wkv7(r, w0 + w, k, v, −kk, kk c, decay="logit")
        out = ((y − mean y) / sqrt(var y + eps) norm_weight + norm_bias + (Σ r k r_k) v) g

    PyTorch and JAX differentiate this call. For other arrays, see `time_mix_vjp`.

    Args:
        r, w, k, v, rate, g, v_first, v_gate: `[B, T, H, N]` with N up to 256, in one dtype.
        weights: each `[H, N]`, all in the tokens' dtype or all float32.
        state, mask, cu_seqlens, reverse, return_state, kernel: as for `wkv7`.
    """
    arrays = *in_order((r, w, k, v, rate, g, v_first, v_gate), weights), state, mask, cu_seqlens
    options = number("eps", eps), kernel, flag("reverse", reverse), flag("return_state", return_state)
    results = _arrays.call(FORWARD, arrays, *options)
    return results["out"], results.get("final")


def time_mix_vjp(
    r: Array,
    w: Array,
    k: Array,
    v: Array,
    rate: Array,
    g: Array,
    weights: TimeMixWeights,
    state: Array | None = None,
    *,
    v_first: Array | None = None,
    v_gate: Array | None = None,
    eps: float = 64e-5,
    mask: Array | None = None,
    cu_seqlens: Indices | None = None,
    reverse: bool = False,
    return_state: bool = True,
    kernel: str = "auto",
) -> tuple[Array, Array | Any, Callable[..., TimeMixGradients]]:
    """Run `time_mix` on arrays that have no autodiff, and return `out`, the final state and `backward`.

    `backward(dout, dstate=None)` returns the named tuple `(r, w, k, v, rate, g, weights, state, v_first, v_gate)` of
    gradients, and may be called again. It reads the inputs, so leave them unchanged until then.
    """
    arrays = *in_order((r, w, k, v, rate, g, v_first, v_gate), weights), state, mask, cu_seqlens
    options = number("eps", eps), kernel, flag("reverse", reverse), flag("return_state", return_state)
    results, pull_back = _arrays.vjp(FORWARD, arrays, *options)

    def backward(dout: Array, dstate: Array | None = None) -> TimeMixGradients:
        """Return the inputs' gradients, given those of `out` and of the final state."""
        return gather(pull_back(dout, dstate))

    return results["out"], results.get("final"), backward


def time_mix_advance(
    r: Array,
    w: Array,
    k: Array,
    v: Array,
    rate: Array,
    g: Array,
    weights: TimeMixWeights,
    state: Array,
    *,
    v_first: Array | None = None,
    v_gate: Array | None = None,
    eps: float = 64e-5,
    slots: Indices | None = None,
    save_to: Indices | None = None,
    mask: Array | None = None,
    cu_seqlens: Indices | None = None,
    kernel: str = "auto",
) -> Array:
    """Run `time_mix` for inference on a pool of states, update the pool in place, and return `out`.

    `state`, `slots` and `save_to` are those of `advance`.
    """
    arrays = *in_order((r, w, k, v, rate, g, v_first, v_gate), weights), state, mask, cu_seqlens, slots, save_to
    return _arrays.call(ADVANCE, arrays, number("eps", eps), kernel)["out"]
