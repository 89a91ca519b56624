"""One launch, and the bytes of its argument.

Every kernel takes one struct, whose declaration in the kernel's source is the only list of its fields (`layout.py`).
A pointer that is not given is null. Every number must be given, except that one named after a pointer, as
`pool_stride` is after `pool`, may be left out with it.
"""

from __future__ import annotations

import functools
import struct
from array import array
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, NoReturn

from .layout import POINTER
from .program import Program, layout_of


class Place(NamedTuple):
    """Points a field at `size` bytes of an array that has another name, or at nothing if the call has no such array."""

    field: str
    buffer: str
    offset: int = 0
    size: int = 0


class Launch(NamedTuple):
    program: Program
    blocks: int
    constants: Mapping[str, float]  # each must name a number of the struct
    places: tuple[Place, ...] = ()  # and each of these a pointer

    def parameters(self, arguments: Mapping[str, float]) -> bytes:
        """A field gets its place or its constant, or else the argument of its name.

        All of a call's launches get the same arguments, so those may also name what this struct lacks.
        """
        form, values = _form(self.program.name), {**arguments, **self.constants}
        if not self.constants.keys() <= form.numbers:
            form.refuse(f"has no number named {', '.join(sorted(self.constants.keys() - form.numbers))}")
        for field, buffer, offset, _ in self.places:
            if field not in form.pointers:
                form.refuse(f"has no pointer named {field}")
            base = arguments.get(buffer, 0)
            values[field] = base and base + offset
        return form.pack(values)

    def bind(self, integers: Mapping[str, float], arrays: Collection[str]) -> Bound:
        """Pack all but the addresses of `arrays`."""
        form, places, pointers = _form(self.program.name), {place.field: place for place in self.places}, []
        if mistaken := form.numbers.intersection(arrays) - self.constants.keys():
            form.refuse(f"takes a number, not an array, for {', '.join(sorted(mistaken))}")
        for field, word in form.pointers.items():
            _, buffer, offset, _ = places.get(field) or Place(field, field)
            if buffer in arrays:
                pointers.append((word, buffer, offset))
        words = array("Q", self.parameters({**integers, **dict.fromkeys(arrays, 1)}))  # any address but null
        return Bound(self.program, self.blocks, words, tuple(pointers))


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


class _Form:
    """A kernel's struct, ready to be filled in."""

    def __init__(self, kernel: str) -> None:
        layout = layout_of(kernel)
        self.kernel, self.struct = kernel, struct.Struct(layout.format())
        self.codes = {field.name: field.code for field in layout.fields}
        self.pointers = {field.name: field.offset // 8 for field in layout.fields if field.code == POINTER}
        self.numbers = self.codes.keys() - self.pointers.keys()
        self.blank = {name: 0 if name in self.pointers else None for name in self.codes}
        named_after = ((name, name.rpartition("_")[0]) for name in self.numbers)
        self.descriptions = [(number, pointer) for number, pointer in named_after if pointer in self.pointers]
        self.flags = [name for name, code in self.codes.items() if code == "?"]

    def pack(self, values: dict[str, float]) -> bytes:
        for number, pointer in self.descriptions:
            if not values.get(pointer):
                values.setdefault(number, 0)
        for name in self.flags:  # `struct` would take anything for a bool
            if values.get(name) not in (False, True):
                self.refuse_value(name, values)
        try:
            return self.struct.pack(*map(values.get, self.blank, self.blank.values()))
        except struct.error:
            for name, code in self.codes.items():
                try:
                    struct.pack(code, values.get(name, self.blank[name]))
                except struct.error:
                    self.refuse_value(name, values)
            raise

    def refuse_value(self, name: str, values: Mapping[str, float]) -> NoReturn:
        self.refuse(f"cannot hold {values[name]!r} in {name}" if name in values else f"was given no {name}")

    def refuse(self, reason: str) -> NoReturn:
        raise TypeError(f"The argument of the kernel {self.kernel} {reason}") from None


_form = functools.cache(_Form)
