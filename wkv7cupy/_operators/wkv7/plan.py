"""From a problem and a device's properties to launches and workspace. Pure: nothing here touches a GPU."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from ..._core.plan import Plan, ceil_div, lay_out
from ..._cuda.arguments import Launch, Place
from ..._cuda.device import Device
from ..._cuda.program import ELEMENT_TYPES, Program
from .family import Build, Family
from .problem import DECAY_FORMS, Problem
from .scan import SCAN
from .split import Split, choose_relay, choose_split, unsplit
from .step import STEPPER, Stepper, most_tokens
from .tile import TILE

FAMILIES = (SCAN, TILE)

_FEWEST_TILE_TOKENS = 4  # a sequence, on average; with fewer the scan is faster
_FEWEST_SCHEDULED_TOKENS = 256  # with fewer, the order of a packed batch is not worth a launch
_CHAIN_ROWS = 4  # of the state, to a block, if they divide it
_RANKS = 128  # of lengths, each with a count and a next place
_ORDER = Build(1, "float32", 0).program("schedule_order", 256, 2 * _RANKS * 4)
_RELAY = Build(1, "float32", 0).program("schedule_relay", 256)


def _chain(size: int, adjoint: bool) -> Program:
    rows = math.gcd(size, _CHAIN_ROWS)
    launch = ceil_div(size, 32) * 32, size * rows * 4, size // rows
    return Build(size, "float32", 0).program("schedule_chain", *launch, ADJOINT=adjoint, ROWS=rows)


def programs(size: int, dtype: str, capability: int) -> tuple[Program, ...]:
    """Every program that a call with this head size and element type can launch, the slowest to compile first."""
    build = Build(size, dtype, capability)
    found = (*SCAN.programs(build), *STEPPER.programs(build), _chain(size, False), _chain(size, True), _ORDER, _RELAY)
    if capability >= TILE.oldest_gpu and TILE.supports(size, dtype):
        found = (*TILE.programs(build), *found)
    return tuple(dict.fromkeys(found))


def expected_family(problem: Problem) -> Family:
    """The family for which room is saved, before the GPU is known. If the scan then runs instead, it recomputes."""
    return TILE if problem.kernel != SCAN.name and TILE.supports(problem.size, problem.dtype) else SCAN


def choose_family(problem: Problem, device: Device, longest_stepped: int = 0) -> Family:
    family = expected_family(problem)
    if problem.kernel == family.name:
        if device.capability < family.oldest_gpu:
            raise ValueError(
                f"kernel={family.name!r} needs sm_{family.oldest_gpu} or newer, but this GPU is "
                f"sm_{device.capability}; use kernel='auto' or 'scan'"
            )
        return family
    long_enough = longest_stepped or problem.batch * problem.length > _FEWEST_TILE_TOKENS * problem.sequences
    return family if long_enough and device.capability >= family.oldest_gpu else SCAN


def longest_served_step(problem: Problem, device: Device) -> int:
    """Short sequences get their own kernel. Among longer ones, only many are worth a second launch."""
    most = most_tokens(problem.size)
    many = problem.packed and problem.sequences * problem.heads > 2 * device.multiprocessors
    return most if problem.kernel != TILE.name and (problem.length <= most or many) else 0


def kept(problem: Problem) -> dict[str, int]:
    problem = problem._replace(size=int(problem.size))  # it selects the kernels, so a tracer must fix it
    return expected_family(problem).kept(problem)


class Kernels(NamedTuple):
    """What runs a call's recurrence."""

    family: Family
    build: Build
    longest_stepped: int  # the stepper takes the sequences of up to so many tokens
    stepper: Stepper = STEPPER
    constants: Mapping[str, float] = {}  # for the fields that these kernels' argument has beyond a `Call`


def choose_kernels(problem: Problem, device: Device, serving: bool = False) -> Kernels:
    longest_stepped = longest_served_step(problem, device) if serving else 0
    build = Build(problem.size, problem.dtype, device.capability)
    return Kernels(choose_family(problem, device, longest_stepped), build, longest_stepped)


