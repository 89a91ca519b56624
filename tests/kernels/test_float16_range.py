"""The time mix in float16, where WKV7's result or gradients are out of that type's range and the layer's are not."""

import numpy as np
import pytest
from host import cases, layer, operations, pools
from host.variants import PLACES, Variant, over

from wkv7cupy._precompile import programs

pytestmark = pytest.mark.parametrize("place", PLACES)

SCAN, ROOMY_SCAN = Variant("scan", 48, "float16", 37), Variant("scan", 35, "float16", 90)
SMALL_TILE, FUSED, WIDE_TILE = (Variant("tile", size, "float16", 80) for size in (32, 64, 128))

# What each input is multiplied by.
LARGE_Y = {"r": 64, "k": 64, "v": 64, "v_first": 64, "r_k": 1e-5}  # dy then underflows
LARGE_DY = {"r": 1 / 64, "k": 1 / 64, "v": 1 / 64, "v_first": 1 / 64, "state": 1e-4, "dout": 2000}
LARGE_DECAY_GRADIENT = {"state": 100, "dfinal": 100}  # that of ln d, since a slow decay's slope is small


def inputs(variant, batch, length, scales, **options):
    x = layer.mix_inputs((batch, length, 2, variant.size), "float16", wide=True, **options)
    if scales is LARGE_DECAY_GRADIENT:
        x["w0"][:], x["a0"][:] = -9, -5
    return x | {name: x[name] * scale for name, scale in scales.items()}


@over([SCAN, ROOMY_SCAN, SMALL_TILE, FUSED, WIDE_TILE])
@pytest.mark.parametrize("scales", [LARGE_Y, LARGE_DY, LARGE_DECAY_GRADIENT], ids=["y", "dy", "dw"])
def test_training(place, variant, scales):
    x, machine = inputs(variant, 1, 40, scales, masked=True), variant.machine(place)
    results = layer.check(machine, x, variant.kernel)
    assert all(np.isfinite(result).all() for result in results.values())
    assert set(machine.launched) <= set(programs(variant.size, "float16", machine.device.capability))


@pytest.mark.parametrize("scale", [1 / 256, 1, 256])
def test_the_scan_keeps_the_precision_of_float16_at_any_size_of_y(place, scale):
    x = inputs(SCAN, 1, 40, {"r": scale, "v": scale, "v_first": scale, "state": scale, "r_k": 1e-5})
    x["dfinal"] *= 0
    with operations.placed(machine := SCAN.machine(place), x) as placed:
        results = operations.read(machine, layer.train(placed, kernel="scan", eps=1e-12))
    cases.assert_within(1.5e-3, results, layer.expected(x, eps=1e-12))  # less than one rounding to bfloat16


def test_a_y_that_is_the_same_in_every_channel(place):
    x = inputs(SCAN, 1, 9, {"state": 0}, residual=False)
    x["v"][:] = x["v"][..., :1]
    with operations.placed(machine := SCAN.machine(place), x) as placed:
        results, truths = operations.read(machine, layer.train(placed, kernel="scan")), layer.expected(x)
    # The normalised y is 0, and so is this gradient. It has no relative error, so it is held against its neighbour.
    assert np.abs(results.pop("dnorm_weight")).max() < 1e-5 * np.abs(truths["dnorm_bias"]).max()
    cases.assert_within(layer.bound(x), results, truths)


@pytest.mark.parametrize(
    ("variant", "length", "offsets"),
    [(SCAN, 2, None), (SCAN, 20, None), (WIDE_TILE, 2, None), (WIDE_TILE, 30, [0, 1, 3, 30])],
    ids=["step", "scan", "wide step", "step and tiles"],
)
def test_serving(place, variant, length, offsets):
    x, machine = inputs(variant, 1, length, LARGE_Y, offsets=offsets), variant.machine(place, 1)
    x["pool"] = np.stack([x["state"], 4096 * x["state"]], axis=1)
    pools.check(machine, x, layer.bound(x), kernel="scan" if variant is SCAN else "auto")
    assert set(machine.launched) <= set(programs(variant.size, "float16", machine.device.capability))


def test_on_the_scan_training_prefill_and_decoding_give_the_same_bits(place):
    x, machine = inputs(SCAN, 1, 20, LARGE_Y), SCAN.machine(place)
    trained, pool, outs = layer.check(machine, x, "scan"), np.stack([x["state"]] * 2, axis=1), []
    for span in np.s_[:, :15], np.s_[:, 15:16], np.s_[:, 16:]:
        part = x | {name: x[name][span] for name in (*layer.TOKENS, *layer.RESIDUAL)} | {"pool": pool}
        served, pool = pools.run(machine, part, pools.layer_of(), kernel="scan")
        outs.append(served["out"])
    cases.assert_same_bits({"out": np.concatenate(outs, axis=1), "final": pool[:, 1]}, trained)
