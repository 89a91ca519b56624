"""The time mix's arrays, and the checked description of a call."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..._core import checks
from ..._core.checks import Argument
from ..._core.operator import Array, Role
from ..._core.values import type_name
from ..wkv7 import problem as wkv7


class TimeMixWeights(NamedTuple):
    """A time-mix layer's weights for each channel, as `[H, N]` arrays. The first layer has no `v0`."""

    w0: Any
    a0: Any
    k_k: Any
    k_a: Any
    r_k: Any
    norm_weight: Any
    norm_bias: Any
    v0: Any = None


class TimeMixGradients(NamedTuple):
    """The gradient of each input, or None for one that was not given."""

    r: Any
    w: Any
    k: Any
    v: Any
    rate: Any
    g: Any
    weights: TimeMixWeights
    state: Any
    v_first: Any
    v_gate: Any


WEIGHTS = TimeMixWeights._fields
_RESIDUAL = ("v_first", "v_gate", "v0")
_TOKENS = ("r", "w", "k", "v", "rate", "g", "v_first", "v_gate")
_WEIGHT_ARRAYS = tuple(
    Array(name, ("heads", "size"), "weight_dtype", Role.PRECISE, name in _RESIDUAL, f"weights.{name}")
    for name in WEIGHTS
)
INPUTS = (*(Array(name, wkv7.TOKEN_AXES, optional=name in _RESIDUAL) for name in _TOKENS), *_WEIGHT_ARRAYS)


def in_order(tokens: Sequence[Any], weights: TimeMixWeights) -> tuple[Any, ...]:
    """From r, w, k, v, rate, g, v_first and v_gate, and the weights, to `INPUTS`."""
    if not isinstance(weights, (tuple, list)) or len(weights) != len(WEIGHTS):
        raise TypeError(f"weights is a {type_name(weights)}, but must be a wkv7cupy.TimeMixWeights")
    return (*tokens, *weights)


def gather(gradients: Mapping[str, Any]) -> TimeMixGradients:
    named = {**gradients, "weights": TimeMixWeights(*(gradients.get(name) for name in WEIGHTS))}
    return TimeMixGradients._make(named.get(name) for name in TimeMixGradients._fields)


class Problem(NamedTuple):
    batch: int
    length: int
    heads: int
    size: int
    dtype: str
    kernel: str
    sequences: int
    packed: bool
    reverse: bool
    state_dtype: str
    weight_dtype: str
    residual: bool  # whether v is mixed with v_first
    eps: float
    saving: bool = False
    transposed: bool = False

    def recurrence(self) -> wkv7.Problem:
        """WKV7's part. Kernels that run apart from it give it the decay's logarithm, which loses least in 16 bits."""
        shared = {name: getattr(self, name) for name in self._fields if name in wkv7.Problem._fields}
        return wkv7.Problem(w_dtype=self.dtype, decay="log", **shared)

    def counts(self) -> dict[str, int]:
        return self.recurrence().counts()


def pose(given: Mapping[str, Argument], eps: float, kernel: str, reverse: bool = False) -> Problem:
    if not 0 < eps < math.inf:
        raise ValueError(f"eps is {eps}, but must be a positive number")
    missing = [name for name in _RESIDUAL if name not in given]
    if 0 < len(missing) < len(_RESIDUAL):
        raise TypeError(
            f"{missing[0]} is None, but v_first, v_gate and weights.v0 go together: pass all three, or in the first "
            "layer none"
        )
    r, w0 = given["r"], given["w0"]
    wkv7.check_tokens([given[name] for name in _TOKENS if name in given], r, wide_w=False)
    core = wkv7.pose(given, "logit", kernel, reverse)
    for spec in _WEIGHT_ARRAYS:
        if spec.name not in given:
            continue
        x = given[spec.name]
        checks.check_shape(spec, x, r.shape[2:], ": pass it as .reshape(H, N)")
        if x.dtype != w0.dtype or x.dtype not in (r.dtype, "float32"):
            raise TypeError(
                f"{x.name} has dtype {x.dtype}, but the weights must be all {r.dtype}, like the tokens, or all float32"
            )
    sequences = core.sequences, core.packed, reverse, core.state_dtype
    sizes = core.batch, core.length, core.heads, core.size
    return Problem(*sizes, r.dtype, kernel, *sequences, w0.dtype, not missing, eps, core.saving)
