"""The CPU path in float32, which needs no GPU: WKV7 beside the reference, and a model beside the `rwkv` package."""

from __future__ import annotations

import contextlib
import importlib.util
import io
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import wkv7cupy

from .report import Row, WrongResult

SHAPE = 1, 1024, 12, 64
MODEL, VOCAB_SIZE = (768, 12), 65536  # the width, layers and vocabulary of the released 0.1B model
PROMPT, LAID_OUT = 512, "decoding, laid out"
WKV7_BOUND, MODEL_BOUND = 2e-5, 1e-4
ROUNDS, DECODING_ROUNDS = 3, 30

Call = Callable[[], list[Any]]


def compared(case: str, own: Call, peer: Call, name: str, bound: float, rounds: int, threads: int = 1) -> Row:
    """The best time of each, in turns. One thread is timed by the CPU's clock, which leaves out other programs."""
    error = float(np.max([np.linalg.norm(got - want) / np.linalg.norm(want) for got, want in zip(own(), peer())]))
    if not error <= bound:
        raise WrongResult(f"the error is {error:.1e}, over {bound:.1e}, for {case} on the CPU")
    clock = time.process_time if threads == 1 else time.perf_counter

    def ms(call: Call) -> float:
        start = clock()
        call()
        return 1e3 * (clock() - start)

    own_ms, peer_ms = np.min([(ms(own), ms(peer)) for _ in range(rounds)], axis=0)
    times = {"ms": f"{own_ms:,.1f}", "peer": name, "peer's ms": f"{peer_ms:,.1f}", "speed ratio": peer_ms / own_ms}
    return {"case": case, "threads": str(threads), "error": error, **times}


def operators() -> Iterator[Row]:
    r, logit, k, v, key, gate, dy = np.random.default_rng(0).standard_normal((7, *SHAPE), np.float32)
    key /= np.linalg.norm(key, axis=-1, keepdims=True)
    tokens = r, 2 * logit - 1, k, v, -key, key / (1 + np.exp(-gate))

    def infer(library: Any) -> list[Any]:
        return list(library.wkv7(*tokens, decay="logit"))

    def train(library: Any) -> list[Any]:
        y, _, backward = library.vjp(*tokens, decay="logit")
        return [y, *backward(dy)[:6]]

    for name, call in ("wkv7", infer), ("vjp and backward", train):
        own, peer = partial(call, wkv7cupy), partial(call, wkv7cupy.reference)
        yield compared(f"{name}, {SHAPE}", own, peer, "reference", WKV7_BOUND, ROUNDS)


def rwkv_model(path: str) -> Any:
    os.environ["RWKV_V7_ON"] = "1"
    with contextlib.redirect_stdout(io.StringIO()):
        return importlib.import_module("rwkv.model").RWKV(path, "cpu fp32")


def model() -> Iterator[Row]:
    import torch

    from .weights import random_model

    own = random_model(*MODEL, torch.float32, VOCAB_SIZE, "cpu")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        torch.save(own.state_dict(), f"{folder}/model.pth")
        peer = rwkv_model(f"{folder}/model")
    pool, state, every_thread = own.new_pool(1), peer.generate_zero_state(), torch.get_num_threads()

    def advance(tokens: torch.Tensor) -> list[Any]:
        return [own.advance(tokens[None], pool)[0].numpy()]

    def forward(tokens: torch.Tensor) -> list[Any]:
        logits, state[:] = peer.forward(tokens.tolist(), state)
        return [logits.numpy()]

    cases = (f"a prompt of {PROMPT}", PROMPT, ROUNDS), ("decoding", 1, DECODING_ROUNDS), (LAID_OUT, 1, DECODING_ROUNDS)
    for case, length, rounds in cases:
        if case == LAID_OUT:
            own.lay_out_for_decoding()
        for threads in sorted({1, every_thread}):
            torch.set_num_threads(threads)
            tokens = torch.randint(own.vocab_size, (length,))
            calls = partial(advance, tokens), partial(forward, tokens)
            yield compared(f"0.1B, {case}", *calls, "rwkv", MODEL_BOUND, rounds, threads)


def cpu() -> Iterator[Row]:
    yield from operators()
    if missing := [name for name in ("torch", "rwkv") if not importlib.util.find_spec(name)]:
        print(f"\nSkipped the model: it needs {' and '.join(missing)}")
    else:
        yield from model()
