"""JAX divides a call among four devices by itself: CPUs, fake GPUs, where the kernels keep arrays, and real ones."""

import re

import any_operator
import numpy as np
import pytest
from any_operator import OPERATORS, WEIGHTS, axis_of, differentiable, inputs, outputs
from calls import each
from test_jax import place  # noqa: F401 (a fixture)

import wkv7cupy
from wkv7cupy._core import execute
from wkv7cupy._operators import wkv7

jax = pytest.importorskip("jax")
jnp, P, AxisType = jax.numpy, jax.sharding.PartitionSpec, jax.sharding.AxisType
set_mesh = getattr(jax, "set_mesh", None) or jax.sharding.use_mesh

pytestmark = pytest.mark.usefixtures("place")
on_the_cpu = pytest.mark.parametrize("place", ["cpu"], indirect=True)
on_kernels = pytest.mark.parametrize("place", ["fake", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
each_operator = pytest.mark.parametrize("operator", OPERATORS)
each_axis_type = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
SMALL = (4, 8, 4, 4)


def mesh_of(letters, kind=AxisType.Auto):
    """Each of its axes is named for the one that it divides."""
    devices = jax.devices(jax.default_device.value.platform)[:4]
    if len(devices) < 4:
        pytest.skip("needs four GPUs")
    shape = (4,) if len(letters) == 1 else (2, 2)
    kinds = kind if isinstance(kind, tuple) else (kind,) * len(shape)
    return jax.sharding.Mesh(np.reshape(devices, shape), tuple(letters), axis_types=kinds)


def shardings(x, mesh, leading=()):
    def spec(name):
        letters = {axis_of(letter, name, x): letter for letter in mesh.axis_names if letter not in leading}
        return P(*leading, *map(letters.get, range(x[name].ndim)))

    return {name: jax.sharding.NamedSharding(mesh, spec(name)) for name in x}


def train(x, function=outputs):
    def loss(given):
        results = function(x | given)
        return sum(jnp.sum(results[name] * jnp.nan_to_num(x[f"d{name}"])) for name in results), results

    gradients, results = jax.grad(loss, has_aux=True)(differentiable(x))
    return results | {f"d{name}": gradient for name, gradient in gradients.items()}


def run(function, given):
    """Return the results, and the kinds of collective in the compiled program."""
    compiled = jax.jit(function).lower(given).compile()
    found = re.findall(r" (all-gather|all-to-all|all-reduce|collective-permute|reduce-scatter)", compiled.as_text())
    return jax.block_until_ready(compiled(given)), set(found)


def check(results, x):
    any_operator.check(each(np.asarray, results), x)


@pytest.fixture
def problems(monkeypatch):
    """Of the passes that run on the CPU."""
    seen, original = [], execute.run_on_cpu
    monkeypatch.setattr(execute, "run_on_cpu", lambda *given: seen.append(given[1]) or original(*given))
    return seen


@on_the_cpu
@each_operator
@pytest.mark.parametrize(
    ("letters", "kind", "options", "summed"),
    [
        ("B", AxisType.Auto, {"masked": True}, ("mix", "shift")),
        ("B", AxisType.Explicit, {"state": "shared"}, OPERATORS),
        ("H", AxisType.Auto, {"offsets": np.int32([0, 0, 3, 5, 7]), "masked": True}, ()),
        ("H", AxisType.Explicit, {"state": "bare"}, ()),
        ("HB", AxisType.Auto, {"state": "bare", "masked": True}, OPERATORS),
        ("BH", (AxisType.Explicit, AxisType.Auto), {"masked": True}, ("mix", "shift")),
    ],
    ids=["batch", "batch, explicit", "heads, packed", "heads, explicit", "both", "both, one explicit"],
)
def test_each_device_runs_its_part_and_only_sums_cross(operator, letters, kind, options, summed, problems):
    x, mesh = inputs(operator, (1 if "offsets" in options else 4, *SMALL[1:]), **options), mesh_of(letters, kind)
    given = jax.device_put(x, shardings(x, mesh))
    with set_mesh(mesh):
        results, collectives = run(train, given)
    check(results, x)
    assert collectives == ({"all-reduce"} if operator in summed else set())
    channels = [p.batch * (p.width if operator == "shift" else p.heads * p.size) for p in problems]
    assert channels == [(1 if "offsets" in options else 4) * 4] * 8  # a quarter, on four devices, in two passes
    for name in differentiable(x):
        assert results[f"d{name}"].sharding.is_equivalent_to(given[name].sharding, x[name].ndim)


@on_the_cpu
@each_axis_type
@pytest.mark.parametrize(("operator", "letters"), [("wkv7", "T"), ("mix", "NB"), ("shift", "HT")])
def test_axes_that_cannot_be_divided_are_gathered(operator, letters, kind):
    x, mesh = inputs(operator, SMALL, masked=True), mesh_of(letters, kind)
    with set_mesh(mesh):
        results, collectives = run(train, jax.device_put(x, shardings(x, mesh)))
    check(results, x)
    assert "all-gather" in collectives


@on_the_cpu
def test_a_batch_that_xla_would_pad_is_not_divided():
    x, sharding = inputs("mix", (6, *SMALL[1:])), jax.sharding.NamedSharding(mesh_of("B"), P("B"))

    def uneven(given):
        tokens = [name for name in given if axis_of("T", name, x)]
        return outputs(given | {name: jax.lax.with_sharding_constraint(given[name], sharding) for name in tokens})

    check(run(lambda given: train(given, uneven), x)[0], x)


@on_the_cpu
def test_channels_that_are_divided_more_finely_than_the_heads():
    x, sharding = inputs("wkv7", (2, 8, 2, 4)), jax.sharding.NamedSharding(mesh_of("C"), P(None, None, "C"))
    flat = jax.device_put({name: x[name].reshape(2, 8, 8) for name in "rwkvab"}, sharding)
    check(
        run(lambda flat: train(each(jnp.asarray, x) | each(lambda array: array.reshape(2, 8, 2, 4), flat)), flat)[0], x
    )


@on_the_cpu
@pytest.mark.parametrize("how", ["eager", "eager, explicit", "in_shardings", "scan and checkpoint"])
def test_other_ways_to_call(how, problems):
    x, mesh = inputs("mix", SMALL), mesh_of("B", AxisType.Explicit if "explicit" in how else AxisType.Auto)
    given = jax.device_put(x, shardings(x, mesh))

    def scanned(given):
        _, results = jax.lax.scan(jax.checkpoint(lambda given, _: (given, outputs(given))), given, length=2)
        return each(lambda array: array[1], results)

    if how == "in_shardings":
        check(jax.jit(train, in_shardings=(shardings(x, mesh),))(x), x)
    elif how == "eager, explicit":
        check(jax.jit(train)(given) | outputs(given), x)  # with no mesh in the context
    else:
        check(train(given) if how == "eager" else jax.jit(lambda given: train(given, scanned))(given), x)
    assert {problem.batch for problem in problems} == {1}


@on_the_cpu
@each_axis_type
@pytest.mark.skipif(jax.__version_info__ < (0, 7), reason="XLA aborts on a callback there")
def test_shard_map_over_some_axes_gathers_the_others(kind):
    x, mesh = inputs("mix", SMALL), mesh_of("BH", kind)
    specs = {name: P("B") if axis_of("B", name, x) == 0 else P() for name in x}
    sharded = jax.shard_map(outputs, mesh=mesh, in_specs=(specs,), out_specs=P("B"), axis_names={"B"})
    with set_mesh(mesh):
        check(run(lambda given: train(given, sharded), jax.device_put(x, shardings(x, mesh)))[0], x)


@on_the_cpu
def test_states_are_divided_too():
    x, mesh = inputs("wkv7", SMALL, state="bare"), mesh_of("BH")

    def history(given):
        return wkv7cupy.states(*(given[name] for name in [*"wkvab", "state"]), decay="logit", every=4)

    result, collectives = run(history, jax.device_put(x, shardings(x, mesh)))
    np.testing.assert_allclose(result, history(x), rtol=1e-6)
    assert not collectives


@on_the_cpu
@each_axis_type
@pytest.mark.parametrize(("operator", "masked"), [("wkv7", True), ("mix", False), ("shift", True)])
def test_a_mapped_axis_is_divided_beside_the_batch(operator, masked, kind):
    elements, mesh = [inputs(operator, SMALL, masked=masked, seed=seed) for seed in range(4)], mesh_of("VB", kind)
    shared = {name: array for name, array in elements[0].items() if name in WEIGHTS}
    stacked = {name: np.stack([x[name] for x in elements]) for name in elements[0] if name not in shared}
    stacked = jax.device_put(stacked, {name: shardings(elements[0], mesh, ("V",))[name] for name in stacked})
    with set_mesh(mesh):
        results, collectives = run(jax.vmap(lambda x: train(x | each(jnp.asarray, shared))), stacked)
    assert collectives <= {"all-reduce"}
    for n, x in enumerate(elements):
        check(each(lambda array, n=n: np.asarray(array)[n], results), x | shared)


@on_kernels
@pytest.mark.parametrize(
    ("operator", "dtype", "length"), [("wkv7", "float32", 100), ("wkv7", "bfloat16", 128), ("mix", "bfloat16", 100)]
)
def test_what_is_kept_serves_a_backward_pass_that_is_divided_otherwise(operator, dtype, length):
    """With 100 tokens, the third row's checkpoint is the whole batch's fourth, and the first of its own part."""
    x = inputs(operator, (4, length, 2, 64), dtype)
    given = jax.device_put(x, shardings(x, mesh_of("BH")))
    (results, backward), collectives = run(lambda x: jax.vjp(outputs, differentiable(x)), given)
    assert not collectives
    pulled = backward, {name: given[f"d{name}"] for name in results}
    (gradients,), collectives = run(lambda pulled: pulled[0](pulled[1]), pulled)
    assert collectives <= {"all-reduce"}
    alone = jax.device_put(pulled, jax.default_device.value)
    for found in gradients, alone[0](alone[1])[0]:
        check(results | {f"d{name}": gradient for name, gradient in found.items()}, x)


@on_kernels
def test_what_one_device_kept_for_the_whole_batch_is_not_cut_between_rows():
    x = inputs("wkv7", (4, 100, 1, 64), "bfloat16")
    results, backward = jax.vjp(outputs, each(jnp.asarray, differentiable(x)))
    incoming = {name: jax.device_put(x[f"d{name}"], shardings(x, mesh_of("B"))[f"d{name}"]) for name in results}
    check(results | {f"d{name}": gradient for name, gradient in backward(incoming)[0].items()}, x)


@on_kernels
def test_a_packed_batch_is_divided_between_heads():
    x = inputs("mix", (1, 150, 4, 64), "bfloat16", offsets=np.int32([0, 70, 145]), masked=True)
    results, collectives = run(train, jax.device_put(x, shardings(x, mesh_of("H"))))
    check(results, x)
    assert not collectives


@on_kernels
@pytest.mark.parametrize("operator", ["wkv7", "mix"])
def test_vmap_launches_what_one_call_does(operator, monkeypatch):
    from wkv7cupy._cuda import launch

    passes, original = [], launch.enqueue
    monkeypatch.setattr(launch, "enqueue", lambda *given: passes.append(given[0]) or original(*given))
    elements = [inputs(operator, (1, 100, 1, 64), "bfloat16", seed=seed) for seed in range(3)]
    results = jax.block_until_ready(jax.jit(jax.vmap(train))(jax.tree.map(lambda *x: np.stack(x), *elements)))
    mapped = [[each.program for each in launches] for launches in passes]
    passes.clear()
    jax.block_until_ready(jax.jit(train)(elements[0]))
    assert mapped == [[each.program for each in launches] for launches in passes]
    for n, x in enumerate(elements):
        check(each(lambda array, n=n: array[n], results), x)


@on_kernels
def test_a_pullback_that_vmap_made_works_for_one_element():
    elements = [inputs("wkv7", (2, 100, 1, 64), "bfloat16", seed=seed) for seed in range(2)]
    stacked = jax.tree.map(lambda *x: jnp.stack(x), *map(differentiable, elements))
    results, backward = jax.tree.map(lambda array: array[1], jax.vmap(lambda x: jax.vjp(outputs, x))(stacked))
    (gradients,) = backward({name: jnp.asarray(elements[1][f"d{name}"]) for name in results})
    check(results | {f"d{name}": gradient for name, gradient in gradients.items()}, elements[1])


@on_kernels
def test_kept_arrays_of_another_size_are_refused(monkeypatch):
    x = inputs("wkv7", (2, 100, 1, 64), "bfloat16")
    results, backward = jax.vjp(outputs, each(jnp.asarray, differentiable(x)))
    shortened = jax.tree.map(lambda array: array[:, 1:] if array.dtype == np.uint8 else array, backward)
    with pytest.raises(ValueError, match="saved_checkpoints has shape"):
        shortened(results)
    monkeypatch.setattr(wkv7.FORWARD, "spacing", {"checkpoints": 96})  # as if the kernels' had changed
    with pytest.raises(ValueError, match="saved_checkpoints has shape"):
        jax.vjp(outputs, each(jnp.asarray, differentiable(inputs("wkv7", (2, 130, 1, 64), "bfloat16"))))
