"""The kernels as compilable programs: their source, constants, block size and shared memory.

A program depends on the head size and the element type, never on a call's shape or options. Each
kernel asserts at compile time that its shared memory has the size computed here.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from ._problem import ELEMENT_TYPES, TILE_CAPABILITY, TILE_HEAD_SIZES

_PACKAGE = Path(__file__).parent
KERNELS = _PACKAGE / "kernels" if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent / "kernels"

LARGEST_FUSED_HEAD = 64  # above it the tile backward pass is two kernels
CHAIN_ROWS = 4

_INCLUDE = re.compile(r'^#include "(.+)"\n|^#pragma once\n', re.MULTILINE)
_SCAN_CHUNK = 8
_MATRICES_BYTES = 4 * 16 * 16 * 2
_FLAGS_BYTES = 16


class Program(NamedTuple):
    name: str
    defines: tuple[tuple[str, int], ...]
    threads: int
    shared_bytes: int
    slices: int = 1  # blocks that share one head
    resident_blocks: int = 1  # blocks that its registers are budgeted to fit on one multiprocessor

    @property
    def options(self) -> tuple[str, ...]:
        return ("-std=c++17", *(f"-D{name}={value}" for name, value in self.defines))

    def source(self, instructions: Path | None = None) -> str:
        """The kernel with its headers pasted in, since CuPy's cache does not notice a changed header."""
        pasted = set()

        def paste(match: re.Match[str]) -> str:
            name = match[1]
            if name is None or name in pasted:
                return ""
            pasted.add(name)
            return expand(instructions if instructions and name == "instructions.cuh" else KERNELS / name)

        def expand(path: Path) -> str:
            return _INCLUDE.sub(paste, path.read_text(encoding="utf-8"))

        return expand(KERNELS / f"{self.name}.cu")


def _program(
    name: str, size: int, dtype: str, threads: int, shared_bytes: int, slices: int, resident_blocks: int, **constants: int
) -> Program:
    common = {
        "HEAD_SIZE": size,
        "ELEMENT": ELEMENT_TYPES.index(dtype),
        "THREADS": threads,
        "SHARED_BYTES": shared_bytes,
        "RESIDENT_BLOCKS": resident_blocks,
    }
    defines = tuple((key, int(value)) for key, value in (common | constants).items())
    return Program(name, defines, threads, shared_bytes, slices, resident_blocks)


def schedule() -> Program:
    return _program("schedule", 1, "float32", 256, 2 * 128 * 4, 1, 1)


def chain(size: int, *, adjoint: bool) -> Program:
    return _program("chain", size, "float32", max(size, 32), size * CHAIN_ROWS * 4, size // CHAIN_ROWS, 1, ADJOINT=adjoint)


def _scan_layout(size: int) -> tuple[int, int, int]:
    """The padded head size, the lines of the state that a thread has a share of, and those that a block owns."""
    padded = max(32, 1 << (size - 1).bit_length())
    lines = min(padded // 16, 256 // padded)
    return padded, lines, 16 * lines


def scan_sweep(size: int, dtype: str, *, adjoint: bool = False, history: bool = False) -> Program:
    padded, lines, owned = _scan_layout(size)
    floats = _SCAN_CHUNK * (5 * padded + 2 * owned) + 8 * (_SCAN_CHUNK * owned + 16)
    resident = 4 if padded <= 64 else 2
    constants = {"PADDED": padded, "LINES": lines, "ADJOINT": adjoint, "HISTORY": history}
    return _program("scan_sweep", size, dtype, 128, 4 * floats, -(-size // owned), resident, **constants)


def scan_keys(size: int, dtype: str) -> Program:
    padded, lines, owned = _scan_layout(size)
    floats = _SCAN_CHUNK * (4 * padded + 10 * owned) + owned + 4 * _SCAN_CHUNK**2
    return _program("scan_keys", size, dtype, 128, 4 * floats, -(-size // owned), 2, PADDED=padded, LINES=lines)


def _tile_bytes(width: int) -> int:
    return 16 * (width + 8) * 2


def _key_tiles_bytes(width: int) -> int:
    return 4 * _tile_bytes(width) + 4 * width


def tile_sweep(size: int, dtype: str, *, adjoint: bool = False, summary: bool = False) -> Program:
    all_rows = 2 * size if summary else size
    rows = 64 if size == 256 else min(all_rows, 128)
    slots = {128: 3, 256: 2}.get(size, 4)  # as many as fit the 99 KB of sm_86 and sm_89
    values = _tile_bytes(min(rows, size))
    slot = _key_tiles_bytes(size) + max(_tile_bytes(size), _MATRICES_BYTES) + values
    shared = slots * slot + (2 * values if size > LARGEST_FUSED_HEAD else 0) + _FLAGS_BYTES
    resident = 2 if size == 256 else 256 // rows
    constants = {"SLOTS": slots, "ADJOINT": adjoint, "SUMMARY": summary}
    return _program("tile_sweep", size, dtype, 2 * rows, shared, all_rows // rows, resident, **constants)


def tile_backward(size: int, dtype: str) -> Program:
    slot = _key_tiles_bytes(size) + 3 * _tile_bytes(size) + _MATRICES_BYTES
    shared = 4 * slot + (2 * size // 16 + 3) * _tile_bytes(size) + _MATRICES_BYTES + _FLAGS_BYTES
    return _program("tile_backward", size, dtype, 2 * size, shared, 1, 128 // size)


def tile_keys(size: int, dtype: str) -> Program:
    stage = _key_tiles_bytes(64) + _tile_bytes(64) + 4 * _tile_bytes(size)
    return _program("tile_keys", size, dtype, 128, 2 * stage + _MATRICES_BYTES, size // 64, 2)


def tile_gradients(size: int, dtype: str) -> tuple[Program, ...]:
    if size <= LARGEST_FUSED_HEAD:
        return (tile_backward(size, dtype),)
    return tile_sweep(size, dtype, adjoint=True), tile_keys(size, dtype)


def has_tiles(size: int, dtype: str) -> bool:
    return dtype in ("bfloat16", "float16") and size in TILE_HEAD_SIZES


def programs(size: int, dtype: str, capability: int) -> tuple[Program, ...]:
    """Every program that a call with this head size and element type can launch, the slowest to compile first."""
    scan = (
        scan_keys(size, dtype),
        scan_sweep(size, dtype),
        scan_sweep(size, dtype, adjoint=True),
        scan_sweep(size, dtype, history=True),
        schedule(),
    )
    if capability < TILE_CAPABILITY or not has_tiles(size, dtype):
        return scan
    summaries = (tile_sweep(size, dtype, adjoint=adjoint, summary=True) for adjoint in (False, True))
    chains = (chain(size, adjoint=adjoint) for adjoint in (False, True))
    return (*tile_gradients(size, dtype), tile_sweep(size, dtype), *summaries, *scan, *chains)
