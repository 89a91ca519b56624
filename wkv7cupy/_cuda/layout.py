"""Reads the layout of a kernel's one argument from the declaration of its struct.

A field is a pointer, a number of a type in `_CODES`, an enum that names such a type, a struct, or an array of any of
these. `x[2]` gives the names `x0` and `x1`, and `Job jobs[2]` gives `jobs0_weight` and so on. All else is refused.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

POINTER = "P"
_CODES = {
    "bool": "?",
    "u8": "B",
    "u16": "H",
    "int": "i",
    "u32": "I",
    "i64": "q",
    "u64": "Q",
    "float": "f",
    "double": "d",
}

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_DECLARATION = re.compile(r"(?:const )?(?P<type>\w+\b(?:<[^<>]*>)?)(?: const\b)?(?P<declarators>.+)")
_DECLARATOR = re.compile(r" ?(?P<stars>(?:\* ?(?:(?:const|__restrict__)\b ?)*)*)(?P<name>\w+)(?:\[(?P<length>\d+)\])?")


class Field(NamedTuple):
    name: str  # "jobs0_weight"
    member: str  # "jobs[0].weight"
    code: str  # for `struct`
    offset: int = 0

    @property
    def size(self) -> int:
        return struct.calcsize(self.code)


class Layout(NamedTuple):
    name: str
    fields: tuple[Field, ...]
    size: int

    @property
    def alignment(self) -> int:
        return max(field.size for field in self.fields)

    def format(self) -> str:
        """For `struct`, with all padding spelt out."""
        ends = [*(field.offset for field in self.fields[1:]), self.size]
        return "".join(f"{field.code}{end - field.offset - field.size}x" for field, end in zip(self.fields, ends))

    def assertions(self) -> str:
        """Source that compiles only if the compiler lays the struct out in the same way."""
        facts = {"its size": f"sizeof({self.name}) == {self.size}"}
        for field in self.fields:
            facts[field.member] = (
                f"OFFSET_OF({self.name}, {field.member}) == {field.offset} && "
                f"sizeof((({self.name}*)0)->{field.member}) == {field.size}"
            )
        return "".join(
            f'static_assert({fact}, "Python disagrees about {self.name}: {what}");\n' for what, fact in facts.items()
        )


def read_layout(source: str, kernel: str) -> Layout:
    """Each search of the source starts with plain text. With a word boundary there, import takes 0.4 s longer."""
    text = " ".join(_COMMENT.sub(" ", source).split())
    found = re.search(rf" {kernel} ?\( ?const (?:\w+ )?(\w+) call\)", text)
    if not found:
        raise TypeError(f"A kernel must take one struct, as in `{kernel}(const Call call)`")
    layout = _read_struct(text, found[1])
    names = [field.name for field in layout.fields]
    if repeated := sorted({name for name in names if names.count(name) > 1}):
        raise TypeError(f"{layout.name} has more than one field named {', '.join(repeated)}")
    return layout


def _read_struct(text: str, name: str) -> Layout:
    found = re.findall(rf"struct {name}(?: : (\w+))? {{([^{{}}]+); }};", text)
    if len(found) != 1:
        raise TypeError(
            f"A kernel's argument cannot hold a {name}. Use one of {', '.join(_CODES)}, an enum that names its type, "
            "or a struct that is declared once and has only fields"
        )
    ((base, body),) = found
    _, fields, end = _read_struct(text, base) if base else Layout(name, (), 0)
    for declaration in body.split(";"):
        for label, member, part in _members(text, name, declaration.strip()):
            start = _round_up(end, part.alignment)
            fields += tuple(
                Field(_join(label, "_", field.name), _join(member, ".", field.member), field.code, start + field.offset)
                for field in part.fields
            )
            end = start + part.size
    layout = Layout(name, fields, end)
    return layout._replace(size=_round_up(end, layout.alignment))


def _members(text: str, owner: str, declaration: str) -> Iterator[tuple[str, str, Layout]]:
    """The name in Python, that in C++ and the type of each member, or of each element of an array."""
    whole = _DECLARATION.fullmatch(declaration)
    for declarator in whole["declarators"].split(",") if whole else [""]:
        if not whole or not (found := _DECLARATOR.fullmatch(declarator)):
            raise TypeError(
                f"Cannot read `{declaration};` in {owner}. A field is `type name`, `type* name` or `type name[8]`, "
                "with a type of one word and a length in digits"
            )
        part, name = _plain(POINTER) if found["stars"] else _read_type(text, whole["type"]), found["name"]
        if found["length"]:
            yield from ((f"{name}{i}", f"{name}[{i}]", part) for i in range(int(found["length"])))
        else:
            yield name, name, part


def _read_type(text: str, name: str) -> Layout:
    if enum := re.search(rf"enum (?:class )?{name} : (\w+) {{", text):
        name = enum[1]
    return _plain(_CODES[name]) if name in _CODES else _read_struct(text, name)


def _plain(code: str) -> Layout:
    return Layout("", (Field("", "", code),), struct.calcsize(code))


def _join(outer: str, separator: str, inner: str) -> str:
    return outer + separator + inner if inner else outer


def _round_up(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment
