"""Compiling ahead of the first call: on request, and at import."""

from __future__ import annotations

import os
from numbers import Integral
from typing import Any

from . import _operators
from ._cuda import copy, launch, runtime
from ._cuda.program import ELEMENT_TYPES, Program
from ._operators.wkv7.problem import MAX_HEAD_SIZE
from ._operators.wkv7.tile import TILE

failure_at_import: str | None = None


def precompile(head_size: int, dtype: Any) -> None:
    """Compile for the current GPU every kernel that a call with this head size and dtype can launch.

    `dtype` is "float32", "bfloat16" or "float16", or any library's dtype of that name.
    """
    if not isinstance(head_size, Integral):
        raise TypeError(f"head_size is {head_size!r}, but must be an integer")
    if not 1 <= int(head_size) <= MAX_HEAD_SIZE:
        raise ValueError(f"head_size is {head_size}, but must be from 1 to {MAX_HEAD_SIZE}")
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if name not in ELEMENT_TYPES:
        raise ValueError(f"dtype is {dtype!r}, but must be 'float32', 'bfloat16' or 'float16'")
    device = runtime.current_device()
    load(programs(int(head_size), name, launch.properties(device).capability), device)


def precompile_at_import() -> None:
    global failure_at_import
    if os.environ.get("WKV7CUPY_LAZY") == "1":
        return
    try:
        rank = os.environ.get("LOCAL_RANK", "")
        device = int(rank) if rank.isdecimal() and int(rank) < runtime.device_count() else runtime.current_device()
        load(usual_programs(launch.properties(device).capability), device)
    except Exception as error:  # Import never raises. `info` reports this, and a GPU call meets it again.
        failure_at_import = str(error)


def programs(size: int, dtype: str, capability: int) -> list[Program]:
    return [program for folder in _operators.ALL for program in folder.programs(size, dtype, capability)]


def usual_programs(capability: int) -> list[Program]:
    """Those worth every import's wait. The builds for `save_to` and for each type and layout of pool are too many."""
    fastest = programs(64, "bfloat16" if capability >= TILE.oldest_gpu else "float32", capability)
    every = dict.fromkeys([*fastest, *_operators.wkv7.programs(64, "float32", capability)])
    return [each for each in every if not any(map(dict(each.defines).get, ("SAVING", "POOL_TYPE", "TRANSPOSED")))]


def load(wanted: list[Program], device: int) -> None:
    # Alone, so that the threads after it share CuPy's one-off set-up, not repeat it.
    launch.load([copy.PROGRAM], device)
    launch.load(wanted, device)
