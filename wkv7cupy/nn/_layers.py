"""The time mix, the channel mix and the block.

Each `forward` takes and returns what its layer remembers, and hands `sequences` (`mask` and `cu_seqlens`, and with a
pool `slots` and `save_to`) to the operators.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import TimeMixWeights, time_mix, time_mix_advance
from .._arrays.torch.private import is_plain, note_forwards
from . import _initial, _projections
from ._cpu_step import project_active
from ._kernels.squared_relu import squared_relu
from ._shift import Residual, shift, working_dtype
from ._state import InPlace, State


class Ranks(NamedTuple):
    """The inner sizes of the time mix's low-rank projections: w1 w2, a1 a2, v1 v2 and g1 g2."""

    w: int
    a: int
    v: int
    g: int

    @classmethod
    def suggested(cls, width: int) -> Ranks:
        return cls._make(32 * max(round(factor * width**0.5 / 32), 1) for factor in (2.5, 2.5, 1.7, 5))


class TimeMix(nn.Module):
    """Layer number `layer` of `layers`, which sets its initial values. Layer 0 has no v0, v1 or v2."""

    kernel = "auto"

    def __init__(self, width: int, layer: int = 0, layers: int = 1, head_size: int = 64, ranks: Ranks | None = None):
        super().__init__()
        _check_place(layer, layers)
        if not 1 <= head_size <= 256 or width < 1 or width % head_size:
            raise ValueError(f"width is {width}, but must be a multiple of head_size, {head_size}, which is 1 to 256")
        self.layer, self.layers, self.head_size, heads = layer, layers, head_size, width // head_size
        self.is_first = layer == 0  # `forward` reads only this, or each layer would be compiled apart
        ranks = Ranks(*ranks) if ranks else Ranks.suggested(width)

        self.x_r, self.x_w, self.x_k, self.x_v, self.x_a, self.x_g = (_parameter(1, 1, width) for _ in range(6))
        self.w1, self.w2, self.w0 = *_low_rank(width, ranks.w), _parameter(1, 1, width)
        self.a1, self.a2, self.a0 = *_low_rank(width, ranks.a), _parameter(1, 1, width)
        if layer:
            self._add_value_residual(width, ranks.v)
        self.g1, self.g2 = _low_rank(width, ranks.g)
        self.k_k, self.k_a, self.r_k = _parameter(1, 1, width), _parameter(1, 1, width), _parameter(heads, head_size)
        self.receptance, self.key, self.value, self.output = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.ln_x = nn.GroupNorm(heads, width, eps=64e-5)  # holds what `time_mix` applies, and is never called
        _initial.time_mix(self)

    def _add_value_residual(self, width: int, rank: int) -> None:
        self.v1, self.v2, self.v0 = *_low_rank(width, rank), _parameter(1, 1, width)
        _initial.value_residual(self)

    def reset_parameters(self) -> None:
        _initial.time_mix(self)

    def forward(
        self,
        x: Tensor,
        v_first: Tensor | None = None,
        wkv: Any = None,
        last: Any = None,
        *,
        return_state: bool = True,
        **sequences: Any,
    ) -> tuple[Tensor, Tensor, Any, Any]:
        """From `[B, T, C]` tokens and layer 0's values, to the output, those values, `wkv` and `last`."""
        mixes: list[Tensor] = [self.x_r, self.x_w, self.x_k, self.x_v, self.x_a, self.x_g]
        mixed, last = shift(x, mixes, last, sequences)
        tokens = _projections.together(self, mixed) or self._project(*mixed)
        vectors = [self.w0, self.a0, self.k_k, self.k_a, self.r_k, self.ln_x.weight, self.ln_x.bias]
        if self.is_first:
            v_first = tokens["v"].flatten(2)
        elif v_first is None:
            raise TypeError(f"v_first is None, but layer {self.layer} needs what layer 0 returned")
        else:
            tokens["v_first"] = v_first
            vectors.append(self.v0)

        heads = self.r_k.shape
        arguments: dict[str, Any] = {name: t if t.dim() == 4 else t.unflatten(2, heads) for name, t in tokens.items()}
        arguments["weights"] = TimeMixWeights(*[vector.view(*heads) for vector in vectors])
        options: dict[str, Any] = {"eps": self.ln_x.eps, "kernel": self.kernel, **sequences}
        if isinstance(wkv, InPlace):
            out = time_mix_advance(**arguments, state=wkv.pool, **options)
        else:
            out, wkv = time_mix(**arguments, state=wkv, return_state=return_state, **options)
        return self.output(out.flatten(2)), v_first, wkv, last

    def _project(self, xr: Tensor, xw: Tensor, xk: Tensor, xv: Tensor, xa: Tensor, xg: Tensor) -> dict[str, Tensor]:
        tokens = {
            "r": self.receptance(xr),
            "w": (xw @ self.w1).tanh() @ self.w2,
            "k": self.key(xk),
            "v": self.value(xv),
            "rate": xa @ self.a1 @ self.a2,
            "g": (xg @ self.g1).sigmoid() @ self.g2,
        }
        return tokens if self.is_first else tokens | {"v_gate": xv @ self.v1 @ self.v2}


