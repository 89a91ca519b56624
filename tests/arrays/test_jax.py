"""JAX arrays and transformations: on the CPU, on the GPU if JAX has one, and on the fake GPU."""

import functools
import re

import numpy as np
import pytest
from calls import TOKENS, assert_right, each, tokens
from host import cases

import wkv7cupy

jax = pytest.importorskip("jax")
jnp, P = jax.numpy, jax.sharding.PartitionSpec

SHAPE = (2, 70, 1, 64)  # past one checkpoint, with a short last interval
DTYPES = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])


@pytest.fixture(params=["cpu", "fake", pytest.param("gpu", marks=pytest.mark.gpu)])
def place(request, monkeypatch):
    if request.param == "gpu" and jax.default_backend() != "gpu":
        pytest.skip("needs JAX's CUDA plugin")
    if request.param == "fake":
        pretend_to_be_a_gpu(request.getfixturevalue("fake"), monkeypatch)
    with jax.default_device(jax.devices("gpu" if request.param == "gpu" else "cpu")[0]):
        yield request.param
    if request.param == "fake":
        jax.clear_caches()


def pretend_to_be_a_gpu(fake, monkeypatch):
    """The kernels then run on the host emulator, on the buffers of XLA's CPU backend."""
    from wkv7cupy._arrays import dlpack
    from wkv7cupy._arrays import jax as front_end
    from wkv7cupy._arrays.jax import callback

    def run(*arguments, original=callback._run):
        original(*arguments[:-3], type("Context", (), {"stream": 0}), *arguments[-2:])

    monkeypatch.setattr(front_end, "_platform", lambda x: "gpu")
    monkeypatch.setattr(callback, "_gpus", lambda: range(4))
    monkeypatch.setattr(callback, "_run", run)
    monkeypatch.setattr(dlpack, "is_on_gpu", lambda x: True)
    jax.clear_caches()


def inputs(shape=SHAPE, dtype="float32", **options):
    return cases.inputs(shape, dtype, "logit", **options)


def forward(x, **options):
    options = {"mask": x.get("mask"), "cu_seqlens": x.get("offsets")} | options
    return wkv7cupy.wkv7(*tokens(x), x.get("state"), decay="logit", **options)


def train(x, function=forward):
    differentiated = {name: x[name] for name in [*TOKENS, "state"] if name in x}
    (y, final), backward = jax.vjp(lambda given: function(x | given), differentiated)
    (gradients,) = backward((x["dy"], x.get("dfinal", jnp.zeros_like(final))))
    return {"y": y, "final": final} | {f"d{name}": gradient for name, gradient in gradients.items()}


def check(place, results, x, **options):
    tiled = place != "cpu" and x["r"].dtype != np.float32
    assert_right(each(np.asarray, results), x, "tile" if tiled else "scan", **options)


@DTYPES
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_results_and_gradients(place, dtype, transform):
    x = inputs(dtype=dtype, w_dtype="float32")
    given = each(jnp.asarray, x)
    results = transform(train)(given)
    check(place, results, x)
    assert all(isinstance(array, jax.Array) and array.devices() == given["r"].devices() for array in results.values())
    assert [results[name].dtype for name in ("y", "final", "dr", "dw")] == [dtype, "float32", dtype, "float32"]


@DTYPES
@pytest.mark.parametrize("offsets", ["traced", "list"])
def test_packed_masked_and_reversed_from_a_shared_state(place, dtype, offsets):
    x = inputs((1, 90, 1, 64), dtype, masked=True, offsets=np.int32([0, 0, 70, 85]), state="shared")
    options = {"cu_seqlens": x["offsets"].tolist()} if offsets == "list" else {}
    step = jax.jit(lambda given: train(given, functools.partial(forward, reverse=True, **options)))
    check(place, step(each(jnp.asarray, x)), x, reverse=True)


def test_grad_of_y_alone(place):
    x = inputs(state=None)

    def loss(given):
        y, state = forward(given, return_state=False)
        assert state is None
        return (y * x["dy"]).sum()

    gradients = jax.grad(loss)({name: jnp.asarray(x[name]) for name in TOKENS})
    check(place, {f"d{name}": gradient for name, gradient in gradients.items()}, x)


