"""The token shift's launches. kernels/shift/walk.cuh says how threads share out the batch."""

from __future__ import annotations

import os
from functools import lru_cache

from ..._core.plan import Plan, ceil_div, lay_out
from ..._cuda.arguments import Launch, Place
from ..._cuda.device import Device
from ..._cuda.program import ELEMENT_TYPES, Program, program
from ..sums import add_up, sum_program
from .problem import Problem

_THREADS, _SPAN = 128, 4  # a thread takes so many channels, or one if the width is no multiple of that


def _forward(dtype: str, width: int) -> Program:
    span, resident = eval(os.environ.get("SF", "4, 5"))
    return _program("shift_forward", dtype, 1 if width % span else span, resident)


def _backward(dtype: str, width: int) -> Program:
    span, resident = eval(os.environ.get("SK", "4, 4"))
    return _program("shift_backward", dtype, 1 if width % span else span, resident)


def _program(name: str, dtype: str, span: int, resident: int) -> Program:
    return program(name, _THREADS, 0, 1, resident, ELEMENT=ELEMENT_TYPES.index(dtype), SPAN=span)


def programs(size: int, dtype: str, capability: int) -> tuple[Program, ...]:
    return *(kernel(dtype, width) for kernel in (_backward, _forward) for width in (8, 1)), sum_program(dtype)


def _columns(problem: Problem, kernel: Program) -> int:
    return problem.width // dict(kernel.defines)["SPAN"]


def _one_wave(problem: Problem, device: Device, kernel: Program) -> int:
    """The length of strips that fill the GPU once."""
    strips = device.multiprocessors * kernel.resident_blocks * kernel.threads // max(_columns(problem, kernel), 1)
    return max(ceil_div(problem.batch * problem.length, max(strips - 1, 1)), 1)


def _walk(problem: Problem, kernel: Program, strip_length: int, *places: Place) -> tuple[Launch, ...]:
    tokens = problem.batch * problem.length
    strips = ceil_div(tokens, strip_length)
    constants = {name: getattr(problem, name) for name in ("length", "sequences", "reverse", "width", "mixes")}
    constants |= {"tokens": tokens, "strips": strips, "strip_length": strip_length}
    constants |= {"wide_mix": problem.mix_dtype != problem.dtype}
    blocks = ceil_div((strips + problem.sequences) * _columns(problem, kernel), kernel.threads)
    return (Launch(kernel, blocks, constants, places),) if blocks else ()


@lru_cache(maxsize=1024)
def forward(problem: Problem, device: Device, saves: bool) -> Plan:
    kernel = _forward(problem.dtype, problem.width)
    return Plan(_walk(problem, kernel, min(_one_wave(problem, device, kernel), int(os.environ.get("SL", 16)))))


@lru_cache(maxsize=1024)
def backward(problem: Problem, device: Device, saves: bool) -> Plan:
    """Each strip leaves a share of the gradient of `mix`, so they are as few as will do."""
    kernel, width = _backward(problem.dtype, problem.width), problem.mixes * problem.width
    strip_length = min(_one_wave(problem, device, kernel), int(os.environ.get("SB", 10**9)))
    strips = ceil_div(problem.batch * problem.length, strip_length)
    (shares,), size = lay_out("workspace", {"shares": strips * width * 4})
    total = add_up(shares, strips, ["dmix"], width, problem.dtype, problem.mix_dtype != problem.dtype)
    return Plan(_walk(problem, kernel, strip_length, shares) + total, size)
