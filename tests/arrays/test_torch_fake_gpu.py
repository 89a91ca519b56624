"""The GPU path from PyTorch with no GPU: host tensors pose as those of one device of the fake runtime."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from models import gradients, random_model, random_tokens
from torch_cases import (
    BOUNDS,
    assert_close,
    assert_equal,
    cotangents,
    differentiate,
    expected,
    leaves,
    make_inputs,
    make_tokens,
    random,
)

import wkv7cupy
from wkv7cupy import compat, distributed
from wkv7cupy._core import checks as _checks
from wkv7cupy._core import execute

DEVICE, CURRENT_DEVICE = 2, 1
SHAPE, BOUND = (2, 70, 1, 64), BOUNDS[torch.bfloat16]
wkv7 = partial(wkv7cupy.wkv7, decay="loglog")
advance = partial(wkv7cupy.advance, decay="loglog")


@pytest.fixture
def gpu(fake, monkeypatch):
    streams = {DEVICE: 0}
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.Tensor, "get_device", lambda x: DEVICE)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", streams.__getitem__, raising=False)
    monkeypatch.setattr(execute, "_records", {})
    fake.current_streams = streams
    return fake


@pytest.fixture
def validations(monkeypatch):
    seen, check = [], _checks.cached_check
    monkeypatch.setattr(_checks, "cached_check", lambda *arguments: seen.append(arguments) or check(*arguments))
    return seen


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_work_goes_to_the_tensors_device_and_its_current_stream(gpu):
    gpu.machine.executes = False
    with gpu.cuda.Device(DEVICE):
        stream = gpu.current_streams[DEVICE] = gpu.cuda.Stream().ptr
    gpu.machine.touched.clear()
    gpu.cuda.runtime.setDevice(CURRENT_DEVICE)
    inputs = make_inputs(dtype=torch.bfloat16)
    for _ in range(2):  # the second time, from their records
        differentiate(wkv7, inputs)
        advance(*inputs)
        wkv7cupy.states(*inputs[1:], decay="log")
    assert {launch[1:] for launch in gpu.machine.launched} == {(DEVICE, stream)}
    assert gpu.machine.touched == {DEVICE, CURRENT_DEVICE}
    assert gpu.cuda.runtime.getDevice() == CURRENT_DEVICE


@pytest.mark.parametrize("length", [70, 0])
def test_a_rank_touches_only_its_own_device(gpu, one_rank, length):
    inputs = make_inputs(dtype=torch.bfloat16, shape=(1, length, 1, 64))
    results = differentiate(partial(distributed.wkv7, decay="loglog"), inputs)
    assert_close(results, expected(inputs, decay="loglog"), BOUND)
    assert gpu.machine.touched == {DEVICE}


def test_a_model_trains_and_serves_on_the_kernels(request):
    model, tokens = random_model(dtype=torch.bfloat16, width=128, layers=2, head_size=64), random_tokens(1, 40)

    def run(model):
        logits, state = model(tokens, cu_seqlens=[0, 1, 40])
        first = model.advance(tokens[:, :-1], pool := model.new_pool(2, torch.float16), cu_seqlens=[0, 0, 39])
        second = model.advance(tokens[:, -1:], pool, slots=[1])
        return [logits, *state, first, second, *gradients(model, logits.float().square().mean())]

    want, gpu = run(model), request.getfixturevalue("gpu")
    assert_close(run(model), want, 5e-2)
    assert gpu.machine.launched


def test_a_repeated_layout_skips_validation_but_reads_the_new_tensors(gpu, validations):
    for seed in range(2):
        inputs = make_inputs(dtype=torch.bfloat16, shape=(1, 300, 1, 64), seed=seed, sequences=2)
        options = {"mask": random((1, 300), seed=seed) > -1, "cu_seqlens": torch.tensor([0, 9 + seed, 290])}
        want = expected(inputs, decay="loglog", **options)
        assert_close(differentiate(partial(wkv7, **options), inputs), want, BOUND)
        validations.clear()
        assert_close(wkv7(*inputs, **options), want[:2], BOUND)
        assert_close([advance(*inputs, slots=torch.arange(2), **options), inputs[6]], want[:2], BOUND)
        assert bool(validations) == (seed == 0)


def test_a_repeated_layout_may_differ_in_alignment_and_aliasing(gpu):
    r, w, k, v, a, b = tokens = make_tokens(dtype=torch.bfloat16, shape=SHAPE)
    wkv7(r, w, k, k, a, b)
    want = wkv7(*tokens)
    assert_close(want, expected(tokens, decay="loglog")[:2], BOUND)
    assert_equal(wkv7(r, w, k, torch.cat([v.new_zeros(1), v.flatten()])[1:].view(SHAPE), a, b), want)


def test_a_repeated_layout_may_be_a_negated_view_or_zeros_with_no_memory(gpu):
    r, w, k, v, a, b = make_tokens(shape=(1, 5, 1, 64))
    y, _ = wkv7(r, w, k, v, a, b)
    assert_equal(wkv7(r, w, k, torch._neg_view(v), a, b)[:1], [-y])
    assert not wkv7(r, w, k, torch._efficientzerotensor(v.shape), a, b)[0].any()


def test_a_repeated_layout_is_still_refused_what_a_first_one_is(gpu, monkeypatch):
    gpu.machine.executes = False
    *tokens, pool = make_inputs(dtype=torch.bfloat16)
    advance(*tokens, pool, slots=torch.tensor([0, 1]))
    with pytest.raises(ValueError, match="contiguous"):
        advance(*tokens, pool.transpose(0, 1), slots=torch.tensor([0, 1]))
    with pytest.raises(ValueError, match=r"decay is \[\]"):
        wkv7cupy.advance(*tokens, pool, decay=[], slots=torch.tensor([0, 1]))
    with pytest.raises(ValueError, match="requires a gradient"):
        advance(*tokens, pool.clone().requires_grad_(), slots=torch.tensor([0, 1]))
    monkeypatch.setenv("WKV7CUPY_CHECK", "1")
    with pytest.raises(ValueError, match="more than once"):
        advance(*tokens, pool, slots=torch.tensor([1, 1]))


@pytest.mark.parametrize("room", [True, False], ids=["kept", "recomputed"])
def test_rwkv_block_keeps_what_fits_in_its_scratch(gpu, room):
    compat.register_ops()
    r, w, k, v, a, b, state = inputs = make_inputs(dtype=torch.bfloat16, shape=(1, 144, 1, 64))
    want = expected(inputs, return_state=False, decay="loglog")
    y, dr, dw, dk, dv, da, db = (torch.empty_like(r) for _ in range(7))
    scratch = torch.empty(1, 1, 9 * room, 64, 64), torch.empty(r.shape)
    torch.ops.state_wind_backstepping.forward(state.clone(), w, r, k, v, a, b, y, *scratch)
    gpu.machine.launched.clear()
    torch.ops.state_wind_backstepping.backward(
        state, w, r, k, v, a, b, *cotangents([y]), *scratch, dw, dr, dk, dv, da, db
    )
    assert_close([y, dr, dw, dk, dv, da, db], want[:7], BOUND)
    launched = list(gpu.machine.launched)
    outputs = wkv7(*leaves(inputs))
    gpu.machine.launched.clear()
    outputs[0].sum().backward()
    assert (launched == gpu.machine.launched) == room
