"""WKV7 itself."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Integral
from typing import Any

from .. import _arrays
from .._core.values import flag
from .._operators.wkv7 import ADVANCE, FORWARD, STATES
from ..reference import Gradients
from . import padding
from .arrays import Array, Indices


def wkv7(
    r: Array,
    w: Array,
    k: Array,
    v: Array,
    a: Array,
    b: Array,
    state: Array | None = None,
    *,
    decay: str,
    mask: Array | None = None,
    cu_seqlens: Indices | None = None,
    reverse: bool = False,
    return_state: bool = True,
    kernel: str = "auto",
) -> tuple[Array, Array | Any]:
    """Run WKV7 and return `y` and the final state, as arrays of the caller's kind on the caller's device.

    For each sequence and head, with state S[value, key] and per-channel decay d:

        u = S a        S ← S·diag(d) + u bᵀ + v kᵀ        y = S r

    PyTorch and JAX differentiate this call. For other arrays, see `vjp`.

    Args:
        r, w, k, v, a, b: `[B, T, H, N]` with N up to 256, all float32, bfloat16 or float16 (on the CPU, float64 too).
            `w` may be float32 beside 16-bit inputs. `v`, and with it `y`, may have a size V beside the others' K, at
            the cost of padding to the larger. The state is then `[sequences, H, V, K]`.
        state: `[sequences, H, N, N]`, or `[H, N, N]` or `[1, H, N, N]` to share one. None is zeros.
        decay: how `w` gives d. "factor": w. "log": exp(w). "loglog": exp(−exp(w)). "logit": exp(−e^−½·sigmoid(w)).
        mask: `[B, T]`. A token whose mask is 0 leaves the state untouched, and its `y` and gradients are zero.
        cu_seqlens: with B = 1, the `sequences + 1` offsets of packed sequences, from 0.
        reverse: run each sequence from its last token to its first.
        return_state: if False, return None for the state and spend no memory on it.
        kernel: "scan" (fp32), "tile" (bf16 tensor cores), or "auto" for the faster that applies.
    """
    options = decay, kernel, flag("reverse", reverse), flag("return_state", return_state)
    call = _arrays.call if padding.is_needless(k, v) else padding.call
    results = call(FORWARD, (r, w, k, v, a, b, state, mask, cu_seqlens), *options)
    return results["y"], results.get("final")


def vjp(
    r: Array,
    w: Array,
    k: Array,
    v: Array,
    a: Array,
    b: Array,
    state: Array | None = None,
    *,
    decay: str,
    mask: Array | None = None,
    cu_seqlens: Indices | None = None,
    reverse: bool = False,
    return_state: bool = True,
    kernel: str = "auto",
) -> tuple[Array, Array | Any, Callable[..., Gradients]]:
    """Run `wkv7` on arrays that have no autodiff, and return `y`, the final state and `backward`.

    `backward(dy, dstate=None)` returns the named tuple `(r, w, k, v, a, b, state)` of gradients, and may be called
    again. It reads the inputs, so leave them unchanged until then.
    """
    options = decay, kernel, flag("reverse", reverse), flag("return_state", return_state)
    call = _arrays.vjp if padding.is_needless(k, v) else padding.vjp
    results, pull_back = call(FORWARD, (r, w, k, v, a, b, state, mask, cu_seqlens), *options)

    def backward(dy: Array, dstate: Array | None = None) -> Gradients:
        """Return the inputs' gradients, given those of `y` and of the final state."""
        return Gradients(**pull_back(dy, dstate))

    return results["y"], results.get("final"), backward


def advance(
    r: Array,
    w: Array,
    k: Array,
    v: Array,
    a: Array,
    b: Array,
    state: Array,
    *,
    decay: str,
    slots: Indices | None = None,
    save_to: Indices | None = None,
    mask: Array | None = None,
    cu_seqlens: Indices | None = None,
    kernel: str = "auto",
) -> Array:
    """Run `wkv7` for inference on a pool of states, update the pool in place, and return `y`.

    With `slots`, `save_to` and `cu_seqlens` on the GPU, the call can be captured in a CUDA graph and replayed with new
    values.

    Args:
        state: `[slots, H, N, N]` in float32, float16 or bfloat16. Each slot is contiguous, as it is or transposed.
        slots: sequence i starts from `state[slots[i]]`, by default `state[i]`, and unless `save_to` is given ends
            there. A negative slot skips its sequence, whose `y` is zero.
        save_to: `[B, T]`. The state after each token goes to that slot, or nowhere if it is negative, and nothing
            else is written.
    """
    return _arrays.call(ADVANCE, (r, w, k, v, a, b, state, mask, cu_seqlens, slots, save_to), decay, kernel)["y"]


def states(
    w: Array,
    k: Array,
    v: Array,
    a: Array,
    b: Array,
    state: Array | None = None,
    *,
    decay: str,
    every: int = 1,
    mask: Array | None = None,
) -> Array:
    """Return the state after each `every` tokens, as `[B, T // every, H, N, N]`. It has no gradient."""
    if not isinstance(every, (int, Integral)):
        raise TypeError(f"every is {every!r}, but must be an integer")
    call = _arrays.call if padding.is_needless(k, v) else padding.call
    return call(STATES, (w, k, v, a, b, state, mask), decay, int(every))["history"]
