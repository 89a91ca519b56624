"""A kernel with the constants that it is compiled for, and its source text."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

_PACKAGE = Path(__file__).parent
KERNELS = _PACKAGE / "kernels" if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent / "kernels"
_INCLUDE = re.compile(r'^#include "(.+)"\n|^#pragma once\n', re.MULTILINE)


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
