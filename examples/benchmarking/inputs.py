"""RWKV-7-like random inputs on the GPU, and the check of results against the reference."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import cupy as cp
import ml_dtypes
import numpy as np

import wkv7cupy

Shape = tuple[int, int, int, int]
DTYPES = {"bfloat16": ml_dtypes.bfloat16, "float32": np.float32}
BOUNDS = {"bfloat16": 8e-3, "float32": 2e-5}
CHECKED = 64  # tokens compared with the reference
MARGIN = 96  # tokens over which these decays shrink a state, or its gradient, to nothing


@dataclass(frozen=True)
class Case:
    shape: Shape
    dtype: str = "bfloat16"
    decay: str = "loglog"
    offsets: tuple[int, ...] | None = None
    masked: float = 0.0  # the share of tokens that are masked
    strong: float = 0.0  # the share of decays that are 1e-30 rather than above 0.5
    normal_w: bool = False  # standard normal, whatever decays that means
    reverse: bool = False
    wide_w: bool = False  # float32 beside 16-bit inputs

    @property
    def tensor_bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(DTYPES[self.dtype]).itemsize


@cache
def sample(size: int, dtype: str, decay: str, strong: float) -> list[np.ndarray]:
    """r, w, k, v, a, b and dy for an odd number of heads, so that repeating them fills every head differently."""
    rng = np.random.default_rng(0)
    r, logit, k, v, key, gate, dy = rng.standard_normal((7, 2**19 // size + 1, size), np.float32)
    logit, key = 2 * logit - 1, key / np.linalg.norm(key, axis=-1, keepdims=True)
    log_d = np.where(rng.random(r.shape) < strong, math.log(1e-30), -math.exp(-0.5) / (1 + np.exp(-logit)))
    w = {"factor": np.exp(log_d), "log": log_d, "loglog": np.log(-log_d), "logit": logit}[decay]
    return [x.astype(DTYPES[dtype]) for x in (r, w, k, v, -key, key / (1 + np.exp(-gate)), dy)]


def repeat(block: np.ndarray, shape: tuple[int, ...]) -> cp.ndarray:
    """Fill a GPU array with copies of `block`: gigabytes in milliseconds, with no temporaries."""
    count = math.prod(shape)
    bits = cp.tile(cp.asarray(block.ravel().view(f"u{block.itemsize}")), -(-count // block.size))
    return bits.view(block.dtype)[:count].reshape(shape)


def to_host(x: cp.ndarray, where: Any) -> np.ndarray:
    return cp.asnumpy(x.view(f"u{x.itemsize}")[where]).view(x.dtype)


def relative_error(got: np.ndarray, want: np.ndarray) -> float:
    scale = np.linalg.norm(want) or 1.0  # one token from a zero state has gradients that are exactly zero
    return float(np.linalg.norm(got.astype(np.float64) - want) / scale)


class Inputs:
    def __init__(self, case: Case) -> None:
        self.case = case
        *self.tokens, self.dy = (
            repeat(x, case.shape) for x in sample(case.shape[3], case.dtype, case.decay, case.strong)
        )
        if case.wide_w:
            self.tokens[1] = repeat(sample(case.shape[3], "float32", case.decay, case.strong)[1], case.shape)
        if case.normal_w:
            noise = np.random.default_rng(1).standard_normal(2**19 + case.shape[3])
            self.tokens[1] = repeat(noise.astype(self.tokens[1].dtype), case.shape)
        self.options: dict[str, Any] = {"decay": case.decay}
        if case.reverse:
            self.options["reverse"] = True
        if case.masked:
            self.options["mask"] = cp.asarray(np.random.default_rng(0).random(case.shape[:2]) >= case.masked)
        if case.offsets:
            self.options["cu_seqlens"] = cp.asarray(np.array(case.offsets, np.int32))

    def error(self, y: cp.ndarray, y_training: cp.ndarray, grads: list[cp.ndarray]) -> float:
        """The largest relative error among the results, on a few tokens in the middle of the last head.

        The reference would take minutes over everything. It needs only a margin on each side of those tokens.
        """
        margin = MARGIN if self.case.shape[1] > 2 * MARGIN + CHECKED else 0
        length = 2 * margin + CHECKED if margin else self.case.shape[1]
        start = (self.case.shape[1] - length) // 2
        window = np.s_[-1:, start : start + length, -1:]
        options = dict(self.options)
        if self.case.masked:
            options["mask"] = to_host(options["mask"], window[:2])
        if self.case.offsets:
            options["cu_seqlens"] = np.unique(np.clip(np.array(self.case.offsets) - start, 0, length))
        *tokens, dy = (to_host(x, window).astype(np.float64) for x in (*self.tokens, self.dy))
        y_wanted, _, backward = wkv7cupy.reference.vjp(*tokens, **options)
        pairs = zip((y, y_training, *grads), (y_wanted, y_wanted, *backward(dy)[:6]), strict=True)
        middle = np.s_[:, margin : length - margin]
        return float(np.max([relative_error(to_host(got, window)[middle], want[middle]) for got, want in pairs]))
