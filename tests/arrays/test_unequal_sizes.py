"""Keys and values of different sizes, from each kind of array, against the reference, which pads nothing."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch_cases
from calls import TOKENS, Foreign, assert_right, each, fetch, tokens, train
from host import cases
from torch_cases import BOUNDS, assert_close, differentiate, expected, on_each_device

import wkv7cupy
from wkv7cupy import _arrays
from wkv7cupy._operators.wkv7.problem import DECAY_FORMS

SMALL = pytest.mark.parametrize(("K", "V"), [(3, 5), (5, 3)])
UP_TO_64 = pytest.mark.parametrize(("K", "V"), [(24, 64), (64, 24)])  # which other tests have compiled for


def inputs(K, V, shape=(2, 9, 2), dtype="float32", decay="logit", **options):
    x = cases.inputs((*shape, max(K, V)), dtype, decay, **options)
    cuts = dict.fromkeys(TOKENS, np.s_[..., :K]) | dict.fromkeys(["v", "dy"], np.s_[..., :V])
    cuts |= dict.fromkeys(["state", "dfinal"], np.s_[..., :V, :K])
    return {name: array[cuts.get(name, ...)].copy() for name, array in x.items()}


def tensors(K, V, device="cpu", dtype=torch.float32, shape=(2, 9, 2)):
    r, w, k, v, a, b, state = torch_cases.make_inputs(device, dtype, (*shape, max(K, V)))
    return [r[..., :K], w[..., :K], k[..., :K], v[..., :V], a[..., :K], b[..., :K], state[..., :V, :K]]


def assert_history_is_right(history, x):
    for entry in range(2):
        _, want = wkv7cupy.reference.wkv7(*(t[:, : 4 * entry + 4] for t in tokens(x)), x["state"], decay="logit")
        assert cases.error(history[:, entry], want) < 2e-5
    assert history.shape[1] == 2


@SMALL
@pytest.mark.parametrize("decay", DECAY_FORMS)
@pytest.mark.parametrize("wrap", [lambda x: x, Foreign], ids=["numpy", "dlpack"])
def test_on_the_host(wrap, decay, K, V):
    x = inputs(K, V, (1, 9, 2), decay=decay, masked=True, offsets=[0, 4, 4, 8])
    results = train(each(wrap, x), decay, reverse=True)
    assert_right(results, x, decay=decay, reverse=True)
    assert all(result.flags.c_contiguous and result.dtype == np.float32 for result in results.values())


@pytest.mark.parametrize(("K", "V"), [(1, 256), (256, 1)])
def test_the_extreme_sizes_with_a_shared_state_or_none(K, V):
    shared = inputs(K, V, (2, 3, 1), state="shared")
    for x in shared, shared | {"state": shared["state"][0]}, inputs(K, V, (2, 3, 1), state=None):
        assert_right(train(x), x)
    assert wkv7cupy.wkv7(*tokens(x), decay="logit", return_state=False)[1] is None


@SMALL
@pytest.mark.parametrize("convert", [np.asarray, Foreign, torch.from_numpy, jnp.asarray])
def test_states(convert, K, V):
    x = inputs(K, V)
    history = wkv7cupy.states(*map(convert, (*tokens(x)[1:], x["state"])), decay="logit", every=4)
    assert_history_is_right(np.asarray(history), x)


@UP_TO_64
@pytest.mark.parametrize(("dtype", "kernel", "wrap"), [("float32", "scan", lambda x: x), ("bfloat16", "tile", Foreign)])
def test_on_the_kernels(cupy, dtype, kernel, wrap, K, V):
    if kernel not in wkv7cupy.info().kernels:
        pytest.skip(f"this GPU has no {kernel} kernels")
    x = inputs(K, V, (2, 20, 2), dtype, "factor", w_dtype="float32", masked=True, state="shared")
    given = each(cupy.asarray, x) | {"k": cupy.asarray(x["k"].T.copy()).transpose()}
    results = train(each(wrap, given), "factor", kernel=kernel)
    assert all(result.flags.c_contiguous for result in results.values())
    assert_right(fetch(results), x, kernel, "factor")


@UP_TO_64
def test_states_on_the_kernels(cupy, K, V):
    x = inputs(K, V)
    history = wkv7cupy.states(*map(cupy.asarray, (*tokens(x)[1:], x["state"])), decay="logit", every=4)
    assert_history_is_right(history.get(), x)


@UP_TO_64
@pytest.mark.parametrize("shape", [(2, 0, 2), (0, 3, 2), (2, 3, 0)], ids=str)
def test_empty_arrays(cupy, shape, K, V):
    x = inputs(K, V, shape)
    for convert in np.asarray, cupy.asarray:
        assert_right(fetch(train(each(convert, x))), x)


@pytest.mark.parametrize("kind", ["numpy", "cupy", "torch", "jax"])
def test_padding_adds_no_decay_that_the_head_has_not(fake, monkeypatch, kind):
    """A `w` of 0 would be a strong decay as a factor, which is slow on the tile kernels."""
    convert = {"numpy": np.asarray, "cupy": fake.asarray, "torch": torch.from_numpy, "jax": jnp.asarray}[kind]
    x, seen, call = inputs(24, 64, decay="factor"), [], _arrays.call
    monkeypatch.setattr(_arrays, "call", lambda op, arrays, *rest: seen.append(arrays[1]) or call(op, arrays, *rest))
    wkv7cupy.wkv7(*map(convert, tokens(x)), decay="factor")
    w = seen[0].get() if kind == "cupy" else np.asarray(seen[0])
    assert w.shape[3] == 64 and np.array_equal(w.min(3), x["w"].min(3))


@UP_TO_64
@on_each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_pytorch(device, dtype, K, V):
    given = tensors(K, V, device, dtype)
    results = differentiate(partial(wkv7cupy.wkv7, decay="loglog"), given)
    assert_close(results, expected(given, decay="loglog"), BOUNDS[dtype])
    assert results[0].is_contiguous() and results[1].is_contiguous()


@SMALL
@on_each_device
def test_pytorch_compiles_to_one_graph(device, K, V):
    torch.compiler.reset()
    call = torch.compile(lambda *x: wkv7cupy.wkv7(*x, decay="log"), fullgraph=True, backend="aot_eager")
    for length in 9, 4:  # the second makes T symbolic
        given = tensors(K, V, device, shape=(2, length, 2))
        assert_close(differentiate(call, given), expected(given, decay="log"), BOUNDS[torch.float32])


@SMALL
def test_pytorch_under_autocast(K, V):
    *given, state = tensors(K, V)
    with torch.autocast("cpu", torch.bfloat16):
        y, final = wkv7cupy.wkv7(*given, state.half(), decay="log")
    assert (y.dtype, final.dtype) == (torch.bfloat16, torch.float32)
    assert_close([y, final], expected([*given, state], decay="log")[:2], BOUNDS[torch.bfloat16])


@SMALL
def test_jax_under_jit_and_grad(K, V):
    x = inputs(K, V, (1, 9, 2), offsets=[0, 4, 9])

    def loss(*arrays):
        y, final = wkv7cupy.wkv7(*arrays, decay="logit", cu_seqlens=[0, 4, 9])
        return jnp.vdot(y, x["dy"], precision="highest") + jnp.vdot(final, x["dfinal"], precision="highest"), (y, final)

    gradients, (y, final) = jax.jit(jax.grad(loss, range(7), has_aux=True))(*tokens(x), x["state"])
    results = {"y": y, "final": final} | {f"d{name}": array for name, array in zip((*TOKENS, "state"), gradients)}
    assert_right(each(np.asarray, results), x)
