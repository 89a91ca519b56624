"""The checked description of a call: everything a plan depends on, and no array."""

from __future__ import annotations

from typing import NamedTuple

DECAY_FORMS = ("factor", "log", "loglog", "logit")
ELEMENT_TYPES = ("float32", "bfloat16", "float16")
TILE_HEAD_SIZES = (16, 32, 64, 128, 256)
TILE_CAPABILITY = 80


class Problem(NamedTuple):
    batch: int
    length: int
    heads: int
    size: int
    dtype: str
    w_dtype: str
    decay: str
    kernel: str
    sequences: int  # `batch`, unless packed
    packed: bool = False
    reverse: bool = False
    every: int = 0  # tokens between the states that `states` returns


class Device(NamedTuple):
    capability: int  # 90 for sm_90
    multiprocessors: int
