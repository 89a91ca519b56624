"""The CPU path against the reference: at random, and on the inputs that its chunks cannot take."""

import tracemalloc

import numpy as np
import pytest
from calls import TOKENS, assert_right, each, tokens, train
from host import cases, layer, pools
from hypothesis import given, settings
from hypothesis import strategies as st

import wkv7cupy
from wkv7cupy._operators.wkv7 import cpu_chunks, cpu_steps
from wkv7cupy._operators.wkv7.problem import DECAY_FORMS

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40)
DTYPES = st.sampled_from(["float32", "float32", "bfloat16", "float16"])
LENGTHS = st.sampled_from([0, 1, 3, 4, 15, 16, 17, 63, 64, 65, 67, 68, 129, 150])  # around a step, a chunk and a span
PER_TOKEN = ["y", *(f"d{name}" for name in TOKENS)]


@st.composite
def sequences(draw):
    """B and T, and the options that say which tokens count."""
    batch, length, offsets = draw(st.integers(1, 3)), draw(LENGTHS), None
    if draw(st.booleans()):
        batch, offsets = 1, [0, *sorted(draw(st.lists(st.integers(0, length), min_size=1, max_size=4)))]
    return (batch, length), {"offsets": offsets, "masked": draw(st.booleans()), "seed": draw(st.integers(0, 99))}


HEADS = st.tuples(st.integers(2, 3), st.sampled_from([5, 16, 24]))
STATES = st.sampled_from(["own", "shared", None])


@seeded
@given(sequences(), HEADS, DTYPES, STATES, st.sampled_from(DECAY_FORMS), st.booleans(), st.data())
def test_wkv7(sequences, heads, dtype, state, decay, reverse, data):
    (rows, options), strength = sequences, data.draw(st.sampled_from([1, cases.SLOW, 2.3, 12]))
    x = cases.inputs((*rows, *heads), dtype, decay, state=state, strength=strength, **options)
    if decay != "logit":
        zeros = np.random.default_rng(0).random(x["w"].shape) < data.draw(st.sampled_from([0, 1e-3, 0.5]))
        x["w"][zeros] = cases.as_w(np.float64(-np.inf), decay)
    assert_right(train(x, decay, reverse=reverse), x, decay=decay, reverse=reverse)


@seeded
@given(sequences(), HEADS, DTYPES, STATES, st.tuples(*[st.booleans()] * 4))
def test_time_mix(sequences, heads, dtype, state, flags):
    (rows, options), (residual, wide, slow, reverse) = sequences, flags
    x = layer.mix_inputs((*rows, *heads), dtype, state=state, residual=residual, wide=wide, slow=slow, **options)
    cases.assert_within(5e-5, layer.train(x, reverse=reverse), layer.expected(x, reverse=reverse))


@seeded
@given(sequences(), DTYPES, st.integers(1, 8), st.tuples(*[st.booleans()] * 3))
def test_token_shift(sequences, dtype, mixes, flags):
    (rows, options), (wide, last, reverse) = sequences, flags
    x = layer.shift_inputs((*rows, 7), dtype, mixes=mixes, wide=wide, last=last, **options)
    cases.assert_within(2e-5, layer.train(x, reverse=reverse), layer.expected(x, reverse=reverse))


@seeded
@given(sequences(), st.sampled_from(["wkv7", "mix", "shift"]), DTYPES, st.booleans(), st.booleans())
def test_on_a_pool(sequences, call, pool, saving, transposed):
    (rows, options), entry = sequences, (2, 8, 8)
    if call == "shift":
        x, entry, transposed = layer.shift_inputs((*rows, 7), pool, **options), (7,), False
    elif call == "mix":
        x = layer.mix_inputs((*rows, 2, 8), "float32", **options)
    else:
        x = cases.inputs((*rows, 2, 8), "float32", "log", **options)
    rng = np.random.default_rng(options["seed"])
    x["pool"] = rng.standard_normal((9, 2, *entry)).astype(cases.DTYPES[pool])
    x["slots"] = rng.permutation(np.arange(-1, 5))[: len(x["dfinal"])]
    if saving:
        x["save_to"] = np.full(rows, -1)
        chosen = rng.permutation(x["save_to"].size)[:4]
        x["save_to"].flat[chosen] = np.arange(5, 9)[: len(chosen)]
    pools.check(None, x, 2e-5, transposed)


