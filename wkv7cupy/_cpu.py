"""Each operation on the CPU, through the reference. Buffers have the names that they have for the kernels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from . import reference
from ._problem import Problem

Buffers = Mapping[str, np.ndarray]


@np.errstate(over="ignore")  # a result too large for float16 becomes inf in silence, as on a GPU
def run(operation: str, problem: Problem, buffers: Buffers) -> None:
    _OPERATIONS[operation](problem, buffers)


def _tokens(x: Buffers) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    return x["r"], x["w"], x["k"], x["v"], x["a"], x["b"]


def _options(problem: Problem, x: Buffers) -> dict[str, Any]:
    return {"decay": problem.decay, "mask": x.get("mask"), "cu_seqlens": x.get("offsets"), "reverse": problem.reverse}


def _forward(problem: Problem, x: Buffers) -> None:
    x["y"][...], final = reference.wkv7(*_tokens(x), x.get("state"), **_options(problem, x))
    if "final" in x:
        x["final"][...] = final


def _backward(problem: Problem, x: Buffers) -> None:
    start = np.broadcast_to(x["state"], x["dstate"].shape) if "state" in x else None
    _, _, backward = reference.vjp(*_tokens(x), start, **_options(problem, x))
    for name, gradient in backward(x["dy"], x.get("dfinal"))._asdict().items():
        if gradient is not None:
            x["d" + name][...] = gradient


def _advance(problem: Problem, x: Buffers) -> None:
    pool, slots = x["state"], x.get("slots", np.arange(problem.sequences))
    served = slots >= 0
    start = np.zeros((problem.sequences, *pool.shape[1:]))
    start[served] = pool[slots[served]]
    live = np.zeros((problem.batch, problem.length), bool)
    lengths = np.diff(x["offsets"]) if problem.packed else np.full(problem.batch, problem.length)
    live.reshape(-1)[: lengths.sum()] = np.repeat(served, lengths)
    options = _options(problem, x)
    options["mask"] = live & x.get("mask", True)
    x["y"][...], final = reference.wkv7(*_tokens(x), start, **options)
    pool[slots[served]] = final[served]


def _states(problem: Problem, x: Buffers) -> None:
    state = x.get("state")
    for n in range(problem.length // problem.every):
        span = np.s_[:, n * problem.every : (n + 1) * problem.every]
        w, k, v, a, b = (x[name][span] for name in "wkvab")
        mask = x["mask"][span] if "mask" in x else None
        _, state = reference.wkv7(k, w, k, v, a, b, state, decay=problem.decay, mask=mask)  # r reaches only y
        x["history"][:, n] = state


def _identities(problem: Problem) -> np.ndarray:
    return np.broadcast_to(np.eye(problem.size), (problem.sequences, problem.heads, problem.size, problem.size))


def _summarize(problem: Problem, x: Buffers) -> None:
    w, k, v, a, b = (x[n] for n in "wkvab")
    zero, options = np.zeros(w.shape), _options(problem, x)
    _, offset = reference.wkv7(zero, w, k, v, a, b, **options)
    _, transition = reference.wkv7(zero, w, zero, zero, a, b, _identities(problem), **options)
    x["summary"][...] = np.concatenate([offset, transition], axis=2)


def _summarize_adjoint(problem: Problem, x: Buffers) -> None:
    r, w, a, b = (x[n] for n in "rwab")
    zero = np.zeros(w.shape)
    _, transition, backward = reference.vjp(r, w, zero, zero, a, b, _identities(problem), **_options(problem, x))
    x["summary"][...] = np.concatenate([backward(x["dy"]).state, transition.swapaxes(2, 3)], axis=2)


_OPERATIONS = {
    "forward": _forward,
    "backward": _backward,
    "advance": _advance,
    "states": _states,
    "summarize": _summarize,
    "summarize_adjoint": _summarize_adjoint,
}
