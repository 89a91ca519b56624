"""From a problem and a device's properties to launches and workspace. Pure: nothing here touches a GPU."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from . import _programs as programs
from ._call import Constants, Launch, Place
from ._problem import DECAY_FORMS, TILE_CAPABILITY, Device, Problem
from ._programs import Program
from ._split import CHECKPOINT_TOKENS, Split, choose_split, unsplit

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


def _passes(operation: str, problem: Problem, tiled: bool) -> tuple[Program, ...]:
    """The kernels that go over the tokens for the operation's results."""
    size, dtype, adjoint = problem.size, problem.dtype, operation == "summarize_adjoint"
    if tiled and operation == "backward":
        return programs.tile_gradients(size, dtype)
    if tiled:
        return (programs.tile_sweep(size, dtype, adjoint=adjoint, summary=operation != "forward"),)
    if operation == "backward":
        recompute = (programs.scan_sweep(size, dtype),) if _may_tile(problem) else ()
        return (*recompute, programs.scan_sweep(size, dtype, adjoint=True), programs.scan_keys(size, dtype))
    return (programs.scan_sweep(size, dtype, adjoint=adjoint, history=operation == "states"),)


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


def _lay_out(buffer: str, arrays: dict[str, int]) -> tuple[tuple[Place, ...], int]:
    places, end = [], 0
    for field, count in arrays.items():
        places.append(Place(field, buffer, end))
        end += _aligned(count)
    return tuple(places), end


@lru_cache(maxsize=1024)
def plan(operation: str, problem: Problem, device: Device) -> Plan:
    """`operation` is "forward", "backward", "states", "summarize" or "summarize_adjoint"."""
    tiled = uses_tiles(problem, device) and operation != "states"
    summarizes = operation.startswith("summarize")
    adjoint = operation in ("backward", "summarize_adjoint")
    passes = _passes(operation, problem, tiled)
    split = choose_split(problem, device, passes[-1], summarizes) if tiled else unsplit(problem)
    if not split.jobs * problem.heads:
        return Plan((), 0)

    arrays = _intermediates(operation, problem, tiled, split)
    saved_places, _ = _lay_out("saved", arrays["saved"])
    workspace_places, workspace_bytes = _lay_out("workspace", arrays["workspace"])
    constants = Constants(
        problem.length,
        problem.heads,
        problem.sequences,
        DECAY_FORMS.index(problem.decay),
        problem.w_dtype != problem.dtype,
        problem.reverse,
        problem.every,
        *split,
    )

    def launch(program: Program, heads: int) -> Launch:
        return Launch(program, heads * program.slices, constants, saved_places + workspace_places)

    heads, split_heads = split.jobs * problem.heads, split.split_jobs * problem.heads
    launches = [launch(programs.schedule(), 1)] if "schedule" in arrays["workspace"] else []
    if summarizes:
        # Kernels that carry only N rows otherwise take twice the blocks for [Z; M].
        launches.append(launch(passes[0], heads if tiled else 2 * heads))
        if split_heads:
            launches.append(launch(programs.chain(problem.size, adjoint=adjoint), 2 * split_heads))
        return Plan(tuple(launches), workspace_bytes)
    if split_heads:
        launches.append(launch(programs.tile_sweep(problem.size, problem.dtype, adjoint=adjoint, summary=True), split_heads))
        launches.append(launch(programs.chain(problem.size, adjoint=adjoint), split_heads))
    launches += [launch(program, heads) for program in passes]
    return Plan(tuple(launches), workspace_bytes)
