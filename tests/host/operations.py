"""The public calls on a test machine, from and to dictionaries of NumPy arrays."""

import contextlib

import numpy as np

import wkv7cupy
from wkv7cupy import _arrays
from wkv7cupy._operators.wkv7 import SUMMARIZE, SUMMARIZE_ADJOINT

TOKENS = "rwkvab"


@contextlib.contextmanager
def placed(machine, x, mutable=()):
    """Yields `x` as the machine's arrays. Afterwards they must be unchanged, and nothing around any buffer written."""
    memory = machine.memory
    arrays = {name: memory.copy(name, array) for name, array in x.items()}
    with machine.attached():
        yield arrays
    assert memory.overruns() == []
    assert [
        name for name in x if name not in mutable and memory.read(arrays[name]).tobytes() != x[name].tobytes()
    ] == []


def read(machine, results):
    return {name: machine.memory.read(array) for name, array in results.items() if array is not None}


def call(function, x, **options):
    tokens = (x[name] for name in TOKENS)
    return function(*tokens, x.get("state"), mask=x.get("mask"), cu_seqlens=x.get("offsets"), **options)


def forward(machine, x, **options):
    with placed(machine, x) as x:
        y, final = call(wkv7cupy.wkv7, x, **options)
    return read(machine, {"y": y, "final": final})


def train(machine, x, **options):
    """Forward, then backward: y, final, dr, dw, dk, dv, da, db and, given a state, dstate."""
    with placed(machine, x) as x:
        y, final, backward = call(wkv7cupy.vjp, x, **options)
        gradients = backward(x["dy"], x.get("dfinal"))._asdict()
    return read(machine, {"y": y, "final": final} | {f"d{name}": array for name, array in gradients.items()})


def advance(machine, x, *, layer=np.s_[:], **options):
    """Advances the pool `x["state"][layer]`. `final` is all of `x["state"]` afterwards."""
    with placed(machine, x, mutable=["state"]) as x:
        y = call(wkv7cupy.advance, x | {"state": x["state"][layer]}, slots=x.get("slots"), **options)
    return read(machine, {"y": y, "final": x["state"]})


def states(machine, x, **options):
    with placed(machine, x) as x:
        history = wkv7cupy.states(*(x[name] for name in "wkvab"), x.get("state"), mask=x.get("mask"), **options)
    return machine.memory.read(history)


def summarize(machine, x, *, decay, kernel, adjoint=False):
    """What the ranks of `wkv7cupy.distributed` exchange."""
    operator = SUMMARIZE_ADJOINT if adjoint else SUMMARIZE
    with placed(machine, x) as x:
        summary = _arrays.call(operator, [x.get(spec.name) for spec in operator.inputs], decay, kernel)["summary"]
    return machine.memory.read(summary)
