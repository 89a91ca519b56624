"""The plan's operations on NumPy arrays. Every buffer is guarded, outputs start as NaN, and inputs must not change."""

import numpy as np

from wkv7cupy import _plan
from wkv7cupy._problem import Problem

TOKENS = "rwkvab"


def problem_of(x, *, decay, kernel="auto", reverse=False, every=0):
    batch, length, heads, size = x["w"].shape
    packed = "offsets" in x
    sequences = len(x["offsets"]) - 1 if packed else batch
    dtypes = x["a"].dtype.name, x["w"].dtype.name
    return Problem(batch, length, heads, size, *dtypes, decay, kernel, sequences, packed, reverse, every)


def execute(machine, operation, problem, x, reads, outputs, in_place=False):
    """Runs one operation on those arrays of `x` that it `reads`. `outputs` maps names to shapes and dtypes."""
    plan = _plan.plan(operation, problem, machine.device)
    memory = machine.memory
    inputs = {name: memory.copy(name, x[name]) for name in reads if name in x}
    results = {name: memory.empty(name, *kind) for name, kind in outputs.items()}
    workspace = memory.empty("workspace", (plan.workspace_bytes,), np.uint8)
    if in_place:
        results["final"] = inputs["state"]
    arguments = {name: memory.address(array) for name, array in {**inputs, **results, "workspace": workspace}.items()}
    if "state" in inputs and (in_place or len(x["state"]) > 1):
        arguments["state_stride"] = x["state"][0].size
    if "slots" in inputs:
        arguments["pool_size"] = len(x["state"])
    arguments |= {f"{name}_wide": int(x[name].itemsize == 8) for name in ("offsets", "slots") if name in inputs}
    machine.run(plan, arguments)
    for name, array in inputs.items():
        if array is not results.get("final"):
            assert memory.read(array).tobytes() == x[name].tobytes(), f"{operation} changed {name}"
    return {name: memory.read(array) for name, array in results.items()}


def state_kind(problem):
    return (problem.sequences, problem.heads, problem.size, problem.size), np.float32


def forward(machine, x, *, save=False, return_state=True, **options):
    problem = problem_of(x, **options)
    outputs = {"y": (x["r"].shape, x["r"].dtype)}
    if return_state:
        outputs["final"] = state_kind(problem)
    if save:
        outputs["saved"] = (_plan.saved_bytes(problem),), np.uint8
    return execute(machine, "forward", problem, x, [*TOKENS, "state", "mask", "offsets"], outputs)


def train(machine, x, **options):
    """Forward, then backward: y, final, dr, dw, dk, dv, da, db and, given a state, dstate."""
    results = forward(machine, x, save=True, **options)
    problem = problem_of(x, **options)
    outputs = {f"d{name}": (x[name].shape, x[name].dtype) for name in TOKENS}
    if "state" in x:
        outputs["dstate"] = state_kind(problem)
    reads = [*TOKENS, "dy", "saved", "state", "dfinal", "mask", "offsets"]
    results |= execute(machine, "backward", problem, {**x, "saved": results.pop("saved")}, reads, outputs)
    if "state" in x and len(x["state"]) == 1:
        results["dstate"] = results["dstate"].sum(0, keepdims=True)
    return results


def advance(machine, x, **options):
    """`final` is the pool afterwards."""
    reads, outputs = [*TOKENS, "state", "mask", "offsets", "slots"], {"y": (x["r"].shape, x["r"].dtype)}
    return execute(machine, "forward", problem_of(x, **options), x, reads, outputs, in_place=True)


def states(machine, x, **options):
    p = problem_of(x, **options)
    history = (p.batch, p.length // p.every, p.heads, p.size, p.size), np.float32
    return execute(machine, "states", p, x, [*"wkvab", "state", "mask"], {"history": history})["history"]


def summarize(machine, x, *, adjoint=False, **options):
    p = problem_of(x, **options)
    operation, reads = ("summarize_adjoint", [*"rwab", "dy"]) if adjoint else ("summarize", [*"wkvab"])
    summary = (p.batch, p.heads, 2 * p.size, p.size), np.float32
    return execute(machine, operation, p, x, [*reads, "mask"], {"summary": summary})["summary"]
