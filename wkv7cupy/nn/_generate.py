"""From prompts to replies: a packed prefill in pieces, and then one token for every prompt at each step."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from numbers import Integral

import numpy as np
import torch
from torch import Tensor

from ._runner import Runner
from ._sampler import NOT_FINITE, Sampler

PIECE = 8192  # tokens in one pass of a prefill


def check(prompts: list[Tensor], count: int) -> None:
    if not isinstance(count, Integral) or count < 0:
        raise ValueError(f"max_new_tokens is {count!r}, but must be an integer from 0")
    for place, prompt in enumerate(prompts):
        if not len(prompt):
            raise ValueError(f"prompts[{place}] is empty, but a model needs a token to start from, such as 0")


def stream(
    runner: Runner, prompts: list[Tensor], count: int, sampler: Sampler, stops: set[int]
) -> Iterator[tuple[int, int]]:
    """The runner has a slot for each prompt. No turn spans a `yield`, so the reader never sees the runner's modes."""
    running = list(range(len(prompts)))
    if not running or not count:
        return

    def draw(logits: Tensor) -> Callable[[], list[int]]:
        runner.feed(tokens := sampler(logits))
        return _start_fetching(tokens)

    try:
        with runner.turn():
            fetch = draw(_prefill(runner, prompts))
        for remaining in reversed(range(count)):
            fetch_these = fetch
            if remaining:  # queued before the host waits for these tokens, so that the GPU never waits for the host
                with runner.turn():
                    fetch = draw(runner.step())
            drawn = fetch_these()
            running = [place for place in running if drawn[place] not in stops]
            for place in running:
                if drawn[place] == NOT_FINITE:
                    advice = "if in float16, try bfloat16"
                    raise FloatingPointError(f"the logits for prompts[{place}] are not finite: {advice}")
                yield place, drawn[place]
            if not running:
                break
    finally:
        runner.close()


def _prefill(runner: Runner, prompts: list[Tensor]) -> Tensor:
    """Return the logits after each prompt."""
    tokens, offsets, logits = torch.cat(prompts)[None], np.cumsum([0, *map(len, prompts)]), []
    for start in range(0, offsets[-1], PIECE):
        cuts = offsets.clip(start, start + PIECE) - start
        (slots,) = np.nonzero(np.diff(cuts))
        after = runner.advance(tokens[:, start : start + PIECE], slots=slots, cu_seqlens=np.unique(cuts))
        if ended := np.count_nonzero(offsets[slots + 1] <= start + PIECE):
            logits.append(after[:ended])
    return torch.cat(logits)


def _start_fetching(tokens: Tensor) -> Callable[[], list[int]]:
    if not tokens.is_cuda:
        return tokens.flatten().tolist
    copy = tokens.flatten().to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(tokens.device).record_event()

    def fetch() -> list[int]:
        copied.synchronize()
        return copy.tolist()

    return fetch