class Planner:
    """Collects the launches of one call, and the arrays that they share."""

    def __init__(self, problem: Problem, device: Device, serving: bool = False, kernels: Kernels | None = None) -> None:
        self.problem, self.device, self.serving = problem, device, serving
        self.kernels = kernels or choose_kernels(problem, device, serving)
        self.family, self.build = self.kernels.family, self.kernels.build
        self.longest_stepped = self.kernels.longest_stepped
        self.split = unsplit(problem)
        self.alone = problem.sequences * problem.heads <= device.multiprocessors
        self.places: tuple[Place, ...] = ()
        self.relay_places: tuple[Place, ...] = ()
        self.launches: list[Launch] = []
        self.workspace_bytes = 0

    def plan(self) -> Plan:
        return Plan(tuple(self.launches), self.workspace_bytes)

    def reserve(self, **arrays: int) -> tuple[Place, ...]:
        places, self.workspace_bytes = lay_out("workspace", arrays, self.workspace_bytes)
        return places

    def share(self, *places: Place) -> None:
        """Give these to every later launch of the recurrence."""
        self.places += places

    def add(self, *launches: Launch) -> None:
        self.launches += launches

    def constants(self, split: Split) -> dict[str, float]:
        """The numbers of a `Call`, but for those that describe the caller's arrays."""
        problem = self.problem
        return {
            **{name: getattr(problem, name) for name in ("length", "heads", "sequences", "reverse", "every")},
            **split._asdict(),
            "decay": DECAY_FORMS.index(problem.decay),
            "wide_w": problem.w_dtype != problem.dtype,
            "longest_stepped": self.longest_stepped,
            "pool_type": ELEMENT_TYPES.index(problem.state_dtype),
            "transposed": problem.transposed,
        }

    def launch(self, program: Program, blocks: int, split: Split, *places: Place, **constants: float) -> None:
        if blocks * self.problem.heads:
            self.add(Launch(program, blocks, self.constants(split) | constants, self.places + places))

    def launch_jobs(self, program: Program, jobs: int, split: Split | None = None, *places: Place) -> None:
        blocks = jobs * self.problem.heads * program.slices
        self.launch(program, blocks, split or self.split, *places, **self.kernels.constants)

    def launch_chain(self, jobs: int, adjoint: bool) -> None:
        chain = _chain(self.problem.size, adjoint)
        self.launch(chain, jobs * self.problem.heads * chain.slices, self.split)

    def divide(self, program: Program, summary: Program | None = None) -> None:
        """Cut sequences into segments if `program` would otherwise leave the GPU idle, and order a packed batch."""
        problem = self.problem
        if problem.kernel != SCAN.name:  # which promises a sequence the same bits in any batch
            if self.family.fills_alone:
                program, summary = program._replace(resident_blocks=1), summary and summary._replace(resident_blocks=1)
            self.split = choose_split(problem, self.device, program, summary, stepped=bool(self.longest_stepped))
        if stretches := self.split.split_jobs * self.split.stretches:
            self.share(*self.reserve(segments=stretches * problem.heads * 2 * problem.size**2 * 4))
        if problem.packed and (self.split.split_jobs or problem.length >= _FEWEST_SCHEDULED_TOKENS):
            self.share(*self.reserve(schedule=self.split.jobs * 8))
            self.launch(_ORDER, 1, self.split)

    def sweep(self, passes: Sequence[Program], adjoint: bool = False) -> None:
        """Take each of `passes` over all tokens: in segments, or as a relay, where that is faster."""
        shared = self.places
        self.start_segments(passes, adjoint)
        for program in passes:
            split, places = self.start_relay(program)
            self.launch_jobs(program, self.swept_jobs(split), split, *places)
        self.places = shared  # another sweep has its own segments and schedule

    def start_segments(self, passes: Sequence[Program], adjoint: bool) -> None:
        """If segments pay, find the state from which each starts."""
        summary = self.family.summary(self.build, adjoint)
        # The pass with the fewest blocks leaves the most idle. Among equals, the last takes longest.
        self.divide(min(reversed(passes), key=lambda program: program.slices), summary)
        if segments := self.split.split_jobs:
            self.launch_jobs(summary, segments * self.split.stretches)
            self.launch_chain(segments, adjoint)

    def start_relay(self, program: Program) -> tuple[Split, tuple[Place, ...]]:
        """If a relay pays, reset its tickets. Return the split that `program` runs with, and the relay's places."""
        problem, heads = self.problem, self.problem.sequences * self.problem.heads
        relay = choose_relay(problem, self.device, program)
        if self.split.split_jobs or relay == unsplit(problem):
            return self.split, ()
        if not self.relay_places:
            self.relay_places = self.reserve(relayed=heads * problem.size**2 * 4, arrivals=heads * 4, tickets=4)
        self.launch(_RELAY, ceil_div(heads, _RELAY.threads), relay, *self.relay_places)
        return relay, self.relay_places

    def swept_jobs(self, split: Split) -> int:
        """Even an idle block takes its turn. A schedule omits the stepped sequences, and has the empty ones last."""
        if self.longest_stepped and any(place.field == "schedule" for place in self.places):
            return min(split.jobs, self.problem.length // (self.longest_stepped + 1))
        return split.jobs

    def forward(self) -> None:
        problem = self.problem
        if not self.serving and not problem.packed and problem.length == 1 and problem.kernel != TILE.name:
            self.longest_stepped = 1
        if self.longest_stepped:
            step = self.kernels.stepper.program(self.build, problem.state_dtype, problem.transposed)
            self.launch_jobs(step, self.split.jobs)
        if not 0 < problem.length <= self.longest_stepped:
            self.sweep([self.family.forward(self.build, self.serving, problem.saving, self.alone)])

    def backward(self, recomputes: bool) -> None:
        """If it `recomputes`, nothing of use was saved."""
        kept, passes = self.family.kept(self.problem), self.family.backward(self.build, self.alone)
        if len(passes) > 1:
            self.share(*self.reserve(x=kept["u"]))
        if recomputes:
            self.share(*self.reserve(**kept))
            self.sweep([self.family.forward(self.build)])
        self.sweep(passes, adjoint=True)

    def use_saved(self) -> bool:
        """Return whether this family is the one for which room was saved."""
        expected = self.family.name == expected_family(self.problem).name
        self.share(*lay_out("saved", kept(self.problem) if expected else {})[0])
        return expected


@lru_cache(maxsize=1024)
def forward(problem: Problem, device: Device, saves: bool) -> Plan:
    planner = Planner(problem, device)
    planner.use_saved()
    planner.forward()
    return planner.plan()


@lru_cache(maxsize=1024)
def backward(problem: Problem, device: Device, saves: bool) -> Plan:
    planner = Planner(problem, device)
    planner.backward(recomputes=not planner.use_saved())
    return planner.plan()


@lru_cache(maxsize=1024)
def advance(problem: Problem, device: Device, saves: bool) -> Plan:
    planner = Planner(problem, device, serving=True)
    planner.forward()
    return planner.plan()


def states(problem: Problem, device: Device, saves: bool) -> Plan:
    planner = Planner(problem, device)
    planner.launch_jobs(SCAN.history(planner.build), problem.sequences)
    return planner.plan()


@lru_cache(maxsize=1024)
def summarize(problem: Problem, device: Device, saves: bool, adjoint: bool = False) -> Plan:
    planner = Planner(problem, device)
    program = planner.family.summary(planner.build, adjoint)
    planner.divide(program)
    planner.launch_jobs(program, planner.split.jobs)
    if segments := planner.split.split_jobs:
        planner.launch_chain(2 * segments, adjoint)  # twice the blocks, for the rows of M
    return planner.plan()
