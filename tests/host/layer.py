"""Inputs for the time mix and the token shift, and their calls from and to dictionaries of arrays."""

import numpy as np

import wkv7cupy
from wkv7cupy import TimeMixWeights

from . import cases, operations

TOKENS, RESIDUAL, WEIGHTS = ("r", "w", "k", "v", "rate", "g"), ("v_first", "v_gate"), TimeMixWeights._fields
SEQUENCES = ("mask", "offsets")


def _tokens(names, shape, dtype, masked, offsets, rng):
    """Tokens that must not count hold NaN."""
    x = {name: rng.standard_normal(shape).astype(cases.DTYPES[dtype]) for name in names}
    live = rng.random(shape[:2]) > (0.3 if masked else -1)
    for array in x.values():
        array[~(live if offsets is None else live & (np.arange(shape[1]) < offsets[-1]))] = np.nan
    return x | ({"mask": live} if masked else {}) | ({} if offsets is None else {"offsets": np.asarray(offsets)})


def mix_inputs(shape, dtype, *, residual=True, wide=False, state="own", masked=False, offsets=None, slow=False, seed=0):
    """If `slow`, the state still matters after thousands of tokens."""
    rng, (batch, _, heads, size) = np.random.default_rng(seed), shape
    x = _tokens((*TOKENS, *RESIDUAL * residual, "dout"), shape, dtype, masked, offsets, rng)
    if not state:
        x["r"] += x["k"]  # keeps k·r from zero, where the norm would magnify any rounding at a first token
    centres = {"w0": -8 if slow else -3, "a0": -3 * slow, "k_k": 0.8, "k_a": 0.5 if slow else 1, "norm_weight": 1}
    for name in WEIGHTS[: 7 + residual]:
        weight = rng.normal(centres.get(name, 0), {"w0": 2, "r_k": 0.1}.get(name, 0.3), (heads, size))
        x[name] = weight.astype(np.float32 if wide else cases.DTYPES[dtype])
    sequences = batch if offsets is None else len(offsets) - 1
    if state:
        x["state"] = rng.standard_normal((1 if state == "shared" else sequences, heads, size, size), np.float32)
        x["dfinal"] = rng.standard_normal((sequences, heads, size, size), np.float32)
    return x


def shift_inputs(shape, dtype, *, mixes=6, wide=False, last=True, masked=False, offsets=None, seed=0):
    rng, (batch, _, width) = np.random.default_rng(seed), shape
    x = _tokens(["x", *(f"dmixed{m}" for m in range(mixes))], shape, dtype, masked, offsets, rng)
    x["mix"] = rng.random((mixes, width)).astype(np.float32 if wide else cases.DTYPES[dtype])
    for name in ("last", "dfinal") * last:
        x[name] = rng.standard_normal((batch if offsets is None else len(offsets) - 1, width)).astype(x["x"].dtype)
    return x


def call_mix(function, x, **options):
    options = {**{name: x.get(name) for name in (*RESIDUAL, "mask")}, "cu_seqlens": x.get("offsets"), **options}
    return function(*(x[name] for name in TOKENS), TimeMixWeights(*map(x.get, WEIGHTS)), x.get("state"), **options)


def call_shift(function, x, **options):
    return function(
        x["x"], x["mix"], x.get("last"), **{"mask": x.get("mask"), "cu_seqlens": x.get("offsets"), **options}
    )


def outputs(x, library=wkv7cupy, **options):
    """Of whichever operator `x` is for."""
    if "mix" not in x:
        return dict(zip(("out", "final"), call_mix(library.time_mix, x, **options)))
    mixed, final = call_shift(library.token_shift, x, **options)
    return {**{f"mixed{m}": each for m, each in enumerate(mixed)}, "final": final}


def train(x, library=wkv7cupy, **options):
    """Forward, then backward. `library` may be the reference."""
    if "mix" in x:
        mixed, final, backward = call_shift(library.token_shift_vjp, x, **options)
        results = {f"mixed{m}": each for m, each in enumerate(mixed)}
        gradients = backward([x[f"d{name}"] for name in results], x.get("dfinal"))._asdict()
    else:
        out, final, backward = call_mix(library.time_mix_vjp, x, **options)
        results, gradients = {"out": out}, backward(x["dout"], x.get("dfinal"))._asdict()
        gradients |= gradients.pop("weights")._asdict()
    return results | {"final": final} | {f"d{name}": each for name, each in gradients.items() if each is not None}


def expected(x, **options):
    return train(x, wkv7cupy.reference, **options)


def bound(x):
    """The token shift rounds once, which `assert_within` allows for."""
    if "mix" in x:
        return 2e-5
    return 5e-5 if x["r"].dtype == np.float32 else 1e-2 if x["r"].shape[3] >= 64 else 2.5e-2


def check(machine, x, kernel=None, **options):
    """Trains on a test machine, asserts that every result is within the bound, and returns them."""
    with operations.placed(machine, x) as placed:
        results = operations.read(machine, train(placed, **options | ({"kernel": kernel} if kernel else {})))
    truths = expected(x, **options)
    assert results.keys() == truths.keys()
    cases.assert_within(bound(x), results, truths)
    return results