class ChannelMix(nn.Module):
    """The feed-forward layer. `hidden` is its inner width, by default four times `width`."""

    def __init__(self, width: int, layer: int = 0, layers: int = 1, hidden: int | None = None):
        super().__init__()
        _check_place(layer, layers)
        hidden = hidden or 4 * width
        self.layer, self.layers, self.x_k = layer, layers, _parameter(1, 1, width)
        self.key, self.value = nn.Linear(width, hidden, bias=False), nn.Linear(hidden, width, bias=False)
        _initial.channel_mix(self)

    def reset_parameters(self) -> None:
        _initial.channel_mix(self)

    def forward(self, x: Tensor, last: Any = None, **sequences: Any) -> tuple[Tensor, Any]:
        """From `[B, T, C]` tokens to the output and `last`."""
        (xk,), last = shift(x, [self.x_k], last, sequences)
        return project_active(self.value, squared_relu(self.key(xk))), last


class Block(nn.Module):
    """A time mix and a channel mix, each behind its norm. Layer 0 also normalises the embeddings."""

    def __init__(
        self,
        width: int,
        layer: int = 0,
        layers: int = 1,
        head_size: int = 64,
        ranks: Ranks | None = None,
        hidden: int | None = None,
    ):
        super().__init__()
        att = TimeMix(width, layer, layers, head_size, ranks)  # first, since it checks the sizes
        self.ln1, self.ln2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.ln0 = nn.Identity() if layer else nn.LayerNorm(width)
        self.att, self.ffn = att, ChannelMix(width, layer, layers, hidden)

    def reset_parameters(self) -> None:
        for part in self.children():
            if hasattr(part, "reset_parameters"):
                part.reset_parameters()  # type: ignore[operator]

    def forward(
        self,
        x: Tensor,
        v_first: Tensor | None = None,
        state: Any = None,
        *,
        return_state: bool = True,
        **sequences: Any,
    ) -> tuple[Tensor, Tensor, State | None]:
        """From `[B, T, C]` tokens, layer 0's values and this layer's `State`, to the same three."""
        residual = Residual(x, return_state)
        values, final = self._add_to(residual, v_first, state, sequences)
        return residual.total(), values, final

    def _add_to(
        self, residual: Residual, v_first: Tensor | None, state: Any, sequences: dict[str, Any]
    ) -> tuple[Tensor, State | None]:
        """`forward` without its last sum, which the next block can then do with its first norm."""
        wkv, att_last, ffn_last = state or (None, None, None)
        if not is_plain(self.ln0, nn.Identity):
            residual.x = self.ln0(residual.total())
        x, return_state = residual.normed(self.ln1, self.att, TimeMix), residual.return_state
        out, values, wkv, att_last = self.att(x, v_first, wkv, att_last, return_state=return_state, **sequences)
        residual.add(out)
        out, ffn_last = self.ffn(residual.normed(self.ln2, self.ffn, ChannelMix), ffn_last, **sequences)
        residual.add(out)
        return values, State(wkv, att_last, ffn_last) if return_state else None


note_forwards(TimeMix, ChannelMix, Block)


def check_options(att: Any, x: Tensor) -> None:
    """Refuse now what this layer would refuse only after those before it had written, by a call with no tokens."""
    if isinstance(att, TimeMix) and (att.kernel != "auto" or not 0 < att.ln_x.eps < math.inf):
        tokens = x.new_empty(0, 0, 1, att.head_size, dtype=working_dtype(x))
        weights = TimeMixWeights(*[tokens.new_empty(1, att.head_size)] * 7)
        time_mix(tokens, tokens, tokens, tokens, tokens, tokens, weights, eps=att.ln_x.eps, kernel=att.kernel)


def _check_place(layer: int, layers: int) -> None:
    if not 0 <= layer < layers:
        raise ValueError(f"layer is {layer}, but must be from 0 to one less than layers, which is {layers}")


def _parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape))


def _low_rank(width: int, rank: int) -> tuple[nn.Parameter, nn.Parameter]:
    return _parameter(width, rank), _parameter(rank, width)
