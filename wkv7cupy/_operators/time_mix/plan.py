"""The time mix's launches: inside the tile kernels where a block owns a whole head, and otherwise around WKV7's."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache

from ..._core.plan import Plan, ceil_div, lay_out
from ..._cuda.arguments import Launch, Place
from ..._cuda.copy import zeros
from ..._cuda.device import Device
from ..._cuda.program import ELEMENT_TYPES, Program
from ..sums import add_up, sum_program
from ..wkv7 import plan as wkv7
from ..wkv7.family import Build, Family
from ..wkv7.problem import TOKENS
from ..wkv7.scan import SCAN
from ..wkv7.step import STEPPER
from ..wkv7.tile import TILE
from .fused import FUSED, FUSED_STEPPER, LARGEST_STEPPED_HEAD
from .problem import WEIGHTS, Problem

_THREADS = 128
# By the channels that a thread takes, 4 or 8.
_RESIDENT_BLOCKS = {"operands": {4: 6, 8: 4}, "output": {4: 8, 8: 6}, "gradients": {4: 3, 8: 2}}


def _small(name: str, core: Build, backward: bool = False) -> Program:
    """`core` is the build of WKV7's kernels."""
    span = 4 if core.dtype == "float32" and core.size <= 128 else 8
    lanes = 1 << (ceil_div(core.size, span) - 1).bit_length()
    resident = _RESIDENT_BLOCKS[name][span] // (1 + backward)
    constants = {"SPAN": span, "LANES": lanes, "BACKWARD": backward}
    if core.result and (backward or name != "operands"):
        constants["BETWEEN"] = ELEMENT_TYPES.index(core.result)
    return core._replace(result=None).program(f"mix_{name}", _THREADS, 0, 1, resident, **constants)


def _separate(build: Build, family: Family) -> Build:
    """WKV7's results can overflow float16 where the layer's do not. They take the type that the family computes in."""
    return build._replace(result=family.product_dtype) if build.dtype == "float16" else build


def programs(size: int, dtype: str, capability: int) -> tuple[Program, ...]:
    """Beside WKV7's own."""
    build = Build(size, dtype, capability)
    tiles = capability >= TILE.oldest_gpu and TILE.supports(size, dtype)
    fused = tiles and FUSED.supports(size, dtype)
    found = [*FUSED.programs(build)] if fused else []
    found += FUSED_STEPPER.programs(build) if size <= LARGEST_STEPPED_HEAD else ()
    for family in (TILE, SCAN) if tiles and not fused else (SCAN,):
        core = _separate(build, family)
        found += (*family.programs(core), *STEPPER.programs(core)) if core != build else ()
        found += (*(_small(name, core) for name in _RESIDENT_BLOCKS), _small("operands", core, backward=True))
    return tuple(dict.fromkeys((*found, sum_program(dtype))))


def _token_bytes(problem: Problem) -> int:
    return problem.recurrence().elements * (4 if problem.dtype == "float32" else 2)


def kept(problem: Problem) -> dict[str, int]:
    return wkv7.kept(problem.recurrence()) | {"y": _token_bytes(problem)}


def _constants(mix: Problem) -> dict[str, float]:
    """The numbers that a `MixCall` adds to a `Call`."""
    return {"eps": mix.eps, "wide_weights": mix.weight_dtype != mix.dtype}


def _choose_kernels(mix: Problem, device: Device, serving: bool) -> wkv7.Kernels:
    plain = wkv7.choose_kernels(mix.recurrence(), device, serving)
    only_steps = 0 < mix.length <= plain.longest_stepped
    # The scan promises the same bits in prefill and in decoding, so it rounds the operands in both.
    steps_fused = only_steps and mix.size <= LARGEST_STEPPED_HEAD and mix.kernel != SCAN.name
    if steps_fused or (plain.family is TILE and FUSED.supports(mix.size, mix.dtype)):
        return plain._replace(family=FUSED, stepper=FUSED_STEPPER, constants=_constants(mix))
    return plain._replace(build=_separate(plain.build, SCAN if only_steps else plain.family))


