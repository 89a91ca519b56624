"""The public calls on NumPy arrays, and on host arrays through DLPack."""

import numpy as np
import pytest
from calls import TOKENS, Foreign, assert_right, each, tokens, train
from host import cases

import wkv7cupy
from wkv7cupy import reference

SHAPE = (3, 9, 2, 5)


def inputs(shape=SHAPE, dtype="float32", **options):
    return cases.inputs(shape, dtype, "logit", **options)


@pytest.mark.parametrize(
    ("dtype", "w_dtype"), [("float32", None), ("bfloat16", None), ("float16", None), ("bfloat16", "float32")]
)
@pytest.mark.parametrize("state", ["own", "shared", None])
def test_results_have_their_inputs_dtypes_and_the_inputs_stay(dtype, w_dtype, state):
    x = inputs((1, 9, 2, 5), dtype, w_dtype=w_dtype, state=state, masked=True, offsets=[0, 0, 3, 8])
    before = each(np.copy, x)
    results = train(x, reverse=True)
    assert_right(results, x, reverse=True)
    wanted = {"y": dtype, "final": "float32"} | {f"d{name}": x[name].dtype for name in [*TOKENS, "state"] if name in x}
    assert each(lambda array: array.dtype, results) == wanted
    cases.assert_same_bits(x, before)


def test_float64_stays_float64():
    x = each(np.float64, inputs())
    results = train(x)
    assert {array.dtype.name for array in results.values()} == {"float64"}
    cases.assert_same_bits(results, cases.expected(x, decay="logit"))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_a_shared_state_of_any_float_dtype_gets_the_summed_gradient(dtype):
    x = inputs()
    x["state"] = x["state"][0].astype(dtype)
    results = train(x)
    assert (results["final"].dtype, results["dstate"].dtype, results["dstate"].shape) == ("float32", dtype, (2, 5, 5))
    assert_right(results, x)


@pytest.mark.parametrize("shape", [(0, 4, 2, 5), (3, 0, 2, 5), (3, 4, 0, 5), (1, 2, 1, 1), (1, 2, 1, 256)], ids=str)
@pytest.mark.parametrize("state", ["own", "shared"])
def test_the_ends_of_each_axis(shape, state):
    x = inputs(shape, state=state)
    assert_right(train(x), x)


@pytest.mark.parametrize(
    "form",
    [
        np.asfortranarray,
        lambda x: np.repeat(x[::-1], 2, axis=0)[::-2],
        lambda x: np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
        lambda x: x.astype(x.dtype.newbyteorder()),
        Foreign,
    ],
    ids=["transposed", "backwards", "misaligned and read-only", "byte-swapped", "dlpack"],
)
def test_the_same_values_in_another_form_give_the_same_bits(form):
    x = inputs((1, 9, 2, 5), masked=True, offsets=[0, 4, 9])
    results = train(each(form, x))
    assert {type(array) for array in results.values()} == {np.ndarray}
    cases.assert_same_bits(results, train(x))


def test_bfloat16_comes_through_dlpack_though_numpy_refuses_it():
    jnp = pytest.importorskip("jax.numpy")
    import jax

    x = inputs(dtype="bfloat16")
    with jax.default_device(jax.devices("cpu")[0]):
        cases.assert_same_bits(train(each(lambda array: Foreign(jnp.asarray(array)), x)), train(x))


@pytest.mark.filterwarnings("error:__array__")
def test_offsets_may_be_another_librarys_host_array():
    x = inputs((1, 9, 2, 5), offsets=[0, 4, 9])
    cases.assert_same_bits(train(x, cu_seqlens=pytest.importorskip("torch").tensor([0, 4, 9])), train(x))


def test_results_hand_on_through_dlpack_with_no_copy():
    y, state = wkv7cupy.wkv7(*map(Foreign, tokens(inputs())), decay="logit")
    assert all(np.shares_memory(np.from_dlpack(Foreign(result)), result) for result in (y, state))


