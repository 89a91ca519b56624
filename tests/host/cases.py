"""Inputs like a trained model's, what the reference makes of them, and how far a result is from that."""

import ml_dtypes
import numpy as np

from wkv7cupy import reference

from .operations import TOKENS

DTYPES = {"float32": np.float32, "bfloat16": ml_dtypes.bfloat16, "float16": np.float16}
NEGLIGIBLE = 1e-5  # the least size that an element counts with, since some results are zero or underflow in float16
SLOW = 0.002


def as_w(log_d, decay):
    with np.errstate(divide="ignore"):
        return {"factor": np.exp(log_d), "log": log_d, "loglog": np.clip(np.log(-log_d), -6e4, 100)}[decay]


def inputs(shape, dtype, decay, *, w_dtype=None, state="own", masked=False, offsets=None, strength=1.0, seed=0):
    """Arrays under the plan's names. `state` is "own", "shared" or None. Tokens that must not count hold NaN.

    `strength` scales how fast the state is forgotten. At SLOW, it still matters after thousands of tokens.
    """
    batch, length, heads, size = shape
    rng = np.random.default_rng(seed)
    x = {name: rng.standard_normal(shape) for name in (*TOKENS, "dy")}
    key = x["a"] / np.linalg.norm(x["a"], axis=-1, keepdims=True)
    x["a"], x["b"] = -key, key * rng.random(shape) * min(20 * strength, 1)
    logit = 2 * x["w"] - 1
    log = -np.exp(-0.5) / (1 + np.exp(-logit)) * strength
    x["w"] = logit + np.log(strength) if decay == "logit" else as_w(log, decay)

    live = rng.random((batch, length)) > (0.3 if masked else -1)
    counted = live if offsets is None else live & (np.arange(length) < offsets[-1])
    for name, array in x.items():
        array[~counted] = np.nan
        x[name] = array.astype(DTYPES[w_dtype if name == "w" and w_dtype else dtype])
    if masked:
        x["mask"] = live
    if offsets is not None:
        x["offsets"] = np.asarray(offsets)

    sequences = batch if offsets is None else len(offsets) - 1
    if state:
        x["state"] = rng.standard_normal((1 if state == "shared" else sequences, heads, size, size), np.float32)
        x["dfinal"] = rng.standard_normal((sequences, heads, size, size), np.float32)
    return x


def expected(x, *, decay, reverse=False):
    """The reference's float64 results, under the plan's names."""
    wide = {name: x[name].astype(np.float64) for name in (*TOKENS, "state", "dy", "dfinal") if name in x}
    y, final, backward = reference.vjp(
        *(wide[name] for name in TOKENS),
        wide.get("state"),
        decay=decay,
        mask=x.get("mask"),
        cu_seqlens=x.get("offsets"),
        reverse=reverse,
    )
    gradients = zip((*TOKENS, "state"), backward(wide["dy"], wide.get("dfinal")), strict=True)
    return {"y": y, "final": final} | {f"d{name}": value for name, value in gradients if value is not None}


def error(result, truth):
    """The relative error in norm, or a quarter of the relative error at the worst element if that is more."""
    assert result.shape == truth.shape
    if not truth.size:
        return 0.0
    difference, scale = np.abs(result.astype(np.float64) - truth), np.maximum(np.abs(truth), NEGLIGIBLE)
    return float(np.maximum(np.linalg.norm(difference) / np.linalg.norm(scale), difference.max() / scale.max() / 4))


def errors(results, truths):
    return {name: error(result, truths[name]) for name, result in results.items()}


def bound(kernel, dtype):
    return 8e-3 if kernel == "tile" else 2e-5 if dtype == "float32" else 2.5e-3


def assert_within(limit, results, truths):
    """On a tiny tensor, rounding the true values to the result's dtype can exceed the limit, and then sets it."""
    found = errors(results, truths)
    rounding = errors({name: truths[name].astype(result.dtype) for name, result in results.items()}, truths)
    beyond = [name for name in found if not found[name] <= max(limit, 1.2 * rounding[name])]
    assert not beyond, f"{beyond} beyond {limit}: " + ", ".join(f"{name} {found[name]:.1e}" for name in found)


def assert_same_bits(results, others):
    assert [name for name in results if results[name].tobytes() != others[name].tobytes()] == []
