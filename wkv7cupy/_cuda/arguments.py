"""One launch, and the bytes of its argument.

Every kernel takes one struct, whose declaration in the kernel's source is the only list of its fields. They are
pointers, `i64`, `float`, and `int` or enums. An array `x[2]` is the fields `x0` and `x1`.
"""

from __future__ import annotations

import functools
import re
import struct
from array import array
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from .program import Program, source

_CODES = {"i64": "q", "float": "f"}


class Place(NamedTuple):
    """Points a field at `size` bytes of an array that has another name, or at nothing if the call has no such array."""

    field: str
    buffer: str
    offset: int = 0
    size: int = 0


class Launch(NamedTuple):
    program: Program
    blocks: int
    constants: Mapping[str, Any]
    places: tuple[Place, ...] = ()

    def parameters(self, arguments: Mapping[str, int]) -> bytes:
        """A field gets its place, or else the constant or the argument of its name, or else zero."""
        codes, values = argument_of(self.program.name), {**arguments, **self.constants}
        for field, buffer, offset, _ in self.places:
            base = arguments.get(buffer, 0)
            values[field] = base and base + offset
        return struct.pack("".join(codes.values()), *[values.get(field, 0) for field in codes])

    def bind(self, integers: Mapping[str, int], arrays: Collection[str]) -> Bound:
        """Pack all but the addresses of `arrays`."""
        places, before, pointers = {place.field: place for place in self.places}, "", []
        for field, code in argument_of(self.program.name).items():
            _, buffer, offset, _ = places.get(field) or Place(field, field)
            if buffer in arrays:
                pointers.append((struct.calcsize(before + "0Q") // 8, buffer, offset))
            before += code
        return Bound(self.program, self.blocks, array("Q", self.parameters(integers)), tuple(pointers))


class Bound(NamedTuple):
    """A launch that lacks only some addresses."""

    program: Program
    blocks: int
    words: array
    pointers: tuple[tuple[int, str, int], ...]  # each one's word, its array, and its offset into that

    def parameters(self, addresses: Mapping[str, int]) -> bytes:
        words = self.words[:]
        for index, name, offset in self.pointers:
            words[index] = addresses[name] + offset
        return words.tobytes()


Launches = Sequence[Launch | Bound]


@functools.cache
def argument_of(kernel: str) -> dict[str, str]:
    text = re.sub(r"//.*", "", source(kernel))
    (name,) = re.findall(rf"\b{kernel}\(const (\w+) call\)", text)
    return _fields(text, name)


def _fields(text: str, name: str) -> dict[str, str]:
    """Each field's code for `struct`, those of a base first."""
    ((base, body),) = re.findall(rf"^struct {name}(?: : (\w+))? {{(.*?)^}};", text, re.MULTILINE | re.DOTALL)
    codes = _fields(text, base) if base else {}
    for type_name, declarators in re.findall(r"(?:const )?(\w+)([^;]+);", body):
        for pointer, field, length in re.findall(r"(\*?) ?(\w+)(?:\[(\d+)\])?", declarators):
            for index in range(int(length)) if length else [""]:
                codes[f"{field}{index}"] = "Q" if pointer else _CODES.get(type_name, "i")
    codes[next(reversed(codes))] += "0Q"  # a struct ends on a multiple of 8 bytes
    return codes
