"""The token shift."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from .. import _arrays
from .._core.values import flag
from .._operators.token_shift import ADVANCE, FORWARD
from .._operators.token_shift.problem import MIXED, MOST_MIXES, TokenShiftGradients, check_count
from .arrays import Array, Indices


def token_shift(
    x: Array,
    mix: Array,
    last: Array | None = None,
    *,
    mask: Array | None = None,
    cu_seqlens: Indices | None = None,
    reverse: bool = False,
) -> tuple[tuple[Array, ...], Array]:
    """Blend each token with the one before it in M ways, and return the M blends and each sequence's last token.

        mixed[m] = x + (previous − x) mix[m]

    `previous` is the same sequence's previous token that is not masked. PyTorch and JAX differentiate this call. For
    other arrays, see `token_shift_vjp`.

    Args:
        x: `[B, T, C]`.
        mix: `[M, C]` with M from 1 to 8, in `x`'s dtype or float32.
        last: `[sequences, C]` in `x`'s dtype: what comes before each sequence's first token. None is zeros.
        mask, cu_seqlens, reverse: as for `wkv7`.
    """
    results = _arrays.call(FORWARD, (x, mix, last, mask, cu_seqlens), flag("reverse", reverse))
    return _mixed(results), results["final"]


def token_shift_vjp(
    x: Array,
    mix: Array,
    last: Array | None = None,
    *,
    mask: Array | None = None,
    cu_seqlens: Indices | None = None,
    reverse: bool = False,
) -> tuple[tuple[Array, ...], Array, Callable[..., TokenShiftGradients]]:
    """Run `token_shift` on arrays that have no autodiff, and return `mixed`, `last` and `backward`.

    `backward(dmixed, dlast=None)` returns the named tuple `(x, mix, last)` of gradients, and may be called again. It
    reads the inputs, so leave them unchanged until then.
    """
    results, pull_back = _arrays.vjp(FORWARD, (x, mix, last, mask, cu_seqlens), flag("reverse", reverse))
    mixes = len(mixed := _mixed(results))

    def backward(dmixed: Sequence[Array], dlast: Array | None = None) -> TokenShiftGradients:
        """Return the inputs' gradients, given those of each of `mixed` and of `last`."""
        return TokenShiftGradients(**pull_back(*check_count(dmixed, mixes), *[None] * (MOST_MIXES - mixes), dlast))

    return mixed, results["final"], backward


def token_shift_advance(
    x: Array,
    mix: Array,
    last: Array,
    *,
    slots: Indices | None = None,
    save_to: Indices | None = None,
    mask: Array | None = None,
    cu_seqlens: Indices | None = None,
) -> tuple[Array, ...]:
    """Run `token_shift` for inference on a pool of last tokens, update the pool in place, and return `mixed`.

    `last` is `[slots, C]` in `x`'s dtype, with any stride between slots. `slots` and `save_to` are those of `advance`.
    """
    return _mixed(_arrays.call(ADVANCE, (x, mix, last, mask, cu_seqlens, slots, save_to)))


def _mixed(results: dict[str, Array]) -> tuple[Array, ...]:
    return tuple([results[spec.name] for spec in MIXED if spec.name in results])
