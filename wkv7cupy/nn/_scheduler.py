"""Continuous batching: which prompts are read when, and which replies take each step. It knows no tensor.

Each step is queued before the host sees the tokens of the one before, so the GPU never waits. That one step too many
leaves every state exact: it skips a reply that drew a stop id, and reads the last token of one that ended otherwise.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ._kernels.sample import NOT_FINITE
from ._replies import Reply, Writer
from ._runner import Drawn, Runner
from ._sampler import Sampler

_FREE_SHARE = (
    1 / 4
)  # A prefill costs the host as much as several steps, so prompts wait until this many slots are free.


@dataclass(slots=True)
class Group:
    """Prompts that are equal, and have the same start."""

    ids: np.ndarray
    start: int
    numbers: list[int]
    is_in_spare: bool = False  # whether it has been read, for some that have been admitted


@dataclass(slots=True)
class _Job:
    number: int
    slot: int
    writer: Writer
    steps_left: int  # to queue


class _Step(NamedTuple):
    jobs: list[_Job]
    fetch: Callable[[], Drawn]


def grouped(prompts: Sequence[np.ndarray], starts: Sequence[int], steps: Sequence[int]) -> deque[Group]:
    """In the order of their first prompts, leaving out those that need no step."""
    groups: dict[tuple[bytes, int], Group] = {}
    for number, (ids, start) in enumerate(zip(prompts, starts)):
        if steps[number]:
            groups.setdefault((ids.tobytes(), start), Group(ids, start, [])).numbers.append(number)
    return deque(groups.values())


@dataclass
class Scheduler:
    runner: Runner
    sampler: Sampler
    groups: deque[Group]  # that wait
    starts: Sequence[Any]  # the states that groups name
    steps: Sequence[int]  # the most for each prompt. The first reads its last token
    replies: list[Reply]
    writer_for: Callable[[int], Writer]
    keeps_states: bool
    bar: Callable[..., Any] | None  # `tqdm`

    def __post_init__(self) -> None:
        self.waiting = sum(len(group.numbers) for group in self.groups)
        self.free = list(range(self.runner.slots))
        self.running: list[_Job] = []

    def run(self) -> Generator[tuple[int, int], None, None]:
        """No turn spans a `yield`, so the reader never sees the runner's modes."""
        queued: _Step | None = None
        with closing(self.runner), self.bar(total=self.waiting, unit=" replies") if self.bar else nullcontext() as bar:
            while self.waiting or self.running:
                earlier, queued = queued, self._queue_step()
                if earlier and (ended := (yield from self._collect(earlier))):
                    self._release(ended)
                    if bar is not None:
                        bar.update(len(ended))

    def _collect(self, step: _Step) -> Generator[tuple[int, int], None, list[_Job]]:
        """Return the jobs that end."""
        ended: list[_Job] = []
        for job, token, logprob in zip(step.jobs, *step.fetch()):
            writer = job.writer
            if writer.has_ended:
                continue
            if token == NOT_FINITE and writer.room:
                advice = "if in float16, try bfloat16"
                raise FloatingPointError(f"the logits for prompts[{job.number}] are not finite: {advice}")
            if writer.take(token, logprob):
                yield job.number, token
            if writer.has_ended:
                ended.append(job)
        return ended

    def _queue_step(self) -> _Step | None:
        with self.runner.turn():
            if self.waiting and len(self.free) >= min(self.runner.slots * _FREE_SHARE, self.waiting):
                self._admit()
            jobs = [job for job in self.running if job.steps_left]
            for job in jobs:
                job.steps_left -= 1
            return _Step(jobs, self.runner.step([job.slot for job in jobs])) if jobs else None

    def _admit(self) -> None:
        """Each group is read in one slot, and copied to the others. One that does not all fit waits in the spare."""
        runner, starts, texts = self.runner, defaultdict(list), {}
        copies, cursors, numbers = [], [], []
        while self.groups and self.free:
            group = self.groups[0]
            taken = group.numbers[: len(self.free)]
            del group.numbers[: len(taken)]
            slots = [self.free.pop() for _ in taken]
            if group.is_in_spare:
                copies.append((runner.spare, slots))
            else:
                starts[group.start].append(slots[0])
                texts[slots[0]] = group.ids[:-1]
                copies.append((slots[0], slots[1:] + [runner.spare] * bool(group.numbers)))
            group.is_in_spare = True
            if not group.numbers:
                self.groups.popleft()
            for number, slot in zip(taken, slots):
                numbers.append(number)
                cursors.append(self.sampler.cursor(number, group.ids[-1], slot))
                self.running.append(_Job(number, slot, self.writer_for(number), self.steps[number]))
        self.waiting -= len(numbers)
        self.running.sort(key=lambda job: job.number)

        for start, slots in starts.items():
            runner.put(self.starts[start], slots)
        if texts:
            runner.read(list(texts.values()), list(texts))
        for source, targets in copies:
            if targets:
                runner.put(runner.state_in(source), targets)
        runner.begin(cursors, self.sampler.settings[:, numbers])

    def _release(self, jobs: list[_Job]) -> None:
        if self.keeps_states:
            with self.runner.turn():
                for job in jobs:
                    job.writer.reply.state = self.runner.state_in(job.slot)
        self.free += [job.slot for job in jobs]
        self.running = [job for job in self.running if not job.writer.has_ended]
