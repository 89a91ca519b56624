"""Pools of every type and layout, and `save_to`: on the CPU path, on the kernels built for the host, and on the GPU."""

import numpy as np
import pytest
from host import cases, layer, operations, pools
from host.variants import PLACES, SCAN, SMALL_SCAN, SMALL_TILE, TILE, WIDE_TILE, Variant, over
from hypothesis import given, settings
from hypothesis import strategies as st

pytestmark = pytest.mark.parametrize("place", ["cpu", *PLACES])

AUTO = TILE._replace(kernel="auto")
SLOTS = 12


def inputs(call, variant, shape, pool="float32", *, slots=None, saves=None, offsets=None, masked=False, slow=True):
    """`saves` maps (row, token) to a slot."""
    (batch, length, heads), size, options = shape, variant.size, {"offsets": offsets, "masked": masked}
    entry = heads, size, size
    if call == "shift":
        x, pool = layer.shift_inputs((batch, length, heads * size), variant.dtype, **options), variant.dtype
        entry = (heads * size,)
    elif call == "mix":
        x = layer.mix_inputs((*shape, size), variant.dtype, slow=slow, **options)
    else:
        x = variant.inputs(*shape, "log", strength=cases.SLOW if slow else 1, **options)
    x["pool"] = np.random.default_rng(1).standard_normal((SLOTS, 2, *entry)).astype(cases.DTYPES[pool])
    if slots is not None:
        x["slots"] = np.int32(slots)
    if saves is not None:
        x["save_to"] = np.int64([[saves.get((row, t), -1) for t in range(length)] for row in range(batch)])
        x["save_to"] = x["save_to"].reshape(batch, length)
    return x


def machine_at(place, variant, multiprocessors=132):
    return None if place == "cpu" else variant.machine(place, multiprocessors)


def check(machine, variant, x, transposed=False):
    if "mix" in x:
        return pools.check(machine, x, 2e-5)
    bound = layer.bound(x) if "rate" in x else cases.bound("tile" if variant is AUTO else variant.kernel, variant.dtype)
    return pools.check(machine, x, bound, transposed, kernel=variant.kernel)


def names(machine):
    return [program.name for program in machine.launched]


@pytest.mark.parametrize("call", ["wkv7", "mix"])
@pytest.mark.parametrize(("pool", "transposed"), [("float32", True), ("float16", False), ("bfloat16", True)])
def test_a_decoding_step_is_one_launch(place, call, pool, transposed):
    machine = machine_at(place, AUTO)
    check(machine, AUTO, inputs(call, AUTO, (3, 1, 2), pool, slots=[3, -1, 0]), transposed)
    assert place == "cpu" or names(machine) == ["scan_step" if call == "wkv7" else "mix_step"]


@pytest.mark.parametrize(
    ("variant", "pool", "transposed"),
    [
        (SMALL_SCAN, "float16", True),
        (Variant("scan", 48, "float16", 37), "bfloat16", False),
        (Variant("scan", 100, "bfloat16", 37), "float16", True),
        (Variant("scan", 256, "float32", 37), "float16", False),
        (Variant("scan", 256, "float32", 37), "bfloat16", True),
        (SMALL_TILE, "float32", True),
        (WIDE_TILE, "float16", False),
    ],
    ids=str,
)
@pytest.mark.parametrize("length", [3, 21])
@pytest.mark.parametrize("call", ["wkv7", "mix"])
def test_other_head_sizes(place, call, variant, pool, transposed, length):
    saves = {(0, 0): 4, (0, length - 1): 0, (1, length - 2): 7}
    x = inputs(call, variant, (2, length, 1), pool, slots=[0, 5], saves=saves, masked=True)
    check(machine_at(place, variant), variant, x, transposed)


