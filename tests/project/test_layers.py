"""Imports run one way."""

import ast
from importlib.util import resolve_name

from calls import ROOT

LAYERS = ["_cuda", "_core", "_operators", "_arrays", "_interface"]


def test_no_layer_imports_a_later_one():
    for rank, layer in enumerate(LAYERS):
        files, imported = list((ROOT / "wkv7cupy" / layer).rglob("*.py")), set()
        for file in files:
            package = ".".join(file.parent.relative_to(ROOT).parts)
            for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
                if isinstance(node, ast.ImportFrom) and node.level:
                    module = resolve_name("." * node.level + (node.module or ""), package)
                    imported |= {f"{module}.{alias.name}".split(".")[1] for alias in node.names}
        assert imported
        assert imported <= {*LAYERS[: rank + 1], *["reference"] * (layer == "_interface")}
