"""Bad input raises before anything is written, and the message names the argument, what it was and what is accepted."""

import types

import numpy as np
import pytest
from calls import TOKENS

import wkv7cupy

SHAPE, STATE = (1, 8, 2, 4), (1, 2, 4, 4)


def ones(shape, dtype="float32"):
    return np.ones(shape, dtype)


def every_token(shape, dtype="float32"):
    return dict.fromkeys(TOKENS, ones(shape, dtype))


def arguments(change):
    return every_token(SHAPE) | {"state": ones(STATE), "decay": "log"} | change


ON_METAL = types.SimpleNamespace(__dlpack__=None, __dlpack_device__=lambda: (8, 0))
REFUSALS = [
    ({"k": ones((1, 7, 2, 4))}, ValueError, r"k has shape \(1, 7, 2, 4\) and r \(1, 8, 2, 4\), but they must be equal"),
    (every_token((1, 8, 8)), ValueError, r"r has shape \(1, 8, 8\).*\[B, T, H, N\].*reshape\(B, T, C // N, N\)"),
    (every_token((8, 8)), ValueError, r"r has shape \(8, 8\), but must be \[B, T, H, N\]$"),
    (every_token((1, 8, 2, 257)), ValueError, "257.*from 1 to 256"),
    (every_token((1, 8, 2, 0)), ValueError, "from 1 to 256"),
    ({"v": ones(SHAPE, "float16")}, TypeError, "v has dtype float16 and r float32"),
    ({"w": ones(SHAPE, "bfloat16")}, TypeError, "w has dtype bfloat16.*only w may be float32 beside 16-bit"),
    (every_token(SHAPE, "float64") | {"w": ones(SHAPE)}, TypeError, "w has dtype float32 and r float64"),
    (every_token(SHAPE, "int32"), TypeError, "r has dtype int32.*float32, bfloat16 or float16"),
    (every_token(SHAPE, "complex64"), TypeError, "r has dtype complex64"),
    ({"r": ones(SHAPE).tolist()}, TypeError, "r is a list, but must be a NumPy, CuPy, PyTorch or JAX array"),
    ({"r": ON_METAL}, TypeError, "DLPack device type 8, but must be on the CPU or a CUDA GPU"),
    ({"v": None}, TypeError, "v is a NoneType, but must be a NumPy array"),
    ({"b": None}, TypeError, "b is a NoneType, but must be a NumPy array"),
    ({"decay": "exp"}, ValueError, "decay is 'exp', but must be one of 'factor', 'log', 'loglog', 'logit'"),
    ({"decay": ["log"]}, ValueError, r"decay is \['log'\]"),
    ({"decay": ones(SHAPE)}, ValueError, "decay is array"),
    ({"kernel": "fast"}, ValueError, "kernel is 'fast', but must be one of 'auto', 'scan', 'tile'"),
    ({"kernel": "scan"}, ValueError, "kernel is 'scan'.*CPU arrays accept only 'auto'"),
    ({"state": ones((1, 3, 4, 4))}, ValueError, r"state has shape \(1, 3, 4, 4\), but must be .*2, 4, 4"),
    ({"state": ones(STATE, "int32")}, TypeError, "state has dtype int32.*float32"),
    ({"state": 0.0}, TypeError, "state is a float, but must be a NumPy array"),
    ({"mask": ones((1, 7), bool)}, ValueError, r"mask has shape \(1, 7\), but must be \[B, T\] = \(1, 8\)"),
    ({"mask": ones((1, 8), "complex64")}, TypeError, "mask has dtype complex64, but must be bool"),
    ({"mask": np.float32([[0] * 7 + [-np.inf]])}, ValueError, "mask holds -inf.*additive"),
    ({"mask": np.full((1, 8), -10000)}, ValueError, "mask holds -10000"),
    ({"mask": np.full((1, 8), 0.5)}, ValueError, "mask holds 0.5"),
    ({"mask": np.int64([[1, 1, 1, 2, 2, 2, 0, 0]])}, ValueError, "mask holds both 1 and 2.*cu_seqlens"),
    ({"cu_seqlens": [1, 8]}, ValueError, "cu_seqlens starts at 1, but must start at 0"),
    ({"cu_seqlens": [0, 9]}, ValueError, "cu_seqlens ends at 9.*8 tokens"),
    ({"cu_seqlens": [0, 2**32 + 8]}, ValueError, "cu_seqlens ends at 4294967304"),
    ({"cu_seqlens": [0, 2**70]}, TypeError, "cu_seqlens is a list that does not hold 64-bit integers"),
    ({"cu_seqlens": np.uint8([0, 5, 3]), "state": ones((2, 2, 4, 4))}, ValueError, "falls from 5 to 3 at index 2"),
    ({"cu_seqlens": []}, ValueError, "cu_seqlens is empty"),
    ({"cu_seqlens": [0.0, 8.0]}, TypeError, "cu_seqlens has dtype float64, but must hold integers"),
    ({"cu_seqlens": [[0, 8]]}, ValueError, r"cu_seqlens has shape \(1, 2\), but must have one axis"),
    ({"cu_seqlens": [0, [8]]}, TypeError, "cu_seqlens is a list, but must be a list of integers"),
    ({"cu_seqlens": map(int, "08")}, TypeError, "cu_seqlens is a map, but must be a list of integers"),
    (every_token((2, 8, 2, 4)) | {"cu_seqlens": [0, 8]}, ValueError, "cu_seqlens.*B must be 1"),
]


