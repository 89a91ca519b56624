"""NVRTC builds the kernels for every generation of GPU, within that generation's limits. No GPU is needed."""

import importlib.metadata
import re
from concurrent.futures import ThreadPoolExecutor

import nvrtc
import pytest
import torch

from wkv7cupy._cuda import launch, runtime
from wkv7cupy._cuda.copy import PROGRAM as COPY
from wkv7cupy._cuda.program import ELEMENT_TYPES, KERNELS
from wkv7cupy._operators.time_mix.fused import FUSED
from wkv7cupy._operators.wkv7.family import Build
from wkv7cupy._operators.wkv7.tile import TILE
from wkv7cupy._precompile import programs
from wkv7cupy.nn._kernels import light

# The most shared memory that a block can have, and that of a whole multiprocessor, in KiB.
SHARED_LIMITS = {37: 48, 50: 48, 60: 48, 61: 48, 70: 96, 75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 120: 99}
SHARED_TOTALS = {37: 112, 50: 64, 60: 64, 61: 96, 70: 96, 75: 64, 80: 164, 86: 100, 89: 100, 90: 228, 120: 100}
# The bytes that a thread may store for want of registers. At head size 256, the sweep has too few beside its state to
# load from a pool, and fewer still to save within a chunk.
SPILL_BUDGET = 96
SPILL_BUDGETS = {("tile_sweep SERVING", 256): 200, ("tile_sweep SERVING SAVING", 256): 1300}


@pytest.mark.parametrize("capability", SHARED_LIMITS)
def test_shared_memory_suffices_at_every_head_size_for_as_many_blocks_as_the_plan_counts_on(capability):
    every = {p for size in range(1, 257) for dtype in ELEMENT_TYPES for p in programs(size, dtype, capability)}
    assert max(program.shared_bytes for program in every) <= SHARED_LIMITS[capability] * 1024
    reserve = 1024 if capability >= 80 else 0
    assert max((p.shared_bytes + reserve) * p.resident_blocks for p in every) <= SHARED_TOTALS[capability] * 1024


# Compiling takes about a second a program, so head sizes and dtypes are spread over the generations.
@pytest.mark.parametrize(
    ("wheel", "capability", "size", "dtype"),
    [
        (nvrtc.KEPLER, 37, 64, "bfloat16"),
        (nvrtc.KEPLER, 37, 256, "float32"),
        (nvrtc.KEPLER, 61, 3, "float16"),
        (nvrtc.KEPLER, 80, 32, "bfloat16"),
        (nvrtc.CURRENT, 75, 100, "float32"),
        (nvrtc.CURRENT, 80, 16, "float16"),
        (nvrtc.CURRENT, 86, 128, "bfloat16"),
        (nvrtc.CURRENT, 90, 64, "bfloat16"),
        (nvrtc.CURRENT, 120, 256, "float16"),
    ],
)
def test_every_program_compiles_and_fits(wheel, capability, size, dtype):
    check_all(wheel, capability, size, [*filter(is_distinct, programs(size, dtype, capability)), COPY])


@pytest.mark.parametrize(("capability", "dtype"), [(86, "bfloat16"), (89, "float16")])
def test_the_backward_pass_at_head_size_64_fits_the_commonest_gpus(capability, dtype):
    build = Build(64, dtype, capability)
    check_all(nvrtc.CURRENT, capability, 64, [*TILE.backward(build, alone=False), *FUSED.backward(build, alone=False)])


def test_hoppers_sweeps_have_registers_enough_at_head_size_128():
    build = Build(128, "float16", 90)
    check_all(nvrtc.CURRENT, 90, 128, [TILE.forward(build, serving=True, saving=True), TILE.summary(build, True)])


def is_distinct(program):
    """A float16 time mix has WKV7's builds again, with another type of result. The plainest few stand for them."""
    defines = dict(program.defines)
    variations = "SERVING", "SUMMARY", "HISTORY", "POOL_TYPE", "TRANSPOSED"
    return "RESULT" not in defines or (defines["HEAD_SIZE"] < 256 and not any(map(defines.get, variations)))


def check_all(wheel, capability, size, every):
    try:
        nvrtc.load(wheel)
    except importlib.metadata.PackageNotFoundError:
        pytest.skip(f"needs {wheel}")

    def check(program):
        _, log = nvrtc.compile_program(wheel, program, f"sm_{capability}")
        static_bytes = re.search(r"(\d+) bytes smem|$", log)[1] or 0
        spilled = int(re.search(r"(\d+) bytes spill stores", log)[1])
        name = " ".join([program.name, *filter(dict(program.defines).get, ("SERVING", "SAVING"))])
        assert spilled <= SPILL_BUDGETS.get((name, size), SPILL_BUDGET), program
        assert "serialized" not in log, program  # as the assembler makes `wgmma` if it runs out of registers
        assert int(static_bytes) + program.shared_bytes <= SHARED_LIMITS[capability] * 1024, program

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(check, every))


@pytest.mark.parametrize(
    ("wheel", "capability", "width", "dtype", "weight_dtype"),
    [
        (nvrtc.KEPLER, 37, 768, torch.float32, torch.float32),
        (nvrtc.KEPLER, 80, 192, torch.float16, torch.float16),
        (nvrtc.CURRENT, 86, 4096, torch.bfloat16, torch.float32),
        (nvrtc.CURRENT, 90, 2048, torch.bfloat16, torch.bfloat16),
    ],
)
def test_every_program_of_a_model_compiles_and_fits(wheel, capability, width, dtype, weight_dtype):
    sizes = light.Sizes(65536, width, 64, 4 * width, (96, 96, 64, 256), dtype, weight_dtype, capability)
    check_all(wheel, capability, 64, light.programs(sizes))


def test_hopper_does_without_wgmma_where_the_compiler_cannot_name_its_target(monkeypatch):
    sweep = next(program for program in programs(64, "bfloat16", 90) if program.name == "tile_sweep")
    for version, uses_wgmma in ((12, 8), False), ((12, 9), True):
        monkeypatch.setattr(runtime, "nvrtc_version", lambda version=version: version)
        ptx, _ = nvrtc.compile_program(nvrtc.CURRENT, launch.within_reach(sweep), "compute_90")
        assert ("wgmma" in ptx) == uses_wgmma


def test_an_error_names_the_file_and_the_line():
    sweep = next(program for program in programs(64, "bfloat16", 90) if program.name == "tile_sweep")
    lines = (KERNELS / "common/block.cuh").read_text().splitlines()
    line = next(number for number, text in enumerate(lines, 1) if "static_assert" in text)
    wrong = sweep._replace(defines=tuple((dict(sweep.defines) | {"SHARED_BYTES": 1}).items()))
    with pytest.raises(AssertionError, match=rf"kernels/common/block.cuh\({line}\): error"):
        nvrtc.compile_program(nvrtc.CURRENT, wrong, "compute_90")


def test_a_program_can_name_its_architecture():
    ptx, _ = nvrtc.compile_program(nvrtc.CURRENT, COPY._replace(architecture="sm_90a"), "sm_90")
    assert ".target sm_90a" in ptx