class _Planner:
    """Puts the time mix's launches and arrays among those of the `core`, which plans the recurrence."""

    def __init__(self, mix: Problem, device: Device, serving: bool = False) -> None:
        self.mix, self.device = mix, device
        self.core = wkv7.Planner(mix.recurrence(), device, serving, _choose_kernels(mix, device, serving))
        self.fused, self.build = self.core.family is FUSED, self.core.build
        self.saved, self.y = self.core.use_saved(), lay_out("saved", kept(mix))[0][-1]
        self.is_wider = self.build.result == "float32"  # than the tokens, so that no result can lie over one of them
        self.result_bytes = _token_bytes(mix) * (1 + self.is_wider)

    def forward(self, saves: bool) -> Plan:
        if self.fused:
            self.core.share(self.y)
            self.core.forward()
        else:
            self.separate_forward(saves)
        return self.core.plan()

    def backward(self) -> Plan:
        mix, (shares, terms) = self.mix, self.fused_backward() if self.fused else self.separate_backward()
        totals, width = [f"d{name}" for name in WEIGHTS], mix.heads * mix.size
        self.core.add(*add_up(shares, terms, totals, width, mix.dtype, mix.weight_dtype != mix.dtype))
        return self.core.plan()

    def reserve_shares(self, terms: int) -> Place:
        return self.core.reserve(shares=terms * len(WEIGHTS) * self.mix.heads * self.mix.size * 4)[0]

    def fused_backward(self) -> tuple[Place, int]:
        """Each job has a share. Among a packed batch's segments some numbers go unused, so those start as zeros."""
        core, (program,) = self.core, FUSED.backward(self.build, self.core.alone)
        core.share(self.y)
        core.start_segments([program], adjoint=True)
        split, relay = core.start_relay(program)
        sparse = self.mix.packed and split.split_jobs
        terms = self.mix.sequences if self.mix.packed and not sparse else split.jobs
        shares = self.reserve_shares(terms)
        if sparse:
            core.add(zeros(shares))
        core.launch_jobs(program, split.jobs, split, *relay, shares)
        return shares, terms

    def operands(self) -> dict[str, int]:
        """The bytes of each of WKV7's inputs that the layer's own array cannot serve as."""
        return dict.fromkeys(("w", "k", *["v"] * self.mix.residual, "a", "b"), _token_bytes(self.mix))

    def hand_over(self, prefix: str, arrays: Mapping[str, int]) -> tuple[Place, ...]:
        """Point WKV7's kernels at arrays in the workspace, and return the places under the small kernels' names."""
        places = self.core.reserve(**arrays)
        self.core.share(*places)
        return tuple(place._replace(field=f"{prefix}_{place.field}") for place in places)

    def strips(self, program: Program) -> int:
        """As many as fill the GPU once."""
        threads = self.device.multiprocessors * program.resident_blocks * program.threads
        a_token = self.mix.heads * dict(program.defines)["LANES"]
        return min(max(threads // max(a_token, 1), 1), self.mix.batch * self.mix.length)

    def launch_small(self, program: Program, places: tuple[Place, ...], strips: int | None = None) -> None:
        strips = self.strips(program) if strips is None else strips
        constants = self.core.constants(self.core.split) | _constants(self.mix)
        constants |= {"tokens": self.mix.batch * self.mix.length, "strips": strips}
        if blocks := ceil_div(strips * self.mix.heads * dict(program.defines)["LANES"], program.threads):
            self.core.add(Launch(program, blocks, constants, places))

    def separate_forward(self, saves: bool) -> None:
        made = self.hand_over("made", self.operands())
        made += self.core.reserve(bonus=self.mix.batch * self.mix.length * self.mix.heads * 4)
        if self.is_wider:
            y = *self.hand_over("wide", {"y": self.result_bytes}), self.y
        else:
            y = (self.y if saves else Place("y", "out"),)
            self.core.share(*y)
        self.launch_small(_small("operands", self.build), made)
        self.core.forward()
        self.launch_small(_small("output", self.build), made + y)

    def separate_backward(self) -> tuple[Place, int]:
        gradients = _small("gradients", self.build)
        made, strips = self.hand_over("made", self.operands() | {"dy": self.result_bytes}), self.strips(gradients)
        shares = self.reserve_shares(strips)
        if self.is_wider:
            results = self.hand_over("wide", {f"d{name}": self.result_bytes for name in TOKENS})
        else:
            results = Place("da", "drate"), *self.core.reserve(db=self.result_bytes)
            self.core.share(*results)
        self.launch_small(_small("operands", self.build, backward=True), (*made, self.y, shares), strips)
        self.core.backward(recomputes=not self.saved)
        self.launch_small(gradients, (*results, shares), strips)
        return shares, strips


@lru_cache(maxsize=1024)
def forward(problem: Problem, device: Device, saves: bool) -> Plan:
    return _Planner(problem, device).forward(saves)


@lru_cache(maxsize=1024)
def backward(problem: Problem, device: Device, saves: bool) -> Plan:
    return _Planner(problem, device).backward()


@lru_cache(maxsize=1024)
def advance(problem: Problem, device: Device, saves: bool) -> Plan:
    return _Planner(problem, device, serving=True).forward(saves=False)