def over(refusals):
    return pytest.mark.parametrize(("change", "error", "message"), refusals, ids=[row[2][:40] for row in refusals])


@over(REFUSALS)
@pytest.mark.parametrize("function", [wkv7cupy.wkv7, wkv7cupy.vjp, wkv7cupy.advance])
def test_bad_arguments(function, change, error, message):
    given = arguments(change)
    with pytest.raises(error, match=message):
        function(**given)
    assert np.all(given["state"] == change.get("state", 1))


def unequal(change):
    return arguments({"v": ones((1, 8, 2, 6)), "state": ones((1, 2, 6, 4))} | change)


@over(
    [
        (
            {"state": ones((1, 2, 4, 6))},
            ValueError,
            r"\(1, 2, 4, 6\), but must be \[sequences, H, V, K\] = \(1, 2, 6, 4\)",
        ),
        ({"state": ones((1, 2, 6, 6))}, ValueError, r"state has shape \(1, 2, 6, 6\), but must be .*\(1, 2, 6, 4\)"),
        ({"a": ones((1, 8, 2, 6))}, ValueError, r"a has shape \(1, 8, 2, 6\) and [rk] \(1, 8, 2, 4\), but"),
        ({"w": ones((1, 8, 2, 1))}, ValueError, r"w has shape \(1, 8, 2, 1\) and [rk] \(1, 8, 2, 4\), but"),
        ({"v": ones((1, 7, 2, 6))}, ValueError, r"v has shape \(1, 7, 2, 6\) and k \(1, 8, 2, 4\).*\[B, T, H, V\]"),
        ({"v": ones((1, 8, 12))}, ValueError, r"v has shape \(1, 8, 12\) and k \(1, 8, 2, 4\).*\[B, T, H, V\]"),
        ({"v": ones((1, 8, 2, 257))}, ValueError, r"v has shape \(1, 8, 2, 257\).*from 1 to 256"),
        ({"v": ones((1, 8, 2, 0))}, ValueError, r"v has shape \(1, 8, 2, 0\).*from 1 to 256"),
    ]
)
@pytest.mark.parametrize("function", [wkv7cupy.wkv7, wkv7cupy.vjp, wkv7cupy.states, wkv7cupy.reference.wkv7])
def test_unequal_sizes_are_refused_in_the_callers_shapes(function, change, error, message):
    given = {name: x for name, x in unequal(change).items() if name != "r" or function is not wkv7cupy.states}
    with pytest.raises(error, match=message):
        function(**given)


