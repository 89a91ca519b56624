"""From a problem and a device's properties to launches and workspace. Pure: nothing here touches a GPU."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from . import _programs as programs
from ._call import Constants, Launch, Place
from ._problem import DECAY_FORMS, TILE_CAPABILITY, Device, Problem
from ._source import Program
from ._split import CHECKPOINT_TOKENS, Split, choose_relay, choose_split, unsplit

_ALIGNMENT = 256
_FEWEST_TILE_TOKENS = 4  # a sequence, on average; with fewer the scan is faster
_FEWEST_SCHEDULED_TOKENS = 256  # with fewer, the order of a packed batch is not worth a launch


class Plan(NamedTuple):
    launches: tuple[Launch, ...]
    workspace_bytes: int


def _aligned(count: int) -> int:
    return (count + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT


def _token_elements(problem: Problem) -> int:
    return problem.batch * problem.length * problem.heads * problem.size


def _kept(problem: Problem, tiled: bool) -> dict[str, int]:
    """The bytes of each array that a family's forward pass leaves for its backward pass."""
    width = 2 if tiled else 4
    checkpoints = problem.batch * problem.length // CHECKPOINT_TOKENS
    kept = {"checkpoints": checkpoints * problem.heads * problem.size**2 * width}
    if not tiled or problem.size > programs.LARGEST_FUSED_HEAD:
        kept["u"] = _token_elements(problem) * width
    return kept


def _may_tile(problem: Problem) -> bool:
    return problem.kernel != "scan" and programs.has_tiles(problem.size, problem.dtype)


def saved_bytes(problem: Problem) -> int:
    """Needs no device, since tracing fixes it first. Where "auto" then picks the scan, its backward pass recomputes."""
    return sum(_aligned(count) for count in _kept(problem, _may_tile(problem)).values())


def uses_tiles(problem: Problem, device: Device) -> bool:
    if problem.kernel == "tile":
        if device.capability < TILE_CAPABILITY:
            raise ValueError(
                f"kernel='tile' needs sm_{TILE_CAPABILITY} or newer, but this GPU is sm_{device.capability}; "
                "use kernel='auto' or 'scan'"
            )
        return True
    long_enough = problem.batch * problem.length > _FEWEST_TILE_TOKENS * problem.sequences
    return _may_tile(problem) and device.capability >= TILE_CAPABILITY and long_enough


def _passes(operation: str, problem: Problem, device: Device, tiled: bool) -> tuple[Program, ...]:
    """The kernels that go over the tokens for the operation's results."""
    build, adjoint = (problem.size, problem.dtype, device.capability), operation == "summarize_adjoint"
    if tiled and operation == "backward":
        return programs.tile_gradients(*build)
    if tiled:
        return (programs.tile_sweep(*build, adjoint=adjoint, summary=operation.startswith("summarize")),)
    if operation == "backward":
        recompute = (programs.scan_sweep(*build),) if _may_tile(problem) else ()
        keys = programs.scan_keys(*build, alone=problem.sequences * problem.heads <= device.multiprocessors)
        return (*recompute, programs.scan_sweep(*build, adjoint=True), keys)
    return (programs.scan_sweep(*build, adjoint=adjoint, history=operation == "states"),)


def _steps(operation: str, problem: Problem, device: Device) -> bool:
    """Whether sequences of one token get their own kernel. Among longer ones, only many are worth a second launch."""
    if problem.packed:
        many = problem.sequences * problem.heads > 2 * device.multiprocessors
        return operation == "advance" and problem.kernel != "tile" and many
    return operation in ("forward", "advance") and problem.kernel != "tile" and problem.length == 1


def _intermediates(operation: str, problem: Problem, tiled: bool, split: Split) -> dict[str, dict[str, int]]:
    """The bytes of the arrays in `saved` and in `workspace`."""
    saved: dict[str, int] = {}
    workspace: dict[str, int] = {}
    kept = _kept(problem, tiled)
    if operation in ("forward", "backward") and tiled == _may_tile(problem):
        saved |= kept
    elif operation == "backward":
        workspace |= kept
    if operation == "backward" and "u" in kept:
        workspace["x"] = kept["u"]
    if split.split_jobs:
        workspace["segments"] = split.split_jobs * problem.heads * 2 * problem.size**2 * 4
    if problem.packed and (split.split_jobs or problem.length >= _FEWEST_SCHEDULED_TOKENS):
        workspace["schedule"] = split.jobs * 8
    return {"saved": saved, "workspace": workspace}


