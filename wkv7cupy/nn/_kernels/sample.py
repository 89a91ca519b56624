"""A token from each row of logits: the penalties, the temperature, `top_k`, `top_p`, and the Gumbel-max trick.

The noise is a hash of a reply's keys, the token's place in the reply and each id, so there is no generator.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.plan import ceil_div
from ..._cuda.program import Program, program
from . import light

NOT_FINITE = -1  # in place of a token

_NEVER = -1  # the count of a token that has not been drawn, since that of one that has may decay to 0
_SLACK = 1e-6  # chances that reach top_p but for rounding count as reaching it
_SPAN, _WORD = 8, 2**32 - 1


class Cursor(NamedTuple):
    """Where a reply stands. Each draw moves it on."""

    token: int  # to read next
    live_slot: int  # its own slot, or -1 once it has drawn a stop
    place: int
    top_k: int
    key: int
    other_key: int


class Setting(NamedTuple):
    temperature: float
    top_p: float
    presence_penalty: float
    frequency_penalty: float
    penalty_decay: float


class Tables(NamedTuple):
    """What the sampler knows of the reply in each slot."""

    cursors: Tensor  # [Cursor's fields, slots]
    settings: Tensor  # [Setting's fields, slots]
    counts: Tensor  # [slots, vocabulary]: the draw at place 0 resets them, and one with no penalties ignores them
    stops: Tensor  # [vocabulary]

    @classmethod
    def new(cls, slots: int, vocabulary: int, device: torch.device) -> Tables:
        padded = ceil_div(vocabulary, _SPAN) * _SPAN
        return cls(
            torch.tensor(Cursor(0, -1, 0, 0, 0, 0))[:, None].repeat(1, slots).to(device, non_blocking=True),
            torch.zeros(len(Setting._fields), slots, dtype=torch.float32, device=device),
            torch.empty(slots, padded, dtype=torch.float32, device=device),
            torch.zeros(padded, dtype=torch.bool, device=device),
        )


def sample(logits: Tensor, slots: Tensor, tables: Tables) -> Tensor:
    """Return float32 `[2, rows]`: the tokens and their log-probabilities. A row whose slot is negative is skipped."""
    if logits.shape[1] > len(tables.stops):
        raise ValueError(f"the head gives {logits.shape[1]} logits, but the model has only {len(tables.stops)} tokens")
    logits = logits if logits.dtype in light.ELEMENTS else logits.float()
    return (_KERNEL if light.applies(logits, slots, *tables) else plain)(logits, slots, *tables)


def plain(logits: Tensor, slots: Tensor, cursors: Tensor, settings: Tensor, counts: Tensor, stops: Tensor) -> Tensor:
    is_live, drawn = slots >= 0, torch.zeros(2, len(slots), dtype=torch.float32, device=logits.device)
    logits, slots, counts = logits[is_live].float(), slots[is_live], counts[:, : logits.shape[1]]
    _, _, place, top_k, *keys = cursors[:, slots, None]
    temperature, top_p, presence, frequency, decay = settings[:, slots, None]

    values = logits
    if is_penalised := bool(presence.any() or frequency.any()):
        count = counts[slots].masked_fill((place == 0) | (presence == 0) & (frequency == 0), _NEVER)
        values = torch.where(count < 0, logits, logits - (presence + frequency * count))
    best, tokens = values.max(-1, keepdim=True)
    if temperature.any():
        scaled = (values - best) / temperature
        if top_k.any() or (top_p < 1).any():
            scaled = scaled.masked_fill(_dropped(values, scaled, top_k, top_p), -torch.inf)
        ids = torch.arange(logits.shape[1], device=logits.device)
        bits = _hashed(ids, _hashed(place, *keys), _hashed(place, *keys[::-1]))
        uniform = ((bits.float() + 0.5) * 2**-32).clamp(max=1 - 2**-24)
        tokens = torch.where(temperature > 0, (scaled - (-(-uniform).log1p()).log()).argmax(-1, True), tokens)
    if is_penalised:
        count = torch.where(count < 0, count, count * decay)
        counts[slots] = count.scatter(1, tokens, count.gather(1, tokens).clamp(min=0) + 1)

    is_finite, logprobs, tokens = best[:, 0].isfinite(), logits.log_softmax(-1).gather(1, tokens)[:, 0], tokens[:, 0]
    live_slots = torch.where(is_finite & ~stops[tokens], slots, -1)
    cursors[:3, slots] = torch.stack([tokens * is_finite, live_slots, place[:, 0] + 1])
    drawn[0] = NOT_FINITE
    drawn[:, is_live] = torch.stack([torch.where(is_finite, tokens, NOT_FINITE).float(), logprobs.where(is_finite, 0)])
    return drawn


def _dropped(values: Tensor, scaled: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    order = values.argsort(dim=-1, descending=True, stable=True)
    is_dropped = (torch.arange(values.shape[1], device=values.device) >= top_k) & (top_k > 0)
    reached = scaled.gather(1, order).exp().masked_fill(is_dropped, 0).double().cumsum(-1)
    is_dropped[:, 1:] |= (reached[:, :-1] >= top_p * (1 - _SLACK) * reached[:, -1:]) & (top_p < 1)
    return is_dropped.scatter(1, order, is_dropped)


def _hashed(counter: Tensor, key: Tensor, other_key: Tensor) -> Tensor:
    """MurmurHash3's finaliser on a Weyl sequence, with a second key halfway."""
    x = (counter * 0x9E3779B9 + key) & _WORD
    x = (x ^ x >> 16) * 0x85EBCA6B & _WORD
    x = (x ^ x >> 13 ^ other_key) * 0xC2B2AE35 & _WORD
    return x ^ x >> 16


def _program(dtype: torch.dtype, vocabulary: int) -> Program:
    threads = 1024 if vocabulary > 2048 else 128
    totals, bins, running_sums = 3 * threads // 32, threads, threads // 32
    return program(
        "model_sample", threads, 4 * (totals + bins + running_sums), ELEMENT=light.ELEMENTS[dtype], SPAN=_SPAN
    )


def _draw(logits: Tensor, slots: Tensor, cursors: Tensor, settings: Tensor, counts: Tensor, stops: Tensor) -> Tensor:
    rows, vocabulary = logits.shape
    drawn = logits.new_empty((2, rows), dtype=torch.float32)
    light.run(
        _program(logits.dtype, vocabulary),
        rows,
        logits=light.dense(logits),
        slots=slots.contiguous(),
        cursors=cursors,
        settings=settings,
        counts=counts,
        stops=stops,
        drawn=drawn,
        rows=rows,
        vocabulary=vocabulary,
        slot_count=len(counts),
        counts_stride=counts.shape[1],
    )
    return drawn


_KERNEL = light.Kernel(_draw, gives=["drawn"], updates=["cursors", "counts"])
light.ahead(lambda sizes: [_program(sizes.dtype, sizes.vocab_size)])
