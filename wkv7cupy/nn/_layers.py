"""The time mix, the channel mix and the block, with the initial values that RWKV-LM's constructors give them.

Each `forward` takes and returns what its layer remembers, and hands `sequences` (`mask` and `cu_seqlens`, and with a
pool `slots` and `save_to`) to the operators.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import TimeMixWeights, time_mix, time_mix_advance, token_shift, token_shift_advance
from ._graphs import side_by_side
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
        self.layer, self.head_size, heads = layer, head_size, width // head_size
        ranks = Ranks(*ranks) if ranks else Ranks.suggested(width)

        early, late = 1 - layer / layers, layer / max(layers - 1, 1)
        self.x_r, self.x_w, self.x_k, self.x_v, self.x_a, self.x_g = (
            _blend(width, power * early) for power in (0.2, 0.9, 0.7, 0.7, 0.9, 0.2)
        )
        ramp, zigzag = torch.linspace(0, 1, width), torch.linspace(-1, 1, head_size).repeat(heads)
        zigzag = zigzag * zigzag.abs()
        self.w1, self.w2 = _low_rank(width, ranks.w)
        self.w0 = _vector(6 * ramp ** (1 + late**0.3) - 5.5 + 2.5 * zigzag)
        self.a1, self.a2 = _low_rank(width, ranks.a)
        self.a0 = _vector(0.4 * ramp - 0.39 + 0.3 * zigzag)
        if layer:
            self._add_value_residual(width, ranks.v)
        self.g1, self.g2 = _low_rank(width, ranks.g)
        self.k_k = _vector(0.76 - 0.1 * ramp)
        self.k_a = _vector(torch.full((width,), 1.02))
        self.r_k = nn.Parameter(torch.full((heads, head_size), -0.04))
        self.receptance, self.key, self.value, self.output = (_linear(width, width, x) for x in (0.5, 0.05, 0.5, 0))
        self.ln_x = nn.GroupNorm(heads, width, eps=64e-5)  # holds what `time_mix` applies, and is never called

    def _add_value_residual(self, width: int, rank: int) -> None:
        self.v1, self.v2 = _low_rank(width, rank)
        self.v0 = _vector(torch.linspace(0.93, 0.53, width))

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
        mix = torch.cat([self.x_r, self.x_w, self.x_k, self.x_v, self.x_a, self.x_g]).flatten(1)
        (xr, xw, xk, xv, xa, xg), last = _shift(x, mix, last, sequences)
        projections = {
            "r": lambda: self.receptance(xr),
            "w": lambda: (xw @ self.w1).tanh() @ self.w2,
            "k": lambda: self.key(xk),
            "v": lambda: self.value(xv),
            "rate": lambda: xa @ self.a1 @ self.a2,
            "g": lambda: (xg @ self.g1).sigmoid() @ self.g2,
        }
        vectors = [self.w0, self.a0, self.k_k, self.k_a, self.r_k, self.ln_x.weight, self.ln_x.bias]
        if self.layer:
            projections["v_gate"] = lambda: xv @ self.v1 @ self.v2
            vectors.append(self.v0)
        tokens = side_by_side(projections, x, large=("r", "k", "v"))
        if not self.layer:
            v_first = tokens["v"]
        elif v_first is None:
            raise TypeError(f"v_first is None, but layer {self.layer} needs what layer 0 returned")
        else:
            tokens["v_first"] = v_first

        arguments: dict[str, Any] = {name: t.unflatten(2, self.r_k.shape) for name, t in tokens.items()}
        arguments["weights"] = TimeMixWeights(*[vector.view(self.r_k.shape) for vector in vectors])
        options: dict[str, Any] = {"eps": self.ln_x.eps, "kernel": self.kernel, **sequences}
        if isinstance(wkv, InPlace):
            out = time_mix_advance(**arguments, state=wkv.pool, **options)
        else:
            out, wkv = time_mix(**arguments, state=wkv, return_state=return_state, **options)
        return self.output(out.flatten(2)), v_first, wkv, last


class ChannelMix(nn.Module):
    """The feed-forward layer. `hidden` is its inner width, by default four times `width`."""

    def __init__(self, width: int, layer: int = 0, layers: int = 1, hidden: int | None = None):
        super().__init__()
        _check_place(layer, layers)
        hidden = hidden or 4 * width
        self.x_k = _blend(width, (1 - layer / layers) ** 4)
        self.key, self.value = _linear(width, hidden, 0.5), _linear(hidden, width, 0)

    def forward(self, x: Tensor, last: Any = None, **sequences: Any) -> tuple[Tensor, Any]:
        """From `[B, T, C]` tokens to the output and `last`."""
        (xk,), last = _shift(x, self.x_k.flatten(1), last, sequences)
        return self.value(self.key(xk).relu().square()), last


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
        wkv, att_last, ffn_last = state or (None, None, None)
        x = self.ln0(x)
        out, values, wkv, att_last = self.att(
            self.ln1(x), v_first, wkv, att_last, return_state=return_state, **sequences
        )
        x = x + out
        out, ffn_last = self.ffn(self.ln2(x), ffn_last, **sequences)
        return x + out, values, State(wkv, att_last, ffn_last) if return_state else None


def working_dtype(x: Tensor) -> torch.dtype:
    """That of a matrix product of `x`."""
    is_cast = torch.is_autocast_enabled(device := "cuda" if x.is_cuda else "cpu") and x.dtype != torch.float64
    return torch.get_autocast_dtype(device) if is_cast else x.dtype


def _shift(x: Tensor, mix: Tensor, last: Any, sequences: dict[str, Any]) -> tuple[tuple[Tensor, ...], Any]:
    dtype = working_dtype(x)
    if not isinstance(last, InPlace):
        return token_shift(x, mix, None if last is None else last.to(dtype), **sequences)
    if last.pool.dtype == dtype:
        return token_shift_advance(x, mix, last.pool, **sequences), last
    with torch.autocast(x.device.type, enabled=False):  # a pool cannot be cast, so the tokens are
        mixed = token_shift_advance(x.to(last.pool.dtype), mix.float(), last.pool, **sequences)
    return tuple(each.to(dtype) for each in mixed), last


def _check_place(layer: int, layers: int) -> None:
    if not 0 <= layer < layers:
        raise ValueError(f"layer is {layer}, but must be from 0 to one less than layers, which is {layers}")


def _vector(values: Tensor) -> nn.Parameter:
    return nn.Parameter(values.view(1, 1, -1))


def _blend(width: int, power: float) -> nn.Parameter:
    return _vector(1 - (torch.arange(width) / width) ** power)


def _low_rank(width: int, rank: int) -> tuple[nn.Parameter, nn.Parameter]:
    up = nn.init.orthogonal_(torch.empty(rank, width), 0.1 * max(rank / width, 1) ** 0.5)
    return nn.Parameter(torch.zeros(width, rank)), nn.Parameter(up)


def _linear(inputs: int, outputs: int, spread: float) -> nn.Linear:
    linear = nn.Linear(inputs, outputs, bias=False)
    nn.init.uniform_(linear.weight, -spread / inputs**0.5, spread / inputs**0.5)
    return linear
