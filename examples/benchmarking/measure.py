"""Clocks and a memory gauge."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import cupy as cp
import numpy as np

from .inputs import Shape
from .report import Row as Row
from .report import WrongResult as WrongResult

Kernel = Callable[..., tuple[cp.ndarray, Any]]  # see benchmark.py's description of a peer
SETTLING_SECONDS = 0.2  # of load, before the clock starts


class Bench(NamedTuple):
    bandwidth: float  # bytes read plus bytes written, per second
    peers: dict[str, Kernel]
    shapes: list[Shape] | None  # the user's own

    def peers_for(self, operator: str) -> dict[str, Any]:
        return {name: peer for name, peer in self.peers.items() if getattr(peer, "operator", "wkv7") == operator}

    def floor_ms(self, moved_bytes: int) -> float:
        return 1e3 * moved_bytes / self.bandwidth


def replayed_ms(replay: Callable[[], object], event: Callable[[], Any], between: Callable, seconds: float) -> float:
    """The mean time of a replay under a steady load.

    At its power limit a card lowers its clocks, which then swing about once a second. A shorter run would time only
    the best part of that swing, and a median would leave out the worst.
    """

    def mean(untimed: int, timed: int) -> float:
        start, end = event(), event()
        for count, mark in (untimed, start), (timed, end):
            for _ in range(count):
                replay()
            mark.record()
        end.synchronize()
        return between(start, end) / timed

    in_a_second = 1e3 / mean(1, 2)
    return mean(math.ceil(SETTLING_SECONDS * in_a_second), math.ceil(seconds * in_a_second))


def device_ms(call: Callable[[], object], seconds: float = 1) -> float:
    """The time of replaying `call` as a CUDA graph, which leaves Python out of it."""
    stream = cp.cuda.get_current_stream()
    call()  # compiles, and leaves in the pool the memory that the capture will take
    stream.begin_capture()
    call()
    return replayed_ms(stream.end_capture().launch, cp.cuda.Event, cp.cuda.get_elapsed_time, seconds)


def graph_ms(call: Callable[[], object]) -> float:
    """The same for a call on PyTorch tensors."""
    import torch

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        call()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            call()
    event = partial(torch.cuda.Event, enable_timing=True)
    return replayed_ms(graph.replay, event, torch.cuda.Event.elapsed_time, seconds=1)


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
