"""Runs the model for one `generate` or `stream`, on a pool and in CUDA graphs that nothing else is using.

A stream may be read under any modes, CUDA stream or thread. Its steps run under the autocast in which it began, and on
the reader's CUDA stream, each after the one before.

A step reads one token for each of some slots, and draws the next. The tokens stay on the device from step to step.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ._graphs import Graph, try_to_capture
from ._kernels.sample import Cursor, Tables, sample
from ._snapshot import Snapshot
from ._state import State

PIECE = 8192  # tokens in one pass of a prefill

_QUEUED_ON = "cuda"  # the kind of device that has streams and graphs
_MOST_KEPT = 8  # sets of buffers and graphs for each model,
_KEPT_SHARE = 1 / 32  # in this much of the GPU's memory
_MOST_BATCH, _BATCH_SHARE = 1024, 1 / 8  # the same for the slots of one call, by default
_HOST_BYTES = 2**32  # what the CPU counts as having, since a large batch gains little there

Drawn = tuple[list[int], list[float]]  # each row's token and its log-probability


class _Buffers:
    """All that the graphs read and write, beside the weights. The last slot is a spare, which is never live."""

    def __init__(self, model: Any, slots: int, pool_dtype: torch.dtype) -> None:
        self.pool: State = model.new_pool(slots + 1, pool_dtype)
        self.tables = Tables.new(slots + 1, _vocabulary(model), device := self.pool.wkv.device)
        self.rows = torch.zeros(slots, dtype=torch.int64, device=device)  # the slot of each row of a step
        self.graphs: dict[int, Graph] = {}  # by their rows
        self.purpose: Hashable = None
        self.model_key: Hashable = None
        self.used = torch.cuda.Event() if device.type == _QUEUED_ON else None

    def tensors(self) -> tuple[Tensor, ...]:
        return *self.pool, *self.tables, self.rows

    def bytes(self) -> int:
        logits = sum([*self.graphs]) * self.tables.counts[0].nbytes
        return sum(x.nbytes for x in self.tensors()) + logits


# The buffers that no call is using, the latest last. Each is taken by one `remove`, so no lock is needed.
_kept: weakref.WeakKeyDictionary[Any, list[_Buffers]] = weakref.WeakKeyDictionary()


def forget(model: Any) -> None:
    _kept.pop(model, None)


def default_batch(model: Any, one: State) -> int:
    """`one` is a pool of one slot."""
    each = sum(x.nbytes for x in one) + 2 * torch.float32.itemsize * _vocabulary(model)  # with counts and logits
    return max(min(int(_BATCH_SHARE * _memory(one.wkv.device) / each), _MOST_BATCH), 1)


class Runner:
    def __init__(self, model: Any, slots: int, pool_dtype: torch.dtype, stops: Sequence[int]) -> None:
        self.model, self.device = model, model.ln_out.weight.device
        self.slots = self.spare = slots  # how many take replies, and the one after those
        kind = self.device.type
        self.autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self.snapshot = Snapshot(model) if kind == _QUEUED_ON else None
        self.rows: list[int] = []
        self.eager_steps: dict[int, int] = {}  # by their rows
        purpose = slots, pool_dtype, self.autocast
        with self._modes():
            self.buffers = self._take_kept(purpose) or _Buffers(model, slots, pool_dtype)
        self.buffers.purpose = purpose
        self.streams: set[Any] = set()
        with self.turn():
            self.buffers.tables.stops.zero_().index_fill_(0, self._upload(stops), True)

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
        if stream not in self.streams:
            for x in self.buffers.tensors():
                x.record_stream(stream)
            self.streams.add(stream)
        try:
            with self._modes():
                yield
        finally:
            used.record(stream)

    def state_in(self, slot: int) -> State:
        """A copy."""
        return State(*[x[:, slot : slot + 1].clone() for x in self.buffers.pool])

    def put(self, state: State, slots: Sequence[int]) -> None:
        """Copy a state of one sequence to each of some slots."""
        indices = self._upload(slots)
        for part, x in zip(self.buffers.pool, state):
            if self.buffers.used:
                x.record_stream(torch.cuda.current_stream(self.device))
            part.index_copy_(1, indices, x.to(part.dtype).expand(-1, len(slots), *x.shape[2:]))

    def read(self, texts: Sequence[np.ndarray], slots: Sequence[int]) -> None:
        """Advance each slot by its tokens, if any: a packed prefill, in pieces."""
        tokens, offsets = np.concatenate(texts)[None], np.cumsum([0, *map(len, texts)])
        for start in range(0, offsets[-1], PIECE):
            cuts, piece = offsets.clip(start, start + PIECE) - start, self._upload(tokens[:, start : start + PIECE])
            inside = np.array(slots)[np.diff(cuts) > 0]
            self.model.advance(piece, self.buffers.pool, slots=inside, cu_seqlens=np.unique(cuts))

    def begin(self, cursors: Sequence[Cursor], settings: np.ndarray) -> None:
        """Start a reply in the slot of each cursor."""
        tables, slots = self.buffers.tables, self._upload([cursor.live_slot for cursor in cursors])
        tables.cursors.index_copy_(1, slots, self._upload(np.transpose(cursors)))
        tables.settings.index_copy_(1, slots, self._upload(settings, np.float32))

    def step(self, slots: list[int]) -> Callable[[], Drawn]:
        """Queue a step. Return a function that waits for it, and gives a row for each slot and then any padding."""
        size = min(1 << (len(slots) - 1).bit_length(), self.slots) if self.snapshot else len(slots)
        if slots != self.rows:
            self.buffers.rows[:size].copy_(self._upload(slots + [self.spare] * (size - len(slots))))
            self.rows = slots
        graph = self._graph(size)
        drawn = (graph.replay() if graph else self._step(size)).to("cpu", non_blocking=True, copy=True)
        copied = self.buffers.used and torch.cuda.current_stream(self.device).record_event()

        def fetch() -> Drawn:
            if copied:
                copied.synchronize()
            tokens, logprobs = drawn.tolist()
            return list(map(int, tokens)), logprobs

        return fetch

    def close(self) -> None:
        """Leave the graphs for a later call."""
        if not self.buffers.graphs or self.buffers.model_key is None:
            return
        room, kept = _KEPT_SHARE * _memory(self.device), _kept.setdefault(self.model, [])
        if self.buffers.bytes() <= room:
            kept.append(self.buffers)
        while len(kept) > _MOST_KEPT or sum(each.bytes() for each in kept[:]) > room:
            del kept[:1]

    def _step(self, size: int) -> Tensor:
        pool, tables = self.buffers.pool, self.buffers.tables
        tokens, slots = tables.cursors[:2].index_select(1, self.buffers.rows[:size])
        return sample(self.model.advance(tokens[:, None], pool, slots=slots), slots, tables)

    def _graph(self, size: int) -> Graph | None:
        """A size's first step is eager, which compiles its kernels as a capture cannot. Its second is captured."""
        graphs = self.buffers.graphs
        if self.snapshot and self.snapshot.may_capture and not self.snapshot.is_current():
            graphs.clear()
            self.snapshot, self.eager_steps = Snapshot(self.model), {}
        if size not in graphs and self.snapshot and self.snapshot.may_capture:
            self.eager_steps[size] = (earlier := self.eager_steps.get(size, 0)) + 1
            if earlier == 1:
                self.buffers.model_key, other = self.snapshot.key, next(iter(graphs.values()), None)
                if graph := try_to_capture(partial(self._captured, size), self.device.index, other):
                    graphs[size] = graph
        return graphs.get(size)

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

    def _captured(self, size: int) -> Tensor:
        with self._modes(cache_casts=False):  # cached weights are freed when autocast ends, which a graph outlives
            return self._step(size)

    def _upload(self, values: Any, dtype: type = np.int64) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(values, dtype)).to(self.device, non_blocking=True)

    @contextmanager
    def _modes(self, cache_casts: bool = True) -> Iterator[None]:
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(*self.autocast, cache_enabled=cache_casts):
            yield


def _vocabulary(model: Any) -> int:
    return max(model.vocab_size, getattr(model.head, "out_features", 0))


def _memory(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else _HOST_BYTES
