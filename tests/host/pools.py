"""The three calls on a pool, from and to dictionaries of arrays, and what the references say that they do."""

from functools import partial

import numpy as np

import wkv7cupy
from wkv7cupy import reference

from . import cases, layer, operations

STORING = {"float32": 0, "float16": 5e-4, "bfloat16": 4e-3}  # what rounding a state once adds to its error


def call(x, view, **options):
    """`view(x["pool"])` is the pool. Which operator it is follows from the names in `x`."""
    pool, options = view(x["pool"]), {**options, "slots": x.get("slots"), "save_to": x.get("save_to")}
    if "mix" in x:
        mixed = layer.call_shift(wkv7cupy.token_shift_advance, {**x, "last": pool}, **options)
        return {f"mixed{m}": each for m, each in enumerate(mixed)}
    if "rate" in x:
        return {"out": layer.call_mix(wkv7cupy.time_mix_advance, {**x, "state": pool}, **options)}
    return {"y": operations.call(wkv7cupy.advance, {**x, "state": pool}, decay="log", **options)}


def _reference(x, states, mask):
    x = x | {"state": states, "last": states, "mask": mask}
    if "a" in x:
        return dict(zip(("y", "final"), operations.call(partial(reference.wkv7, decay="log"), x)))
    return layer.outputs(x, reference)


def expected(x, pool):
    """The outputs, and the state of each slot that is written. Each comes from a run that stops at its token."""
    shape = x["x" if "mix" in x else "r"].shape[:2]
    offsets = x.get("offsets", np.arange(shape[0] + 1) * shape[1])
    slots, position = x.get("slots", np.arange(len(offsets) - 1)), np.arange(shape[0] * shape[1]).reshape(shape)
    spans = [(i, position[(position >= offsets[i]) & (position < offsets[i + 1])]) for i in np.flatnonzero(slots >= 0)]
    live = np.isin(position, np.concatenate([[], *(span for _, span in spans)])) & x.get("mask", True)
    starts = pool[slots].astype(np.float64)
    outputs = _reference(x, starts, live)
    final = outputs.pop("final")
    if "save_to" not in x:
        return outputs, {slots[i]: final[i] for i, _ in spans}
    saves = [(i, token) for i, span in spans for token in span if x["save_to"].flat[token] >= 0]
    until = {t: _reference(x, starts, live & (position >= offsets[i]) & (position <= t))["final"][i] for i, t in saves}
    return outputs, {x["save_to"].flat[token]: state for token, state in until.items()}


def layer_of(transposed=False):
    return (lambda pool: pool[:, 1].transpose(0, 1, 3, 2)) if transposed else lambda pool: pool[:, 1]


def run(machine, x, view, **options):
    """Returns the outputs, and all of `x["pool"]` afterwards. With no machine it runs on the CPU path."""
    if machine is None:
        x = x | {"pool": x["pool"].copy()}
        return call(x, view), x["pool"]
    with operations.placed(machine, x, mutable=["pool"]) as placed:
        outputs = call(placed, view, **options)
    return operations.read(machine, outputs), machine.memory.read(placed["pool"])


def check(machine, x, bound, transposed=False, **options):
    """On layer 1 of the pool. Asserts that the outputs and written slots are right, and that nothing else changed."""
    view, before = layer_of(transposed), x["pool"].copy()
    (outputs, after), (truths, written) = run(machine, x, view, **options), expected(x, view(before))
    cases.assert_within(bound, outputs, truths)
    for slot, state in written.items():
        assert cases.error(view(after)[slot], state) <= bound + STORING[after.dtype.name], f"slot {slot}"
        view(before)[slot] = view(after)[slot]
    assert after.tobytes() == before.tobytes()
    return outputs, after