@over(
    [
        ({"dy": ones(SHAPE)}, ValueError, r"dy has shape \(1, 8, 2, 4\).*\(1, 8, 2, 6\)"),
        ({"dy": None}, TypeError, "dy is a NoneType"),
        ({"dstate": ones((1, 2, 6, 6))}, ValueError, r"dstate has shape \(1, 2, 6, 6\).*\(1, 2, 6, 4\)"),
    ]
)
def test_bad_gradients_of_unequal_sizes(change, error, message):
    *_, backward = wkv7cupy.vjp(**unequal({}))
    with pytest.raises(error, match=message):
        backward(**{"dy": ones((1, 8, 2, 6))} | change)


def test_calls_with_one_head_size_say_which_take_two():
    r, w, k, v, a, b, pool, _ = unequal({}).values()
    weights = wkv7cupy.TimeMixWeights(*ones((7, 2, 4)))
    message = r"v has shape \(1, 8, 2, 6\) and r \(1, 8, 2, 4\).*only wkv7cupy\.wkv7, vjp and states"
    with pytest.raises(ValueError, match=message):
        wkv7cupy.advance(r, w, k, v, a, b, pool, decay="log")
    with pytest.raises(ValueError, match=message):
        wkv7cupy.time_mix(r, w, k, v, a, b, weights)


@pytest.mark.parametrize("function", [wkv7cupy.wkv7, wkv7cupy.vjp, wkv7cupy.advance, wkv7cupy.reference.wkv7])
def test_decay_is_required(function):
    with pytest.raises(TypeError, match="decay"):
        function(**every_token(SHAPE), state=ones(STATE))


@pytest.mark.parametrize("function", [wkv7cupy.wkv7, wkv7cupy.vjp, wkv7cupy.reference.wkv7, wkv7cupy.reference.vjp])
@pytest.mark.parametrize("name", ["reverse", "return_state"])
def test_a_flag_is_one_truth_value(function, name):
    given = arguments({"r": np.arange(64, dtype=np.float32).reshape(SHAPE) / 64})
    for value in [False, False], "False", np.zeros(2, bool):
        with pytest.raises(TypeError, match=f"^{name} is a .*True or False"):
            function(**given, **{name: value})
    for value in 1, 0, None, np.True_, np.int8(0), np.array(True):
        np.testing.assert_equal(*(function(**given, **{name: x})[:2] for x in (value, bool(value))))


def saving(slots):
    return [[slots.get((row, t), -1) for t in range(8)] for row in range(2)]


PAIR = every_token((2, 8, 2, 4)) | {"state": ones((3, 2, 4, 4))}


