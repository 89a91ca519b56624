"""A kernel with the constants that it is compiled for, and its source text."""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import NamedTuple

from .layout import Layout, read_layout

_PACKAGE = Path(__file__).parent.parent
KERNELS = _PACKAGE / "kernels" if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent / "kernels"
ELEMENT_TYPES = ("float32", "bfloat16", "float16")  # in the order of ELEMENT in the kernels

_INSTRUCTIONS = KERNELS / "common/instructions.cuh"
_INCLUDE = re.compile(r'#include "(.+)"')


class Program(NamedTuple):
    name: str  # "tile_sweep" is in kernels/tile/sweep.cu
    defines: tuple[tuple[str, int], ...]
    threads: int
    shared_bytes: int = 0
    slices: int = 1  # blocks that share one head
    resident_blocks: int = 1  # blocks whose registers and shared memory fit on one multiprocessor
    architecture: str | None = None  # such as "sm_90a", for instructions that the GPU's own target lacks
    overlaps: bool = False  # whether it may start before the kernel before it has ended, where the GPU can do that


def program(
    name: str, threads: int, shared_bytes: int = 0, slices: int = 1, resident_blocks: int = 1, **constants: int
) -> Program:
    constants |= {"THREADS": threads, "SHARED_BYTES": shared_bytes, "RESIDENT_BLOCKS": resident_blocks}
    defines = tuple((key, int(value)) for key, value in constants.items())
    return Program(name, defines, threads, shared_bytes, slices, resident_blocks)


def source(name: str, instructions: Path = _INSTRUCTIONS) -> str:
    """What is compiled: a kernel, and then assertions that its argument lies as Python packs it."""
    return _with_headers(name, instructions) + layout_of(name).assertions()


@functools.cache
def layout_of(name: str) -> Layout:
    return read_layout(_with_headers(name, _INSTRUCTIONS), name)


@functools.cache
def _with_headers(name: str, instructions: Path) -> str:
    """They are pasted in, since CuPy's cache does not notice a changed header."""
    pasted = set()

    def paste(file: str) -> list[str]:
        if file in pasted:
            return []
        pasted.add(file)
        path = instructions if file == "common/instructions.cuh" else KERNELS / file
        lines = [f'#line 1 "kernels/{file}"']
        for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1):
            if included := _INCLUDE.match(line):
                lines += [*paste(included[1]), f'#line {number + 1} "kernels/{file}"']
            else:
                lines.append("" if line == "#pragma once" else line)
        return lines

    return "\n".join(paste(name.replace("_", "/", 1) + ".cu")) + "\n"
