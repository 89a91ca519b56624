"""`torch.func` and the flop counter: on the CPU, on the fake GPU, where the kernels keep arrays, and on a real one."""

from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from any_operator import OPERATORS, WEIGHTS, differentiable, inputs, outputs
from calls import each
from host import pools
from test_torch_fake_gpu import gpu  # noqa: F401 (a fixture)
from torch import func, nn
from torch.utils import flop_counter
from torch_cases import assert_close, assert_equal, random, tensors

import wkv7cupy
from wkv7cupy._core import execute

each_operator = pytest.mark.parametrize("operator", OPERATORS)
on_kernels = pytest.mark.parametrize("device", ["fake", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
SMALL, COUNT, EXACT = (2, 5, 2, 4), 3, 1e-11


@pytest.fixture
def device(request):
    if request.param == "fake":
        request.getfixturevalue("gpu")
    return request.param.replace("fake", "cpu")


@pytest.fixture
def passes(monkeypatch):
    """The name of each operator that runs."""
    from wkv7cupy._arrays.torch import operators

    seen = []

    def recorded(kind, call, *rest):
        seen.append(call.operator.name)
        return execute.execute(kind, call, *rest)

    monkeypatch.setattr(operators, "execute", recorded)
    return seen


def exact(operator, shape=SMALL, **options):
    x = tensors(inputs(operator, shape, **options))
    return each(lambda array: array.double().nan_to_num() if array.is_floating_point() else array, x)


def loss(given, x):
    results = outputs(x | given)
    return sum((results[name] * x[f"d{name}"]).sum() for name in results), results


def with_func(x):
    gradients, results = func.grad(loss, has_aux=True)(differentiable(x), x)
    return [*results.values(), *gradients.values()]


def with_autograd(x):
    given = each(lambda array: array.detach().requires_grad_(), differentiable(x))
    total, results = loss(given, x)
    return [*results.values(), *torch.autograd.grad(total, [*given.values()])]


def mapped(function, elements, shared=()):
    """Return the results of `vmap`, and the elements with the first one's `shared` arrays."""
    common = {name: array for name, array in elements[0].items() if name in shared}
    stacked = {name: torch.stack([x[name] for x in elements], -1) for name in elements[0] if name not in shared}
    results = func.vmap(lambda x: function({name: (x | common)[name] for name in elements[0]}), -1)(stacked)
    return results, [x | common for x in elements]


def looped(function, elements):
    return [torch.stack(column) for column in zip(*map(function, elements))]


@each_operator
def test_grad_and_vjp_give_what_autograd_does(operator):
    x = exact(operator, (1, 6, 2, 4), offsets=[0, 2, 6], masked=True, state="bare")
    want = with_autograd(x)
    assert_equal(with_func(x), want)
    results, backward = func.vjp(lambda given: outputs(x | given), differentiable(x))
    for mode in torch.no_grad, torch.enable_grad:
        with mode():
            (gradients,) = backward({name: x[f"d{name}"] for name in results})
        assert_equal([*results.values(), *gradients.values()], want)


@each_operator
@pytest.mark.parametrize(
    ("shared", "options", "looping"),
    [
        ((), {}, ()),
        ((*WEIGHTS, "state", "last"), {"state": "bare"}, ()),
        ((*WEIGHTS, "mask"), {"state": "shared", "masked": True}, ()),
        ((*WEIGHTS, "offsets"), {"offsets": [0, 2, 5], "state": "shared"}, ()),
        (WEIGHTS, {"masked": True}, ("mix", "shift")),
        (WEIGHTS, {"offsets": [0, 2, 5]}, OPERATORS),
    ],
    ids=["nothing shared", "weights and state", "a mask", "offsets", "a mask each", "offsets each"],
)
def test_per_sample_gradients_match_a_loop(operator, shared, options, looping, passes):
    shape = (1 if "offsets" in options else 2, *SMALL[1:])
    elements = [exact(operator, shape, seed=seed, **options) for seed in range(COUNT)]
    if "offsets" in options:
        elements[1]["offsets"] = torch.tensor([0, 3, 4])
    results, elements = mapped(with_func, elements, shared)
    assert len(passes) == (2 * COUNT if operator in looping else 2)
    assert_close(results, looped(with_autograd, elements), EXACT)


@each_operator
@pytest.mark.parametrize("outside", ["autograd", "func.grad"])
def test_a_gradient_outside_vmap_is_one_call_even_with_a_mask_each(operator, outside, passes):
    elements = [exact(operator, seed=seed, masked=True, state="bare") for seed in range(COUNT)]
    common = {name: array.requires_grad_() for name, array in elements[0].items() if name in (*WEIGHTS, "state")}

    def total(common):
        return mapped(lambda x: loss({}, x)[0], [elements[0] | common, *elements[1:]], common)[0].sum()

    if outside == "autograd":
        got = torch.autograd.grad(total(common), [*common.values()])
    else:
        got = func.grad(total)(common).values()
    assert len(passes) == 2
    assert_close(got, torch.autograd.grad(sum(loss(common, x)[0] for x in elements), [*common.values()]), EXACT)


@each_operator
def test_an_ensemble_of_per_sample_gradients(operator, passes):
    elements = [exact(operator, seed=seed, state="bare") for seed in range(2)]
    models = [{name: x[name] for name in x if name in (*WEIGHTS, "state")} for x in elements]
    got, _ = mapped(lambda model: mapped(with_func, [x | model for x in elements], model)[0], models)
    assert len(passes) == 2
    assert_close(got, looped(lambda model: looped(with_autograd, [x | model for x in elements]), models), EXACT)


class Model(nn.Module):
    def __init__(self, heads=2, size=4):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.project = nn.Embedding(7, heads * size), nn.Linear(heads * size, heads * size)
        self.mix, self.state = nn.Parameter(torch.rand(6, heads * size)), nn.Parameter(torch.rand(heads, size, size))
        self.weights = nn.ParameterList(torch.rand(heads, size) for _ in range(7))

    def forward(self, tokens):
        mixed, _ = wkv7cupy.token_shift(self.embedding(tokens), self.mix)
        r, w, k, v, rate, g = (self.project(x).unflatten(2, self.state.shape[:2]) for x in mixed)
        out, state = wkv7cupy.time_mix(r, w, k, v, rate, g, wkv7cupy.TimeMixWeights(*self.weights), self.state)
        return wkv7cupy.wkv7(r, w, k, out, -k / 9, k / 9, state, decay="logit")[0].square().mean()


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_per_sample_gradients_of_a_module(compiled, passes):
    model, tokens = Model().double(), torch.randint(7, (COUNT, 1, 5), generator=torch.Generator().manual_seed(0))
    per_sample = func.vmap(func.grad(lambda given, x: func.functional_call(model, given, x)), (None, 0))
    if compiled:
        per_sample = torch.compile(per_sample, fullgraph=True, backend="aot_eager")
    got = per_sample(each(torch.detach, dict(model.named_parameters())), tokens)
    assert len(passes) == 6
    assert_close(got.values(), looped(lambda x: torch.autograd.grad(model(x), [*model.parameters()]), tokens), EXACT)


@on_kernels
@pytest.mark.parametrize(
    ("operator", "dtype", "options", "count"),
    [("wkv7", "float32", {"masked": True}, 2), ("mix", "bfloat16", {}, 2), ("mix", "bfloat16", {"masked": True}, 4)],
    ids=["joined between sequences", "joined between heads", "looped"],
)
def test_a_mapped_backward_pass_reads_what_the_kernels_kept(device, operator, dtype, options, count, passes):
    elements = [tensors(inputs(operator, (1, 100, 1, 64), dtype, "bare", seed=n, **options), device) for n in (0, 1)]
    elements = [each(torch.nan_to_num, x) for x in elements]
    results, elements = mapped(with_func, elements, (*WEIGHTS, "state"))
    assert len(passes) == count
    assert_close(results, looped(with_autograd, elements), 2e-5)


@on_kernels
@pytest.mark.parametrize(("outer", "inner"), [("mask", "v"), ("v", "mask"), ("w0", "dout"), ("dout", "w0")])
def test_nested_levels_agree_on_what_was_kept(device, outer, inner):
    x, other = (tensors(inputs("mix", (1, 70, 1, 64), "bfloat16", seed=seed), device) for seed in (0, 1))
    x["mask"], other["mask"] = random((2, 1, 70), device) > -1

    def over(name, function):
        return lambda x: mapped(function, [x, x | {name: other[name]}], x.keys() - {name})[0]

    def loop(name, function):
        return lambda x: looped(function, [x, x | {name: other[name]}])

    assert_close(over(outer, over(inner, with_func))(x), loop(outer, loop(inner, with_autograd))(x), 2e-5)


@on_kernels
def test_mapping_only_the_backward_pass(device):
    x = tensors(inputs("mix", (1, 100, 1, 64), "bfloat16"), device)
    results, backward = func.vjp(lambda given: outputs(x | given)["out"], differentiable(x))
    incoming = random((2, *results.shape), device, torch.bfloat16)
    want = looped(lambda dout: backward(dout)[0].values(), incoming)
    assert_close(func.vmap(backward)(incoming)[0].values(), want, 2e-5)
    given = [array.requires_grad_() for array in differentiable(x).values()]
    assert_close(func.vmap(partial(torch.autograd.grad, outputs(x)["out"], given))(incoming), want, 2e-5)


@on_kernels
def test_saved_bytes_from_another_call_are_refused(device):
    x = tensors(inputs("wkv7", (2, 70, 1, 64), "bfloat16"), device)
    arguments = *(x[name] for name in "rwkvab"), None, None, None, "logit", "auto", False
    y, _, saved = torch.ops.wkv7cupy.forward(*arguments, False, True)
    torch.ops.wkv7cupy.backward(*arguments, saved, y, None)
    with pytest.raises(ValueError, match=r"saved has shape .* from another call"):
        torch.ops.wkv7cupy.backward(*arguments, saved[: len(saved) // 2], y, None)


def test_states_under_vmap_and_grad(passes):
    def history(x):
        return [wkv7cupy.states(*(x[name] for name in [*"wkvab", "state"]), decay="logit", every=2)]

    results, elements = mapped(history, [exact("wkv7", seed=seed, state="bare") for seed in range(COUNT)])
    assert passes == ["states"]
    assert_equal(results, looped(history, elements))
    x = elements[0]
    assert not func.grad(lambda v: history(x | {"v": v})[0].sum() + 0 * v.sum())(x["v"]).any()


def test_functionalize_and_an_empty_vmap():
    x = exact("mix")
    assert_equal(func.functionalize(outputs)(x).values(), outputs(x).values())
    none = func.vmap(outputs)(each(lambda array: array.new_empty(0, *array.shape), x))
    assert each(lambda array: array.shape, none) == each(lambda array: (0, *array.shape), outputs(x))


def test_other_derivatives_are_refused():
    x = exact("mix")

    def total(w0):
        return loss({"w0": w0}, x)[0]

    with pytest.raises(RuntimeError, match="no second derivative"):
        func.grad(lambda w0: func.grad(total)(w0).sum())(x["w0"])
    for transform in func.jacfwd, func.hessian:
        with pytest.raises(NotImplementedError, match="no forward-mode"):
            transform(total)(x["w0"])


@each_operator
def test_advance_under_vmap_is_refused_and_writes_nothing(operator):
    x = tensors(inputs(operator, SMALL))
    before = torch.stack([x.get("state", x.get("last"))] * 2)
    pool = before.clone()
    with pytest.raises(RuntimeError, match="in place, so cannot run under vmap"):
        func.vmap(lambda pool: pools.call(x | {"pool": pool}, view=lambda pool: pool))(pool)
    assert_equal([pool], [before])


@each_operator
def test_the_flop_counter(operator):
    x = tensors(inputs(operator, SMALL))
    forward = int(np.prod(SMALL)) * (2 * len(x["mix"]) if operator == "shift" else 8 * SMALL[3])
    served = partial(pools.call, x | {"pool": x.get("state", x.get("last")).clone()}, view=lambda pool: pool)
    for function, want in [(partial(outputs, x), 1), (served, 1), (partial(with_autograd, x), 3)]:
        with flop_counter.FlopCounterMode(display=False) as counter:
            function()
        assert counter.get_total_flops() == want * forward


def test_a_flop_counter_may_be_older_than_the_first_call():
    with mock.patch.object(flop_counter, "flop_registry", {}):
        counter = flop_counter.FlopCounterMode(display=False)
    with counter:
        wkv7cupy.token_shift(torch.ones(1, 3, 5), torch.ones(1, 5))
    assert counter.get_total_flops() == 30
