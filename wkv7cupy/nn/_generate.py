"""`generate` and `stream`: their arguments are checked here, and handed to the scheduler."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import numpy as np
import torch

from .._core.values import flag, type_name
from ._kernels.sample import Setting
from ._replies import Reply, Stops, Writer
from ._runner import Runner, default_batch
from ._sampler import Sampler, for_each
from ._scheduler import Scheduler, grouped
from ._state import State, check_state
from ._tokenizer import Tokenizer, needed

if TYPE_CHECKING:
    from ._model import RWKV7

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Stream(Iterator[tuple[int, int]]):
    """Yields the number of a prompt and its next token. `replies` grow as it does."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.replies, self._tokens = scheduler.replies, scheduler.run()

    def __next__(self) -> tuple[int, int]:
        return next(self._tokens)

    def close(self) -> None:
        self._tokens.close()


def _schedule(
    model: RWKV7,
    prompts: Iterable[Sequence[int] | str],
    max_new_tokens: int | Sequence[int],
    *,
    temperature: float | Sequence[float] = 1.0,
    top_p: float | Sequence[float] = 1.0,
    top_k: int | Sequence[int] = 0,
    presence_penalty: float | Sequence[float] = 0.0,
    frequency_penalty: float | Sequence[float] = 0.0,
    penalty_decay: float | Sequence[float] = 1.0,
    stop: Iterable[int | str] = (),
    seed: int | None = None,
    state: State | Sequence[State] | None = None,
    pool_dtype: torch.dtype = torch.float32,
    tokenizer: Tokenizer | None = None,
    logprobs: bool = False,
    return_state: bool = False,
    max_batch: int | None = None,
    progress: bool = False,
) -> Scheduler:
    """The options from `max_new_tokens` to `penalty_decay` are one value, or a sequence with one for each prompt.

    Args:
        prompts: lists of token ids or, with a `tokenizer`, strings.
        temperature: it follows the penalties. 0 takes the likeliest token.
        top_k, top_p: keep the `top_k` likeliest tokens (0 is all), and of those the fewest whose chances reach `top_p`.
        presence_penalty, frequency_penalty: a token that this reply has drawn loses the first, and the second times
            its count. After each draw the counts are multiplied by `penalty_decay`.
        stop: ids that end a reply, and are left out of it. With a `tokenizer`, also strings.
        seed: None takes one from PyTorch's own generator.
        state: what comes before the prompts: a `State` of one sequence for all or of one for each, or a list.
        logprobs, return_state: whether each `Reply` has those.
        max_batch: the most replies in progress. The default follows from the device's memory.
        progress: whether to show a bar of the replies that have ended.
    """
    _check_tokenizer(model, tokenizer)
    if isinstance(prompts, (str, bytes)):
        raise TypeError(f"prompts is one {type_name(prompts)}, but must be a list of prompts")
    texts = [_ids(model, f"prompts[{number}]", prompt, tokenizer) for number, prompt in enumerate(prompts)]
    lengths = for_each("max_new_tokens", max_new_tokens, len(texts))
    setting: Any = temperature, top_p, presence_penalty, frequency_penalty, penalty_decay
    sampler, stops = Sampler(len(texts), seed, top_k, Setting(*setting)), Stops(model, stop, tokenizer)
    if max_batch is not None and not (isinstance(max_batch, Integral) and max_batch > 0):
        raise ValueError(f"max_batch is {max_batch!r}, but must be None or an integer from 1")
    logprobs, return_state = flag("logprobs", logprobs), flag("return_state", return_state)
    bar = needed("tqdm.auto").tqdm if flag("progress", progress) else None
    blank = model.new_pool(1, pool_dtype)
    starts, start_of = _starts(blank if state is None else state, blank, len(texts))

    replies = [Reply.empty(has_text=bool(tokenizer), has_logprobs=logprobs) for _ in texts]
    steps = [length + return_state for length in lengths]  # the last token is read only for the state
    slots = min(sum(map(bool, steps)), int(max_batch or default_batch(model, blank)))
    return Scheduler(
        runner=Runner(model, slots, pool_dtype, list(stops.ids)),
        sampler=sampler,
        groups=grouped(texts, start_of, steps),
        starts=starts,
        steps=steps,
        replies=replies,
        writer_for=lambda number: Writer(replies[number], lengths[number], stops, tokenizer),
        keeps_states=return_state,
        bar=bar,
    )


def _after(first: Callable[Arguments, Scheduler]) -> Callable[[Callable[..., Result]], Callable[Arguments, Result]]:
    """Make a function of `first`'s result take `first`'s arguments, so that they are listed once."""

    def decorate(then: Callable[..., Result]) -> Callable[Arguments, Result]:
        def both(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
            return then(first(*arguments, **options))

        both.__name__ = both.__qualname__ = then.__name__
        both.__doc__ = f"{then.__doc__}\n\n{inspect.getdoc(first)}"
        vars(both)["__signature__"] = inspect.signature(first).replace(return_annotation=then.__annotations__["return"])
        return both

    return decorate


@_after(_schedule)
def generate(scheduler: Scheduler) -> list[Reply]:
    """Continue each prompt, and return its `Reply`: a list of the new tokens."""
    for _ in scheduler.run():
        pass
    return scheduler.replies


@_after(_schedule)
def stream(scheduler: Scheduler) -> Stream:
    """Continue each prompt. Yield the number of a prompt and its next token, as each is drawn."""
    with scheduler.runner.turn():  # The reader may change its states while prompts wait.
        scheduler.starts = [State(*[x.clone() for x in start]) for start in scheduler.starts]
    return Stream(scheduler)


def _check_tokenizer(model: RWKV7, tokenizer: Any) -> None:
    if tokenizer is not None and not isinstance(tokenizer, Tokenizer):
        raise TypeError(f"tokenizer is a {type_name(tokenizer)}, but must come from wkv7cupy.nn.Tokenizer.load")
    if tokenizer and tokenizer.size > model.vocab_size:
        raise ValueError(f"the tokenizer has {tokenizer.size} tokens, but the model has only {model.vocab_size}")


def _ids(model: RWKV7, name: str, prompt: Any, tokenizer: Tokenizer | None) -> np.ndarray:
    if isinstance(prompt, str):
        if not tokenizer:
            raise TypeError(f"{name} is a str, but with no tokenizer it must be [T] token ids")
        prompt = tokenizer.encode(prompt)
    ids = model._ids(name, prompt.cpu() if isinstance(prompt, torch.Tensor) else prompt)
    if not len(ids):
        raise ValueError(f"{name} is empty, but a model needs a token to start from, such as 0")
    return ids.numpy().copy()


def _starts(state: Any, like: State, prompts: int) -> tuple[list[State], list[int]]:
    """Return the distinct states, each of one sequence, and which is each prompt's."""
    is_list = isinstance(state, (tuple, list)) and len(state) > 0 and not torch.is_tensor(state[0])
    starts: list[State] = []
    places: dict[int, range] = {}
    start_of: list[int] = []
    for number, each in enumerate(state if is_list else [state]):
        if id(each) not in places:
            check_state(f"state[{number}]" if is_list else "state", each, like)
            places[id(each)] = range(len(starts), len(starts) + each[0].shape[1])
            starts += [State(*parts) for parts in zip(*[x.detach().split(1, 1) for x in each])]
        start_of += places[id(each)]
    if len(start_of) not in (1, prompts):
        raise ValueError(f"state holds {len(start_of)} sequences, but must hold {prompts}, or one for all")
    return starts, start_of * prompts if len(start_of) == 1 else start_of
