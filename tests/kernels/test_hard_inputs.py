"""Inputs on which WKV7 kernels are known to go wrong."""

import numpy as np
import pytest
from host import cases, operations
from host.variants import FAMILIES, PLACES, SCAN, SMALL_SCAN, SMALL_TILE, TILE, over

pytestmark = pytest.mark.parametrize("place", PLACES)

INPUTS = ["r", "w", "k", "v", "a", "b", "dy"]
PER_TOKEN = ["y", "dr", "dw", "dk", "dv", "da", "db"]


def select(arrays, names, index):
    return {name: arrays[name][index] for name in names}


@over(FAMILIES)
@pytest.mark.parametrize("length", [0, 1, 15, 16, 17, 64, 65, 197])
def test_lengths_around_a_chunk_or_a_checkpoint(place, variant, length):
    variant.check(variant.machine(place), variant.inputs(2, length, 1, "loglog"), decay="loglog")


@over([SCAN, TILE])
@pytest.mark.parametrize(("batch", "heads"), [(0, 2), (2, 0)])
def test_no_sequences_or_no_heads(place, variant, batch, heads):
    machine = variant.machine(place)
    variant.check(machine, variant.inputs(batch, 5, heads, "log"), decay="log")
    assert machine.launched == []


@over(FAMILIES)
@pytest.mark.parametrize("offsets", [[0, 0], [0, 0, 5, 5, 22]], ids=str)
def test_empty_sequences_pass_their_state_and_its_gradient_through(place, variant, offsets):
    x = variant.inputs(1, offsets[-1], 2, "log", offsets=offsets)
    results, empty = variant.check(variant.machine(place), x, decay="log"), np.diff(offsets) == 0
    np.testing.assert_array_equal(results["final"][empty], x["state"][empty])
    np.testing.assert_array_equal(results["dstate"][empty], x["dfinal"][empty])


@over(FAMILIES)
def test_masked_left_padding_that_holds_nan_is_as_if_absent(place, variant):
    x = variant.inputs(1, 50, 2, "loglog")
    padded = {name: np.concatenate([np.full_like(x[name][:, :37], np.nan), x[name]], axis=1) for name in INPUTS}
    padded["mask"] = np.arange(87)[None] >= 37
    results = operations.train(variant.machine(place), x | padded, decay="loglog", kernel=variant.kernel)
    assert not any(results[name][:, :37].any() for name in PER_TOKEN)
    results |= select(results, PER_TOKEN, np.s_[:, 37:])
    cases.assert_within(variant.bound, results, cases.expected(x, decay="loglog"))


@over(FAMILIES)
def test_no_head_sees_the_decay_of_another(place, variant):
    x = variant.inputs(1, 70, 4, "log")
    x["w"][...] = np.array([0, -0.3, -3, -8])[:, None]
    results = operations.train(variant.machine(place), x, decay="log", kernel=variant.kernel)
    truths = cases.expected(x, decay="log")
    for head in range(4):
        cases.assert_within(variant.bound, *(select(r, PER_TOKEN, np.s_[:, :, head]) for r in (results, truths)))


@over(FAMILIES)
@pytest.mark.parametrize(("decay", "w"), [("factor", 1e-8), ("factor", 0), ("loglog", -1e9), ("loglog", 100)])
def test_one_extreme_decay_among_ordinary_ones(place, variant, decay, w):
    x = variant.inputs(1, 70, 1, decay)
    at = 0, 21, 0, 7
    x["w"][at] = w
    dw, true_dw = variant.check(variant.machine(place), x, decay=decay)["dw"], cases.expected(x, decay=decay)["dw"]
    assert abs(float(dw[at]) - true_dw[at]) <= 4 * variant.bound * np.sqrt(np.mean(true_dw**2))


@over(FAMILIES)
@pytest.mark.parametrize(
    ("decay", "w"),
    [
        *(("factor", w) for w in (0, 1)),
        *(("log", w) for w in (-np.inf, -26, -5.4, -3.5, -3.4, 0)),  # the tile kernels change method at -3.47
        *((decay, w) for decay in ("loglog", "logit") for w in (-1e9, 100)),
    ],
)
def test_the_same_extreme_decay_everywhere(place, variant, decay, w):
    x = variant.inputs(1, 35, 1, decay)
    x["w"][...] = w
    variant.check(variant.machine(place), x, decay=decay)


@over(FAMILIES)
@pytest.mark.parametrize(("decay", "wide"), [("loglog", False), ("loglog", True), ("factor", True)])
def test_decays_of_every_strength_side_by_side(place, variant, decay, wide):
    x, rng = variant.inputs(2, 70, 1, decay), np.random.default_rng(2)
    w = rng.standard_normal(x["w"].shape)
    if decay == "factor":
        w = np.exp(-np.exp(w)) * rng.choice([1, 0, -1], w.shape, p=[0.9, 0.05, 0.05])
    x |= {"w": w.astype(np.float32 if wide else x["w"].dtype), "mask": rng.random((2, 70)) > 0.2}
    variant.check(variant.machine(place), x, decay=decay, reverse=wide)


@over([SCAN, TILE])
def test_nearly_equal_keys_with_almost_no_decay(place, variant):
    x = variant.inputs(1, 512, 1, "loglog", strength=cases.SLOW)
    rng = np.random.default_rng(1)
    key = rng.standard_normal(variant.size) + 0.02 * rng.standard_normal(x["a"].shape)
    key /= np.linalg.norm(key, axis=-1, keepdims=True)
    x["a"][...], x["b"][...] = -key, key * rng.uniform(0.9, 1, key.shape)
    results = operations.train(variant.machine(place), x, decay="loglog", kernel=variant.kernel)
    truths = cases.expected(x, decay="loglog")
    cancelling = {name: results.pop(name) for name in ("da", "db")}
    cases.assert_within(variant.bound, results, truths)
    cases.assert_within(4e-2 if variant.kernel == "tile" else variant.bound, cancelling, truths)


