"""Imports run one way, and each framework's internals are used in one module."""

import ast
import graphlib
import re
from importlib.util import resolve_name

import pytest
from calls import ROOT

LAYERS = ["_cuda", "_core", "_operators", "_arrays", "_interface"]


def imports(source, package):
    """The full name of all that is imported, relatively or not, at the top or in a function."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def imports_of(file):
    return set(imports(file.read_text(encoding="utf-8"), ".".join(file.parent.relative_to(ROOT).parts)))


def test_every_form_of_import_is_seen():
    source = "import wkv7cupy.nn as x\nfrom wkv7cupy import info\nfrom .. import compat\ndef f(): from .a import b"
    found = set(imports(source, "wkv7cupy._core"))
    assert found == {"wkv7cupy.nn", "wkv7cupy.info", "wkv7cupy.compat", "wkv7cupy._core.a.b"}


@pytest.mark.parametrize("layer", LAYERS)
def test_no_layer_imports_a_later_one(layer):
    names = set().union(*map(imports_of, (ROOT / "wkv7cupy" / layer).rglob("*.py")))
    imported = {f"{name}.".split(".")[1] for name in names if name.split(".")[0] == "wkv7cupy"}
    assert imported
    assert imported <= {*LAYERS[: LAYERS.index(layer) + 1], *["reference"] * (layer == "_interface")}


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_a_front_end_has_no_circle_of_imports(framework):
    package, graph = f"wkv7cupy._arrays.{framework}.", graphlib.TopologicalSorter()
    for file in (ROOT / "wkv7cupy" / "_arrays" / framework).glob("*.py"):
        own = [name.removeprefix(package) for name in imports_of(file) if name.startswith(package)]
        graph.add(file.stem, *(name.split(".")[0] for name in own))
    order = list(graph.static_order())
    assert order.index("private") < order.index("__init__")


def test_only_the_private_modules_name_a_frameworks_internals():
    def names(file):
        nodes = ast.walk(ast.parse(file.read_text(encoding="utf-8")))
        return imports_of(file) | {ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)}

    is_private = re.compile(r"(torch|jax)[\w.]*\._(?!_)|jaxlib").match
    users = {file for file in (ROOT / "wkv7cupy").rglob("*.py") if any(map(is_private, names(file)))}
    assert users <= {ROOT / "wkv7cupy" / "_arrays" / framework / "private.py" for framework in ("torch", "jax")}
    assert users
