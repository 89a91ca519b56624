"""The token shift's launches. kernels/shift/walk.cuh says how threads share out the batch."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from ..._core.plan import Plan, ceil_div, lay_out
from ..._cuda.arguments import Launch, Place
from ..._cuda.device import Device
from ..._cuda.program import ELEMENT_TYPES, Program, program
from ..sums import add_up, sum_program
from .problem import Problem

_THREADS = 128


class _Build(NamedTuple):
    most_mixes: int
    span: int  # channels for a thread; the width must be a multiple
    group: int  # 16-bit tokens whose loads are under way at once
    resident_blocks: int


# A call takes the first that it fits. RWKV-7 has one mix and six.
_BUILDS = {
    "shift_forward": (_Build(1, 8, 4, 6), _Build(6, 8, 4, 3), _Build(8, 1, 4, 6)),
    "shift_step": (_Build(1, 8, 1, 8), _Build(6, 8, 1, 4), _Build(8, 1, 1, 8)),
    "shift_backward": (_Build(1, 8, 4, 4), _Build(6, 4, 4, 3), _Build(8, 1, 2, 6)),
}
_LONGEST_FORWARD_STRIP = 4  # short strips write memory nearly in order, which is fastest


def _program(name: str, build: _Build, dtype: str) -> Program:
    group = build.group // 2 if dtype == "float32" else build.group
    constants = {"MOST_MIXES": build.most_mixes, "SPAN": build.span, "GROUP": group}
    return program(name, _THREADS, 0, 1, build.resident_blocks, ELEMENT=ELEMENT_TYPES.index(dtype), **constants)


def _choose(name: str, problem: Problem) -> Program:
    build = next(b for b in _BUILDS[name] if problem.mixes <= b.most_mixes and problem.width % b.span == 0)
    return _program(name, build, problem.dtype)


def programs(size: int, dtype: str, capability: int) -> tuple[Program, ...]:
    return *(_program(name, build, dtype) for name, builds in _BUILDS.items() for build in builds), sum_program(dtype)


def _columns(problem: Problem, kernel: Program) -> int:
    return problem.width // dict(kernel.defines)["SPAN"]


def _one_wave(problem: Problem, device: Device, kernel: Program) -> int:
    """The length of strips that fill the GPU once."""
    strips = device.multiprocessors * kernel.resident_blocks * kernel.threads // max(_columns(problem, kernel), 1)
    return max(ceil_div(problem.batch * problem.length, max(strips - 1, 1)), 1)


def _walk(
    problem: Problem,
    kernel: Program,
    strip_length: int,
    *places: Place,
    endings: bool = True,
    writes_pool: bool = False,
) -> tuple[Launch, ...]:
    tokens = problem.batch * problem.length
    strips = ceil_div(tokens, strip_length)
    constants = {name: getattr(problem, name) for name in ("length", "sequences", "reverse", "width", "mixes")}
    constants |= {"tokens": tokens, "strips": strips, "strip_length": strip_length}
    constants |= {"wide_mix": problem.mix_dtype != problem.dtype, "writes_pool": writes_pool}
    blocks = ceil_div((strips + endings * problem.sequences) * _columns(problem, kernel), kernel.threads)
    return (Launch(kernel, blocks, constants, places),) if blocks else ()


def _forward(problem: Problem, device: Device, endings: bool, writes_pool: bool = False) -> tuple[Launch, ...]:
    kernel = _choose("shift_forward", problem)
    strip_length = min(_one_wave(problem, device, kernel), _LONGEST_FORWARD_STRIP)
    return _walk(problem, kernel, strip_length, endings=endings, writes_pool=writes_pool)


@lru_cache(maxsize=1024)
def forward(problem: Problem, device: Device, saves: bool) -> Plan:
    return Plan(_forward(problem, device, endings=True))


@lru_cache(maxsize=1024)
def backward(problem: Problem, device: Device, saves: bool) -> Plan:
    """Each strip leaves a share of the gradient of `mix`, so they are as few as will do."""
    kernel, width = _choose("shift_backward", problem), problem.mixes * problem.width
    strip_length = _one_wave(problem, device, kernel)
    strips = ceil_div(problem.batch * problem.length, strip_length)
    (shares,), size = lay_out("workspace", {"shares": strips * width * 4})
    total = add_up(shares, strips, ["dmix"], width, problem.dtype, problem.mix_dtype != problem.dtype)
    return Plan(_walk(problem, kernel, strip_length, shares) + total, size)


@lru_cache(maxsize=1024)
def advance(problem: Problem, device: Device, saves: bool) -> Plan:
    if problem.length == 1 and not problem.packed:
        return Plan(_walk(problem, _choose("shift_step", problem), 1, endings=False))
    shifts = _forward(problem, device, endings=False)
    return Plan(shifts + _forward(problem, device, endings=False, writes_pool=True))
