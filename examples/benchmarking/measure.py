"""Clocks and a memory gauge."""

from __future__ import annotations

import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import cupy as cp
import numpy as np

from .inputs import Shape

Row = dict[str, Any]
Kernel = Callable[..., tuple[cp.ndarray, Any]]  # see benchmark.py's description of a peer


class WrongResult(Exception):
    """A result missed its bound, so its time would mean nothing."""


class Bench(NamedTuple):
    bandwidth: float  # bytes read plus bytes written, per second
    peers: dict[str, Kernel]
    shapes: list[Shape] | None  # the user's own

    def peers_for(self, operator: str) -> dict[str, Any]:
        return {name: peer for name, peer in self.peers.items() if getattr(peer, "operator", "wkv7") == operator}

    def floor_ms(self, moved_bytes: int) -> float:
        return 1e3 * moved_bytes / self.bandwidth


def replayed_ms(marks: Callable[[int], list], between: Callable[[Any, Any], float], duration_ms: float) -> float:
    """The median of the second half of a long run, since a card that reaches its power limit lowers its clocks.

    `marks(count)` replays a graph so many times, and returns an event after each.
    """

    def median(count: int) -> float:
        return float(np.median([between(*pair) for pair in pairwise(marks(count + 1)[count // 2 :])]))

    return median(int(np.clip(duration_ms / median(1), 3, 2000)))


def device_ms(call: Callable[[], object], duration_ms: float = 200) -> float:
    """The time of replaying `call` as a CUDA graph, which leaves Python out of it."""
    stream = cp.cuda.get_current_stream()
    call()  # compiles, and leaves in the pool the memory that the capture will take
    stream.begin_capture()
    call()
    graph = stream.end_capture()

    def marks(count: int) -> list:
        events = [cp.cuda.Event() for _ in range(count)]
        for event in events:
            graph.launch(stream)
            event.record(stream)
        stream.synchronize()
        return events

    return replayed_ms(marks, cp.cuda.get_elapsed_time, duration_ms)


def graph_ms(call: Callable[[], object], duration_ms: float = 200) -> float:
    """The same for a call on PyTorch tensors."""
    import torch

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        call()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            call()

    def marks(count: int) -> list:
        events = [torch.cuda.Event(enable_timing=True) for _ in range(count)]
        for event in events:
            graph.replay()
            event.record()
        torch.cuda.synchronize()
        return events

    return replayed_ms(marks, torch.cuda.Event.elapsed_time, duration_ms)


def wall_ms(call: Callable[[], object], wait: Callable[[Any], object], count: int = 20) -> float:
    """The time per call of a queue of calls, Python included. `wait(result)` returns when the GPU has finished."""
    wait(call())
    rounds = []
    for _ in range(3):
        start = time.perf_counter()
        for _ in range(count - 1):
            call()
        wait(call())
        rounds.append(1e3 * (time.perf_counter() - start) / count)
    return float(np.median(rounds))


def copy_bandwidth() -> float:
    size = 2**29  # far beyond any L2 cache
    source, target = cp.empty(size, np.uint8), cp.empty(size, np.uint8)
    stream = cp.cuda.get_current_stream()
    milliseconds = wall_ms(lambda: target.data.copy_from_device_async(source.data, size, stream), synchronize, 100)
    return 2e3 * size / milliseconds


def synchronize(_: object = None) -> None:
    cp.cuda.runtime.deviceSynchronize()


class Memory(cp.cuda.MemoryHook):
    """Inside `with`, the bytes taken from CuPy's pool since this gauge was made: `now()` and at the `peak`."""

    name = "Memory"

    def __init__(self) -> None:
        self.start = cp.get_default_memory_pool().used_bytes()
        self.peak = 0

    def now(self) -> int:
        return cp.get_default_memory_pool().used_bytes() - self.start

    def malloc_postprocess(self, **_: object) -> None:
        self.peak = max(self.peak, self.now())
