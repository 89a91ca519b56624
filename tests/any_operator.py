"""`wkv7`, the time mix and the token shift alike, from and to dictionaries of arrays."""

import numpy as np
from host import cases, layer, operations

import wkv7cupy

OPERATORS = ("wkv7", "mix", "shift")
WEIGHTS = (*layer.WEIGHTS, "mix")


def inputs(operator, shape, dtype="float32", state="own", **options):
    """With the results' gradients. The token shift has H N channels, and no shared state."""
    if operator == "wkv7":
        x = cases.inputs(shape, dtype, "logit", state="shared" if state == "bare" else state, **options)
    elif operator == "mix":
        x = layer.mix_inputs(shape, dtype, wide=True, state="shared" if state == "bare" else state, **options)
    else:
        return layer.shift_inputs((*shape[:2], shape[2] * shape[3]), dtype, mixes=2, wide=True, **options)
    return x | {"state": x["state"][0]} if state == "bare" else x


def differentiable(x):
    return {name: x[name] for name in x if name not in layer.SEQUENCES and not name.startswith("d")}


def outputs(x):
    return dict(zip(("y", "final"), operations.call(wkv7cupy.wkv7, x, decay="logit"))) if "a" in x else layer.outputs(x)


def check(results, x):
    """Against the reference. `results` has the outputs, and `dx` for each input `x`."""
    truths = cases.expected(x, decay="logit") if "a" in x else layer.expected(x)
    assert results.keys() == truths.keys()
    bound = cases.bound("scan" if x["r"].dtype == np.float32 else "tile", "float32") if "a" in x else layer.bound(x)
    cases.assert_within(bound, results, truths)


def axis_of(letter, name, x):
    """Where the array `x[name]` has B, T, H or N, or None. The token shift's channels count as H."""
    base, shape = name.removeprefix("d"), x[name].shape
    if base in ("state", "final", "last"):
        is_own = "offsets" not in x and len(shape) != 3 and shape[0] > 1
        axes = (("B" if is_own else "-") + "HN-"[: 1 if len(shape) == 2 else 3])[-len(shape) :]
    else:
        axes = {"mix": "-H", "offsets": "-"}.get(base) or ("HN" if base in WEIGHTS else "BTHN"[: len(shape)])
    return axes.index(letter) if letter in axes else None