@pytest.mark.parametrize("shape", [(0, 3, 1, 64), (2, 0, 1, 64)], ids=str)
def test_empty_inputs(place, shape):
    x = inputs(shape)
    check(place, jax.jit(train)(each(jnp.asarray, x)), x)


@pytest.mark.parametrize(
    ("dtype", "mapped", "options"),
    [
        ("float32", None, {"masked": True}),
        ("bfloat16", None, {"state": "shared"}),
        ("bfloat16", ["v", "dy"], {"state": "shared"}),
        ("float32", ["state"], {}),
        ("bfloat16", ["dy", "dfinal"], {}),
        ("float32", ["offsets"], {"offsets": [0, 30, 70]}),
    ],
    ids=["all", "a shared state each", "one shared state", "the state", "the cotangents", "the offsets"],
)
def test_vmap_over(place, dtype, mapped, options):
    shape = (1 if "offsets" in options else 2, *SHAPE[1:])
    first, second = (inputs(shape, dtype, seed=seed, **options) for seed in (0, 1))
    if "offsets" in options:
        second["offsets"] = np.array([0, 65, 70])
    stacked = {name: jnp.stack([first[name], second[name]]) for name in mapped or first}
    results = jax.vmap(lambda element: train(each(jnp.asarray, first) | element))(stacked)
    for n, x in enumerate([first, first | {name: second[name] for name in stacked}]):
        check(place, each(lambda array, n=n: array[n], results), x)


@pytest.mark.parametrize(("dtype", "length"), [("float32", 128), ("bfloat16", 200), ("bfloat16", 128)])
def test_mapped_gradients_through_a_cond_that_only_some_elements_take(place, dtype, length):
    """JAX runs both branches, and keeps of what each saved only the rows of the elements that took it."""
    elements = [inputs((1, length, 1, 64), dtype, seed=seed) for seed in range(3)]

    def gradients(taken, x):
        return train(x, lambda given: jax.lax.cond(taken, forward, lambda given: (given["v"], given["state"]), given))

    stacked = jax.tree.map(lambda *arrays: jnp.stack(arrays), *elements)
    results = jax.jit(jax.vmap(gradients))(jnp.array([True, False, True]), stacked)
    for n in (0, 2):
        check(place, each(lambda array, n=n: array[n], results), elements[n])


@DTYPES
def test_the_gradient_of_a_nested_vmap(place, dtype):
    x = inputs((4, 70, 1, 64), dtype)

    def nested(given):
        arrays = {name: given[name].reshape(2, 2, 1, *given[name].shape[1:]) for name in [*TOKENS, "state"]}
        return tuple(jax.lax.collapse(result, 0, 3) for result in jax.vmap(jax.vmap(forward))(arrays))

    check(place, jax.jit(lambda given: train(given, nested))(each(jnp.asarray, x)), x)


@pytest.mark.parametrize("remember", [lambda f: f, jax.checkpoint], ids=["saved", "checkpoint"])
def test_a_scan_over_pieces_equals_one_call(place, remember):
    x = inputs((2, 75, 1, 64))

    def in_pieces(given):
        pieces = {name: given[name].reshape(2, 3, 25, 1, 64).swapaxes(0, 1) for name in TOKENS}
        step = remember(lambda state, piece: forward(piece | {"state": state})[::-1])
        final, y = jax.lax.scan(step, given["state"], pieces)
        return y.swapaxes(0, 1).reshape(x["r"].shape), final

    check(place, jax.jit(lambda given: train(given, in_pieces))(each(jnp.asarray, x)), x)


def test_shard_map_with_a_replicated_state(place):
    devices = jax.devices("gpu")[:1] if place == "gpu" else jax.devices("cpu")[: 2 if place == "cpu" else 1]
    specs = dict.fromkeys(TOKENS, P("batch")) | {"state": P()}
    mesh = jax.sharding.Mesh(devices, ["batch"])
    sharded = jax.shard_map(forward, mesh=mesh, in_specs=(specs,), out_specs=P("batch"))
    x = inputs(state="shared")
    check(place, jax.jit(lambda given: train(given, lambda y: sharded({name: y[name] for name in specs})))(x), x)


