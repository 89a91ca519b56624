"""From a problem and a device's properties to launches and workspace. Pure: nothing here touches a GPU."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from ..._core.plan import Plan, ceil_div, lay_out
from ..._cuda.arguments import Launch, Place
from ..._cuda.device import Device
from ..._cuda.program import ELEMENT_TYPES, Program
from .family import Build, Family
from .problem import DECAY_FORMS, Problem
from .scan import SCAN
from .split import Split, choose_relay, choose_split, unsplit
from .step import STEPPER, most_tokens
from .tile import TILE

FAMILIES = (SCAN, TILE)

_FEWEST_TILE_TOKENS = 4  # a sequence, on average; with fewer the scan is faster
_FEWEST_SCHEDULED_TOKENS = 256  # with fewer, the order of a packed batch is not worth a launch
_CHAIN_ROWS = 4  # of the state, to a block
_ORDER = Build(1, "float32", 0).program("schedule_order", 256, 2 * 128 * 4)
_RELAY = Build(1, "float32", 0).program("schedule_relay", 256)


def _chain(size: int, adjoint: bool) -> Program:
    launch = max(size, 32), size * _CHAIN_ROWS * 4, size // _CHAIN_ROWS
    return Build(size, "float32", 0).program("schedule_chain", *launch, ADJOINT=adjoint, ROWS=_CHAIN_ROWS)


def programs(size: int, dtype: str, capability: int) -> tuple[Program, ...]:
    """Every program that a call with this head size and element type can launch, the slowest to compile first."""
    build = Build(size, dtype, capability)
    found = (*SCAN.programs(build), *STEPPER.programs(build), _ORDER, _RELAY)
    if capability >= TILE.oldest_gpu and TILE.supports(size, dtype):
        found = (*TILE.programs(build), *found, _chain(size, False), _chain(size, True))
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


class Planner:
    """Collects the launches of one call, and the arrays that they share."""

    def __init__(self, problem: Problem, device: Device, serving: bool = False) -> None:
        self.problem, self.device, self.serving, self.stepper = problem, device, serving, STEPPER
        self.longest_stepped = longest_served_step(problem, device) if serving else 0
        self.family = choose_family(problem, device, self.longest_stepped)
        self.build = Build(problem.size, problem.dtype, device.capability)
        self.split = unsplit(problem)
        self.alone = problem.sequences * problem.heads <= device.multiprocessors
        self.constants = {
            **{name: getattr(problem, name) for name in ("length", "heads", "sequences", "reverse", "every")},
            "decay": DECAY_FORMS.index(problem.decay),
            "wide_w": problem.w_dtype != problem.dtype,
            "pool_type": ELEMENT_TYPES.index(problem.state_dtype),
            "transposed": problem.transposed,
        }
        self.places: tuple[Place, ...] = ()
        self.launches: list[Launch] = []
        self.workspace_bytes = 0

    def plan(self) -> Plan:
        return Plan(tuple(self.launches), self.workspace_bytes)

    def reserve(self, **arrays: int) -> tuple[Place, ...]:
        places, self.workspace_bytes = lay_out("workspace", arrays, self.workspace_bytes)
        return places

    def launch(self, program: Program, blocks: int, split: Split | None = None, *places: Place) -> None:
        if blocks * self.problem.heads:
            constants = self.constants | (split or self.split)._asdict()
            self.launches.append(Launch(program, blocks, constants, self.places + places))

    def launch_jobs(self, program: Program, jobs: int, split: Split | None = None, *places: Place) -> None:
        self.launch(program, jobs * self.problem.heads * program.slices, split, *places)

    def divide(self, program: Program, summary: Program | None = None) -> None:
        """Cut sequences into segments if `program` would otherwise leave the GPU idle, and order a packed batch."""
        problem = self.problem
        if self.family.splits:
            self.split = choose_split(problem, self.device, program, summary, stepped=bool(self.longest_stepped))
        if stretches := self.split.split_jobs * self.split.stretches:
            self.places += self.reserve(segments=stretches * problem.heads * 2 * problem.size**2 * 4)
        if problem.packed and (self.split.split_jobs or problem.length >= _FEWEST_SCHEDULED_TOKENS):
            self.places += self.reserve(schedule=self.split.jobs * 8)
            self.launch(_ORDER, 1)

    def sweep(self, passes: Sequence[Program], adjoint: bool = False) -> None:
        """Take each of `passes` over all tokens: in segments, or as a relay, where that is faster."""
        problem, heads = self.problem, self.problem.sequences * self.problem.heads
        summary = self.family.summary(self.build, adjoint)
        # The pass with the fewest blocks leaves the most idle. Among equals, the last takes longest.
        self.divide(min(reversed(passes), key=lambda program: program.slices), summary)
        if segments := self.split.split_jobs:
            self.launch_jobs(summary, segments * self.split.stretches)
            self.launch_jobs(_chain(problem.size, adjoint), segments)
        places: tuple[Place, ...] = ()
        for program in passes:
            relay = choose_relay(problem, self.device, program)
            if segments or relay == unsplit(problem):
                self.launch_jobs(program, self.swept_jobs())
                continue
            places = places or self.reserve(relayed=heads * problem.size**2 * 4, arrivals=heads * 4, tickets=4)
            self.launch(_RELAY, ceil_div(heads, _RELAY.threads), relay, *places)
            self.launch_jobs(program, relay.jobs, relay, *places)

    def swept_jobs(self) -> int:
        """Even an idle block takes its turn. A schedule omits the stepped sequences, and has the empty ones last."""
        if self.longest_stepped and any(place.field == "schedule" for place in self.places):
            return min(self.split.jobs, self.problem.length // (self.longest_stepped + 1))
        return self.split.jobs

    def forward(self) -> None:
        problem = self.problem
        if not self.serving and not problem.packed and problem.length == 1 and problem.kernel != TILE.name:
            self.longest_stepped = 1
        if self.longest_stepped:
            self.constants["longest_stepped"] = self.longest_stepped
            self.launch_jobs(self.stepper.program(self.build, problem.state_dtype, problem.transposed), self.split.jobs)
        if not self.only_steps():
            self.sweep([self.family.forward(self.build, self.serving, problem.saving, self.alone)])

    def only_steps(self) -> bool:
        return 0 < self.problem.length <= self.longest_stepped

    def backward(self, recomputes: bool) -> None:
        """If it `recomputes`, nothing of use was saved."""
        kept, passes = self.family.kept(self.problem), self.family.backward(self.build, self.alone)
        if len(passes) > 1:
            self.places += self.reserve(x=kept["u"])
        if recomputes:
            self.places += self.reserve(**kept)
            passes = (self.family.forward(self.build), *passes)
        self.sweep(passes, adjoint=True)

    def use_saved(self) -> bool:
        """Return whether this family is the one for which room was saved."""
        expected = self.family is expected_family(self.problem)
        self.places += lay_out("saved", kept(self.problem) if expected else {})[0]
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
        planner.launch_jobs(_chain(problem.size, adjoint), 2 * segments)  # twice the blocks, for the rows of M
    return planner.plan()
