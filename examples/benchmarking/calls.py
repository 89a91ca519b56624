"""The sections that need only CuPy. Each yields the rows of one table."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import cupy as cp
import numpy as np

import wkv7cupy

from .inputs import BOUNDS, Case, Inputs, Shape, relative_error, repeat, to_host
from .measure import Bench, Kernel, Memory, Row, WrongResult, device_ms

HEADLINE = Case((8, 4096, 64, 64))
LONG = Case((1, 32768, 32, 64))
SHAPES = [(8, 4096, 64, 64), (4, 4096, 32, 64), (8, 512, 12, 64)]
MORE_SHAPES = [
    (8, 4096, 12, 64),
    (7, 3500, 40, 64),
    (1, 32768, 32, 64),
    (8, 4096, 32, 128),
    (8, 4096, 16, 256),
    (1, 32768, 16, 256),
]
FEW_HEADS = [(1, 4096, 32, 64), (1, 32768, 12, 64)]
REQUESTS, PREFILL = 256, 2048
GIB = 2**30


def ours(*tokens: cp.ndarray, train: bool, **options: Any) -> tuple[cp.ndarray, Any]:
    if not train:
        return wkv7cupy.wkv7(*tokens, return_state=False, **options)
    y, _, backward = wkv7cupy.vjp(*tokens, return_state=False, **options)
    return y, backward


def check(kernel: Kernel, x: Inputs) -> Row:
    """The error, and the memory beyond inputs and outputs: in inference, kept for the backward, and at the peak."""
    size = x.case.tensor_bytes
    inference = Memory()
    with inference:
        y = kernel(*x.tokens, train=False)[0]
    training = Memory()
    with training:
        y_training, backward = kernel(*x.tokens, train=True)
        kept = training.now() - size
        grads = backward(x.dy)[:6]
    return {
        "infer GiB": (inference.peak - size) / GIB,
        "kept GiB": kept / GIB,
        "peak GiB": (training.peak - size - sum(token.nbytes for token in x.tokens)) / GIB,
        "error": x.error(y, y_training, grads),
    }


def clock(kernel: Kernel, x: Inputs, **timing: float) -> Row:
    def train() -> object:
        y, backward = kernel(*x.tokens, train=True)
        return y, backward(x.dy)

    infer = partial(kernel, *x.tokens, train=False)
    return {"infer ms": device_ms(infer, **timing), "train ms": device_ms(train, **timing)}


def require(error: float, case: Case) -> None:
    if not error <= BOUNDS[case.dtype]:
        raise WrongResult(f"the error is {error:.1e}, over {BOUNDS[case.dtype]:.1e}, for {case}")


def run_ours(case: Case, **timing: float) -> Row:
    wkv7cupy.precompile(case.shape[3], case.dtype)
    x = Inputs(case)
    kernel = partial(ours, **x.options)
    checked = check(kernel, x)
    require(checked["error"], case)
    return clock(kernel, x, **timing) | checked


def run_peer(peer: Any, case: Case, **timing: float) -> Row:
    x = Inputs(replace(case, decay=peer.decay))
    checked = check(peer, x)
    return clock(peer, x, **timing) | checked


def ratios(row: Row, base: Row) -> Row:
    return {f"{mode} ratio": row[f"{mode} ms"] / base[f"{mode} ms"] for mode in ("infer", "train")}


def against_peers(bench: Bench, dtype: str, shapes: list[Shape], **timing: float) -> Iterator[Row]:
    """Ratios are to wkv7cupy's time. The floor reads each input and writes each output once, at copy speed."""
    for shape in shapes:
        case = Case(shape, dtype)
        own = run_ours(case, **timing)
        yield {"shape": str(shape), "kernel": "wkv7cupy"} | own | ratios(own, own)
        for name, peer in bench.peers_for("wkv7").items():
            with suppress(NotImplementedError):
                row = run_peer(peer, case, **timing)
                yield {"shape": str(shape), "kernel": name} | row | ratios(row, own)
        floor = {"infer ms": bench.floor_ms(7 * case.tensor_bytes), "train ms": bench.floor_ms(20 * case.tensor_bytes)}
        yield {"shape": str(shape), "kernel": "floor"} | floor | ratios(floor, own)


def against(base: Case, cases: dict[str, Case]) -> Iterator[Row]:
    first = run_ours(base)
    yield {"case": f"dense {base.shape}"} | first | ratios(first, first)
    for name, case in cases.items():
        row = run_ours(case)
        yield {"case": name} | row | ratios(row, first)


def bfloat16(bench: Bench) -> Iterator[Row]:
    return against_peers(bench, "bfloat16", bench.shapes or SHAPES + MORE_SHAPES)


