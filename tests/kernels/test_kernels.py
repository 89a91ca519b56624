"""Every kernel and every path of the plan against the reference: built for the host, and on the GPU if there is one."""

import numpy as np
import pytest
from host import cases, operations
from host.variants import FAMILIES, PLACES, SCAN, SCANS, SMALL_SCAN, SMALL_TILE, TILE, TILES, over

import wkv7cupy
from wkv7cupy._cuda import copy as _copy
from wkv7cupy._operators.wkv7.problem import DECAY_FORMS
from wkv7cupy._precompile import programs

pytestmark = pytest.mark.parametrize("place", PLACES)

LONG = 1900  # enough for the plan to split one head at any size, with a short last segment


def was_split(machine):
    return any(program.name == "schedule_chain" for program in machine.launched)


@over(SCANS + TILES)
def test_forward_and_backward(place, variant):
    x = variant.inputs(2, 83, 1 if variant.size > 64 else 3, "loglog")
    variant.check(variant.machine(place), x, decay="loglog")


@over(SCANS + TILES)
def test_packed_masked_and_reversed(place, variant):
    x = variant.inputs(1, 160, 1, "log", masked=True, offsets=[0, 0, 5, 137, 138, 151], strength=0.1)
    results = variant.check(variant.machine(place), x, decay="log", reverse=True)
    ignored = np.isnan(x["r"])
    assert not any(results[name][ignored].any() for name in ["y", "dr", "dw", "dk", "dv", "da", "db"])


@over(FAMILIES)
@pytest.mark.parametrize("decay", DECAY_FORMS)
def test_decay_forms(place, variant, decay):
    variant.check(variant.machine(place), variant.inputs(1, 40, 2, decay), decay=decay)


@over([SMALL_SCAN, *TILES[2:5]])
@pytest.mark.parametrize("decay", DECAY_FORMS)
def test_float32_w_beside_16_bit_inputs(place, variant, decay):
    x = variant.inputs(1, 90, 2, decay, w_dtype="float32", masked=True, strength=0.01)
    assert variant.check(variant.machine(place), x, decay=decay)["dw"].dtype == np.float32


@over(FAMILIES)
@pytest.mark.parametrize("state", ["shared", None])
def test_a_shared_or_absent_state(place, variant, state):
    variant.check(variant.machine(place), variant.inputs(3, 20, 2, "logit", state=state), decay="logit")


@over(FAMILIES)
def test_inference_gives_the_bits_of_training(place, variant):
    machine, x = variant.machine(place), variant.inputs(1, 70, 2, "logit")
    trained = variant.check(machine, x, decay="logit")
    for return_state, wanted in [(True, {"y", "final"}), (False, {"y"})]:
        results = operations.forward(machine, x, decay="logit", kernel=variant.kernel, return_state=return_state)
        assert results.keys() == wanted
        cases.assert_same_bits(results, trained)


@over(SCANS + TILES)
def test_the_order_of_threads_changes_no_bit(place, variant):
    """A GPU picks its own order, so there the call is repeated, with enough heads to crowd its multiprocessors."""
    x = variant.inputs(1, 100, 1 if place == "host" else 300, "log", masked=True)
    x["w"][0, 30:34] = -30
    first, second = variant.machine(place), variant.machine(place)
    second.reversed_threads = True
    results = [operations.train(machine, x, decay="log", kernel=variant.kernel) for machine in (first, second)]
    assert all(np.isfinite(result.astype(np.float32)).all() for result in results[0].values())
    cases.assert_same_bits(*results)


@over(TILES)
@pytest.mark.parametrize("decay", ["factor", "loglog"])
def test_strong_chunks_among_mild_ones(place, variant, decay):
    x = variant.inputs(1, 100, 1, decay, strength=0.1)
    for token, channel, log_d in [(0, 0, -9), (37, -1, -np.inf), (47, 5, -20), (99, 3, -4)]:
        x["w"][0, token, 0, channel] = cases.as_w(np.float64(log_d), decay)
    variant.check(variant.machine(place), x, decay=decay)


@over(TILES)
def test_a_split_sequence(place, variant):
    machine, x = variant.machine(place), variant.inputs(1, LONG, 1, "loglog", strength=cases.SLOW)
    x["w"][0, 700, 0, 1] = 100
    variant.check(machine, x, decay="loglog")
    assert was_split(machine)


@over([SMALL_TILE])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("state", ["shared", None])
def test_a_split_batch(place, variant, reverse, state):
    x = variant.inputs(2, 2600, 2, "log", masked=True, state=state, strength=cases.SLOW)
    variant.check(machine := variant.machine(place), x, decay="log", reverse=reverse)
    assert was_split(machine)


