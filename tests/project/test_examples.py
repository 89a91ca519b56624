"""The examples run as a user would run them: on the CPU, and on the GPU if there is one."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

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
    with_state, without = numbers("{} bits per byte", output)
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
    assert numbers("{} bits per byte", output)[0] < 2  # a new model's is near 8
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


def test_a_failed_save_leaves_the_old_model_and_nothing_else(train, monkeypatch, tmp_path):
    def fill_the_disk(_, path):
        path.write_bytes(b"half")
        raise OSError("no space left")

    (path := tmp_path / "model.pth").write_bytes(b"old")
    monkeypatch.setattr(torch, "save", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        train.save(RWKV7(256, 8, 1, 8), path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.txt"], "missing.txt must be a file"),
        ([__file__, "--length", "1000000"], "more than 1000000 bytes"),
        ([__file__, "--steps", "0"], "at least 1"),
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
