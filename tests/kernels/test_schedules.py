"""The ways in which a plan shares work out, and the builds for GPUs with less shared memory, give the same results."""

import numpy as np
import pytest
from host import cases, layer, operations
from host.variants import FAMILIES, PLACES, SCAN, TILE, WIDE_TILE, Variant, over

from wkv7cupy._operators.wkv7 import plan
from wkv7cupy._operators.wkv7.problem import Problem

pytestmark = pytest.mark.parametrize("place", PLACES)


def names(machine):
    return [program.name for program in machine.launched]


@over(FAMILIES)
@pytest.mark.parametrize("reverse", [False, True])
def test_a_relay_gives_the_bits_of_one_unbroken_pass(place, variant, reverse):
    x = variant.inputs(1, 1100, 3, "log", masked=True, strength=cases.SLOW)
    options = {"decay": "log", "reverse": reverse}
    crowded, roomy = variant.machine(place, 2 if variant.size > 64 else 1), variant.machine(place, 3)
    relayed = variant.check(crowded, x, **options)
    cases.assert_same_bits(relayed, operations.train(roomy, x, kernel=variant.kernel, **options))
    assert "schedule_relay" in names(crowded)
    assert "schedule_relay" not in names(roomy)


def stretches(variant, machine, length, offsets=None):
    shape, sequences = (1, length, 1, variant.size), len(offsets) - 1 if offsets else 1
    problem = Problem(*shape, variant.dtype, variant.dtype, "log", "tile", sequences, bool(offsets))
    return plan.backward(problem, machine.device, True).launches[-1].constants["stretches"]


@pytest.mark.parametrize(
    ("variant", "multiprocessors", "length", "offsets", "reverse"),
    [(TILE, 2, 2501, None, True), (TILE, 3, 6000, [0, 4097, 6000], False), (WIDE_TILE, 3, 5000, None, False)],
    ids=["halves", "a last segment of one token", "two slices"],
)
def test_segments_that_are_summarised_in_stretches(place, variant, multiprocessors, length, offsets, reverse):
    machine = variant.machine(place, multiprocessors)
    x = variant.inputs(1, length, 1, "log", masked=True, offsets=offsets, strength=cases.SLOW)
    variant.check(machine, x, decay="log", reverse=reverse)
    assert stretches(variant, machine, length, offsets) > 1


def test_the_time_mix_in_stretches(place):
    machine = TILE.machine(place, 2)
    layer.check(machine, layer.mix_inputs((1, 2501, 1, TILE.size), TILE.dtype, masked=True, slow=True))
    assert "schedule_chain" in names(machine)
    assert stretches(TILE, machine, 2501) > 1


@over([SCAN, TILE])
def test_single_tokens_beside_a_prefill(place, variant):
    lengths, slots = [1, 0, 70, 1, 1, 2, 1, 1], [4, 0, 6, -1, 2, 1, 5, 7]
    x = variant.inputs(1, sum(lengths) + 1, 2, "logit", masked=True, offsets=np.cumsum([0, *lengths]))
    machine = variant.machine(place, 1)
    results = operations.advance(machine, x | {"slots": np.int32(slots)}, decay="logit")
    assert {"scan_step", f"{variant.kernel}_sweep"} <= set(names(machine))

    x["mask"][0, 71] = False  # the token whose slot is negative
    truths = cases.expected(x | {"state": x["state"][slots]}, decay="logit")
    pool, running = x["state"].astype(np.float64), np.array(slots) >= 0
    pool[np.array(slots)[running]] = truths["final"][running]
    cases.assert_within(variant.bound, results, {"y": truths["y"], "final": pool})


@over([Variant("tile", 64, "bfloat16", 86), Variant("tile", 256, "bfloat16", 86)])
def test_the_builds_for_99_kib_of_shared_memory(place, variant):
    machine = variant.machine(place)
    machine.device = machine.device._replace(capability=variant.capability)
    variant.check(machine, variant.inputs(1, 150, 1, "loglog", masked=True), decay="loglog")
