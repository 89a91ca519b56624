"""Toy operators, made by the manual's recipe, that differ from WKV7 in ways which the front ends must not assume."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from test_jax import place  # noqa: F401 (a fixture)
from torch_cases import assert_close, differentiate, random

from wkv7cupy import _arrays
from wkv7cupy._arrays.torch import autograd
from wkv7cupy._core import operator
from wkv7cupy._core.operator import SAVED, Array, Operator
from wkv7cupy._core.plan import Plan

X = Array("x", ("batch", "length", "width"))


class Problem(NamedTuple):
    batch: int
    length: int
    width: int
    dtype: str
    sequences: int
    packed: bool = False
    reverse: bool = False

    def counts(self):
        return {}


def toy(name, axes, forward, backward, separable=(), kept=lambda problem: {}):
    made = Operator(
        f"toy_{name}",
        inputs=[X],
        options={},
        results=[Array("y", axes), SAVED],
        separable=separable,
        pose=lambda given: Problem(*given["x"].shape, given["x"].dtype, given["x"].shape[0]),
        plan=lambda *_: Plan(),
        on_cpu=lambda _, x: np.copyto(x["y"], forward(x["x"])),
    )
    operator.differentiate(
        made,
        f"toy_{name}_backward",
        kept=kept,
        plan=lambda *_: Plan(),
        on_cpu=lambda _, x: np.copyto(x["dx"], backward(x["x"], x["dy"])),
    )
    return made


def centre(x):
    return x - x.mean(-1, keepdims=True)


def energy(x):
    return (x * x).sum((1, 2))


ENERGY = toy("energy", ["batch"], energy, lambda x, dy: 2 * x * dy[:, None, None], ["batch"])
CENTRE = toy("centre", X.axes, centre, lambda x, dy: centre(dy), ["batch"])
DEMEAN = toy("demean", X.axes, lambda x: x - x.mean(), lambda x, dy: dy - dy.mean())
for each in ENERGY, CENTRE, DEMEAN:
    autograd.register(each)
    autograd.register(each.backward)
TOYS = pytest.mark.parametrize(
    ("made", "plain"), [(CENTRE, centre), (DEMEAN, lambda x: x - x.mean())], ids=["along the width", "everywhere"]
)


def caller(made):
    return lambda x: _arrays.call(made, [x])["y"]


@pytest.mark.parametrize("how", ["direct", "compiled", "func"])
def test_a_result_with_one_axis_has_its_gradient(how):
    function, x = caller(ENERGY), random((3, 4, 5))
    if how == "func":
        assert_close([torch.func.grad(lambda x: function(x).sum())(x)], [2 * x], 1e-6)
    else:
        function = torch.compile(function, fullgraph=True, backend="aot_eager") if how == "compiled" else function
        assert_close(differentiate(function, [x]), differentiate(energy, [x]), 1e-6)


@TOYS
def test_vmap_joins_calls_only_along_a_separable_axis(made, plain):
    x = random((2, 3, 4, 8))
    want = torch.stack([plain(each) for each in x])
    assert_close(
        [torch.vmap(caller(made))(x), torch.tensor(jax.vmap(caller(made))(jnp.asarray(x)).tolist())], [want] * 2, 1e-6
    )


@TOYS
@pytest.mark.parametrize("place", ["cpu"], indirect=True)
@pytest.mark.parametrize("spec", [("devices",), (None, None, "devices")], ids=["batch", "width"])
def test_sharding_divides_a_call_only_along_a_separable_axis(place, made, plain, spec):  # noqa: F811
    x, mesh = random((4, 3, 8)).numpy(), jax.sharding.Mesh(jax.devices("cpu")[:4], ["devices"])
    sharded = jax.device_put(x, jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*spec)))
    np.testing.assert_allclose(jax.jit(caller(made))(sharded), plain(x), atol=1e-6)


@pytest.mark.parametrize("place", ["fake"], indirect=True)
@pytest.mark.parametrize(
    ("separable", "size"),
    [
        (["batch"], lambda problem: 4 * problem.batch * problem.length),
        (["batch", "width"], lambda problem: 4 * problem.batch * problem.length * problem.width),
        ([], lambda problem: 4 * problem.width + 100),
    ],
    ids=["for each token", "for each channel", "of any size"],
)
def test_jax_hands_the_backward_pass_saved_arrays_that_have_no_heads(place, monkeypatch, separable, size):  # noqa: F811
    """The saved array is the input itself, as far as it fits, and the gradient says whether that came back."""
    from wkv7cupy._arrays.jax import callback

    def run(step, problem, integers, plans, context, results, inputs):
        x = np.asarray(inputs["x"]).view(np.uint8).reshape(problem.batch * problem.length, -1)
        wanted = np.resize(x[:, : size(problem) // len(x) or 1], size(problem))
        if step.operator.forward:
            np.asarray(results["dx"])[...] = np.array_equal(np.asarray(inputs["saved_x"]).ravel(), wanted)
        else:
            np.asarray(results["y"])[...] = 0
            np.asarray(results["saved_x"]).reshape(-1)[...] = wanted

    monkeypatch.setattr(callback, "_run", run)
    made = toy("keeping", X.axes, None, None, separable, kept=lambda problem: {"x": size(problem)})
    gradient, x = jax.grad(lambda x: caller(made)(x).sum()), jnp.asarray(random((2, 3, 4, 8)))
    assert gradient(x[0]).all() and jax.vmap(gradient)(x).all()


@pytest.mark.parametrize(
    ("separable", "message"),
    [(["batch", "width"], "separable along 'width', so y must"), (["length", "width"], "only one axis beside")],
)
def test_a_declaration_that_cannot_hold_is_refused(separable, message):
    with pytest.raises(ValueError, match=message):
        toy("wrong", ["batch"], None, None, separable)
