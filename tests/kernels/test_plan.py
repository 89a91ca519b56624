"""The plan is a pure function, so it is tested here at sizes that nothing could run."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from wkv7cupy._core.plan import lay_out
from wkv7cupy._cuda.copy import PROGRAM as COPY
from wkv7cupy._cuda.device import Device
from wkv7cupy._operators import time_mix, wkv7
from wkv7cupy._operators.wkv7 import programs
from wkv7cupy._operators.wkv7.problem import TILE_HEAD_SIZES, Problem
from wkv7cupy._operators.wkv7.tile import TILE

HOPPER, KEPLER = Device(90, 132), Device(37, 13)


def plan(operation, problem, device):
    return getattr(wkv7, operation.upper()).plan(problem, device, True)


def saved_bytes(problem):
    return lay_out("saved", wkv7.FORWARD.kept(problem))[1]


def problem(batch, length, heads, size, dtype="bfloat16", kernel="auto", sequences=None):
    packed = sequences is not None
    return Problem(batch, length, heads, size, dtype, dtype, "loglog", kernel, sequences if packed else batch, packed)


def names(operation, problem, device=HOPPER):
    return [launch.program.name for launch in plan(operation, problem, device).launches]


@pytest.mark.parametrize(
    ("given", "device", "family"),
    [
        (problem(8, 4096, 64, 64), HOPPER, "tile"),
        (problem(8, 4096, 64, 256, "float16"), Device(80, 108), "tile"),
        (problem(8, 4096, 64, 64), Device(75, 40), "scan"),
        (problem(8, 4096, 64, 64, kernel="scan"), HOPPER, "scan"),
        (problem(8, 4096, 64, 64, "float32"), HOPPER, "scan"),
        (problem(8, 4096, 64, 48), HOPPER, "scan"),
        (problem(256, 1, 64, 64), HOPPER, "scan"),
        (problem(256, 1, 64, 64, kernel="tile"), HOPPER, "tile"),
    ],
)
def test_the_choice_of_family(given, device, family):
    launched = names("forward", given, device) + names("backward", given, device)
    assert {name.split("_")[0] for name in launched} - {"schedule"} == {family}


def test_tile_kernels_are_refused_on_an_older_gpu():
    with pytest.raises(ValueError, match=r"needs sm_80.*is sm_37"):
        plan("forward", problem(1, 16, 1, 64, kernel="tile"), KEPLER)


def test_sequences_are_split_only_when_the_gpu_would_idle():
    few_heads = problem(1, 32768, 32, 64)
    sweep = plan("forward", few_heads, HOPPER).launches[-1]
    wave = HOPPER.multiprocessors * sweep.program.resident_blocks
    assert sweep.blocks <= wave < sweep.blocks + few_heads.heads, "as many segments as run at once"
    assert "schedule_chain" in names("backward", few_heads)
    assert "schedule_chain" not in names("forward", few_heads, Device(90, 8))
    assert "schedule_chain" not in names("forward", problem(8, 4096, 64, 64))
    assert "schedule_chain" not in names("forward", few_heads._replace(kernel="scan")), (
        "the scan promises the same bits"
    )


@pytest.mark.parametrize("operation", ["forward", "backward", "advance"])
def test_the_scan_is_split_until_each_multiprocessor_has_one_block(operation):
    assert plan(operation, problem(1, 32768, 12, 64, "float32"), HOPPER).launches[-1].blocks == 132
    assert plan(operation, problem(1, 4096, 32, 64, "float32"), HOPPER).launches[-1].blocks == 128
    for shape in (4, 4096, 32, 64), (8, 512, 12, 64):
        assert "schedule_chain" not in names(operation, problem(*shape, "float32"))
    for sequences in None, 3:
        assert "schedule_chain" in names(operation, problem(1, 32768, 12, 64, sequences=sequences), Device(75, 40))
        assert "schedule_chain" not in names(operation, problem(1, 32768, 12, 64, "float32", "scan", sequences))


def test_stretches_fill_the_waves_that_the_last_segment_would_leave_idle():
    summary = plan("forward", problem(1, 32768, 32, 64), HOPPER).launches[0]
    assert (summary.constants["jobs"], summary.constants["stretches"]) == (4, 4)
    assert plan("forward", problem(1, 32768, 12, 64), HOPPER).launches[0].constants["stretches"] == 1


def test_sequences_are_halved_only_if_they_are_long_and_their_summary_is_cheap():
    assert "schedule_chain" in names("forward", problem(4, 4096, 12, 64))
    assert "schedule_chain" not in names("forward", problem(4, 1024, 12, 64))
    assert "schedule_chain" in names("backward", problem(2, 8192, 32, 128))
    assert "schedule_chain" not in names("forward", problem(2, 8192, 32, 128))


def test_the_scans_backward_pass_is_one_kernel_with_no_workspace_where_shared_memory_allows():
    given = problem(2, 4096, 64, 64, "float32")
    assert names("backward", given) == ["scan_keys"]
    assert plan("backward", given, HOPPER).workspace_bytes == 0
    assert names("backward", given, Device(80, 132)) == ["scan_sweep", "scan_keys"]


@pytest.mark.parametrize(("heads", "size"), [(16, 256), (20, 256), (40, 128)])
def test_a_backward_pass_of_two_kernels_is_split_for_the_one_with_fewer_blocks(heads, size):
    launches = plan("backward", problem(1, 32768, heads, size), HOPPER).launches
    sweep = launches[-2]
    assert [launch.program.name for launch in launches[-3:]] == ["schedule_chain", "tile_sweep", "tile_keys"]
    assert sweep.blocks <= HOPPER.multiprocessors < sweep.blocks + heads * sweep.program.slices


def test_a_relay_is_run_only_where_the_last_wave_would_be_nearly_empty():
    assert names("backward", problem(7, 3500, 40, 64)) == ["schedule_relay", "tile_backward"]
    assert "schedule_relay" not in names("backward", problem(8, 4096, 66, 64))
    assert "schedule_relay" not in names("backward", problem(7, 64, 40, 64))


def test_single_tokens_get_their_own_kernel():
    assert names("advance", problem(256, 1, 64, 64)) == ["scan_step"]
    assert "scan_step" in names("advance", problem(1, 2303, 64, 64, sequences=256))
    assert "scan_step" not in names("advance", problem(1, 2303, 64, 64, sequences=2))


def test_a_packed_batch_of_single_tokens_sweeps_only_as_many_sequences_as_could_be_long():
    assert plan("advance", problem(1, 256, 64, 64, sequences=256), HOPPER).launches[-1].blocks == 256 // 9 * 64


def test_a_prompt_among_single_tokens_is_split_only_where_that_outweighs_their_idle_blocks():
    assert "schedule_chain" in names("advance", problem(1, 2303, 16, 64, sequences=256))
    assert "schedule_chain" not in names("advance", problem(1, 2303, 64, 64, sequences=256))
    assert "schedule_chain" in names("advance", problem(1, 16639, 64, 64, sequences=256))


def test_only_a_call_with_save_to_gets_the_sweep_that_can_save():
    prompts = problem(8, 4096, 16, 256)
    sweeps = [plan("advance", prompts._replace(saving=saving), HOPPER).launches[-1] for saving in (False, True)]
    assert [dict(sweep.program.defines)["SAVING"] for sweep in sweeps] == [False, True]


def test_training_keeps_little_for_the_backward_pass():
    assert saved_bytes(problem(8, 4096, 64, 64)) <= 0.3 * 2**30


@pytest.mark.parametrize("kernel", ["scan", "tile"])
@pytest.mark.parametrize("size", [64, 256])
def test_memory_grows_no_faster_than_the_length(kernel, size):
    def memory(length):
        given = problem(1, length, 32, size, kernel=kernel)
        return saved_bytes(given) + plan("backward", given, HOPPER).workspace_bytes

    assert memory(327_680) <= 10 * memory(32_768)


@st.composite
def problems(draw):
    size = draw(st.sampled_from(TILE_HEAD_SIZES) | st.integers(1, 256))
    dtype = draw(st.sampled_from(["float32", "bfloat16", "float16"]))
    kernel = draw(st.sampled_from(["auto", "scan", "tile"] if TILE.supports(size, dtype) else ["auto", "scan"]))
    sequences = draw(st.none() | st.integers(0, 70_000))
    batch = draw(st.integers(0, 70_000) | st.integers(1, 4)) if sequences is None else 1
    return problem(batch, draw(st.integers(0, 600_000)), draw(st.integers(0, 64)), size, dtype, kernel, sequences)


@settings(derandomize=True, database=None, deadline=None, max_examples=500)
@given(problems(), st.builds(Device, st.sampled_from([80, 86, 90, 120]), st.integers(1, 200)))
def test_any_plan_launches_only_precompiled_programs_on_legal_grids(given, device):
    device = KEPLER if given.kernel != "tile" and device.multiprocessors % 4 == 0 else device
    for operation in ["forward", "advance", "backward"] + (
        [] if given.packed else ["states", "summarize", "summarize_adjoint"]
    ):
        planned = plan(operation, given._replace(saving=operation == "advance" and given.length % 2 == 1), device)
        assert planned.launches or not given.sequences * given.heads
        for launch in planned.launches:
            assert launch.program in programs(given.size, given.dtype, device.capability)
            assert 0 < launch.blocks < 2**31
            launch.parameters({})  # which refuses a name that is misspelt or left out
            room = {"saved": saved_bytes(given), "workspace": planned.workspace_bytes}
            ends = dict.fromkeys(room, 0)
            for place in launch.places:
                assert place.offset % 16 == 0
                assert ends[place.buffer] <= place.offset, "two arrays overlap"
                ends[place.buffer] = place.offset + place.size
                assert ends[place.buffer] <= room[place.buffer]


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(problems(), st.builds(Device, st.sampled_from([75, 80, 90]), st.integers(1, 200)), st.integers(1, 9))
def test_any_time_mix_launches_only_precompiled_programs_with_whole_arguments(given, device, few):
    device = HOPPER if given.kernel == "tile" else device
    fields = given._asdict() | {"weight_dtype": "float32", "residual": True, "eps": 1e-3}
    mix = time_mix.problem.Problem(**{name: fields[name] for name in time_mix.problem.Problem._fields})
    build = given.size, given.dtype, device.capability
    precompiled = {COPY, *programs(*build), *time_mix.programs(*build)}
    for operator in time_mix.OPERATORS:
        for length in given.length, few:
            for launch in operator.plan(mix._replace(length=length), device, True).launches:
                assert launch.program in precompiled
                launch.parameters({})
