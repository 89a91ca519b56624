"""One launch, and the bytes of its argument.

Every kernel takes one struct, whose declaration in the kernel's source is the only list of its fields. They are
pointers, `i64`, `float`, and `int` or enums. An array `x[2]` is the fields `x0` and `x1`.
"""

from __future__ import annotations

import functools
import re
import struct
from collections.abc import Callable, Mapping
from operator import itemgetter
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
        zeros, in_order, layout = argument_of(self.program.name)
        fields = {**zeros, **arguments, **self.constants}
        for field, buffer, offset, _ in self.places:
            base = arguments.get(buffer, 0)
            fields[field] = base and base + offset
        return layout.pack(*in_order(fields))


@functools.cache
def argument_of(kernel: str) -> tuple[dict[str, int], Callable[..., Any], struct.Struct]:
    text = re.sub(r"//.*", "", source(kernel))
    (name,) = re.findall(rf"\b{kernel}\(const (\w+) call\)", text)
    codes = _fields(text, name)
    return dict.fromkeys(codes, 0), itemgetter(*codes), struct.Struct("".join(codes.values()))


def _fields(text: str, name: str) -> dict[str, str]:
    """Each field's code for `struct`, those of a base first."""
    ((base, body),) = re.findall(rf"^struct {name}(?: : (\w+))? {{(.*?)^}};", text, re.MULTILINE | re.DOTALL)
    codes = _fields(text, base) if base else {}
    for type_name, declarators in re.findall(r"(?:const )?(\w+)([^;]+);", body):
        for pointer, field, length in re.findall(r"(\*?) ?(\w+)(?:\[(\d+)\])?", declarators):
            for index in range(int(length)) if length else [""]:
                codes[f"{field}{index}"] = "Q" if pointer else _CODES.get(type_name, "i")
    codes[next(reversed(codes))] += "0q"  # a struct ends on a multiple of 8 bytes
    return codes
