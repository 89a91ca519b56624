"""Inputs like a trained model's, what the reference makes of them, and how far a result is from that."""

import ml_dtypes
import numpy as np

from wkv7cupy import reference

from .operations import TOKENS

DTYPES = {"float32": np.float32, "bfloat16": ml_dtypes.bfloat16, "float16": np.float16}


def inputs(shape, dtype, decay, *, w_dtype=None, state="own", masked=False, offsets=None, seed=0):
    """Arrays under the plan's names. `state` is "own", "shared" or None. Tokens that must not count hold NaN."""
    batch, length, heads, size = shape
    rng = np.random.default_rng(seed)
    x = {name: rng.standard_normal(shape) for name in (*TOKENS, "dy")}
    key = x["a"] / np.linalg.norm(x["a"], axis=-1, keepdims=True)
    x["a"], x["b"] = -key, key * rng.random(shape)
    logit = 2 * x["w"] - 1
    log = -np.exp(-0.5) / (1 + np.exp(-logit))
    x["w"] = {"factor": np.exp(log), "log": log, "loglog": np.log(-log), "logit": logit}[decay]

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
    difference = np.abs(result.astype(np.float64) - truth)
    if not difference.any():
        return 0.0
    with np.errstate(divide="ignore", invalid="ignore"):
        return float(
            np.maximum(np.linalg.norm(difference) / np.linalg.norm(truth), difference.max() / np.abs(truth).max() / 4)
        )


def errors(results, truths):
    return {name: error(result, truths[name]) for name, result in results.items()}