@pytest.mark.parametrize("dtype", ["uint8", "int64", "float32"])
def test_a_mask_of_zeros_and_ones(dtype):
    x = inputs(masked=True)
    cases.assert_same_bits(train(x | {"mask": x["mask"].astype(dtype)}), train(x))


def test_without_the_state():
    x = inputs(state=None)
    y, _ = wkv7cupy.wkv7(*tokens(x), decay="logit")
    alone, state = wkv7cupy.wkv7(*tokens(x), decay="logit", return_state=False)
    *_, final, backward = wkv7cupy.vjp(*tokens(x), decay="logit", return_state=False)
    assert (state, final, backward(y).state) == (None, None, None)
    np.testing.assert_array_equal(alone, y)


def test_backward_can_be_called_again():
    x = inputs()
    *_, backward = wkv7cupy.vjp(*tokens(x), x["state"], decay="logit")
    first = backward(x["dy"], x["dfinal"])._asdict()
    backward(-x["dy"])
    assert list(first) == [*TOKENS, "state"]
    cases.assert_same_bits(backward(x["dy"], dstate=x["dfinal"])._asdict(), first)


@pytest.mark.parametrize("wrap", [np.asarray, Foreign])
def test_advance_updates_the_named_slots_of_one_layer(wrap):
    x = inputs((1, 9, 2, 5), masked=True, offsets=[0, 2, 5, 8])
    truths = cases.expected(x, decay="logit")
    truths["y"][:, 2:5] = 0
    pool = np.ones((4, 2, 2, 5, 5), np.float32)
    pool[[3, 0], 1] = x["state"][[0, 2]]
    options = {"decay": "logit", "slots": [3, -1, 0], "cu_seqlens": x["offsets"], "mask": x["mask"]}
    y = wkv7cupy.advance(*map(wrap, tokens(x)), wrap(pool[:, 1]), **options)
    cases.assert_within(2e-5, {"y": y, "final": pool[[3, 0], 1]}, truths | {"final": truths["final"][[0, 2]]})
    pool[[3, 0], 1] = 1
    assert (pool == 1).all()


def test_advance_by_single_tokens_on_the_first_slots_equals_one_call():
    x = inputs()
    pool = np.concatenate([x["state"], x["state"]])
    y = [wkv7cupy.advance(*(token[:, [t]] for token in tokens(x)), pool, decay="logit") for t in range(SHAPE[1])]
    assert_right({"y": np.concatenate(y, axis=1), "final": pool[:3]}, x)
    np.testing.assert_array_equal(pool[3:], x["state"])


@pytest.mark.parametrize("every", [1, 4, np.int64(9), 10])
@pytest.mark.parametrize("state", ["own", "shared", None])
def test_states_are_the_final_states_of_prefixes(every, state):
    x = inputs(masked=True, state=state)
    history = wkv7cupy.states(*tokens(x)[1:], x.get("state"), decay="logit", every=every, mask=x["mask"])
    assert (history.shape, history.dtype) == ((3, 9 // every, 2, 5, 5), np.float32)
    for n in range(9 // every):
        mask = x["mask"] & (np.arange(9) < (n + 1) * every)
        assert (
            cases.error(history[:, n], reference.wkv7(*tokens(x), x.get("state"), decay="logit", mask=mask)[1]) < 1e-7
        )


def test_a_dlpack_pool_and_bool_mask_need_nothing_of_numpys_own_dlpack(monkeypatch):
    """Its older versions refuse bool, and view everything as read-only."""
    torch = pytest.importorskip("torch")
    monkeypatch.delattr(np, "from_dlpack")
    x = inputs(masked=True)
    given = each(torch.tensor, x)
    y = wkv7cupy.advance(*tokens(x), Foreign(given["state"]), mask=Foreign(given["mask"]), decay="logit")
    assert_right({"y": y, "final": given["state"].numpy()}, x)
