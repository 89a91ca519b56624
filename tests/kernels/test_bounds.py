"""On GPUs and batches of real sizes, no block of any launch can form an index outside its array.

The kernels' own token access runs for every block, on arrays that are only addresses, and the real schedule.
"""

import struct
from typing import NamedTuple

import numpy as np
from host import build
from host.emulator import Emulator
from hypothesis import example, given, settings
from hypothesis import strategies as st

from wkv7cupy._cuda.arguments import Launch
from wkv7cupy._cuda.device import Device
from wkv7cupy._cuda.program import source
from wkv7cupy._operators import time_mix
from wkv7cupy._operators.wkv7 import ADVANCE, BACKWARD, FORWARD, SUMMARIZE, SUMMARIZE_ADJOINT
from wkv7cupy._operators.wkv7 import plan as wkv7
from wkv7cupy._operators.wkv7.problem import Problem

ARRAYS = ("r", "schedule", "segments", "checkpoints", "relayed", "arrivals", "final", "summary", "shares")
IMAGINARY = 1 << 60
JUST_SWEPT = sorted([*range(0, 270, 9)] * 2)  # sequences one token too long for the step, between empty ones


class Bounds(NamedTuple):
    defines: tuple
    name: str = "bounds"
    threads: int = 1
    shared_bytes: int = 0

    def source(self, instructions):
        return source("schedule_order", instructions) + (build.HERE / "bounds.cu").read_text()  # for its headers


@st.composite
def calls(draw):
    size = draw(st.sampled_from([64, 64, 128, 256]))
    heads = draw(st.sampled_from([1, 2, 12, 16, 32, 40, 64]))
    length = draw(st.sampled_from([2048, 4096, 8192, 10**6]) | st.integers(1, 5000) | st.integers(1, 10**5))
    kernel, reverse = draw(st.sampled_from(["auto", "auto", "scan"])), draw(st.booleans())
    batch, offsets = draw(st.integers(1, min(16, 10**6 // length))), None
    if draw(st.booleans()):
        anywhere = st.integers(0, length) | st.sampled_from([0, length])
        batch, offsets = 1, draw(st.lists(anywhere, min_size=1, max_size=draw(st.sampled_from([1, 4, 300]))))
        nonsense = st.lists(anywhere | st.integers(-(2**63), 2**63 - 1), min_size=2, max_size=20)
        offsets = draw(st.just([0, *sorted(offsets)]) | nonsense)
    sequences, packed = len(offsets) - 1 if offsets else batch, bool(offsets)
    return Problem(batch, length, heads, size, *["bfloat16"] * 2, "log", kernel, sequences, packed, reverse), offsets


def survey(machine, launch, problem, arrays):
    """Returns where each array's reach begins and ends, and how often each token is taken."""
    memory, constants = machine.memory, dict(launch.program.defines)
    reach = memory.copy("reach", np.uint64([[2**64 - 1, 0]] * len(ARRAYS)))
    visits = memory.copy("visits", np.zeros(problem.batch * problem.length, np.int32))
    name = launch.program.name
    slices = launch.program.slices * (2 if name == "schedule_chain" and "summary" in arrays else 1)
    adjoint, width = constants.get("ADJOINT", not name.endswith("step")), 4 if name.startswith("scan") else 2
    steps, in_stretches = name.endswith("step"), constants.get("SUMMARY", False)
    settings = (
        launch.blocks,
        slices,
        adjoint,
        0 if name == "schedule_chain" or in_stretches else width,
        steps,
        in_stretches,
    )
    numbers = {name: value for name, value in launch.constants.items() if name not in ("eps", "wide_weights")}
    parameters = Launch(launch.program._replace(name="schedule_order"), 1, numbers).parameters(arrays)  # a plain `Call`
    parameters += struct.pack("2P6i0P", reach.ctypes.data, visits.ctypes.data, *settings)
    defines = {"HEAD_SIZE": problem.size, "ELEMENT": 1, "THREADS": 256, "SHARED_BYTES": 1024}
    machine.launch(Bounds(tuple(defines.items())), 1, parameters)
    return dict(zip(ARRAYS, reach.tolist())), visits


def plans(problem, device):
    """WKV7's operations, and where it is fused the time mix's."""
    for operation in [FORWARD, ADVANCE, BACKWARD] + ([] if problem.packed else [SUMMARIZE, SUMMARIZE_ADJOINT]):
        yield operation.name, operation.plan(problem, device, True).launches
    if problem.size != 64 or wkv7.choose_family(problem, device, 0).name != "tile":
        return
    fields = {"weight_dtype": problem.dtype, "residual": True, "eps": 1e-3} | problem._asdict()
    mix = time_mix.problem.Problem(**{name: fields[name] for name in time_mix.problem.Problem._fields})
    for operation in time_mix.FORWARD, time_mix.ADVANCE, time_mix.BACKWARD:
        launches = [each for each in operation.plan(mix, device, True).launches if "common" not in each.program.name]
        yield operation.name, launches


@settings(derandomize=True, database=None, deadline=None, max_examples=250)
@given(calls(), st.builds(Device, st.sampled_from([75, 80, 86, 90, 120]), st.integers(20, 170)))
@example((Problem(1, 4096, 12, 64, "bfloat16", "bfloat16", "log", "auto", 1, True), [0, 4096]), Device(90, 132))
@example((Problem(1, 270, 12, 64, "bfloat16", "bfloat16", "log", "auto", 59, True), JUST_SWEPT), Device(90, 132))
def test_every_block_stays_inside_its_arrays_and_each_token_is_taken_once(call, device):
    (problem, offsets), machine = call, Emulator(Device(90, 1))
    state_bytes = 4 * problem.sequences * problem.heads * problem.size**2
    for operation, launches in plans(problem, device):
        sizes = {"r": 2 * problem.batch * problem.length * problem.heads * problem.size}
        sizes |= {"summary": 2 * state_bytes} if operation.startswith("summarize") else {"final": state_bytes}
        real = {"offsets": machine.memory.copy("offsets", np.int64(offsets)).ctypes.data} if offsets else {}
        visits = {}
        for launch in launches:
            room = sizes | {place.field: place.size for place in launch.places}
            if launch.program.name == "schedule_order":
                real["schedule"] = machine.memory.empty("schedule", (room["schedule"],), np.uint8).ctypes.data
            arrays = {name: real.get(name, IMAGINARY) for name in {*room, *real} - {"schedule"} | room.keys()}
            arrays["offsets_wide"] = 1
            if launch.program.name == "schedule_order":
                machine.launch(launch.program, launch.blocks, launch._replace(places=()).parameters(arrays))
            elif launch.program.name != "schedule_relay":
                reach, visits[launch.program.name.endswith("step")] = survey(machine, launch, problem, arrays)
                a_share = 4 * len(time_mix.problem.WEIGHTS) * problem.heads * problem.size
                room["shares"] = room["shares"] // a_share if "shares" in room else 2**63
                assert [name for name, (_, end) in reach.items() if end > room.get(name, 0)] == []
                assert all(first < 2**63 or not end for first, end in reach.values())
        if not offsets or (offsets == sorted(offsets) and offsets[0] == 0):
            assert (sum(visits.values()) == 1).all()  # by the step kernel, or by the last of the others
