"""The operations, for any kind of array on any device: put the inputs in the kernels' form and name the results.

Each takes the `Problem` that `kind.check` returned for the same arguments. `tokens` are in the order of
`_checks.TOKENS`, with any strides. `offsets` and `slots` are arrays of this kind, on the tokens' device or on the CPU,
or NumPy arrays.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from . import _checks
from ._problem import Problem
from .reference import Gradients

if TYPE_CHECKING:
    from ._arrays.kind import EagerKind, Kind

Array = Any
Results = dict[str, tuple[tuple[int, ...], str]]  # each result's shape and dtype, by name

TOKEN_ALIGNMENT = 16


def forward(
    kind: Kind,
    problem: Problem,
    tokens: Sequence[Array],
    state: Array | None,
    mask: Array | None,
    offsets: Array | None,
    *,
    return_state: bool,
    save: bool,
) -> tuple[Array, Array | None, Array | None]:
    """Return `y`, the final state if `return_state`, and if `save` the bytes that `backward` needs."""
    inputs, integers = _inputs(kind, problem, "forward", tokens, state, mask, offsets)
    results: Results = {"y": (problem[:4], problem.dtype)}
    if return_state:
        results["final"] = (state_shape(problem), state_dtype(problem))
    if save:
        results["saved"] = ((kind.saved_bytes(problem, tokens[0]),), "uint8")
    out = kind.execute("forward", problem, inputs, integers, results)
    return out["y"], out.get("final"), out.get("saved")


def backward(
    kind: Kind,
    problem: Problem,
    tokens: Sequence[Array],
    state: Array | None,
    mask: Array | None,
    offsets: Array | None,
    saved: Array,
    dy: Array,
    dfinal: Array | None,
) -> Gradients:
    """Return each input's gradient, in its shape and dtype. `dy` and `dfinal` may have any float dtype."""
    inputs, integers = _inputs(kind, problem, "forward", tokens, state, mask, offsets)
    inputs["saved"] = kind.dense(saved, "uint8", TOKEN_ALIGNMENT)
    inputs["dy"] = kind.dense(dy, problem.dtype, TOKEN_ALIGNMENT)
    if dfinal is not None:
        inputs["dfinal"] = kind.dense(dfinal, state_dtype(problem))
    results: Results = {"d" + name: (problem[:4], problem.dtype) for name in "rkvab"}
    results["dw"] = (problem[:4], problem.w_dtype)
    if state is not None:
        results["dstate"] = (state_shape(problem), state_dtype(problem))
    out = kind.execute("backward", problem, inputs, integers, results)
    dstate = None
    if state is not None:
        shape, dtype, _ = kind.describe(state)
        if _is_shared(problem, state):
            dstate = kind.total(out["dstate"], dtype).reshape(shape)
        else:
            dstate = kind.dense(out["dstate"], dtype)
    return Gradients(out["dr"], out["dw"], out["dk"], out["dv"], out["da"], out["db"], dstate)


def advance(
    kind: EagerKind,
    problem: Problem,
    tokens: Sequence[Array],
    pool: Array,
    mask: Array | None,
    offsets: Array | None,
    slots: Array | None,
) -> Array:
    """Return `y`, and update `pool` in place."""
    kind.check_writable("state", pool)
    shape = pool.shape
    stride = _checks.check_pool_strides(shape, kind.strides(pool))
    if slots is not None:
        slots, wide = _indices(kind, "slots", slots, tokens[0], _checks.check_slot_values, shape[0])
    inputs, integers = _inputs(kind, problem, "advance", tokens, None, mask, offsets)
    inputs["state"] = inputs["final"] = pool
    integers["state_stride"], integers["pool_size"] = stride, shape[0]
    if slots is not None:
        inputs["slots"], integers["slots_wide"] = slots, wide
    return kind.execute("advance", problem, inputs, integers, {"y": (problem[:4], problem.dtype)})["y"]


