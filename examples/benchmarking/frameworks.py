"""The sections that call through PyTorch or JAX. Their times are by the wall clock, with Python's share in them."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import cupy as cp
import numpy as np

import wkv7cupy

from .calls import HEADLINE, LONG, ours, require
from .inputs import Case, Inputs
from .measure import Bench, Row, synchronize, wall_ms


def to_torch(x: Inputs) -> list[Any]:
    import torch

    synchronize()
    return [torch.from_dlpack(t.view(np.int16)).view(torch.bfloat16) for t in (*x.tokens, x.dy)]


def check(x: Inputs, results: list[Any]) -> float:
    """The error of y and the six gradients, given as another framework's int16 arrays."""
    synchronize()
    y, *grads = (cp.from_dlpack(t).view(x.dy.dtype) for t in results)
    require(error := x.error(y, y, grads), x.case)
    return error


def train_in_torch(wkv7: Callable[..., Any], x: Inputs) -> tuple[float, float]:
    import torch

    *tokens, dy = to_torch(x)
    tokens = [t.requires_grad_() for t in tokens]

    def train() -> list[Any]:
        y = wkv7(*tokens, **x.options)[0]
        return [y, *torch.autograd.grad(y, tokens, dy)]

    error = check(x, [t.detach().view(torch.int16) for t in train()])
    return wall_ms(train, synchronize), error


def against_cupy(x: Inputs, name: str, milliseconds: float, error: float) -> Iterator[Row]:
    base = wall_ms(lambda: ours(*x.tokens, train=True, **x.options)[1](x.dy), synchronize)
    yield {"from": name, "train ms": milliseconds, "from CuPy ms": base, "ratio": milliseconds / base, "error": error}


def from_torch(_: Bench) -> Iterator[Row]:
    x = Inputs(HEADLINE)
    return against_cupy(x, "PyTorch", *train_in_torch(partial(wkv7cupy.wkv7, return_state=False), x))


def from_jax(_: Bench) -> Iterator[Row]:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # CuPy needs the GPU's memory too
    import jax

    if jax.devices()[0].platform != "gpu":
        raise ModuleNotFoundError('JAX has no CUDA plugin: pip install "jax[cuda13]"')
    x = Inputs(HEADLINE)
    synchronize()
    *tokens, dy = (jax.numpy.from_dlpack(t.view(np.int16)).view(x.dy.dtype) for t in (*x.tokens, x.dy))

    @jax.jit
    def train(tokens: list[Any], dy: Any) -> list[Any]:
        y, backward = jax.vjp(lambda *t: wkv7cupy.wkv7(*t, return_state=False, **x.options)[0], *tokens)
        return [y, *backward(dy)]

    error = check(x, jax.block_until_ready([t.view(np.int16) for t in train(tokens, dy)]))
    return against_cupy(x, "JAX", wall_ms(lambda: train(tokens, dy), jax.block_until_ready), error)


def host(_: Bench) -> Iterator[Row]:
    """Python's time for one call from PyTorch, on so few sequences that the GPU never holds it up."""
    import torch

    *tokens, _ = to_torch(Inputs(Case((4, 1, 64, 64))))
    pool, slots = torch.zeros(4, 64, 64, 64, device="cuda"), torch.arange(4, device="cuda")
    weights = wkv7cupy.TimeMixWeights(*(tokens[0][0, 0].clone() for _ in range(8)))
    calls = {
        "advance": lambda: wkv7cupy.advance(*tokens, pool, decay="loglog", slots=slots),
        "time_mix_advance": lambda: wkv7cupy.time_mix_advance(
            *tokens, weights, pool, v_first=tokens[3], v_gate=tokens[1], slots=slots
        ),
    }
    for (name, call), mode in product(calls.items(), (torch.enable_grad, torch.inference_mode)):
        times = []
        with mode():
            for _ in range(1000):
                start = time.perf_counter()
                call()
                times.append(time.perf_counter() - start)
        synchronize()
        yield {"from PyTorch": name, "mode": mode.__name__, "host µs": 1e6 * float(np.median(times))}


def distributed(_: Bench) -> Iterator[Row]:
    """One rank's share of sequence parallelism. A group of one does all of it, and sends nothing."""
    import torch.distributed as dist

    from wkv7cupy.distributed import wkv7

    x = Inputs(LONG)
    plain, _ = train_in_torch(wkv7cupy.wkv7, x)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        share, error = train_in_torch(wkv7, x)
    finally:
        dist.destroy_process_group()
    yield {"piece": str(LONG.shape), "train ms": share, "plain ms": plain, "ratio": share / plain, "error": error}