def test_states_have_no_gradient(place):
    x = inputs((2, 10, 1, 64), masked=True)

    def history(*arrays):
        return wkv7cupy.states(*arrays, decay="logit", every=5, mask=jnp.asarray(x["mask"]))

    result, backward = jax.vjp(jax.jit(history), *(jnp.asarray(x[name]) for name in [*"wkvab", "state"]))
    check(place, {"final": result[:, 1]}, x)
    assert not any(gradient.any() for gradient in backward(result))


def test_repeated_eager_calls_compile_once(place, caplog):
    given = each(jnp.asarray, inputs((1, 3, 1, 64)))
    forward(given)
    with jax.log_compiles():
        forward(given)[0].block_until_ready()
    assert caplog.records == []


@pytest.mark.gpu
@pytest.mark.parametrize("place", ["gpu"], indirect=True)
def test_a_compiled_step_has_no_copy_and_is_right_behind_a_slow_producer_each_time(place):
    def slowly(given):
        one = jax.lax.fori_loop(0, 20, lambda _, m: m @ m / 2048, jnp.full((2048, 2048), given["one"]))[0, 0]
        return train(given | {name: given[name] * one for name in TOKENS})

    step = jax.jit(slowly)
    for seed in range(3):
        x = inputs(seed=seed)
        given = each(jnp.asarray, x | {"one": np.float32(1)})
        check(place, step(given), x)
    compiled = jax.jit(train).lower(each(jnp.asarray, x)).compile().as_text()
    assert re.findall(r'custom_call_target="(\w+)"', compiled) == ["xla_buffer_python_gpu_callback"] * 2
    assert not re.search(r" (copy|copy-start|transpose)\(", compiled)


def test_refusals(place):
    given = each(jnp.asarray, inputs((1, 8, 1, 64)))
    with pytest.raises(TypeError, match="immutable"):
        wkv7cupy.advance(*tokens(given), given["state"], decay="logit")
    with pytest.raises(ValueError, match="cu_seqlens ends at 9"):
        jax.jit(functools.partial(forward, cu_seqlens=[0, 9]))(given)
    with pytest.raises(ValueError, match=r"k has shape \(1, 7, 1, 64\)"):
        jax.jit(forward)(given | {"k": given["k"][:, 1:]})
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(forward, (given,), (given,))
    with pytest.raises(ValueError, match="no second derivative"):
        jax.grad(lambda given: train(given)["dr"].sum())(given)


@pytest.mark.parametrize("place", ["cpu"], indirect=True)
def test_a_layer_trains_under_shard_map_over_batch_and_heads_as_on_one_device(place):
    batch, length, channels, heads, size = 4, 6, 8, 4, 3
    rng = np.random.default_rng(0)
    shapes = {"in": (5, channels, heads, size), "state": (heads, size, size), "out": (heads, size, channels)}
    weights = {name: rng.standard_normal(shape, np.float32) / 2 for name, shape in shapes.items()}
    x = rng.standard_normal((batch, length, channels), np.float32)

    def layer(weights, x):
        r, w, k, v, gate = jnp.einsum("btc,pchn->pbthn", x, weights["in"])
        key, gate = k / jnp.linalg.norm(k, axis=-1, keepdims=True), jax.nn.sigmoid(gate)
        y, _ = wkv7cupy.wkv7(r, w, k * gate, v, -key, key * gate, weights["state"], decay="logit")
        return jnp.einsum("bthn,hnc->btc", y, weights["out"])

    sharded = jax.shard_map(
        lambda weights, x: jax.lax.psum(layer(weights, x), "heads"),
        mesh=jax.sharding.Mesh(np.reshape(jax.devices("cpu")[:4], (2, 2)), ["batch", "heads"]),
        in_specs=({"in": P(None, None, "heads"), "state": P("heads"), "out": P("heads")}, P("batch")),
        out_specs=P("batch"),
    )

    def trained(function):
        step, current = jax.jit(jax.value_and_grad(lambda weights: jnp.mean(function(weights, x) ** 2))), weights
        losses = []
        for _ in range(3):
            loss, gradients = step(current)
            current = {name: current[name] - 1e-3 * gradients[name] for name in current}
            losses.append(loss)
        assert losses[2] < losses[0]
        return each(np.asarray, gradients | {"losses": jnp.stack(losses)})

    cases.assert_within(2e-5, trained(sharded), trained(layer))
