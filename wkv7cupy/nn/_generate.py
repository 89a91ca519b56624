"""From prompts to replies: a packed prefill in pieces, and then one token for every prompt at each step."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ._runner import Runner
from ._sampler import NOT_FINITE, Sampler
from ._state import State, joined

if TYPE_CHECKING:
    from ._model import RWKV7

PIECE = 8192  # tokens in one pass of a prefill


def stream(
    model: RWKV7,
    prompts: Iterable[Sequence[int]],
    max_new_tokens: int,
    *,
    temperature: float = 1.0,
    top_p: float = 1.0,
    stop: Iterable[int] = (),
    seed: int | None = None,
    state: State | Sequence[State] | None = None,
    pool_dtype: torch.dtype = torch.float32,
) -> Iterator[tuple[int, int]]:
    """Continue lists of token ids. Yield the number of a prompt and its next token, as each is drawn.

    Args:
        temperature: 0 takes the likeliest token.
        top_p: draw from the fewest likeliest tokens whose chances, after the temperature, reach this.
        stop: tokens that end a reply, and are left out of it.
        seed: None takes one from PyTorch's own generator.
        state: what comes before the prompts: a `State` of one sequence for all or of one for each, or a list.
    """
    sampler = Sampler(temperature, top_p, seed, model.ln_out.weight.device)
    rows = [model._ids(f"prompts[{number}]", prompt).cpu() for number, prompt in enumerate(prompts)]
    _check(rows, max_new_tokens)
    if isinstance(stop, (str, bytes, bytearray, memoryview)):
        raise TypeError(f"stop is {stop!r}, but must be a list of token ids, each of which ends a reply by itself")
    stops = set(model._ids("stop", list(stop) if isinstance(stop, Iterable) else stop).tolist())
    start = None if state is None else joined(state, model.new_pool(0))
    if start is not None:
        model._check_start(start, len(rows))
    return _decode(Runner(model, len(rows), pool_dtype, start), rows, max_new_tokens, sampler, stops)


def generate(
    model: RWKV7,
    prompts: Iterable[Sequence[int]],
    max_new_tokens: int,
    *,
    temperature: float = 1.0,
    top_p: float = 1.0,
    stop: Iterable[int] = (),
    seed: int | None = None,
    **options: Any,
) -> list[list[int]]:
    """Return the tokens that `stream` yields, as a list for each prompt."""
    prompts = list(prompts)
    replies: list[list[int]] = [[] for _ in prompts]
    for number, token in model.stream(
        prompts, max_new_tokens, temperature=temperature, top_p=top_p, stop=stop, seed=seed, **options
    ):
        replies[number].append(token)
    return replies


def _check(prompts: list[Tensor], count: int) -> None:
    if not isinstance(count, Integral) or count < 0:
        raise ValueError(f"max_new_tokens is {count!r}, but must be an integer from 0")
    for place, prompt in enumerate(prompts):
        if not len(prompt):
            raise ValueError(f"prompts[{place}] is empty, but a model needs a token to start from, such as 0")


def _decode(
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
