"""Eager calls at little cost to the host, which otherwise takes longer over a step of decoding than the GPU does.

A call that nothing observes skips PyTorch's dispatcher. And since validation and planning depend only on how the
arguments are laid out, a call laid out as an earlier one was repeats that one's launches at its own addresses.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _launch, _plan
from .._checks import CPU
from .._operations import TOKEN_ALIGNMENT, Results
from .._problem import Problem
from .torch_tensors import DTYPES, TENSORS, Tensors

_ORDINARY = frozenset((Tensor, torch.nn.Parameter, type(None)))
_MOST_RECORDS = 4096


def is_unobserved(arrays: Sequence[Any]) -> bool:
    """Whether these are plain memory, with no compiler, tracer, mode or transform waiting to see an operator."""
    return (
        not torch.compiler.is_compiling()
        and _ORDINARY.issuperset(map(type, arrays))
        and not arrays[0].is_meta
        and not torch._C._len_torch_dispatch_stack()
        and not torch._C._is_tracing()
        and not torch._C._are_functorch_transforms_active()
    )


class _Record(NamedTuple):
    inputs: tuple[tuple[str, int], ...]  # what the kernels call each array, and its place among the arguments
    integers: dict[str, int]
    results: tuple[tuple[str, tuple[int, ...], torch.dtype], ...]  # the workspace too
    launches: Sequence[Any]
    device: int
    has_indices: bool


_records: dict[tuple, _Record] = {}


def run(operation: Callable[..., object], arrays: Sequence[Any], options: tuple) -> dict[str, Tensor]:
    """Return by name the results of `operation(kind, *arrays, *options)`. `arrays` opens with the six token arrays."""
    layout = [
        x if x is None else (x.shape, x.stride(), x.dtype, x.get_device(), x.is_neg(), x._is_zerotensor())
        for x in arrays
    ]
    key = operation, options, *layout
    try:
        record = _records.get(key)
    except TypeError:
        record = None  # an option that cannot be hashed, which validation will name
    if record is not None and not (record.has_indices and os.environ.get("WKV7CUPY_CHECK") == "1"):
        at = record.integers.copy()
        for name, place in record.inputs:
            at[name] = arrays[place].data_ptr()
        if not (at["r"] | at["w"] | at["k"] | at["v"] | at["a"] | at["b"]) % TOKEN_ALIGNMENT:
            out, r = {}, arrays[0]
            for name, shape, dtype in record.results:
                # `empty_like` has no shape to parse.
                out[name] = x = torch.empty_like(r) if name == "y" else r.new_empty(shape, dtype=dtype)
                at[name] = x.data_ptr()
            _launch.enqueue(record.launches, at, record.device, TENSORS.stream(record.device))
            return out

    recorder = _Recorder(arrays)
    operation(recorder, *arrays, *options)
    if recorder.record is not None:
        if len(_records) >= _MOST_RECORDS:
            _records.clear()
        _records[key] = recorder.record
    return recorder.out


class _Recorder(Tensors):
    """Runs one operation, and notes how to repeat it if it ran on a GPU and on its arguments as they were."""

    def __init__(self, arrays: Sequence[Any]) -> None:
        self.arrays = arrays
        self.record: _Record | None = None

    def execute(
        self, operation: str, problem: Problem, inputs: dict[str, Tensor], integers: dict[str, int], results: Results
    ) -> dict[str, Tensor]:
        self.out = super().execute(operation, problem, inputs, integers, results)
        _, _, device = self.describe(inputs["w"])
        places = {id(x): place for place, x in enumerate(self.arrays) if x is not None}
        # A tensor passed twice would not show which of its places the next call's tensors are to be taken from.
        distinct = len(places) == sum(x is not None for x in self.arrays)
        if device != CPU and distinct and all(id(x) in places for x in inputs.values()):
            plan = _plan.plan(operation, problem, _launch.properties(device))
            if plan.workspace_bytes:
                results = results | {"workspace": ((plan.workspace_bytes,), "uint8")}
            self.record = _Record(
                tuple((name, places[id(x)]) for name, x in inputs.items()),
                integers,
                tuple((name, shape, DTYPES[dtype]) for name, (shape, dtype) in results.items()),
                plan.launches,
                device,
                "offsets" in inputs or "slots" in inputs,
            )
        return self.out
