"""Continuous batching in CuPy, with a shared prefix and draft tokens, while one CUDA graph replays.

    python examples/serve.py

Every request starts from the slot that holds a common prefix, which is read only once. Each step packs into one
`advance` each decoding request's next token and some guesses at those after it, and as much of the waiting prompts as
fits. `save_to` gives each guess a slot, and the request goes on from that of the last right one.

The graph fixes shapes and addresses only: the tokens and indices change between replays. Without a GPU the same steps
run on NumPy arrays, with no graph.
"""

from __future__ import annotations

import argparse
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import wkv7cupy

GPU = wkv7cupy.info().gpu_available
if GPU:
    import cupy as xp
else:
    xp = np

VOCABULARY, HEADS, SIZE = 256, 4, 64
LANES, DRAFTS, STEP_TOKENS = 4, 3, 64  # requests at once, guesses for each, and tokens in a step
PREFIX = list(range(100, 140))
PREFIX_SLOT = LANES * (1 + DRAFTS)  # after those of the lanes


@dataclass
class Request:
    number: int
    tokens: list[int]  # the prefix and the prompt, then what has been generated
    prompt_length: int
    final_length: int
    consumed: int = len(PREFIX)  # tokens that are in the state
    slot: int = PREFIX_SLOT  # where that state is
    rejected: int = 0

    def propose(self, room: int) -> tuple[list[int], list[int]]:
        """Return the tokens for a step: those that are known, and guesses that the reply will count on from them."""
        known = self.tokens[self.consumed :][:room]
        count = min(DRAFTS, room - 1, self.final_length - len(self.tokens) - 1) * (self.consumed >= self.prompt_length)
        return known, [(self.tokens[-1] + 1 + i) % VOCABULARY for i in range(count)]

    def accept(self, count: int, drafts: list[int], predictions: list[int], slots: list[int]) -> None:
        """`count` tokens were known. There is a prediction and a slot for the last of them, and for each draft."""
        right = next((i for i, draft in enumerate(drafts) if draft != predictions[i]), len(drafts))
        if self.consumed + count == len(self.tokens):
            self.tokens += predictions[: right + 1]
        self.consumed += count + right
        self.slot = slots[right]
        self.rejected += len(drafts) - right


def random_layer(rng: np.random.Generator) -> np.ndarray:
    """Stands in for a model: what each token feeds WKV7, as a table [6, vocabulary, heads, size]."""
    r, w, k, v = rng.standard_normal((4, VOCABULARY, HEADS, SIZE))
    unit_key = k / np.linalg.norm(k, axis=-1, keepdims=True)
    return np.stack([r, w - 3, unit_key, v, -unit_key, unit_key * rng.random(k.shape)]).astype(np.float16)


class Graph:
    """Records a function's launches once. A call replays them and returns the same output array, filled anew."""

    def __init__(self, function: Callable[[], Any]) -> None:
        function()  # compiles what it needs, which a capture must not do
        # Replays use the scratch memory that the capture freed. A private pool keeps other arrays out of it.
        self.memory = xp.cuda.MemoryPool()
        with xp.cuda.Stream(non_blocking=True) as stream, xp.cuda.using_allocator(self.memory.malloc):
            stream.begin_capture()
            self.output = function()
            self.graph = stream.end_capture()

    def __call__(self) -> Any:
        self.graph.launch()
        return self.output


class Server:
    def __init__(self, layer: np.ndarray) -> None:
        self.layer = xp.asarray(layer)
        self.pool = xp.zeros((PREFIX_SLOT + 1, HEADS, SIZE, SIZE), np.float32)
        wkv7cupy.advance(*xp.asarray(layer[:, None, PREFIX]), self.pool, decay="logit", slots=[PREFIX_SLOT])
        self.tokens = xp.zeros((1, STEP_TOKENS), np.int32)
        self.indices = {name: xp.asarray(x) for name, x in idle_indices().items()}
        self.running: dict[int, Request] = {}  # by lane
        self.forward = Graph(self.model) if GPU else self.model

    def model(self) -> Any:
        """Return the token that follows each. This stand-in counts, but skips one wherever its state says so."""
        y = wkv7cupy.advance(*self.layer.take(self.tokens, axis=1), self.pool, decay="logit", **self.indices)
        return (self.tokens[0] + 1 + (y[0, :, 0, 0] > 1)) % VOCABULARY

    def admit(self, request: Request) -> int:
        lane = min(set(range(LANES)) - set(self.running))
        self.running[lane] = request
        return lane

    def step(self) -> None:
        # Shortest first, so that a long prompt never holds up a request that is decoding.
        batch = sorted(self.running.items(), key=lambda item: len(item[1].tokens) - item[1].consumed)
        tokens, indices, pending, end = np.zeros((1, STEP_TOKENS), np.int32), idle_indices(), [], 0
        for i, (lane, request) in enumerate(batch):
            if end == STEP_TOKENS:
                break
            known, drafts = request.propose(STEP_TOKENS - end)
            start, end = end, end + len(known + drafts)
            checked = slice(end - len(drafts) - 1, end)
            tokens[0, start:end] = known + drafts
            indices["cu_seqlens"][i + 1 :], indices["slots"][i] = end, request.slot
            indices["save_to"][0, checked] = lane * (1 + DRAFTS) + np.arange(1 + len(drafts))
            pending.append((request, len(known), drafts, checked))
        self.tokens[:] = xp.asarray(tokens)
        for name, x in indices.items():
            self.indices[name][:] = xp.asarray(x)

        predictions = self.forward().tolist()
        for request, count, drafts, checked in pending:
            request.accept(count, drafts, predictions[checked], indices["save_to"][0, checked].tolist())


def idle_indices() -> dict[str, np.ndarray]:
    """Those of a step that does nothing: empty sequences in slot -1, and no token that is saved."""
    return {
        "cu_seqlens": np.zeros(LANES + 1, np.int32),
        "slots": np.full(LANES, -1, np.int32),
        "save_to": np.full((1, STEP_TOKENS), -1, np.int32),
    }


def state_error(state: Any, layer: np.ndarray, tokens: list[int]) -> float:
    """How far a slot is from the state that the float64 reference reaches on this request alone."""
    r, w, k, v, a, b = layer[:, None, tokens].astype(np.float64)
    _, alone = wkv7cupy.reference.wkv7(r, w, k, v, a, b, decay="logit")
    return float(xp.linalg.norm(state - xp.asarray(alone[0]))) / float(np.linalg.norm(alone))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=10)
    count = parser.parse_args().requests

    rng = np.random.default_rng(0)
    layer = random_layer(rng)
    prompts = [PREFIX + rng.integers(VOCABULARY, size=rng.integers(1, 150)).tolist() for _ in range(count)]
    waiting = deque(Request(i, x, len(x), len(x) + int(rng.integers(5, 30))) for i, x in enumerate(prompts))

    server, step = Server(layer), 0
    while waiting or server.running:
        if waiting and len(server.running) < LANES:
            request = waiting.popleft()
            lane, own = server.admit(request), len(request.tokens) - len(PREFIX)
            print(f"step {step:3}: request {request.number} joins lane {lane} with {own} tokens after the prefix")
        server.step()
        for lane, request in list(server.running.items()):
            if len(request.tokens) == request.final_length:
                del server.running[lane]
                error = state_error(server.pool[request.slot], layer, request.tokens[: request.consumed])
                outcome = f"{request.rejected} drafts rejected, state error {error:.1e}"
                print(f"step {step:3}: request {request.number} leaves lane {lane}, {outcome}")
        step += 1


if __name__ == "__main__":
    main()
