"""The light form, through the squared ReLU and two toy kernels."""

import subprocess
import sys

import pytest
import torch
from calls import ROOT
from host.tensors import kernels_on, on_the_host_and_the_gpu
from models import random_model, random_tokens
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch_cases import assert_close, assert_equal, differentiate, random

from wkv7cupy.nn._kernels import light, squared_relu


@on_the_host_and_the_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(0, 3), (5,), (3, 7, 101), (2, 2048)], ids=str)
def test_the_squared_relu_is_its_plain_expression(place, dtype, shape):
    with kernels_on(place) as (device, launched):
        x = random((*shape, 2), device, dtype)[..., 1]
        got, want = (differentiate(f, [x]) for f in (squared_relu.squared_relu, squared_relu.plain))
        assert_equal([got[0], squared_relu.squared_relu(x)], [want[0]] * 2)
    assert_close(got, want, 1e-6 if dtype == torch.float32 else 4e-3)
    assert len(launched) == 3 * bool(x.numel())


@on_the_host_and_the_gpu
def test_it_passes_nan_on_and_keeps_only_its_result(place):
    with kernels_on(place) as (device, _):
        x, kept = torch.tensor([torch.nan, -torch.inf, torch.inf, 3], device=device, requires_grad=True), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
            h = squared_relu.squared_relu(x)
    assert h.nan_to_num(-1, torch.inf).tolist() == [-1, 0, torch.inf, 9]
    assert [each.data_ptr() for each in kept] == [h.data_ptr()]


@on_the_host_and_the_gpu
def test_transforms_get_the_plain_expression(place):
    with kernels_on(place) as (device, launched):
        x = random((3, 4), device)
        got = torch.func.vmap(torch.func.grad(lambda row: squared_relu.squared_relu(row).sum()))(x)
    assert_equal([got], [2 * x.relu()])
    assert not launched


def test_dynamo_traces_the_kernel_for_a_gpu():
    graphs = []
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert squared_relu._KERNEL(torch.empty(3, 5, device="cuda")).shape == (3, 5)
    with kernels_on("host") as (_, launched):
        torch.compiler.reset()
        compiled = torch.compile(squared_relu._KERNEL, fullgraph=True, dynamic=True, backend="aot_eager")
        for length in 3, 5000:
            x = random((2, length))
            assert_close(differentiate(compiled, [x]), differentiate(squared_relu.plain, [x]), 1e-6)
            graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    assert len(launched) == 4 and graphs[0] == graphs[1]


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["compiled", "captured"])
def test_it_compiles_and_is_captured(how):
    x = random((2, 300), "cuda")
    want = differentiate(squared_relu.squared_relu, [x])
    with kernels_on("gpu") as (_, launched):
        if how == "compiled":
            run = torch.compile(squared_relu.squared_relu, fullgraph=True)
        else:
            run = torch.cuda.make_graphed_callables(squared_relu.squared_relu, (torch.zeros_like(x).requires_grad_(),))
        assert_equal(differentiate(run, [x]), want)
    assert launched


def _swap(first: Tensor, second: Tensor, slots: Tensor) -> Tensor:
    first[slots], second[slots] = second[slots], first[slots]
    return first[slots]


def _pick(rows: list[Tensor], bias: Tensor | None, places: Tensor, scale: float) -> tuple[list[Tensor], Tensor]:
    picked = [scale * row[places] + (0 if bias is None else bias) for row in rows]
    return picked, sum(picked) + 0


def _unpick(
    rows: list[Tensor], places: Tensor, scale: float, dpicked: list[Tensor | None], dtotal: Tensor | None
) -> tuple[list[Tensor], Tensor]:
    each = [sum((x for x in (own, dtotal) if x is not None), rows[0][places] * 0) for own in dpicked]
    return [torch.zeros_like(row).index_add(0, places, scale * x) for row, x in zip(rows, each)], sum(each) + 0


SWAP = light.Kernel(_swap, ["swapped"], updates=["first", "second"])
PICK = light.Kernel(_pick, ["picked", "total"])
PICK.differentiate(_unpick, ["drows", "dbias"])


def test_a_compiled_kernel_updates_two_pools():
    def swap(pools):
        return SWAP(pools[1], pools[2], torch.tensor([0, 3]))

    got, want = random((4, 4, 2)), random((4, 4, 2))
    assert_equal([torch.compile(swap, fullgraph=True, dynamic=True)(got[1:]), got], [swap(want[1:]), want])
    assert want._version and torch.equal(want[2, 0], random((4, 4, 2))[3, 0])


@pytest.mark.parametrize("kernel", [PICK, PICK.operator], ids=["direct", "dispatched"])
@pytest.mark.parametrize("count", [2, 3])
def test_lists_integers_and_absent_inputs_pass_through_a_backward_pass(kernel, count):
    def through(function):
        def first_and_total(first, second, bias=None):
            picked, total = function([first, second], bias, torch.tensor([2, 0, 2]), 0.5)
            return picked[0], total

        return differentiate(first_and_total, list(random((count, 3))))

    assert_close(through(kernel), through(_pick), 1e-6)


def test_batched_gradients_pass_and_a_second_derivative_is_refused():
    with kernels_on("host"):
        h = squared_relu.squared_relu(x := random((3,)).requires_grad_())
        (each,) = torch.autograd.grad(h, x, torch.eye(3), retain_graph=True, is_grads_batched=True)
        assert_close([each], [2 * x.relu().diag()], 1e-6)
        with pytest.raises(RuntimeError, match="no second derivative"):
            torch.autograd.grad(h.sum(), x, create_graph=True)[0].sum().backward()


def test_a_misspelt_field_is_an_error():
    with kernels_on("host"), pytest.raises(TypeError, match="no pointer named db"):
        light.run(*squared_relu.grid(torch.float32, 1), x=torch.ones(1), db=None, out=torch.ones(1), count=1)


def test_a_precompiled_model_compiles_nothing_more(fake, monkeypatch):
    fake.machine.executes = False
    model, tokens = random_model(dtype=torch.bfloat16, width=128, head_size=64), random_tokens(2, 9)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.Tensor, "get_device", lambda _: 0)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)
    model.precompile()
    compiled = len(fake.machine.compiled)
    model(tokens)[0].sum().backward()
    for length in 1, 9:
        model.advance(tokens[:, :length], model.new_pool(2, torch.float16))
    assert len(fake.machine.compiled) == compiled
    assert "model_squared_relu" in {name for name, *_ in fake.machine.launched}


def test_importing_the_package_loads_none_of_them():
    program = "import sys, wkv7cupy; assert not {'torch', 'wkv7cupy.nn'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)