@pytest.mark.parametrize("size", [128, 256])
def test_products_that_are_split(size):
    x = cases.inputs((1, 20, 1, size), "float32", "logit")
    assert_right(train(x), x)


def test_more_sequences_than_run_at_once():
    x = cases.inputs((19, 5, 1, 64), "float32", "logit")
    assert_right(train(x), x)


def test_a_models_decays_take_only_chunks_and_stay_in_float32(monkeypatch):
    seen, original = set(), cpu_chunks.run
    monkeypatch.delattr(cpu_steps, "run")
    monkeypatch.setattr(cpu_chunks, "run", lambda S, x, form: seen.add(S.dtype.name) or original(S, x, form))
    train(cases.inputs((1, 100, 2, 8), "float32", "loglog"), "loglog")
    layer.train(layer.mix_inputs((1, 100, 2, 8), "bfloat16"))
    assert seen == {"float32"}


@pytest.mark.parametrize("d", [0, 1e-30, 1e-8, 0.03, 0.249, 0.25, 1])
def test_the_same_decay_everywhere(d):
    x = cases.inputs((1, 35, 1, 16), "float32", "factor")
    x["w"][...] = d
    assert_right(train(x, "factor"), x, decay="factor")


def test_a_decay_of_zero_forgets_everything_and_has_its_gradient():
    x = cases.inputs((1, 40, 2, 16), "float32", "factor")
    x["w"][0, 21, 0] = x["a"][0, 21, 0] = x["dy"][0, :21, 0] = 0
    results, truths = train(x, "factor"), cases.expected(x, decay="factor")
    assert not results["dv"][0, :21, 0].any()
    assert cases.error(results["dw"][0, 21, 0], truths["dw"][0, 21, 0]) < 1e-6


@pytest.mark.parametrize("scale", [1e-20, 1e32])
def test_keys_near_the_ends_of_float32(scale):
    x = cases.inputs((1, 35, 1, 16), "float32", "factor", state=None)
    x["w"][...], x["k"], x["v"] = 0.25, x["k"] * np.float32(scale), x["v"] / np.float32(scale)
    results, truths = train(x, "factor"), cases.expected(x, decay="factor")
    for name, truth in truths.items():
        assert np.abs(results[name] - truth).max() < 2e-5 * np.abs(truth).max(), name


def test_one_key_repeated_with_the_largest_rate():
    x = cases.inputs((1, 64, 1, 16), "float32", "log", strength=cases.SLOW)
    x["a"][...] = x["a"][:, :1]
    x["b"] = -1.98 * x["a"]
    assert_right(train(x, "log"), x, decay="log")


def test_a_tokens_large_part_in_its_own_output_leaves_no_noise_in_dw():
    x = cases.inputs((1, 32, 1, 256), "float32", "factor", state=None)
    x["w"][...], x["k"], x["dy"] = 0.25, x["r"], x["v"]
    assert_right(train(x, "factor"), x, decay="factor")


