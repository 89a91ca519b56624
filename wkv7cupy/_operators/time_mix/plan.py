"""The time mix's launches: inside the tile kernels where a block owns a whole head, and otherwise around WKV7's."""

from __future__ import annotations

from functools import lru_cache

from ..._core.plan import Plan, ceil_div, lay_out
from ..._cuda.arguments import Launch, Place
from ..._cuda.copy import copy
from ..._cuda.device import Device
from ..._cuda.program import Program
from ..sums import add_up, sum_program
from ..wkv7 import plan as wkv7
from ..wkv7.family import Build
from ..wkv7.scan import SCAN
from ..wkv7.tile import TILE
from .fused import FUSED, FUSED_STEPPER, LARGEST_STEPPED_HEAD
from .problem import WEIGHTS, Problem

_THREADS = 128
# By the channels that a thread takes, 4 or 8.
_RESIDENT_BLOCKS = {"operands": {4: 6, 8: 4}, "output": {4: 8, 8: 6}, "gradients": {4: 3, 8: 2}}


def _small(name: str, build: Build, backward: bool = False) -> Program:
    span = 4 if build.dtype == "float32" and build.size <= 128 else 8
    lanes = 1 << (ceil_div(build.size, span) - 1).bit_length()
    resident = _RESIDENT_BLOCKS[name][span] // (1 + backward)
    return build.program(f"mix_{name}", _THREADS, 0, 1, resident, SPAN=span, LANES=lanes, BACKWARD=backward)


def programs(size: int, dtype: str, capability: int) -> tuple[Program, ...]:
    """Beside WKV7's own."""
    build = Build(size, dtype, capability)
    fused = FUSED.programs(build) if capability >= FUSED.oldest_gpu and FUSED.supports(size, dtype) else ()
    small = *(_small(name, build) for name in _RESIDENT_BLOCKS), _small("operands", build, backward=True)
    steps = FUSED_STEPPER.programs(build) if size <= LARGEST_STEPPED_HEAD else ()
    return tuple(dict.fromkeys((*fused, *steps, *small, sum_program(dtype))))


def _token_bytes(problem: Problem) -> int:
    return problem.recurrence().elements * (4 if problem.dtype == "float32" else 2)


def kept(problem: Problem) -> dict[str, int]:
    return wkv7.kept(problem.recurrence()) | {"y": _token_bytes(problem)}


class _Planner(wkv7.Planner):
    def __init__(self, mix: Problem, device: Device, serving: bool = False) -> None:
        super().__init__(mix.recurrence(), device, serving)
        self.mix, self.saved, self.y = mix, self.use_saved(), lay_out("saved", kept(mix))[0][-1]
        self.constants |= {"eps": mix.eps, "wide_weights": mix.weight_dtype != mix.dtype}
        # The scan promises the same bits in prefill and in decoding, so it rounds the operands in both.
        steps_fused = self.only_steps() and mix.size <= LARGEST_STEPPED_HEAD and mix.kernel != SCAN.name
        self.fused = steps_fused or (self.family is TILE and FUSED.supports(mix.size, mix.dtype))
        if self.fused:
            self.family, self.stepper = FUSED, FUSED_STEPPER
            self.places += (self.y,)

    def make_room(self, *others: str) -> tuple[Place, ...]:
        """Point WKV7's kernels at operands in the workspace, and return the places under the small kernels' names."""
        names = ("w", "k", *["v"] * self.mix.residual, "a", "b", *others)
        places = self.reserve(**dict.fromkeys(names, _token_bytes(self.mix)))
        self.places += places
        return tuple(place._replace(field=f"made_{place.field}") for place in places)

    def strips(self, program: Program) -> int:
        """As many as fill the GPU once."""
        threads = self.device.multiprocessors * program.resident_blocks * program.threads
        a_token = self.mix.heads * dict(program.defines)["LANES"]
        return min(max(threads // max(a_token, 1), 1), self.mix.batch * self.mix.length)

    def launch_small(self, program: Program, places: tuple[Place, ...], strips: int | None = None) -> None:
        strips = self.strips(program) if strips is None else strips
        constants = self.constants | {"tokens": self.mix.batch * self.mix.length, "strips": strips}
        if blocks := ceil_div(strips * self.mix.heads * dict(program.defines)["LANES"], program.threads):
            self.launches.append(Launch(program, blocks, constants, places))

    def run_forward(self, saves: bool) -> None:
        if self.fused:
            return self.forward()
        made, y = self.make_room(), self.y if saves else Place("y", "out")
        made += self.reserve(bonus=self.mix.batch * self.mix.length * self.mix.heads * 4)
        self.places += (y,)
        self.launch_small(_small("operands", self.build), made)
        self.forward()
        self.launch_small(_small("output", self.build), (*made, y))

    def run_backward(self) -> None:
        shares, terms = self.fused_backward() if self.fused else self.separate_backward()
        totals, width = [f"d{name}" for name in WEIGHTS], self.mix.heads * self.mix.size
        self.launches += add_up(shares, terms, totals, width, self.mix.dtype, self.constants["wide_weights"])

    def reserve_shares(self, terms: int) -> Place:
        return self.reserve(shares=terms * len(WEIGHTS) * self.mix.heads * self.mix.size * 4)[0]

    def fused_backward(self) -> tuple[Place, int]:
        """Each job has a share. Among a packed batch's segments some numbers go unused, so those start as zeros."""
        self.backward(recomputes=False)
        if not self.launches:
            return self.reserve_shares(0), 0
        last, sparse = self.launches.pop(), self.mix.packed and self.split.split_jobs
        terms = self.mix.sequences if self.mix.packed and not sparse else last.constants["jobs"]
        shares = self.reserve_shares(terms)
        if sparse:
            zeros = copy((shares.size // 4,), (0,), "float32", "float32", terms=0)
            self.launches.append(zeros._replace(places=(shares._replace(field="target"),)))
        self.launches.append(last._replace(places=(*last.places, shares)))
        return shares, terms

    def separate_backward(self) -> tuple[Place, int]:
        gradients = _small("gradients", self.build)
        made, strips = self.make_room("dy"), self.strips(gradients)
        shares, rest = self.reserve_shares(strips), (Place("da", "drate"), *self.reserve(db=_token_bytes(self.mix)))
        self.places += rest
        self.launch_small(_small("operands", self.build, backward=True), (*made, self.y, shares), strips)
        self.backward(recomputes=not self.saved)
        self.launch_small(gradients, (*rest, shares), strips)
        return shares, strips


@lru_cache(maxsize=1024)
def forward(problem: Problem, device: Device, saves: bool) -> Plan:
    planner = _Planner(problem, device)
    planner.run_forward(saves)
    return planner.plan()


@lru_cache(maxsize=1024)
def backward(problem: Problem, device: Device, saves: bool) -> Plan:
    planner = _Planner(problem, device)
    planner.run_backward()
    return planner.plan()


@lru_cache(maxsize=1024)
def advance(problem: Problem, device: Device, saves: bool) -> Plan:
    planner = _Planner(problem, device, serving=True)
    planner.run_forward(saves=False)
    return planner.plan()
