"""Runs the model for one `generate` or `stream`, on a pool and in a CUDA graph that nothing else is using.

A stream may be read under any modes, CUDA stream or thread. Its steps run under the autocast in which it began, and on
the reader's CUDA stream, each after the one before.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from ._graphs import Graph, try_to_capture
from ._snapshot import Snapshot
from ._state import State

_MOST_KEPT = 8  # graphs for each model,
_KEPT_SHARE = 1 / 32  # and with their buffers this much of the GPU's memory


class _Buffers:
    """All that a graph reads and writes, beside the weights."""

    def __init__(self, pool: State, tokens: Tensor) -> None:
        self.pool, self.tokens = pool, tokens
        self.graph: Graph | None = None
        self.purpose: Hashable = None
        self.model_key: Hashable = None
        self.used = torch.cuda.Event() if tokens.is_cuda else None

    def bytes(self) -> int:
        return sum(x.nbytes for x in self.pool) + (self.graph.output.nbytes if self.graph else 0)


# The buffers that no call is using, the latest last. Each is taken by one `remove`, so no lock is needed.
_kept: weakref.WeakKeyDictionary[Any, list[_Buffers]] = weakref.WeakKeyDictionary()


def forget(model: Any) -> None:
    _kept.pop(model, None)


class Runner:
    def __init__(self, model: Any, sequences: int, pool_dtype: torch.dtype, start: State | None) -> None:
        self.model, self.device = model, model.ln_out.weight.device
        kind = self.device.type
        self.autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self.snapshot = Snapshot(model) if kind == "cuda" else None
        self.has_tried = False
        purpose = sequences, pool_dtype, self.autocast
        with self._modes():
            self.buffers = self._take_kept(purpose) or _Buffers(
                model.new_pool(sequences, pool_dtype), torch.zeros(sequences, 1, dtype=torch.int64, device=self.device)
            )
        self.buffers.purpose = purpose
        with self.turn():
            for part, values in zip(self.buffers.pool, start or (None,) * len(State._fields)):
                part.zero_() if values is None else part.copy_(values)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """All work on the buffers, and on what they hold, goes in a turn."""
        used = self.buffers.used
        if used is None:
            with self._modes():
                yield
            return
        stream = torch.cuda.current_stream(self.device)
        stream.wait_event(used)
        for x in *self.buffers.pool, self.buffers.tokens:
            x.record_stream(stream)
        try:
            with self._modes():
                yield
        finally:
            used.record(stream)

    def advance(self, tokens: Tensor, **sequences: Any) -> Tensor:
        return self.model.advance(tokens, self.buffers.pool, **sequences)

    def feed(self, tokens: Tensor) -> None:
        """Set the next step's tokens. One that is negative stands for none, and its sequence no longer matters."""
        torch.clamp(tokens, min=0, out=self.buffers.tokens)

    def step(self) -> Tensor:
        """Return the logits after the tokens that were fed. They last until the next step."""
        buffers = self.buffers
        if self.snapshot and self.snapshot.may_capture and not self.snapshot.is_current():
            self.snapshot, buffers.graph, self.has_tried = Snapshot(self.model), None, False
        if buffers.graph:
            return buffers.graph.replay()
        logits = self.advance(buffers.tokens)  # which also compiles the kernels, as a capture cannot
        if self.snapshot and self.snapshot.may_capture and not self.has_tried:
            self.has_tried = True
            buffers.graph, buffers.model_key = try_to_capture(self._captured, self.device.index), self.snapshot.key
        return logits

    def close(self) -> None:
        """Leave the graph for a later call."""
        if not self.buffers.graph or self.buffers.model_key is None:
            return
        room = _KEPT_SHARE * torch.cuda.get_device_properties(self.device).total_memory
        kept = _kept.setdefault(self.model, [])
        if self.buffers.bytes() <= room:
            kept.append(self.buffers)
        while len(kept) > _MOST_KEPT or sum(each.bytes() for each in kept[:]) > room:
            del kept[:1]

    def _take_kept(self, purpose: Hashable) -> _Buffers | None:
        kept, key = _kept.get(self.model, []), self.snapshot and self.snapshot.key
        for each in kept[::-1]:
            is_stale = each.model_key != key
            if is_stale or each.purpose == purpose:
                with suppress(ValueError):  # another thread has taken it
                    kept.remove(each)
                    if not is_stale:
                        return each
        return None

    def _captured(self) -> Tensor:
        with self._modes(cache_casts=False):  # cached weights are freed when autocast ends, which a graph outlives
            return self.advance(self.buffers.tokens)

    @contextmanager
    def _modes(self, cache_casts: bool = True) -> Iterator[None]:
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(*self.autocast, cache_enabled=cache_casts):
            yield
