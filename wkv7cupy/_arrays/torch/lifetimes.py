"""Whether a functional twin, in the graph that Inductor lowers, may write over one of its bases.

By then views are nodes, Inductor has made other nodes work in place, and a `copy_` at the end updates each input that
the program mutates.
"""

import operator
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from . import private

TWIN = "_functional"  # ends each one's name
aten = torch.ops.aten
_READING_NO_VALUES = aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default, aten.sym_storage_offset.default


def may_overwrite(twin: Node, base: Any) -> bool:
    owner = base
    while _is_alias(owner):
        owner = owner.args[0]
    order = {node: place for place, node in enumerate(twin.graph.nodes)}
    later = [user for user in _readers(owner) if order[user] > order[twin]]
    if owner.op == "call_function":
        return not later
    # An input must be due to be replaced. Inductor drops a `clone` of its new value, so that must not be returned.
    updates = [user for user in later if user.target is aten.copy_.default and user.args[0] is owner]
    return bool(updates) and min(later, key=order.__getitem__) in updates and not _is_returned(base)


def _readers(node: Node) -> Iterator[Node]:
    """Of it or any view of it."""
    for user in node.users:
        shares = _is_alias(user) and user.args[0] is node
        if shares:
            yield from _readers(user)
        if user.target not in _READING_NO_VALUES and (not shares or _is_in_place(user)):
            yield user


def _is_returned(node: Node) -> bool:
    """Whether its memory may be among the graph's results, once twins and other nodes have written over it."""
    waiting, seen = [node], {node}
    while waiting:
        node = waiting.pop()
        for user in node.users:
            if user.op == "output":
                return True
            heirs = {user} if _is_alias(user) and user.args[0] is node else _new_values(user, node)
            waiting += heirs - seen
            seen |= heirs
    return False


def _new_values(twin: Any, base: Node) -> set[Node]:
    if not re.fullmatch(rf"wkv7cupy\.\w+{TWIN}\.default", str(twin.target)) or base not in (bases := twin.args[0]):
        return set()
    place = len(twin.meta["val"]) - len(bases) + bases.index(base)
    return {user for user in twin.users if user.args[1] == place}


def _is_alias(node: Any) -> bool:
    """Whether it lies in the memory of its first argument."""
    if node.target is operator.getitem:
        return _is_alias(node.args[0])
    return _aliasing(node) is not None


def _is_in_place(node: Node) -> bool:
    return (aliasing := _aliasing(node)) is not None and aliasing.is_write


def _aliasing(node: Node) -> Any:
    results = private.schema_of(node.target).returns if hasattr(node.target, "overloadpacket") else ()
    return results[0].alias_info if results else None