@over(FAMILIES)
def test_two_calls_equal_one(place, variant):
    machine, x = variant.machine(place), variant.inputs(1, 100, 1, "logit", strength=0.1)
    options = {"decay": "logit", "kernel": variant.kernel}
    early, late = (x | select(x, INPUTS, part) for part in (np.s_[:, :37], np.s_[:, 37:]))
    second = operations.train(
        machine, late | {"state": operations.forward(machine, early, **options)["final"]}, **options
    )
    first = operations.train(machine, early | {"dfinal": second["dstate"]}, **options)
    joined = {name: np.concatenate([first[name], second[name]], axis=1) for name in PER_TOKEN}
    joined |= {"final": second["final"], "dstate": first["dstate"]}
    cases.assert_within(variant.bound, joined, cases.expected(x, decay="logit"))


@over(FAMILIES)
@pytest.mark.parametrize("length", [1, 20])
def test_only_the_named_slot_changes(place, variant, length):
    x = variant.inputs(3, length, 2, "logit")
    truths = cases.expected(x, decay="logit")
    pool = x["state"][[0, 2, 0, 1, 2]]
    x |= {"state": pool, "slots": np.int64([-1, 3, -1])}
    y, after = operations.advance(variant.machine(place), x, decay="logit", kernel=variant.kernel).values()
    cases.assert_within(variant.bound, {"y": y[1], "final": after[3]}, select(truths, ["y", "final"], 1))
    assert not y[[0, 2]].any()
    np.testing.assert_array_equal(np.delete(after, 3, 0), np.delete(pool, 3, 0))


@over(FAMILIES)
@pytest.mark.parametrize("reverse", [False, True])
def test_nan_in_one_packed_sequence_reaches_no_other(place, variant, reverse):
    machine, x = variant.machine(place), variant.inputs(1, 100, 1, "log", offsets=[0, 21, 30, 100])
    clean = variant.check(machine, x, decay="log", reverse=reverse)
    for name in INPUTS:
        x[name][:, 21:30] = np.nan
    dirty = operations.train(machine, x, decay="log", kernel=variant.kernel, reverse=reverse)
    assert np.isnan(dirty["y"][:, 21:30]).all()
    for names, others in [(PER_TOKEN, np.s_[:, np.r_[:21, 30:100]]), (["final", "dstate"], [0, 2])]:
        cases.assert_same_bits(select(dirty, names, others), select(clean, names, others))


@pytest.mark.parametrize(
    ("variant", "length"), [(SMALL_SCAN, 300), *((v, 70) for v in FAMILIES), (SMALL_TILE, 2700)], ids=str
)
def test_nonsense_offsets_touch_nothing_outside_the_arrays(place, variant, length):
    """The assertions are those of `operations`: no fault, no guard band written and no input changed."""
    x = variant.inputs(1, length, 1, "log", offsets=[0, 1, 2, 3, length])
    for reverse, offsets in enumerate(
        [
            np.int32([0, length, 0, length, 0]),
            np.int32([-(2**31), 2**31 - 1, -1, length + 1, 5]),
            np.int64([2**40, 2**32 + 3, -(2**63), 2**63 - 1, 1]),
            np.int64([length - 1, 9, length, 3, length - 5]),
        ]
    ):
        options = {"decay": "log", "kernel": variant.kernel, "reverse": reverse % 2}
        assert operations.train(variant.machine(place), x | {"offsets": offsets}, **options)["y"].shape == x["r"].shape


@pytest.mark.parametrize(("variant", "length"), [*((v, 20) for v in FAMILIES), (SMALL_TILE, 2700)], ids=str)
@pytest.mark.parametrize("slots", [np.int32([5, 2**31 - 1, -(2**31), 1, 1]), np.int64([2**32, 2**62, -(2**63), 1, 1])])
def test_a_slot_past_the_pool_gives_nan_and_touches_nothing(place, variant, length, slots):
    x = variant.inputs(5, length, 1, "log") | {"slots": slots}
    y, after = operations.advance(variant.machine(place), x, decay="log", kernel=variant.kernel).values()
    assert np.isnan(y[:2]).all()
    assert not y[2].any()
    np.testing.assert_array_equal(np.delete(after, 1, 0), np.delete(x["state"], 1, 0))


@over([SCAN, SMALL_SCAN, SCAN._replace(dtype="bfloat16", capability=90)])
def test_the_scan_gives_a_sequence_the_same_bits_alone_in_a_batch_and_packed(place, variant):
    machine, x = variant.machine(place), variant.inputs(3, 75, 2, "loglog")
    packed = {name: x[name].reshape(1, -1, 2, variant.size) for name in INPUTS} | {"offsets": np.arange(4) * 75}
    alone, batched, packed = (
        operations.train(machine, given, decay="loglog", kernel="scan") for given in (select(x, x, [2]), x, x | packed)
    )
    cases.assert_same_bits(alone, select(batched, batched, [2]))
    cases.assert_same_bits(batched, packed)


@over([SCAN, SMALL_SCAN])
def test_the_scan_gives_a_decoded_token_the_same_bits_alone_and_beside_a_prefill(place, variant):
    machine, x = variant.machine(place), variant.inputs(1, 41, 2, "loglog", offsets=[0, 1, 41])
    first = select(x, INPUTS, np.s_[:, :1]) | {"state": x["state"][:1]}
    alone, mixed = (operations.advance(machine, given, decay="loglog", kernel="scan") for given in (first, x))
    cases.assert_same_bits(alone, {"y": mixed["y"][:, :1], "final": mixed["final"][:1]})
