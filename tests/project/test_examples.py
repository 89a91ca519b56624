"""The examples run as a user would run them: on the CPU, and on the GPU if there is one."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from calls import ROOT

EXAMPLES = ROOT / "examples"
TINY = ["--batch", "2", "--length", "40", "--heads", "1", "--layers", "1"]


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def place(request, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    if request.param == "cpu":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setenv("JAX_PLATFORMS", "cpu")
        monkeypatch.setenv("OMP_NUM_THREADS", "1")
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
    output = run("train.py", "text.txt", "--kernel", "auto", "off", "--steps", "300", *TINY)
    with_state, without = numbers("{} bits per byte", output)
    assert with_state < without / 2
    assert Path("loss.png").read_bytes().startswith(b"\x89PNG")


def test_train_plots_a_file_whose_name_looks_like_a_formula(place):
    Path("cost_$5_to_$9.txt").write_text("abc" * 20)
    run("train.py", "cost_$5_to_$9.txt", "--steps", "1", *TINY)
    assert Path("loss.png").read_bytes().startswith(b"\x89PNG")


def test_sampling_with_advance_gives_the_logits_of_training(train):
    torch = train.torch
    torch.manual_seed(0)
    model = train.Model(2 * train.HEAD_SIZE, 2, "auto").to(train.DEVICE)
    for layer in model.layers:  # these start at zero, which would hide the layers
        torch.nn.init.normal_(layer.time_mix.output.weight, std=0.1)
        torch.nn.init.normal_(layer.down.weight, std=0.1)
    tokens = torch.randint(256, (1, 12), device=train.DEVICE)
    with torch.inference_mode():
        caches = model.new_caches()
        stepped = torch.cat([model(piece, caches) for piece in tokens.split([9, 1, 1, 1], dim=1)], dim=1)
        whole = model(tokens)
    assert (stepped - whole).norm() / whole.norm() < (3e-2 if train.GPU else 1e-5)  # a GPU's model is in bfloat16


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.txt"], "missing.txt must be a file"),
        ([__file__, "--length", "1000000"], "more than 1000000 bytes"),
        ([__file__, "--steps", "0"], "at least 1"),
        ([__file__, "--plot", "missing/loss.png"], "no folder missing"),
        ([__file__, "--plot", "loss.txt"], "must name an image file"),
        ([__file__, "--plot", "."], "must name an image file"),
    ],
)
def test_train_refuses_bad_arguments_before_training(train, monkeypatch, capsys, arguments, message):
    monkeypatch.setattr(sys, "argv", ["train.py", *arguments])
    with pytest.raises(SystemExit):
        train.main()
    assert message in capsys.readouterr().err


def test_serve_leaves_every_request_the_state_that_it_has_alone(place):
    errors = numbers("state error {}", run("serve.py", "--requests", "7"))
    assert len(errors) == 7
    assert all(error < (8e-3 if place == "gpu" else 2e-5) for error in errors)


def test_tune_state_recovers_the_state_of_the_prompt(place):
    (distance,) = numbers("prompt's state: {}", run("tune_state.py"))
    assert distance < 0.01


def test_the_notebook_runs(place):
    """Its cells assert their own results."""
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.read(EXAMPLES / "tour.ipynb", as_version=4)
    nbclient.NotebookClient(notebook, timeout=300).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 2
