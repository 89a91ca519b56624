"""The Python blocks of README.md and docs/*.md run: each page as one script, in a fresh process and an empty folder.

A comment on the line above a block's opening fence changes that:

    <!-- needs a GPU -->      the block runs only where there is one
    <!-- not run: REASON -->  the block is only parsed, as for one that needs a launcher or another library
"""

import ast
import re
import subprocess
import sys
import textwrap

import pytest
from calls import ROOT

import wkv7cupy

PAGES = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^(?: *<!-- (?P<mark>[^\n]*) -->\n+)? *```(?:python|py)\n(?P<code>.*?)^ *```$", re.M | re.S)
GPU_MARK = "needs a GPU"


def script(text, gpu):
    """The blocks that can run, each on the lines that it has in the page, so that tracebacks point there."""
    source = ""
    for block in BLOCK.finditer(text):
        mark, code = block["mark"], textwrap.dedent(block["code"])
        assert mark in (None, GPU_MARK) or mark.startswith("not run: "), f"unknown mark {mark!r}"
        ast.parse(code)
        if mark is None or (gpu and mark == GPU_MARK):
            source += "\n" * (text.count("\n", 0, block.start("code")) - source.count("\n")) + code
    return source


def cases():
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        if BLOCK.search(text):
            yield pytest.param(page, False, id=page.name)
        if f"<!-- {GPU_MARK} -->" in text:
            yield pytest.param(page, True, id=f"{page.name}-gpu", marks=pytest.mark.gpu)


@pytest.mark.parametrize(("page", "gpu"), list(cases()))
def test_the_code_of_a_page_runs(page, gpu, tmp_path, monkeypatch):
    path = tmp_path / f"page_{page.stem}.py"
    path.write_text(script(page.read_text(encoding="utf-8"), gpu), encoding="utf-8")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    result = subprocess.run([sys.executable, path], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_of_a_page_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.S)
    targets = re.findall(r"\]\((?!\w+:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_interface_page_has_every_public_name():
    text = (ROOT / "docs/interface.md").read_text(encoding="utf-8")
    names = [*wkv7cupy.__all__, *(f"reference.{name}" for name in wkv7cupy.reference.__all__)]
    assert [name for name in names if f"`{name}`" not in text] == []


def test_marks_choose_the_blocks():
    page = (
        "```python\na\n```\n"
        "<!-- needs a GPU -->\n```python\nb\n```\n"
        "<!-- not run: needs torchrun -->\n```python\nc\n```\n"
        "```sh\nd\n```\n"
    )
    assert script(page, gpu=False) == "\na\n"
    assert script(page, gpu=True) == "\na\n\n\n\nb\n"
