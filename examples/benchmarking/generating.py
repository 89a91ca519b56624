"""`generate` by the wall clock, with all that it does, on a random model that is laid out for decoding."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch

from wkv7cupy.nn import RWKV7

from . import models
from .measure import Bench, Row, wall_ms

MODEL = 2048, 24  # the width and layers of the released 1.5B model
SAMPLING = {"top_p": 0.5, "presence_penalty": 0.2, "frequency_penalty": 0.2, "penalty_decay": 0.996, "seed": 0}


class Work(NamedTuple):
    lengths: list[int]  # of the replies
    prompt_length: int = 8
    has_equal_prompts: bool = False
    pool_dtype: torch.dtype = torch.float32


def unequal_lengths(count: int, mean: int) -> list[int]:
    """The quantiles of an exponential distribution, shuffled."""
    return random.Random(0).sample([math.ceil(-mean * math.log((i + 0.5) / count)) for i in range(count)], count)


WORK = {
    "1 reply of 512 tokens": Work([512]),
    "256 replies of 256, on a float16 pool": Work([256] * 256, pool_dtype=torch.float16),
    "1,024 replies of unequal lengths, 100 on average": Work(unequal_lengths(1024, 100)),
    "256 equal prompts of 1,024 tokens, to the first token": Work([1] * 256, 1024, has_equal_prompts=True),
}


def seconds(model: RWKV7, work: Work) -> float:
    """The median of three calls, after one that captures the graphs. A call ends when the host has every token."""
    prompts = torch.randint(model.vocab_size, (len(work.lengths), work.prompt_length))
    listed = (prompts[:1].expand_as(prompts) if work.has_equal_prompts else prompts).tolist()
    call = partial(model.generate, listed, work.lengths, pool_dtype=work.pool_dtype, **SAMPLING)
    return wall_ms(call, wait=lambda _: None, count=1) / 1e3


def generate(_: Bench) -> Iterator[Row]:
    model = models.random_model(*MODEL).lay_out_for_decoding()
    for name, work in WORK.items():
        taken = seconds(model, work)
        yield {"generate": name, "seconds": taken, "tokens a second": f"{sum(work.lengths) / taken:,.0f}"}