@pytest.mark.parametrize("length", [1, 64], ids=["steps", "chunks"])
def test_a_slow_decay_does_not_drift(length):
    zeros, pool = np.zeros((1, length, 1, 64), np.float32), np.ones((1, 1, 64, 64), np.float32)
    w = zeros - np.linspace(1e-4, 1e-3, 64, dtype=np.float32)
    for _ in range(512 // length):
        wkv7cupy.advance(zeros, w, zeros, zeros, zeros, zeros, pool, decay="log")
    assert np.abs(pool[0, 0] / np.exp(512.0 * w[0, 0, 0]) - 1).max() < 2e-5


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("name", [*TOKENS, "dy"])
def test_a_nan_reaches_only_what_it_does_in_the_reference(name, value):
    x = cases.inputs((2, 80, 2, 8), "float32", "log")
    clean = train(x, "log")
    x[name][1, 21, 0, 3] = value
    dirty, truths = train(x, "log"), cases.expected(x, decay="log")
    for result, truth in truths.items():
        finite = np.isfinite(truth)
        assert np.array_equal(np.isfinite(dirty[result]), finite), result
        assert cases.error(dirty[result][finite], truth[finite]) < 2e-5, result
        others = np.s_[1, :, 1] if result in PER_TOKEN else np.s_[1, 1]
        assert all(np.array_equal(dirty[result][at], clean[result][at]) for at in (0, others)), result


def test_a_nan_in_the_time_mix_reaches_no_earlier_token_or_other_head_or_sequence():
    x = layer.mix_inputs((1, 60, 2, 8), "float32", offsets=[0, 30, 60])
    x["k"][0, 21, 0, 3] = np.nan
    spoiled = np.zeros(x["k"].shape, bool)
    spoiled[0, 21:30, 0] = True
    assert np.array_equal(np.isnan(layer.outputs(x)["out"]), spoiled)


@pytest.mark.parametrize("strength", [1, 12], ids=["chunks", "steps"])
def test_the_backward_pass_takes_about_one_array_of_tokens_beyond_its_results(strength):
    def extra_bytes(length):
        x = cases.inputs((1, length, 1, 64), "float32", "log", strength=strength)
        tracemalloc.start()
        results = train(x, "log")
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak - sum(array.nbytes for array in results.values())

    assert extra_bytes(128 + 1024) - extra_bytes(128) < 1.25 * 1024 * 64 * 4


@pytest.mark.parametrize(
    "inputs", [layer.mix_inputs((2, 70, 2, 8), "float32"), layer.shift_inputs((2, 70, 7), "float32")]
)
def test_float64_layers_keep_float64_arithmetic(inputs):
    x = each(np.float64, inputs)
    assert max(cases.errors(layer.train(x), layer.expected(x)).values()) < 1e-13


def test_a_repeated_pytorch_call_reads_its_own_tensors_and_checks_its_own_slots():
    torch = pytest.importorskip("torch")
    for seed, slots in enumerate([[2, 0], [1, 3], [-1, 2]]):
        x = cases.inputs((2, 1, 2, 8), "float32", "logit", seed=seed)
        want = np.random.default_rng(seed).standard_normal((4, 2, 2, 8, 8), np.float32)
        pool, given = torch.tensor(want), [*map(torch.tensor, tokens(x))]
        y = wkv7cupy.advance(*given, pool[:, 1].mT, decay="logit", slots=torch.tensor(slots))
        assert np.array_equal(y, wkv7cupy.advance(*tokens(x), want[:, 1].swapaxes(2, 3), decay="logit", slots=slots))
        assert np.array_equal(pool, want)
    for slots, complaint in ([0, 4], "pool's size"), ([1, 1], "more than once"):
        with pytest.raises(ValueError, match=complaint):
            wkv7cupy.advance(*given, pool[:, 1].mT, decay="logit", slots=torch.tensor(slots))
    assert np.array_equal(pool, want)


def test_a_repeated_pytorch_call_refuses_a_meta_tensor_though_it_has_an_address():
    torch = pytest.importorskip("torch")
    x = torch.ones(1, 2, 1, 8)
    wkv7cupy.wkv7(x, x, x, x, x, x, decay="logit")
    with pytest.raises(ValueError, match="b is on the meta device"):
        wkv7cupy.wkv7(x, x, x, x, x, torch.empty(2, 2, 1, 8, device="meta")[1:], decay="logit")
