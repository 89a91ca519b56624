"""The time mix's kernels and every path of its plan against the reference: on the host, and on the GPU."""

import numpy as np
import pytest
from host import cases, layer, operations
from host.variants import PLACES, SCAN, SMALL_SCAN, TILE, WIDE_TILE, Variant, over
from hypothesis import given, settings
from hypothesis import strategies as st

from wkv7cupy._cuda.copy import PROGRAM as COPY
from wkv7cupy._precompile import programs

pytestmark = pytest.mark.parametrize("place", PLACES)

FUSED = [TILE, Variant("tile", 64, "float16", 80), Variant("tile", 64, "bfloat16", 86)]
SEPARATE = [SCAN, Variant("scan", 48, "float16", 37), Variant("scan", 100, "bfloat16", 37), WIDE_TILE]
ODD, WIDEST = Variant("scan", 7, "float32", 37), Variant("scan", 256, "float32", 37)


def inputs(variant, batch, length, heads, **options):
    return layer.mix_inputs((batch, length, heads, variant.size), variant.dtype, **options)


def names(machine):
    return [program.name for program in machine.launched]


@over([*FUSED, *SEPARATE, ODD, WIDEST])
@pytest.mark.parametrize("first_layer", [False, True])
def test_forward_and_backward(place, variant, first_layer):
    options = {"residual": False, "state": None, "wide": True} if first_layer else {}
    machine = variant.machine(place, 4)
    layer.check(machine, inputs(variant, 2, 150 if variant in FUSED else 37, 2, **options), variant.kernel)
    assert (names(machine) == ["mix_sweep", "mix_backward", "common_sum"]) == (variant in FUSED)
    assert set(machine.launched) <= {COPY, *programs(variant.size, variant.dtype, machine.device.capability)}


@over([*FUSED, *SEPARATE, ODD])
def test_packed_masked_and_reversed(place, variant):
    x = inputs(variant, 1, 300, 1, masked=True, offsets=[0, 0, 5, 137, 138, 151, 290], state="shared")
    results = layer.check(variant.machine(place), x, variant.kernel, reverse=True)
    assert not any(result[np.isnan(x["r"])].any() for result in results.values() if result.shape == x["r"].shape)


@over([TILE, SCAN])
def test_keys_of_zero_and_a_result_fainter_than_eps(place, variant):
    x = inputs(variant, 1, 40, 2)
    x["r"], x["k"][:, ::5] = (x["r"] / 1024).astype(x["r"].dtype), 0
    layer.check(variant.machine(place), x, variant.kernel, eps=1e-3)


@over(FUSED[:2])
@pytest.mark.parametrize("bias", [-9, -6, 6, 9])
@pytest.mark.parametrize("gate", ["a0", "v0"])
def test_a_gate_that_is_nearly_shut_or_open_on_every_channel(place, variant, gate, bias):
    """With k_a = 1 the key is proportional to the rate. Several gradients are, to a gate or to 1 minus it."""
    x = inputs(variant, 1, 40, 1, state=None)
    x[gate][...], x["k_a"][...] = bias, 1
    layer.check(variant.machine(place), x, variant.kernel)


@over([TILE, SCAN])
def test_inference_and_another_order_of_threads_give_the_same_bits(place, variant):
    x, (first, second) = inputs(variant, 2, 70, 2), (variant.machine(place) for _ in range(2))
    second.reversed_threads = True
    trained = layer.check(first, x, variant.kernel)
    cases.assert_same_bits(layer.check(second, x, variant.kernel), trained)
    with operations.placed(first, x) as placed:
        cases.assert_same_bits(operations.read(first, layer.outputs(placed, kernel=variant.kernel)), trained)


@pytest.mark.parametrize("offsets", [None, [0, 70, 70, 1900, 1990]], ids=["dense", "packed"])
def test_segments(place, offsets):
    machine = TILE.machine(place)
    layer.check(machine, inputs(TILE, 1, 2000, 1, offsets=offsets, masked=True, slow=True), reverse=bool(offsets))
    assert names(machine).count("schedule_chain") == 2


def test_a_relay(place):
    machine = TILE.machine(place, 1)
    layer.check(machine, inputs(TILE, 1, 1100, 3, slow=True))
    assert "schedule_relay" in names(machine)
    layer.check(machine := TILE.machine(place, 2), inputs(TILE, 1, 1100, 3, slow=True))
    assert names(machine)[-3:] == ["schedule_relay", "mix_backward", "common_sum"]


@pytest.mark.parametrize("length", [1, 3])
def test_auto_takes_very_short_sequences_on_the_scan(place, length):
    machine = TILE.machine(place)
    layer.check(machine, inputs(TILE, 5, length, 2))
    assert "scan_keys" in names(machine)


@over([TILE, SMALL_SCAN])
@pytest.mark.parametrize("shape", [(0, 3, 2), (2, 0, 2), (2, 3, 0)], ids=str)
def test_no_tokens(place, variant, shape):
    layer.check(variant.machine(place), inputs(variant, *shape), variant.kernel)


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(variant=st.sampled_from([TILE, TILE, FUSED[1], SCAN, SEPARATE[1]]), data=st.data())
def test_any_combination(place, variant, data):
    length, flags = data.draw(st.integers(1, 150)), st.booleans()
    offsets = data.draw(st.none() | st.lists(st.integers(0, length), min_size=1, max_size=4).map(sorted))
    options = {name: data.draw(flags) for name in ("residual", "wide", "masked", "slow")}
    options |= {"offsets": offsets and [0, *offsets], "state": data.draw(st.sampled_from(["own", "shared"]))}
    x = inputs(variant, 1 if offsets else 2, length, data.draw(st.integers(1, 3)), **options)
    layer.check(
        variant.machine(place, data.draw(st.sampled_from([1, 132]))), x, variant.kernel, reverse=data.draw(flags)
    )