@over([SMALL_TILE, TILE])
@pytest.mark.parametrize("reverse", [False, True])
def test_split_members_of_a_packed_batch(place, variant, reverse):
    offsets = np.cumsum([0, 70, 2700, 0, 1, 300, 2601], dtype=np.int32)
    machine = variant.machine(place)
    x = variant.inputs(1, offsets[-1] + 9, 1, "log", offsets=offsets, strength=cases.SLOW)
    variant.check(machine, x, decay="log", reverse=reverse)
    assert was_split(machine)


@over([SMALL_TILE, TILE])
@pytest.mark.parametrize("operation", [operations.train, operations.advance])
def test_one_packed_sequence_with_as_many_segments_as_jobs(place, variant, operation):
    machine, x = variant.machine(place), variant.inputs(1, 4096, 1, "log", offsets=[0, 4096], strength=cases.SLOW)
    cases.assert_within(variant.bound, operation(machine, x, decay="log"), cases.expected(x, decay="log"))
    assert was_split(machine)


@over([SCAN, SMALL_SCAN])
def test_the_scan_gives_the_same_bits_in_training_prefill_and_decoding(place, variant):
    machine, x, options = (
        variant.machine(place),
        variant.inputs(2, 75, 2, "logit"),
        {"decay": "logit", "kernel": "scan"},
    )
    trained, state, ys = operations.train(machine, x, **options), x["state"], []
    for span in np.s_[:67], np.s_[67:70], *(np.s_[t : t + 1] for t in range(70, 75)):
        piece = {name: x[name][:, span] for name in operations.TOKENS} | {"state": state}
        y, state = operations.advance(machine, piece, **options).values()
        ys.append(y)
    cases.assert_same_bits({"y": np.concatenate(ys, axis=1), "final": state}, trained)
    assert "scan_step" in {program.name for program in machine.launched}


@over([SMALL_SCAN, SMALL_TILE])
def test_more_packed_sequences_than_the_schedule_has_threads(place, variant):
    offsets = np.cumsum([0, *np.random.default_rng(0).geometric(0.3, 300) - 1])
    machine, x = variant.machine(place, multiprocessors=2), variant.inputs(1, offsets[-1], 1, "log", offsets=offsets)
    variant.check(machine, x, decay="log")


@over([SMALL_TILE])
def test_auto_on_very_short_sequences(place, variant):
    """What is saved has the tile kernels' size, whichever family the plan then picks."""
    machine, x = variant.machine(place), variant.inputs(1, 150, 2, "log", offsets=[*range(40), 150])
    cases.assert_within(variant.bound, operations.train(machine, x, decay="log"), cases.expected(x, decay="log"))
    assert [program.name for program in machine.launched] == [*["scan_sweep"] * 3, "scan_keys"]


@over(SCANS)
@pytest.mark.parametrize("every", [1, 5])
def test_states(place, variant, every):
    x = variant.inputs(2, 18, 2, "logit", masked=True)
    history = operations.states(variant.machine(place), x, decay="logit", every=every)
    prefixes = (x | {"mask": x["mask"] & (np.arange(18) < end)} for end in range(every, 19, every))
    truth = np.stack([cases.expected(prefix, decay="logit")["final"] for prefix in prefixes], axis=1)
    assert cases.error(history, truth) <= 2e-5


@pytest.mark.parametrize(
    ("variant", "length"),
    [*((v, 45) for v in SCANS + TILES), *((v, 600) for v in TILES), (SCAN, 0), (TILE, 0)],
    ids=str,
)
def test_summaries(place, variant, length):
    machine, x = variant.machine(place), variant.inputs(1, length, 1, "log", masked=True, strength=cases.SLOW)
    zero, identity = np.zeros_like(x["state"]), np.eye(variant.size)[None, None]
    driven = cases.expected(x | {"state": zero, "dfinal": zero}, decay="log")
    silent = {name: np.zeros_like(x[name]) for name in ("v", "dy")}
    free = cases.expected(x | silent | {"state": identity, "dfinal": identity}, decay="log")
    for adjoint, name in [(False, "final"), (True, "dstate")]:
        summary = operations.summarize(machine, x, decay="log", kernel=variant.kernel, adjoint=adjoint)
        z, m = np.split(summary, 2, axis=2)
        cases.assert_within(variant.bound, {"Z": z, "M": m}, {"Z": driven[name], "M": free[name]})


