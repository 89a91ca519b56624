"""Continuous batching in CuPy: requests join and leave a pool of states while one CUDA graph replays.

    python examples/serve.py

Each step packs one token from every decoding request, and as much of the waiting prompts as fits, into one `advance`.
The graph fixes shapes and addresses only: the tokens, offsets and slots change between replays. Without a GPU the same
steps run on NumPy arrays, with no graph.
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
SLOTS, STEP_TOKENS = 4, 64


@dataclass
class Request:
    number: int
    tokens: list[int]  # the prompt, then what has been generated
    final_length: int
    consumed: int = 0  # tokens that are in the state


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
        self.pool = xp.zeros((SLOTS, HEADS, SIZE, SIZE), np.float32)
        self.tokens = xp.zeros((1, STEP_TOKENS), np.int32)
        self.offsets = xp.zeros(SLOTS + 1, np.int32)
        self.slots = xp.full(SLOTS, -1, np.int32)
        self.running: dict[int, Request] = {}  # by slot
        self.forward = Graph(self.model) if GPU else self.model

    def model(self) -> Any:
        r, w, k, v, a, b = self.layer.take(self.tokens, axis=1)
        return wkv7cupy.advance(r, w, k, v, a, b, self.pool, decay="logit", slots=self.slots, cu_seqlens=self.offsets)

    def admit(self, request: Request) -> int:
        slot = min(set(range(SLOTS)) - set(self.running))
        self.pool[slot] = 0
        self.running[slot] = request
        return slot

    def step(self) -> None:
        # Shortest first, so that a long prompt never holds up a request that is decoding.
        batch = sorted(self.running.items(), key=lambda item: len(item[1].tokens) - item[1].consumed)
        tokens = np.zeros(STEP_TOKENS, np.int32)
        offsets, slots = np.zeros(SLOTS + 1, np.int32), np.full(SLOTS, -1, np.int32)
        for i, (slot, request) in enumerate(batch):
            new = request.tokens[request.consumed :][: STEP_TOKENS - offsets[i]]
            request.consumed += len(new)
            slots[i] = slot
            offsets[i + 1 :] = offsets[i] + len(new)  # unused entries are empty sequences in slot -1
            tokens[offsets[i] : offsets[i + 1]] = new
        self.tokens[0], self.offsets[:], self.slots[:] = map(xp.asarray, (tokens, offsets, slots))

        predictions = self.forward().reshape(STEP_TOKENS, -1)[:, :VOCABULARY].argmax(1).tolist()
        for (_, request), end in zip(batch, offsets[1:], strict=False):
            if request.consumed == len(request.tokens):
                request.tokens.append(predictions[end - 1])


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
    prompts = [rng.integers(VOCABULARY, size=rng.integers(1, 150)).tolist() for _ in range(count)]
    waiting = deque(Request(i, prompt, len(prompt) + int(rng.integers(5, 30))) for i, prompt in enumerate(prompts))

    server, step = Server(layer), 0
    while waiting or server.running:
        if waiting and len(server.running) < SLOTS:
            request = waiting.popleft()
            slot = server.admit(request)
            print(f"step {step:3}: request {request.number} joins slot {slot} with {len(request.tokens)} tokens")
        server.step()
        for slot, request in list(server.running.items()):
            if len(request.tokens) == request.final_length:
                del server.running[slot]
                error = state_error(server.pool[slot], layer, request.tokens[: request.consumed])
                print(f"step {step:3}: request {request.number} leaves slot {slot}, state error {error:.1e}")
        step += 1


if __name__ == "__main__":
    main()