@over(
    [
        ({"state": None}, TypeError, "state is None, but must be a pool"),
        ({"state": ones(STATE, "float64")}, TypeError, "state has dtype float64.*float32, float16 or bfloat16"),
        ({"state": ones(STATE[1:])}, ValueError, r"must be a pool \[slots, 2, 4, 4\]"),
        ({"state": ones((1, 4, 2, 4)).swapaxes(1, 2)}, ValueError, "each slot must be contiguous"),
        ({"state": np.broadcast_to(ones(STATE), STATE)}, ValueError, "state is read-only"),
        (PAIR | {"state": ones(STATE)}, ValueError, "state has 1 slots.*one for each of 2"),
        (
            PAIR | {"state": np.lib.stride_tricks.as_strided(ones(STATE), (2, 2, 4, 4), (0, 64, 16, 4))},
            ValueError,
            "slots are 0 elements apart, but must not overlap",
        ),
        (PAIR | {"slots": [0]}, ValueError, "slots has 1 entries.*2 sequences"),
        (PAIR | {"slots": [0, 3]}, ValueError, "slots holds 3.*pool's size, 3"),
        (PAIR | {"slots": [1, 1]}, ValueError, "slots holds 1 more than once"),
        (PAIR | {"save_to": [0, 1]}, ValueError, r"save_to has shape \(2,\), but must be \[B, T\] = \(2, 8\)"),
        (PAIR | {"save_to": np.zeros((2, 8))}, TypeError, "save_to has dtype float64, but must hold integers"),
        (PAIR | {"save_to": saving({(0, 3): 3})}, ValueError, "save_to holds 3.*pool's size, 3"),
        (PAIR | {"save_to": saving({(0, 3): 2, (1, 0): 2})}, ValueError, "save_to holds 2 more than once"),
        (PAIR | {"save_to": saving({(0, 3): 1})}, ValueError, "save_to holds 1, from which another sequence starts"),
        (PAIR | {"save_to": saving({(0, 7): 2}), "slots": [2, 2]}, ValueError, "holds 2, from which another"),
        (PAIR | {"slots": [True, False]}, TypeError, "slots has dtype bool, but must hold integers"),
    ]
)
def test_a_bad_pool_or_bad_slots(change, error, message):
    given = arguments(change)
    with pytest.raises(error, match=message):
        wkv7cupy.advance(**given)
    assert given["state"] is None or (given["state"] == 1).all()


@over(
    [
        ({"every": 0}, ValueError, "every is 0, but must be at least 1"),
        ({"every": 2.0}, TypeError, "every is 2.0, but must be an integer"),
        ({"w": ones((1, 7, 2, 4))}, ValueError, r"w has shape \(1, 7, 2, 4\) and k \(1, 8, 2, 4\)"),
    ]
)
def test_bad_arguments_to_states(change, error, message):
    given = arguments(change)
    del given["r"]
    with pytest.raises(error, match=message):
        wkv7cupy.states(**given)


@over(
    [
        ({"dy": ones((1, 8, 8))}, ValueError, r"dy has shape \(1, 8, 8\).*\(1, 8, 2, 4\)"),
        ({"dy": ones(SHAPE, "int32")}, TypeError, "dy has dtype int32"),
        ({"dy": None}, TypeError, "dy is a NoneType"),
        ({"dstate": ones(STATE[1:])}, ValueError, r"dstate has shape \(2, 4, 4\).*\(1, 2, 4, 4\)"),
    ]
)
def test_bad_gradients(change, error, message):
    *_, backward = wkv7cupy.vjp(**arguments({}))
    with pytest.raises(error, match=message):
        backward(**{"dy": ones(SHAPE)} | change)


@over(
    [
        ({"head_size": 257}, ValueError, "head_size is 257, but must be from 1 to 256"),
        ({"head_size": "64"}, TypeError, "head_size is '64', but must be an integer"),
        ({"dtype": "float64"}, ValueError, "dtype is 'float64', but must be 'float32', 'bfloat16' or 'float16'"),
    ]
)
def test_bad_arguments_to_precompile(change, error, message):
    with pytest.raises(error, match=message):
        wkv7cupy.precompile(**{"head_size": 64, "dtype": "float32"} | change)


@pytest.mark.parametrize(("library", "convert"), [("torch", "tensor"), ("jax.numpy", "asarray")])
def test_kinds_do_not_mix_and_vjp_points_to_a_frameworks_own_autodiff(library, convert):
    theirs = getattr(pytest.importorskip(library), convert)(ones(SHAPE))
    with pytest.raises(TypeError, match=r"k is a .*, but must be a NumPy array.*one kind"):
        wkv7cupy.wkv7(**arguments({"k": theirs}))
    with pytest.raises(TypeError, match=r"w is a numpy\.ndarray, but must be a (PyTorch|JAX) array"):
        wkv7cupy.wkv7(**arguments({"r": theirs}))
    with pytest.raises(TypeError, match=r"torch\.autograd|jax\.grad"):
        wkv7cupy.vjp(*[theirs] * 6, decay="log")