def float32(bench: Bench) -> Iterator[Row]:
    return against_peers(bench, "float32", bench.shapes or SHAPES + FEW_HEADS)


def sustained(bench: Bench) -> Iterator[Row]:
    """Five times as long as the other sections' runs, to show whether this GPU slows any further."""
    return against_peers(bench, "bfloat16", bench.shapes or [HEADLINE.shape], seconds=5)


def sequences(_: Bench) -> Iterator[Row]:
    batch, tokens, heads, size = HEADLINE.shape
    total = batch * tokens
    ends = np.cumsum(np.random.default_rng(0).integers(50, 4001, total // 50))
    offsets = (0, *ends[ends < total].tolist(), total)
    yield from against(
        HEADLINE,
        {
            f"packed: {len(offsets) - 1} sequences of 50 to 4,000": Case((1, total, heads, size), offsets=offsets),
            "masked: 30% of tokens": replace(HEADLINE, masked=0.3),
            "reversed": replace(HEADLINE, reverse=True),
        },
    )
    offsets = (0, *np.linspace(30_000, LONG.shape[1], 28).astype(int).tolist())
    yield from against(LONG, {"packed: 30,000 and 27 short": replace(LONG, offsets=offsets)})


def decay(_: Bench) -> Iterator[Row]:
    cases = {f'decay="{form}"': replace(HEADLINE, decay=form) for form in ("logit", "log")}
    cases["float32 w"] = replace(HEADLINE, wide_w=True)
    for one_in in (200_000, 100):
        cases[f"about one decay in {one_in:,} is 1e-30"] = replace(HEADLINE, strong=1 / one_in)
    cases["standard normal w"] = replace(HEADLINE, normal_w=True)
    return against(HEADLINE, cases)


def length(_: Bench) -> Iterator[Row]:
    """Linear growth is a ratio of 10, and ten times the memory."""
    for base in (HEADLINE, LONG):
        batch, tokens, heads, size = base.shape
        yield from against(base, {"ten times the length": Case((batch, 10 * tokens, heads, size))})


def advance(bench: Bench) -> Iterator[Row]:
    *_, heads, size = HEADLINE.shape
    mixed = REQUESTS - 1 + PREFILL
    for name, case in {
        f"{REQUESTS} single tokens": Case((REQUESTS, 1, heads, size)),
        f"packed: {REQUESTS - 1} single tokens and {PREFILL:,}": Case(
            (1, mixed, heads, size), offsets=(*range(REQUESTS), mixed)
        ),
    }.items():
        x = Inputs(case)
        rng = np.random.default_rng(0)
        initial = rng.standard_normal((heads, size, size), np.float32)
        pool, slots = repeat(initial, (REQUESTS, heads, size, size)), rng.permutation(REQUESTS).astype(np.int32)
        step = partial(wkv7cupy.advance, *x.tokens, pool, slots=cp.asarray(slots), **x.options)
        y, errors = step(), []
        last_start = case.offsets[-2] if case.offsets else 0
        for sequence, tokens in ((0, np.s_[:1, :1, -1:]), (-1, np.s_[-1:, last_start:, -1:])):
            exact = (to_host(t, tokens).astype(np.float64) for t in x.tokens)
            y_wanted, state = wkv7cupy.reference.wkv7(*exact, initial[-1:].astype(np.float64), decay=case.decay)
            errors.append(relative_error(to_host(y, tokens), y_wanted))
            errors.append(relative_error(to_host(pool, (int(slots[sequence]), -1)), state[0, 0]))
        require(error := float(np.max(errors)), case)
        floor = bench.floor_ms(2 * pool.nbytes + 7 * case.tensor_bytes)
        yield {f"{heads} heads of {size}": name, "ms": device_ms(step), "floor ms": floor, "error": error}


TIME_IMPORT = """
import time, cupy
cupy.cuda.runtime.free(0)  # creates the context
start = time.perf_counter()
import wkv7cupy
print(time.perf_counter() - start)
assert wkv7cupy.info().gpu_available, wkv7cupy.info().problem
"""


def import_time(_: Bench) -> Iterator[Row]:
    """Beyond CuPy's own import and context."""
    with tempfile.TemporaryDirectory() as folder:
        environment = {name: value for name, value in os.environ.items() if name != "WKV7CUPY_LAZY"}
        environment |= {"CUPY_CACHE_DIR": f"{folder}/cupy", "CUDA_CACHE_PATH": f"{folder}/driver"}
        for cache in ("cold", "warm"):
            seconds = subprocess.check_output([sys.executable, "-c", TIME_IMPORT], env=environment)
            yield {"cache": cache, "import s": float(seconds)}