@pytest.mark.parametrize(("variant", "prefill"), [*((v, 40) for v in SCANS + TILES), (TILE, 2 * LONG)], ids=str)
def test_advance_mixes_decoding_and_prefill_in_one_layer_of_a_pool(place, variant, prefill):
    offsets, slots = np.cumsum([0, 1, prefill, 0, 1, 7]), np.int32([4, 0, 1, 2, -1])
    x = variant.inputs(1, offsets[-1] + 3, 1, "log", offsets=offsets, strength=cases.SLOW)
    x["w"][0, 20, 0, 0] = -np.inf
    truths = cases.expected(x, decay="log")
    truths["y"][:, offsets[-2] :] = 0
    pool = np.random.default_rng(1).standard_normal((6, 3, *x["state"].shape[1:]), np.float32)
    pool[slots[:4], 1] = x["state"][:4]

    machine, x = variant.machine(place), x | {"state": pool, "slots": slots}
    y, after = operations.advance(machine, x, layer=np.s_[:, 1], decay="log", kernel=variant.kernel).values()
    cases.assert_within(variant.bound, {"y": y, "final": after[slots[:4], 1]}, truths | {"final": truths["final"][:4]})
    assert np.argwhere((after != pool).any(axis=(2, 3, 4))).tolist() == [[0, 1], [2, 1], [4, 1]]


@over(SCANS + TILES)
@pytest.mark.parametrize("masked", [False, True])
def test_advance_by_one_token(place, variant, masked):
    x = variant.inputs(5, 1, 2, "loglog", masked=masked, w_dtype="float32" if masked else None, seed=3)
    results = operations.advance(variant.machine(place), x, decay="loglog", kernel=variant.kernel)
    cases.assert_within(variant.bound, results, cases.expected(x, decay="loglog"))


@pytest.mark.parametrize(("variant", "length"), [*((v, 90) for v in FAMILIES), (SMALL_TILE, 2 * LONG)], ids=str)
def test_a_captured_advance_replays_with_new_slots_offsets_and_a_strong_decay(place, variant, length):
    machine, options = variant.machine(place), {"decay": "log", "kernel": variant.kernel}
    pool = np.random.default_rng(1).standard_normal((5, 2, 1, variant.size, variant.size), np.float32)
    steps = [
        ([0, 1, 2, length], [0, 1, 2]),
        ([0, length - 40, length - 39, length - 2], [4, 0, 3]),
        ([0, 0, 1, 30], [2, 4, 1]),
    ]
    steps = [
        variant.inputs(1, length, 1, "log", offsets=offsets, state=None, strength=cases.SLOW, seed=seed)
        | {"slots": np.int32(slots)}
        for seed, (offsets, slots) in enumerate(steps)
    ]
    steps[1]["w"][0, -20:-10] = -25

    with operations.placed(machine, steps[0] | {"state": pool}, mutable=[*steps[0], "state"]) as arrays:
        layer = arrays | {"state": arrays["state"][:, 1]}
        y, replay = machine.capture(lambda: operations.call(wkv7cupy.advance, layer, slots=arrays["slots"], **options))
        for x in steps:
            for name in x:
                machine.memory.write(arrays[name], x[name])
            machine.memory.write(arrays["state"], pool)
            replay()
            after, used = machine.memory.read(arrays["state"]), np.s_[x["slots"], 1]
            truths = cases.expected(x | {"state": pool[used]}, decay="log")
            cases.assert_within(variant.bound, {"y": machine.memory.read(y), "final": after[used]}, truths)
            pool[used] = after[used]
            np.testing.assert_array_equal(after, pool)


@over([SMALL_SCAN, SMALL_TILE])
def test_no_shape_or_option_needs_a_program_beyond_the_precompiled_ones(place, variant):
    machine, rng = variant.machine(place), np.random.default_rng(0)
    for number, length in enumerate([1, 1, 2, LONG, *rng.integers(1, 100, 46)]):
        masked, packed, reverse, wide = rng.random(4) < 0.5
        decay, state = DECAY_FORMS[number % 4], ["own", "shared", None][number % 3]
        batch, offsets = (1, [0, length // 9, length]) if packed else (number % 3 + 1, None)
        options = {"masked": masked, "offsets": offsets, "state": state, "w_dtype": "float32" if wide else None}
        x = variant.inputs(batch, length, rng.integers(1, 3), decay, **options)
        kernel = rng.choice(["auto", "scan", variant.kernel]).item()
        operations.train(machine, x, decay=decay, reverse=reverse, kernel=kernel)
        if state == "own":
            operations.advance(machine, x, decay=decay, kernel=kernel)
        if not packed:
            operations.states(machine, x, decay=decay, every=number % 5 + 1)
    precompiled = {_copy.PROGRAM, *programs(variant.size, variant.dtype, machine.device.capability)}
    assert set() < set(machine.launched) <= precompiled
