"""Inputs, expected results and comparisons for the tests that go through PyTorch."""

import contextlib

import numpy as np
import pytest
import torch

import wkv7cupy

SHAPE = (2, 70, 2, 64)  # past one checkpoint, and at the head size that import compiles
BOUNDS = {torch.float64: 1e-12, torch.float32: 2e-5, torch.bfloat16: 8e-3, torch.float16: 8e-3}

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def random(shape, device="cpu", dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64).to(device, dtype)


def make_tokens(device="cpu", dtype=torch.float32, shape=SHAPE, seed=0):
    """r, w, k, v, a, b as RWKV-7 makes them. `w` is negative, so serves as a log, log-log or logit decay."""
    r, w, k, v, key, gate = random((6, *shape), dtype=torch.float64, seed=seed)
    key = torch.nn.functional.normalize(key, dim=-1)
    return [x.to(device, dtype, copy=True) for x in (r, -0.6 - w.abs(), k, v, -key, key * gate.sigmoid())]


def make_inputs(device="cpu", dtype=torch.float32, shape=SHAPE, seed=0, sequences=None):
    """The tokens and a state."""
    batch, _, heads, size = shape
    state_dtype = torch.promote_types(dtype, torch.float32)
    state = 4 * random((batch if sequences is None else sequences, heads, size, size), device, state_dtype, seed + 1)
    return [*make_tokens(device, dtype, shape, seed), state]


def leaves(tensors):
    return [x.detach().clone().requires_grad_() for x in tensors]


def cotangents(outputs):
    """Exact in 16 bits, so that results of every dtype get the same."""
    return [random(x.shape, x.device, torch.bfloat16, seed=100 + i).to(x.dtype) for i, x in enumerate(outputs)]


def differentiate(function, inputs):
    """Return a function's outputs and then its inputs' gradients."""
    inputs = leaves(inputs)
    outputs = function(*inputs)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else [x for x in outputs if x is not None]
    return [*outputs, *torch.autograd.grad(outputs, inputs, cotangents(outputs))]


def tensors(x, device="cpu"):
    def convert(array):
        is_bfloat16 = array.dtype.name == "bfloat16"
        return torch.from_numpy(array.astype(np.float32)).bfloat16() if is_bfloat16 else torch.from_numpy(array.copy())

    return {name: convert(array).to(device) for name, array in x.items()}


def to_numpy(x):
    return x.detach().cpu().double().numpy()


def expected(inputs, return_state=True, **options):
    """What `differentiate` should give for wkv7, from the float64 reference."""
    options = {name: x.cpu().numpy() if isinstance(x, torch.Tensor) else x for name, x in options.items()}
    y, final, backward = wkv7cupy.reference.vjp(*map(to_numpy, inputs), **options)
    outputs = [torch.from_numpy(x) for x in (y, final)[: 1 + return_state]]
    return [*outputs, *map(torch.from_numpy, backward(*map(to_numpy, cotangents(outputs)))[: len(inputs)])]


def error(got, want):
    assert got.shape == want.shape
    got, want = got.detach().cpu().double(), want.detach().cpu().double()
    return float((got - want).norm() / want.norm().clamp(min=1e-30))


def assert_close(got, want, bound):
    errors = [error(x, y) for x, y in zip(got, want, strict=True)]
    assert all(e <= bound for e in errors), errors


def assert_equal(got, want):
    for x, y in zip(got, want, strict=True):
        torch.testing.assert_close(x, y, rtol=0, atol=0)


@contextlib.contextmanager
def filled_allocations():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
