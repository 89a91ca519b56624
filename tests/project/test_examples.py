"""The examples run as a user would run them: on the CPU, and on the GPU if there is one."""

import importlib
import json
import math
import re
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from calls import ROOT
from models import oracle

from wkv7cupy.nn import RWKV7

EXAMPLES = ROOT / "examples"
TINY = ["--batch", "2", "--length", "40", "--heads", "1", "--layers", "1"]


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def place(request, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    if request.param == "cpu":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    return request.param


def run(script, *arguments):
    result = subprocess.run([sys.executable, EXAMPLES / script, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def numbers(pattern, output):
    return [float(number) for number in re.findall(pattern.format(r"([\d.e+-]+|nan|inf)"), output)]


@pytest.fixture
def train(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return pytest.importorskip("train")


def test_train_learns_what_only_the_state_can_remember(place):
    """After a run of dots, the next letter follows from one that is too far back for the token shifts to reach."""
    Path("text.txt").write_text("".join(f"{letter}...." for letter in "abcd" * 50))
    output = run("train.py", "text.txt", "--kernel", "auto", "off", "--steps", "180", *TINY)
    with_state, without = numbers("{} bits per byte over", output)
    assert with_state < without / 2
    assert Path("loss.png").read_bytes().startswith(b"\x89PNG")


def test_train_plots_a_file_whose_name_looks_like_a_formula(place):
    Path("cost_$5_to_$9.txt").write_text("abc" * 20)
    run("train.py", "cost_$5_to_$9.txt", "--steps", "1", *TINY)
    assert Path("loss.png").read_bytes().startswith(b"\x89PNG")


def test_a_trained_model_is_written_continued_and_read(place):
    Path("text.txt").write_text("abcé" * 50, encoding="utf-8")
    run("train.py", "text.txt", "--steps", "80", "--output", "model.pth", *TINY)
    again = "--checkpoint", "model.pth", "--output", "model.pth"
    output = run("train.py", "text.txt", "--steps", "1", "--length", "64", *again)
    assert numbers("{} bits per byte over", output)[0] < 2  # a new model's is near 8
    assert sorted(path.name for path in Path().iterdir()) == ["loss.png", "model.pth", "text.txt"]
    assert run("generate.py", "model.pth", "ab", "--tokens", "10", "--temperature", "0") == "abcéabcéab\n"
    logits, _ = oracle(Path("model.pth"))(list(b"ab"))
    assert bytes(logits.argmax(1).tolist()) == b"bc"


def test_a_world_model_reads_and_writes_through_its_tokenizer(monkeypatch, tmp_path, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    generate, model = importlib.import_module("generate"), RWKV7(65536, 8, 1, 8)
    with torch.no_grad():  # whatever it reads, it says " world"
        model.ln_out.weight.zero_(), model.ln_out.bias.fill_(1), model.head.weight[40213].fill_(100)
    torch.save(model.state_dict(), tmp_path / "model.pth")
    monkeypatch.setattr(sys, "argv", ["generate.py", str(tmp_path / "model.pth"), "Hello", "--tokens", "2"])
    generate.main()
    printed = capsys.readouterr()
    assert printed.out == "Hello world world\n" and "tokens a second" in printed.err


@pytest.fixture
def train_here(train, monkeypatch, tmp_path):
    """Runs the script in this process and an empty folder."""

    def main(*arguments):
        monkeypatch.setattr(sys, "argv", ["train.py", *TINY, *arguments])
        train.main()

    monkeypatch.chdir(tmp_path)
    return main


@pytest.mark.parametrize(
    ("rate", "steps", "message"), [("2e4", "500", r"at step \d\d?,"), ("1e30", "1", "after the last step")]
)
def test_a_run_that_diverges_stops_and_writes_nothing(train_here, rate, steps, message):
    torch.save(RWKV7(256, 8, 1, 8).state_dict(), path := Path("model.pth"))
    good = path.read_bytes()
    with pytest.raises(SystemExit, match=message):
        train_here(__file__, "--checkpoint", "model.pth", "--output", "model.pth", "--rate", rate, "--steps", steps)
    assert [file.read_bytes() for file in Path().iterdir()] == [good]


def test_train_reports_its_speed_and_the_loss_on_text_that_it_has_not_seen(train_here, capsys):
    Path("text.txt").write_text("ab" * 150 + "xy" * 50)
    train_here("text.txt", "--steps", "40", "--rate", "1e-2", "--held-out", "0.25", "--output", "model.pth")
    output = capsys.readouterr().out
    (seen,), (unseen,) = (numbers(f"{{}} bits per byte {words}", output) for words in ("over", "on 100 held-out"))
    assert seen < 1 < 8 < unseen and re.search(r"at [1-9][\d,]* tokens a second", output)
    model, pieces = RWKV7.load("model.pth"), (torch.tensor(list(b"xy" * 50))[at : at + 41] for at in (0, 40, 80))
    nats = sum(torch.nn.functional.cross_entropy(model(x[None, :-1])[0][0], x[1:], reduction="sum") for x in pieces)
    assert unseen == pytest.approx(nats.item() / 99 / math.log(2), rel=1e-2)


def test_only_the_matrices_decay(train_here):
    """A new model's output projections are zero, so in the first step what comes before them has no gradient."""
    torch.save(old := RWKV7(256, 8, 1, 8).state_dict(), "old.pth")
    train_here(__file__, "--checkpoint", "old.pth", "--output", "new.pth", "--rate", "1", "--steps", "1")
    new = torch.load("new.pth")
    for name, decays in {"att.w0": False, "att.w2": False, "ln1.weight": False, "att.key.weight": True}.items():
        assert torch.equal(new[f"blocks.0.{name}"], old[f"blocks.0.{name}"]) != decays


@pytest.fixture
def corpus(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    return importlib.import_module("corpus")


@pytest.mark.parametrize(
    ("start", "between", "end"), [("", "\n", "\n"), ("\ufeff", "\r\n", ""), ("\ufeff\n", "\n \n", "\n\n")]
)
def test_each_document_of_a_jsonl_ends_with_token_0(corpus, start, between, end):
    lines = [json.dumps({"id": 1, "text": text}, ensure_ascii=False) for text in ("a\nb", "é\u2028")]
    (path := Path("data.JSONL")).write_bytes((start + between.join(lines) + end).encode())
    assert bytes(corpus.read(path, corpus.Bytes())) == "a\nb\0é\u2028\0".encode()


@pytest.mark.parametrize("line", [b'{"text": "a"', b'{"body": "a"}', b'{"text": 3}', b'"a"', b'{"text": "\xff"}'])
def test_a_bad_line_is_named_by_its_number(corpus, line):
    (path := Path("data.jsonl")).write_bytes(b'{"text": "a"}\n\n' + line)
    with pytest.raises(ValueError, match=r"line 3 of data\.jsonl"):
        corpus.read(path, corpus.Bytes())


def write_binidx(documents, dtype=np.uint16, code=8):
    lengths, count = [len(ids) for ids in documents], len(documents)
    starts = np.cumsum([0, *lengths[:-1]]) * np.dtype(dtype).itemsize
    index = struct.pack(
        f"<QBQQ{count}i{2 * count + 1}q", 1, code, count, count + 1, *lengths, *starts, *range(count + 1)
    )
    Path("data.idx").write_bytes(b"MMIDIDX\0\0" + index)
    np.concatenate(documents).astype(dtype).tofile("data.bin")
    return Path("data.bin")


@pytest.mark.parametrize(("dtype", "code"), [(np.uint16, 8), (np.int32, 4)])
def test_a_binidx_gives_its_ids(corpus, dtype, code):
    path, world = write_binidx([[33155, 40213, 0], [40213, 0]], dtype, code), corpus.World()
    assert corpus.read(path, world).tolist() == [33155, 40213, 0, 40213, 0]
    assert corpus.count_bytes(corpus.read(path, world), world) == len("Hello world. world.")
    assert corpus.new_vocab_size(path) == 65536
    with pytest.raises(ValueError, match="holds token 40213, but the model's tokens are 0 to 255"):
        corpus.read(path, corpus.Bytes())


@pytest.mark.parametrize(
    ("name", "kept", "message"),
    [("data.bin", 4, "has 4 bytes, but"), ("data.idx", 20, "truncated"), ("data.idx", 36, "truncated")],
)
def test_a_damaged_binidx_is_refused(corpus, name, kept, message):
    path = write_binidx([[1, 2, 0]])
    Path(name).write_bytes(Path(name).read_bytes()[:kept])
    with pytest.raises(ValueError, match=message):
        corpus.read(path, corpus.Bytes())
    Path("data.idx").unlink()
    with pytest.raises(ValueError, match=r"there is no data\.idx"):
        corpus.read(path, corpus.Bytes())


def test_train_reads_documents_and_their_binidx_alike(train_here, capsys):
    Path("data.jsonl").write_text('{"text": "abc"}\n' * 20)
    write_binidx([list(b"abc\0")] * 20)
    for name in "data.jsonl", "data.bin":
        train_here(name, "--steps", "3")
    first, second = numbers("{} bits per byte over", capsys.readouterr().out)
    assert math.isclose(first, second, abs_tol=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.txt"], "missing.txt must be a file"),
        ([__file__, "--length", "1000000"], "must have more than 1000000"),
        ([__file__, "--steps", "0"], "at least 1"),
        ([__file__, "--held-out", "1"], "less than 1"),
        ([__file__, "--plot", "missing/loss.png"], "no folder missing"),
        ([__file__, "--plot", "loss.txt"], "must name an image file"),
        ([__file__, "--plot", "."], "must name an image file"),
        ([__file__, "--output", "missing/model.pth"], "no folder missing"),
        ([__file__, "--output", "model.txt"], "must name a .pth file"),
        ([__file__, "--output", "model.pth", "--kernel", "auto", "off"], "takes one --kernel"),
        ([__file__, "--checkpoint", "missing.pth"], "missing.pth"),
        ([__file__, "--checkpoint", __file__], "is no checkpoint"),
    ],
)
def test_train_refuses_bad_arguments_before_training(train, monkeypatch, capsys, arguments, message):
    monkeypatch.setattr(sys, "argv", ["train.py", *arguments])
    with pytest.raises(SystemExit):
        train.main()
    assert message in capsys.readouterr().err


def test_serve_leaves_every_request_the_state_that_it_has_alone(place):
    output = run("serve.py", "--requests", "7")
    errors = numbers("state error {}", output)
    assert len(errors) == 7 and sum(numbers("{} drafts rejected", output)) > 7
    assert all(error < (8e-3 if place == "gpu" else 2e-5) for error in errors)


def test_tune_state_recovers_the_state_of_the_prompt(place):
    (distance,) = numbers("prompt's state: {}", run("tune_state.py"))
    assert distance < 0.01


def test_the_notebook_runs(place):
    """Its cells assert their own results."""
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.read(EXAMPLES / "tour.ipynb", as_version=4)
    nbclient.NotebookClient(notebook, timeout=300, resources={"metadata": {"path": EXAMPLES}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 3
