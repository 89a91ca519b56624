"""From prompts to replies: a packed prefill in pieces, and then one token for every prompt at each step."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from numbers import Integral

import numpy as np
import torch
from torch import Tensor

from .._core.values import number
from ._graphs import Replayed

PIECE = 8192  # tokens in one pass of a prefill
_NOT_FINITE = -1


class Sampler:
    def __init__(self, temperature: float, top_p: float, seed: int | None, device: torch.device) -> None:
        self.temperature, self.top_p, self.device = number("temperature", temperature), number("top_p", top_p), device
        if not 0 <= self.temperature < math.inf:
            raise ValueError(f"temperature is {temperature}, but must be 0 or a positive number")
        if not 0 <= self.top_p <= 1:
            raise ValueError(f"top_p is {top_p}, but must be from 0 to 1")
        self.generator = None if seed is None else torch.Generator(device).manual_seed(seed)

    def __call__(self, logits: Tensor) -> Tensor:
        """Return a token for each row, without waiting for the GPU."""
        best, tokens = logits.max(-1, keepdim=True)
        if self.temperature > torch.finfo().tiny:
            chances = ((logits.float() - best) / self.temperature).softmax(-1)
            if self.top_p < 1:
                ordered, order = chances.sort(descending=True)
                chances.scatter_(-1, order, ordered * (ordered.cumsum(-1) - ordered <= self.top_p))
            # The first of these exponential clocks to ring. `multinomial` would abort the GPU's context on a NaN.
            tokens = (chances / torch.empty_like(chances).exponential_(generator=self.generator)).argmax(-1, True)
        return torch.where(best.isfinite(), tokens, _NOT_FINITE)


def stream(
    advance: Callable[..., Tensor], prompts: list[Tensor], count: int, sampler: Sampler, stops: set[int]
) -> Iterator[tuple[int, int]]:
    """`advance` is the model's, on a pool with a slot for each prompt. Errors come now, not at the first token."""
    if not isinstance(count, Integral) or count < 0:
        raise ValueError(f"max_new_tokens is {count!r}, but must be an integer from 0")
    for place, prompt in enumerate(prompts):
        if not len(prompt):
            raise ValueError(f"prompts[{place}] is empty, but a model needs a token to start from, such as 0")
    return _decode(advance, prompts, count, sampler, stops) if prompts and count else iter(())


def prefill(advance: Callable[..., Tensor], prompts: list[Tensor]) -> Tensor:
    """Return the logits after each prompt."""
    tokens, offsets, logits = torch.cat(prompts)[None], np.cumsum([0, *map(len, prompts)]), []
    for start in range(0, offsets[-1], PIECE):
        cuts = offsets.clip(start, start + PIECE) - start
        (slots,) = np.nonzero(np.diff(cuts))
        after = advance(tokens[:, start : start + PIECE], slots=slots, cu_seqlens=np.unique(cuts))
        if ended := np.count_nonzero(offsets[slots + 1] <= start + PIECE):
            logits.append(after[:ended])
    return torch.cat(logits)


def _decode(
    advance: Callable[..., Tensor], prompts: list[Tensor], count: int, sampler: Sampler, stops: set[int]
) -> Iterator[tuple[int, int]]:
    logits, running = prefill(advance, prompts), list(range(len(prompts)))
    step = Replayed(advance) if logits.is_cuda else advance
    for remaining in reversed(range(count)):
        tokens = sampler(logits)
        fetch = _start_fetching(tokens[:, 0])
        if remaining:  # queued before the host waits for these tokens, so that the GPU never waits for the host
            logits = step(tokens.clamp(min=0))
        drawn = fetch()
        running = [place for place in running if drawn[place] not in stops]
        for place in running:
            if drawn[place] == _NOT_FINITE:
                raise FloatingPointError(f"the logits for prompts[{place}] are not finite: if in float16, try bfloat16")
            yield place, drawn[place]
        if not running:
            return


def _start_fetching(x: Tensor) -> Callable[[], list[int]]:
    if not x.is_cuda:
        return x.tolist
    copy, copied = x.to("cpu", non_blocking=True), torch.cuda.current_stream(x.device).record_event()

    def fetch() -> list[int]:
        copied.synchronize()
        return copy.tolist()

    return fetch
