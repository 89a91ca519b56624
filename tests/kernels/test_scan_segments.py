"""Under `kernel="auto"` the scan runs long sequences as segments, and is as accurate as in one pass."""

import numpy as np
import pytest
from host import cases, layer, operations
from host.variants import PLACES, ROOMY_SCAN, SCAN, SMALL_SCAN, Variant, over

pytestmark = pytest.mark.parametrize("place", PLACES)

FLOAT32, ODD = SCAN._replace(kernel="auto"), Variant("auto", 35, "float32", 90)  # the second's backward is one kernel
TINY, SLICED = SMALL_SCAN._replace(kernel="auto"), Variant("auto", 100, "bfloat16", 37)


def chains(machine):
    return sum(program.name == "schedule_chain" for program in machine.launched)


@over([FLOAT32, ODD, TINY, SLICED])
def test_a_dense_batch(place, variant):
    x = variant.inputs(1 if variant is SLICED else 2, 601, 1, "loglog", state="shared", strength=cases.SLOW)
    variant.check(machine := variant.machine(place), x, decay="loglog")
    assert chains(machine) == 2


@over([FLOAT32, ODD])
@pytest.mark.parametrize("reverse", [False, True])
def test_packed_and_masked(place, variant, reverse):
    x = variant.inputs(1, 1500, 1, "log", masked=True, offsets=[0, 70, 839, 839, 840, 1490], strength=cases.SLOW)
    variant.check(machine := variant.machine(place), x, decay="log", reverse=reverse)
    assert chains(machine) == 2


@pytest.mark.parametrize("decays", [[0], [1], [0, 1e-30, 1e-3, 0.5, 0.999, 1 - 2**-24, 1]], ids=["0", "1", "all"])
def test_every_decay(place, decays):
    x = ODD.inputs(1, 600, 1, "factor", strength=cases.SLOW)
    x["w"][...] = np.resize(decays, ODD.size)
    ODD.check(machine := ODD.machine(place), x, decay="factor")
    assert chains(machine) == 2


@pytest.mark.parametrize(
    ("multiprocessors", "offsets", "expected"), [(132, None, 3), (132, [0, 9, 2300], 3), (2, None, 1)]
)
def test_a_backward_pass_that_recomputes_has_segments_for_each_direction(place, multiprocessors, offsets, expected):
    """Before sm_80, 16-bit inputs have only the room that the tile kernels would have saved."""
    variant = ROOMY_SCAN._replace(kernel="auto", size=16, capability=75)
    machine = variant.machine(place, multiprocessors)
    machine.device = machine.device._replace(capability=variant.capability)
    variant.check(machine, variant.inputs(1, 2300, 1, "log", offsets=offsets, strength=cases.SLOW), decay="log")
    assert chains(machine) == expected


@pytest.mark.parametrize("adjoint", [False, True])
def test_a_summary_is_that_of_one_pass(place, adjoint):
    machine, x = ODD.machine(place), ODD.inputs(1, 600, 1, "log", masked=True, strength=cases.SLOW)
    joined, whole = (operations.summarize(machine, x, decay="log", kernel=k, adjoint=adjoint) for k in ("auto", "scan"))
    assert cases.error(joined, whole) <= ODD.bound
    assert chains(machine) == 1


@over([FLOAT32, Variant("auto", 48, "float16", 37)])
def test_the_time_mix(place, variant):
    x = layer.mix_inputs((1, 700, 1, variant.size), variant.dtype, masked=True, slow=True)
    layer.check(machine := variant.machine(place), x)
    assert chains(machine) == 2


def test_the_scan_by_name_stays_whole(place):
    x = SMALL_SCAN.inputs(1, 700, 1, "log", strength=cases.SLOW)
    SMALL_SCAN.check(machine := SMALL_SCAN.machine(place), x, decay="log")
    assert chains(machine) == 0