CASES = {
    "nothing": ((2, 4, 2), {"slots": [1, 1], "saves": {}}),
    "a fork": ((3, 1, 2), {"slots": [0, 0, 4], "saves": {(0, 0): 1, (1, 0): 2, (2, 0): 4}}),
    "drafts": ((3, 8, 1), {"slots": [0, 5, -1], "saves": {(0, 0): 0, (0, 1): 1, (0, 7): 2, (1, 4): 5, (2, 2): 9}}),
    "prefixes": (
        (1, 200, 1),
        {
            "offsets": [0, 1, 1, 150, 190],
            "slots": [0, 8, 0, 1],
            "saves": {(0, 0): 2, (0, 21): 3, (0, 22): 9, (0, 64): 4, (0, 149): 6, (0, 170): 1, (0, 195): 7},
            "masked": True,
        },
    ),
    "no save_to": ((1, 140, 1), {"offsets": [0, 1, 2, 2, 133, 134, 139], "slots": [2, 0, 7, 3, -1, 5]}),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("call", ["wkv7", "mix", "shift"])
@pytest.mark.parametrize(("variant", "pool"), [(AUTO, "float16"), (TILE, "bfloat16"), (SCAN, "float32")], ids=str)
def test_saving(place, variant, pool, call, case):
    shape, options = CASES[case]
    x = inputs(call, variant, shape, pool, **options)
    check(machine_at(place, variant, 1), variant, x, transposed=pool == "bfloat16")


@over([TILE, WIDE_TILE])
def test_saving_inside_a_strong_chunk(place, variant):
    x = inputs("wkv7", variant, (1, 40, 1), saves={(0, 17): 1, (0, 19): 2, (0, 25): 3, (0, 35): 0}, masked=True)
    x["mask"][0, 19], x["w"][0, 19, 0, ::3] = True, -np.inf
    for name in "rkvab":
        x[name][0, 19] = 0.1
    x["w"][0, 19] = np.nan_to_num(x["w"][0, 19].astype(np.float32), nan=-0.1, neginf=-np.inf)
    check(machine_at(place, variant), variant, x)


@pytest.mark.parametrize("call", ["wkv7", "mix"])
def test_segments_beside_single_tokens_and_a_relay(place, call):
    saves = {(0, 0): 1, (0, 5): 4, (0, 1023): 5, (0, 1500): 2, (0, 2003): 3}
    x = inputs(call, AUTO, (1, 2004, 1), "float16", offsets=[0, 1, 2003, 2004], slots=[1, 4, 0], saves=saves)
    check(machine := machine_at(place, AUTO), AUTO, x, transposed=True)
    assert place == "cpu" or "schedule_chain" in names(machine)
    for saves in None, {(0, 3): 0, (0, 700): 1}:
        check(machine := machine_at(place, AUTO, 1), AUTO, inputs(call, AUTO, (1, 1100, 3), "float16", saves=saves))
        assert place == "cpu" or "schedule_relay" in names(machine)


@pytest.mark.parametrize(("call", "pool", "saves"), [("wkv7", "float32", None), ("mix", "float16", (0, 256, 257, 700))])
def test_segments_on_the_scan(place, call, pool, saves):
    variant, saves = SCAN._replace(kernel="auto"), saves and {(0, t): 5 + i for i, t in enumerate(saves)}
    x = inputs(call, variant, (1, 802, 1), pool, offsets=[0, 1, 801, 802], slots=[1, 4, 0], saves=saves)
    check(machine := machine_at(place, variant), variant, x, transposed=bool(saves))
    assert place == "cpu" or "schedule_chain" in names(machine)


@pytest.mark.parametrize("call", ["wkv7", "mix"])
def test_many_prompts_among_single_tokens(place, call):
    offsets = np.cumsum([0, 30, 1, 33, 40, 0, 35, 2, 37, 41, 39, 20, 25])
    x = inputs(call, AUTO, (1, offsets[-1] + 20, 2), "float16", offsets=offsets, slots=[*range(7), -1, *range(8, 12)])
    check(machine := machine_at(place, AUTO, 1), AUTO, x)
    assert place == "cpu" or names(machine)[1] == "schedule_order"


@pytest.mark.parametrize("call", ["wkv7", "mix"])
def test_on_the_scan_resuming_gives_the_same_bits_and_rejected_drafts_leave_no_trace(place, call):
    if place == "cpu":
        pytest.skip("the CPU path's bits depend on where its chunks start")
    variant, view = Variant("scan", 64, "bfloat16", 90), pools.layer_of()
    machine, x = variant.machine(place), inputs(call, variant, (1, 40, 2), saves={(0, 20): 1, (0, 39): 2})
    (whole,), pool = (outputs := pools.run(machine, x, view, kernel="scan"))[0].values(), outputs[1]

    def piece(span, pool, start, saves):
        tokens = {name: array[:, span] for name, array in x.items() if array.shape == x["r"].shape}
        return pools.run(
            machine,
            x | tokens | {"pool": pool, "slots": np.int32([start]), "save_to": np.int32([saves])},
            view,
            kernel="scan",
        )

    _, untouched = piece(np.s_[3:7], pool, 1, [-1] * 4)
    assert untouched.tobytes() == pool.tobytes()
    _, pool = piece(np.s_[[21, 22, 3, 4]], pool, 1, [-1, 3, -1, -1])  # two drafts are right
    _, pool = piece(np.s_[23:24], pool, 3, [3])
    outputs, pool = piece(np.s_[24:], pool, 3, [-1] * 15 + [3])
    cases.assert_same_bits(
        {"y": next(iter(outputs.values())), "state": pool[3, 1]}, {"y": whole[:, 24:], "state": pool[2, 1]}
    )


def fading(length, log_d, start, seed):
    x = {name: np.zeros((len(start), length, 1, 64), np.float32) for name in "kvab"}
    r = np.random.default_rng(seed).standard_normal((1, length, 1, 64), np.float32).repeat(len(start), 0)
    return x | {"r": r, "w": np.full(r.shape, log_d, np.float32), "pool": start}


@pytest.mark.parametrize("length", [1, 9], ids=["step", "sweep"])
@pytest.mark.parametrize(
    ("pool", "scale", "different_tokens"),
    [("float16", 1, 100), ("float16", 1e-6, 100), ("bfloat16", 1, 100), ("float16", 1, 1), ("bfloat16", 1, 1)],
)
def test_a_state_fades_by_less_than_a_step_whatever_its_slot(place, pool, scale, length, different_tokens):
    """At a scale of 1e-6, float16 is subnormal."""
    one = (scale * np.random.default_rng(0).standard_normal((1, 1, 64, 64))).astype(cases.DTYPES[pool])
    state, machine = one.repeat(2, 0), machine_at(place, SCAN)
    for seed in np.arange(100) % different_tokens:
        _, state = pools.run(machine, fading(length, -2e-4 / length, state, seed), lambda pool: pool)
    start, end = one[0].astype(np.float64), state[0].astype(np.float64)
    assert abs((end * start).sum() / (start * start).sum() - np.exp(-0.02)) < 2e-3
    assert state[0].tobytes() == state[1].tobytes()


@pytest.mark.parametrize("length", [1, 9], ids=["step", "sweep"])
@pytest.mark.parametrize("pool", ["float16", "bfloat16"])
def test_exact_values_stay_large_ones_are_clamped_and_nan_is_kept(place, pool, length):
    dtype, machine = cases.DTYPES[pool], machine_at(place, SCAN)
    largest = 65504 if pool == "float16" else 0xFF * 2.0**120
    start = np.random.default_rng(0).standard_normal((1, 1, 64, 64)) * 2.0 ** np.linspace(-26, 12, 64)
    x = fading(length, 0, start.astype(dtype), 0)
    x["pool"][0, 0, :3] = 0
    x["pool"][0, 0, 2, 5], x["k"][0, 0, 0, 7], x["r"][..., 7] = np.nan, 1, 0
    x["v"][0, 0, 0, :2] = np.float32([1.002, -1.002]) * np.float32(largest)
    _, after = pools.run(machine, x, lambda pool: pool)
    assert np.array_equal(after[0, 0, 3:], x["pool"][0, 0, 3:])
    assert after[0, 0, :2, 7].tolist() == [largest, -largest]
    assert np.isnan(after[0, 0, 2, 5])
    assert not after[0, 0, :2, 8:].view(np.uint16).any()


@pytest.mark.parametrize("call", ["wkv7", "mix", "shift"])
@pytest.mark.parametrize("length", [2, 20])
def test_a_pool_may_start_anywhere(place, call, length):
    x, machine = inputs(call, AUTO, (2, length, 1), "float16"), machine_at(place, AUTO)
    shape = x["pool"][:, 1].shape
    outputs, after = pools.run(machine, x, pools.layer_of())
    padded = np.pad(x["pool"][:, 1].reshape(SLOTS, -1), ((0, 0), (1, 0)))
    others, moved = pools.run(machine, x | {"pool": padded}, lambda pool: pool[:, 1:].reshape(shape))
    cases.assert_same_bits(others | {"pool": moved[:, 1:]}, outputs | {"pool": after[:, 1]})


NONSENSE = st.integers(-3, 70) | st.integers(-(2**63), 2**63 - 1)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.sampled_from(["wkv7", "mix", "shift"]), st.sampled_from([AUTO, SCAN]), st.data())
def test_no_index_on_the_gpu_makes_a_kernel_leave_its_arrays(place, call, variant, data):
    if place == "cpu":
        pytest.skip("the host refuses them")
    x = inputs(call, variant, (1, 60, 1), "float16" if variant is AUTO else "float32", offsets=[0, 1, 2, 60])
    for name, count in ("offsets", 4), ("slots", 3), ("save_to", 60):
        x[name] = np.int64(data.draw(st.lists(NONSENSE, min_size=count, max_size=count)))
    _, after = pools.run(variant.machine(place, 1), x | {"save_to": x["save_to"][None]}, pools.layer_of())
    assert after[:, 0].tobytes() == x["pool"][:, 0].tobytes()


@pytest.mark.parametrize("call", ["wkv7", "mix", "shift"])
def test_a_captured_call_replays_with_new_slots_offsets_and_saves(place, call):
    if place == "cpu":
        pytest.skip("needs a graph")
    machine, view = AUTO.machine(place, 1), pools.layer_of()
    steps = [
        inputs(call, AUTO, (1, 60, 1), "float16", offsets=offsets, slots=slots, saves=saves)
        for offsets, slots, saves in [
            ([0, 1, 2, 60], [0, 1, 2], {(0, 59): 2}),
            ([0, 40, 44, 50], [4, 4, 3], {(0, 7): 0, (0, 43): 1, (0, 49): 3}),
        ]
    ]
    with operations.placed(machine, steps[0], mutable=steps[0]) as arrays:
        outputs, replay = machine.capture(lambda: pools.call(arrays, view))
        for x in reversed(steps):
            for name in x:
                machine.memory.write(arrays[name], x[name])
            replay()
            truths, written = pools.expected(x, view(x["pool"]))
            after = view(machine.memory.read(arrays["pool"]))
            cases.assert_within(
                1e-2, operations.read(machine, outputs) | {s: after[s] for s in written}, truths | written
            )