def _lay_out(buffer: str, arrays: dict[str, int], start: int = 0) -> tuple[tuple[Place, ...], int]:
    places, end = [], start
    for field, count in arrays.items():
        places.append(Place(field, buffer, end, count))
        end += _aligned(count)
    return tuple(places), end


class _Planner:
    def __init__(self, operation: str, problem: Problem, device: Device) -> None:
        self.operation, self.problem, self.device = operation, problem, device
        self.tiled = uses_tiles(problem, device) and operation != "states"
        self.passes = _passes(operation, problem, device, self.tiled)
        self.stepped = _steps(operation, problem, device)
        self.split = unsplit(problem)
        if self.tiled:
            self.split = choose_split(problem, device, self.passes[-1], operation.startswith("summarize"))
        arrays = _intermediates(operation, problem, self.tiled, self.split)
        self.saved, _ = _lay_out("saved", arrays["saved"])
        self.workspace, self.shared_workspace_bytes = _lay_out("workspace", arrays["workspace"])
        self.workspace_bytes = self.shared_workspace_bytes
        self.launches: list[Launch] = []

    def launch(self, program: Program, heads: int, split: Split, workspace: tuple[Place, ...]) -> None:
        problem = self.problem
        options = (DECAY_FORMS.index(problem.decay), problem.w_dtype != problem.dtype, problem.reverse, problem.every)
        constants = Constants(problem.length, problem.heads, problem.sequences, *options, *split, self.stepped)
        self.launches.append(Launch(program, heads * program.slices, constants, self.saved + workspace))

    def launch_jobs(self, program: Program, jobs: int) -> None:
        self.launch(program, jobs * self.problem.heads, self.split, self.workspace)

    def launch_pass(self, program: Program) -> None:
        """Go over all tokens, as a relay if that is faster."""
        relay = choose_relay(self.problem, self.device, program)
        if self.split.split_jobs or self.operation == "states" or relay == unsplit(self.problem):
            return self.launch_jobs(program, self.split.jobs)
        heads = self.problem.sequences * self.problem.heads
        arrays = {"batons": heads * self.problem.size**2 * 4, "arrivals": heads * 4, "tickets": 4}
        places, self.workspace_bytes = _lay_out("workspace", arrays, self.shared_workspace_bytes)
        self.launch(programs.relay(), -(-heads // programs.relay().threads), relay, places)
        self.launch(program, relay.jobs * self.problem.heads, relay, self.workspace + places)

    def launch_all(self) -> None:
        problem, (*_, jobs, segments) = self.problem, self.split
        adjoint = self.operation in ("backward", "summarize_adjoint")
        chain = programs.chain(problem.size, adjoint=adjoint)
        if self.stepped:
            whole = unsplit(problem)
            self.launch(programs.scan_step(problem.size, problem.dtype), whole.jobs * problem.heads, whole, ())
            if not problem.packed:
                return
        if any(place.field == "schedule" for place in self.workspace):
            self.launch(programs.schedule(), 1, self.split, self.workspace)
        if self.operation.startswith("summarize"):
            # Kernels that otherwise carry N rows take twice the blocks for [Z; M].
            self.launch_jobs(self.passes[0], jobs if self.tiled else 2 * jobs)
            if segments:
                self.launch_jobs(chain, 2 * segments)
            return
        if segments:
            build = (problem.size, problem.dtype, self.device.capability)
            self.launch_jobs(programs.tile_sweep(*build, adjoint=adjoint, summary=True), segments)
            self.launch_jobs(chain, segments)
        for program in self.passes:
            self.launch_pass(program)


@lru_cache(maxsize=1024)
def plan(operation: str, problem: Problem, device: Device) -> Plan:
    """`operation` is "forward", "advance", "backward", "states", "summarize" or "summarize_adjoint"."""
    planner = _Planner(operation, problem, device)
    if planner.split.jobs * problem.heads:
        planner.launch_all()
    return Plan(tuple(planner.launches), planner.workspace_bytes)