def states(kind: Kind, problem: Problem, tokens: Sequence[Array], state: Array | None, mask: Array | None) -> Array:
    """Return the state after each `problem.every` tokens."""
    inputs, integers = _inputs(kind, problem, "states", tokens, state, mask, None)
    shape = (problem.batch, problem.length // problem.every, problem.heads, problem.size, problem.size)
    return kind.execute("states", problem, inputs, integers, {"history": (shape, state_dtype(problem))})["history"]


def summarize(kind: Kind, problem: Problem, tokens: Sequence[Array], mask: Array | None) -> Array:
    """From w, k, v, a, b, return Z above M, as `[B, H, 2N, N]`, such that S_end = S_start M + Z."""
    return _summary(kind, problem, "summarize", tokens, mask)


def summarize_adjoint(kind: Kind, problem: Problem, tokens: Sequence[Array], mask: Array | None) -> Array:
    """From r, w, a, b, dy, return dZ above Mᵀ, as `[B, H, 2N, N]`, such that dS_start = dS_end Mᵀ + dZ."""
    return _summary(kind, problem, "summarize_adjoint", tokens, mask)


def place_offsets(kind: Kind, problem: Problem, offsets: Array, like: Array) -> tuple[Array, bool]:
    """Return `cu_seqlens` as the kernels read it, validated if it can be, and whether it is int64."""
    return _indices(kind, "cu_seqlens", offsets, like, _checks.check_offset_values, problem.length)


def state_shape(problem: Problem) -> tuple[int, ...]:
    return problem.sequences, problem.heads, problem.size, problem.size


def state_dtype(problem: Problem) -> str:
    return "float64" if problem.dtype == "float64" else "float32"


def _summary(kind: Kind, problem: Problem, operation: str, tokens: Sequence[Array], mask: Array | None) -> Array:
    inputs, integers = _inputs(kind, problem, operation, tokens, None, mask, None)
    shape = (problem.batch, problem.heads, 2 * problem.size, problem.size)
    return kind.execute(operation, problem, inputs, integers, {"summary": (shape, state_dtype(problem))})["summary"]


def _is_shared(problem: Problem, state: Array) -> bool:
    return len(state.shape) == 3 or state.shape[0] != problem.sequences


def _inputs(
    kind: Kind,
    problem: Problem,
    operation: str,
    tokens: Sequence[Array],
    state: Array | None,
    mask: Array | None,
    offsets: Array | None,
) -> tuple[dict[str, Array], dict[str, int]]:
    """Return the arrays that the kernels read, and the integers that say how."""
    inputs: dict[str, Array] = {}
    integers: dict[str, int] = {}
    if offsets is not None:  # first, so that bad values are refused before any copy is launched
        inputs["offsets"], integers["offsets_wide"] = place_offsets(kind, problem, offsets, tokens[0])
    if mask is not None:
        _, dtype, device = kind.describe(mask)
        if dtype != "bool" and device == _checks.CPU and kind.is_concrete(mask):
            _checks.check_mask_values(kind.to_numpy(mask))
    dense, dtype = kind.dense, problem.dtype
    for name, x in zip(_checks.TOKENS[operation], tokens):
        inputs[name] = dense(x, problem.w_dtype if name == "w" else dtype, TOKEN_ALIGNMENT)
    if state is not None:
        inputs["state"] = dense(state, state_dtype(problem))
        integers["state_stride"] = 0 if _is_shared(problem, state) else problem.heads * problem.size**2
    if mask is not None:
        inputs["mask"] = dense(mask, "bool")
    return inputs, integers


def _indices(
    kind: Kind, name: str, x: Array, like: Array, check_values: Callable[[np.ndarray, int], None], limit: int
) -> tuple[Array, bool]:
    """Return `x` on the device of `like` as int32 or int64, and whether it is the latter."""
    _, dtype, device = kind.describe_indices(x)
    if device == _checks.CPU and kind.is_concrete(x):
        values = x if isinstance(x, np.ndarray) else kind.to_numpy(x)
        check_values(values, limit)
        if kind.is_capturing(like):
            raise ValueError(
                f"{name} is on the host, so a CUDA graph being captured cannot upload it: pass it as a GPU array"
            )
        x = kind.from_numpy(values.astype(np.int64), like)
        _, dtype, _ = kind.describe(x)
    elif os.environ.get("WKV7CUPY_CHECK") == "1" and kind.is_concrete(x) and not kind.is_capturing(like):
        check_values(kind.to_numpy(x), limit)
    x = kind.dense(x, "int32" if dtype == "int32" else kind.widest_integer)
    return x, dtype != "int32" and kind.widest_integer == "int64"
