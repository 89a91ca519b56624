"""The `generate` and `chat` commands."""

from __future__ import annotations

import io
import itertools
import sys
import threading
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path

import torch

from ..nn import RWKV7, Reply, State, Tokenizer, _hub
from ..nn._generate import Stream

USER, ASSISTANT = "\n\nUser:", "\n\nAssistant:"

_SAMPLING = "temperature", "top_p", "top_k", "presence_penalty", "frequency_penalty", "penalty_decay", "seed"
_TOKENIZERS = {256: "bytes", 65536: "world"}
_TICK_SECONDS = 1.0


def generate(options: Namespace) -> None:
    stream, tokenizer = _load(options)
    tokens = stream([tokenizer.encode(options.prompt) or [tokenizer.end or 0]])
    print(options.prompt, end="", flush=True)
    times = _show(tokens)
    print()
    speed = f", {(len(times) - 1) / (times[-1] - times[0]):.1f} tokens a second after the first" if times[1:] else ""
    print(f"{len(times)} tokens{speed}", file=sys.stderr)


def chat(options: Namespace) -> None:
    """The conversation so far is `state`, and then the text `unread`, which ends with the user's label."""
    stream, tokenizer = _load(options)
    state, unread = stream.keywords["state"], USER.lstrip()
    for message in _messages():
        prompt, reply = f"{unread} {message}{ASSISTANT}", Reply()
        with (
            suppress(KeyboardInterrupt),
            closing(stream([prompt], stop=[USER], state=state, return_state=True)) as tokens,
        ):
            (reply,) = tokens.replies
            print(ASSISTANT.lstrip(), end="", flush=True)
            _show(tokens)
        print("\n", flush=True)
        turn, read = (reply.text or "").rstrip("\n") + USER, tokenizer.decode(reply)
        if reply.state and turn.startswith(read):
            state, unread = reply.state, turn.removeprefix(read)
        else:  # It was interrupted, or its last token ran past the label. The next turn reads this one again.
            unread = prompt + turn


def _load(options: Namespace) -> tuple[partial[Stream], Tokenizer]:
    """Return `model.stream` with the options filled in, and the tokenizer."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a reply may hold any character
    device, dtype = ("cuda", options.dtype) if torch.cuda.is_available() else ("cpu", options.dtype or "float32")
    with _showing_the_wait(f"Loading {options.model}"):
        named = Tokenizer.load(options.tokenizer) if options.tokenizer else None
        state = State.load(options.state).to(device) if options.state else None
        path = _hub.locate(options.model, [] if named else ["tokenizer.json"])
        model = RWKV7.load(path, device, getattr(torch, dtype) if dtype else None).lay_out_for_decoding()
        tokenizer = named or _usual_tokenizer(path, model.vocab_size)
    sampling = {name: getattr(options, name) for name in _SAMPLING}
    if state and state.wkv.shape[1] != 1:
        raise ValueError(f"{options.state} holds {state.wkv.shape[1]} sequences, but must hold one")
    method: Callable[..., Stream] = model.stream
    stream = partial(method, max_new_tokens=options.tokens, tokenizer=tokenizer, state=state, **sampling)
    stream([])  # refuses a wrong option before anything is typed
    return stream, tokenizer


def _usual_tokenizer(model: Path, vocab_size: int) -> Tokenizer:
    beside = (model if model.is_dir() else model.parent) / "tokenizer.json"
    if beside.is_file() and (model.is_dir() or vocab_size not in _TOKENIZERS):
        return Tokenizer.load(beside)
    if vocab_size not in _TOKENIZERS:
        raise ValueError(f"the model has {vocab_size} tokens, so is neither for bytes nor for World: give --tokenizer")
    return Tokenizer.load(_TOKENIZERS[vocab_size])


def _messages() -> Iterator[str]:
    """The lines of input that are not blank."""
    if is_typed := sys.stdin.isatty() and sys.stdout.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  # gives `input` editing and a history
    with suppress(EOFError):
        while True:
            if message := input("User: " * is_typed).lstrip("\ufeff").strip():
                print("" if is_typed else f"User: {message}\n")
                yield message
    print(end="\n" * is_typed)


def _show(tokens: Stream) -> list[float]:
    """Print the one reply's text as it grows. Return when each token came."""
    (reply,), times, shown = tokens.replies, [], 0
    for token in itertools.chain(tokens, [None]):  # what was held back comes at the end
        print((text := reply.text or "")[shown:], end="", flush=True)
        shown = len(text)
        times += [time.perf_counter()] if token else []
    return times


@contextmanager
def _showing_the_wait(label: str) -> Iterator[None]:
    """Count the seconds on a terminal."""
    is_over = threading.Event()

    def count() -> None:
        line, start = "", time.monotonic()
        while not is_over.wait(_TICK_SECONDS) and sys.stderr.isatty():
            print(line := f"\r{label}: {time.monotonic() - start:.0f} s", end="", file=sys.stderr, flush=True)
        print(end="\n" * bool(line), file=sys.stderr)

    (counter := threading.Thread(target=count, daemon=True)).start()
    try:
        yield
    finally:
        is_over.set()
        counter.join()
