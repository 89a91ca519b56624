"""The calls on a pool, from PyTorch. Each goes round more pools than the L2 cache holds."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import wkv7cupy

from . import layer
from .measure import Bench, Row, WrongResult, graph_ms

SIZE = 64
ROTATED_BYTES = 2**28
DECODED_TOKENS = 4096


@dataclass(frozen=True)
class Step:
    sequences: int
    length: int = 1
    heads: int = 64
    pool: torch.dtype = torch.float16
    tokens: torch.dtype = torch.float16
    transposed: bool = False
    save_every: int = 0
    prompt: int = 0  # tokens of one more sequence, packed after the others


SINGLE_TOKENS = {f"{count:,} single tokens": Step(count) for count in (1, 16, 64, 256, 1024)}
STEPS = {
    "256 single tokens": Step(256),
    "the same, [key, value]": Step(256, transposed=True),
    "the same, bfloat16 pool": Step(256, pool=torch.bfloat16),
    "the same, float32 pool": Step(256, pool=torch.float32),
    "256 sequences of 4": Step(256, 4),
    "the same, saving each token": Step(256, 4, save_every=1),
    "64 sequences of 8": Step(64, 8),
    "a prompt of 4,096": Step(1, 4096),
    "the same, bfloat16 tokens": Step(1, 4096, tokens=torch.bfloat16),
    "those, saving every 256": Step(1, 4096, tokens=torch.bfloat16, save_every=256),
    "16 heads, float32 pool: 256 single tokens and 2,048": Step(
        256, heads=16, pool=torch.float32, tokens=torch.bfloat16, prompt=2048
    ),
}


def wkv7_tokens(shape: tuple[int, ...], dtype: torch.dtype = torch.float16) -> list[Tensor]:
    torch.manual_seed(0)
    r, w, k, v, key, gate = torch.randn(6, *shape, device=layer.DEVICE)
    key = F.normalize(key, dim=-1)
    return [x.to(dtype) for x in (r, 2 * w - 3, k, v, -key, key * gate.sigmoid())]


def on_tokens(operator: str, shape: Any, dtype: torch.dtype) -> Callable[..., Any]:
    """A function of a call, its state and its options, and of whether to widen the tokens to float32."""
    given = wkv7_tokens(shape, dtype) if operator == "advance" else layer.mix_inputs(shape, dtype)

    def apply(function: Callable[..., Any], state: Tensor, wide: bool = False, **options: Any) -> Any:
        x = [each.float() for each in given] if wide else given
        if operator == "advance":
            return function(*x, state, decay="logit", **options)
        return function(*x[:6], wkv7cupy.TimeMixWeights(*x[8:]), state, v_first=x[6], v_gate=x[7], **options)

    return apply


def time_step(bench: Bench, operator: str, name: str, step: Step) -> Row:
    indices = partial(torch.tensor, dtype=torch.int32, device=layer.DEVICE)
    shape, sequences, packing = (step.sequences, step.length, step.heads, SIZE), step.sequences + bool(step.prompt), {}
    if step.prompt:
        shape = (1, step.sequences + step.prompt, step.heads, SIZE)
        packing["cu_seqlens"] = indices([*range(sequences), shape[1]])
    options, saves = packing | {"slots": indices(range(sequences))}, 0
    if step.save_every:
        options["save_to"], saves = indices(-1).repeat(shape[:2]), shape[0] * shape[1] // step.save_every
        options["save_to"].view(-1, step.save_every)[:, -1] = indices(range(sequences, sequences + saves))
    first = torch.randn(sequences + saves, step.heads, SIZE, SIZE, device=layer.DEVICE).to(step.pool)
    pools = first.repeat(max(ROTATED_BYTES // first.nbytes, 1), 1, 1, 1, 1)
    first, pools = (first.mT, pools.mT) if step.transposed else (first, pools)

    apply = on_tokens(operator, shape, step.tokens)
    exact = wkv7cupy.wkv7 if operator == "advance" else wkv7cupy.time_mix
    want = apply(exact, first[:sequences].float(), wide=True, **packing)
    ours = getattr(wkv7cupy, operator)
    got = apply(ours, pools[0], **options)
    ends = options["save_to"][:, -1].long() if saves else slice(None)
    if not (error := layer.relative_error([got, pools[0][ends]], want)) <= 1e-2:
        raise WrongResult(f"the error is {error:.1e}, over 1e-2, for {operator} on {name}")

    row: Row = {operator: name}
    for label, function in ({"wkv7cupy": ours} | bench.peers_for(operator)).items():
        try:
            milliseconds = graph_ms(lambda f=function: [apply(f, pool, **options) for pool in pools])
            row[f"{label} µs"] = 1e3 * milliseconds / len(pools)
        except NotImplementedError:
            row[f"{label} µs"] = ""
    moved = (sequences + (saves or sequences)) * first[0].nbytes + (7 if operator == "advance" else 9) * got.nbytes
    return row | {"floor µs": 1e3 * bench.floor_ms(moved), "error": error}


def decoding(bench: Bench) -> Iterator[Row]:
    return (time_step(bench, "time_mix_advance", name, step) for name, step in SINGLE_TOKENS.items())


def steps(bench: Bench) -> Iterator[Row]:
    return (time_step(bench, "advance", name, step) for name, step in STEPS.items())


def pool_accuracy(_: Bench) -> Iterator[Row]:
    """The state after decoding token by token, against that of a float32 pool."""
    tokens = wkv7_tokens((DECODED_TOKENS, 1, 1, 8, SIZE))
    dtypes = torch.float32, torch.float16, torch.bfloat16
    exact, *pools = (torch.zeros(1, 8, SIZE, SIZE, dtype=dtype, device=layer.DEVICE) for dtype in dtypes)
    for token in zip(*tokens):
        for pool in exact, *pools:
            wkv7cupy.advance(*token, pool, decay="logit")
    for pool in pools:
        yield {f"pool after {DECODED_TOKENS:,} tokens": str(pool.dtype), "error": layer.relative_error([pool], [exact])}
