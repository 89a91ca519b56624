"""examples/benchmark.py. With no GPU, NumPy stands in for CuPy on small shapes: real checks, but no real clocks."""

import importlib.util
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import wkv7cupy

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL = ["--shape", "1,300,2,16"]


def numpy_as_cupy():
    cupy = mock.MagicMock(asarray=np.asarray, asnumpy=np.array, tile=np.tile, from_dlpack=np.from_dlpack)
    cupy.ndarray = type("ndarray", (), {})
    cupy.get_default_memory_pool().used_bytes.return_value = 0
    cupy.cuda.get_elapsed_time.return_value = 20.0
    cupy.cuda.MemoryHook = type("MemoryHook", (), {"__enter__": lambda *_: None, "__exit__": lambda *_: None})
    cupy.cuda.memory.OutOfMemoryError = MemoryError
    return cupy


def shrunk(case):
    if case.shape[1] <= 300:
        return case
    offsets = case.offsets and tuple(offset * 300 // case.shape[1] for offset in case.offsets)
    return replace(case, shape=(1, 300, 2, 16), offsets=offsets)


@pytest.fixture
def benchmark(monkeypatch, tmp_path):
    """Runs it with the given arguments, and returns its exit status and what it saved."""
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setitem(sys.modules, "cupy", numpy_as_cupy())
    script = importlib.import_module("benchmark")
    calls, frameworks, inputs, measure = (
        importlib.import_module(f"benchmarking.{name}") for name in ("calls", "frameworks", "inputs", "measure")
    )
    found = SimpleNamespace(gpu_available=True, device_name="NumPy", cupy_version="none")
    monkeypatch.setattr(measure, "copy_bandwidth", lambda: 1e9)
    monkeypatch.setattr(calls, "REQUESTS", 3)
    monkeypatch.setattr(calls, "PREFILL", 20)
    monkeypatch.setattr(wkv7cupy, "info", lambda: found)
    monkeypatch.setattr(wkv7cupy, "precompile", lambda size, dtype: None)
    for module in calls, frameworks:
        monkeypatch.setattr(module, "Inputs", lambda case: inputs.Inputs(shrunk(case)))
    monkeypatch.setattr(frameworks, "wall_ms", lambda call, wait: (wait(call()), 1.0)[1])

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["benchmark.py", *arguments, "--json", str(tmp_path / "results.json")])
        return script.main(), json.loads((tmp_path / "results.json").read_text())

    return run


def peer(*tokens, train):
    if tokens[0].dtype == np.float32:
        raise NotImplementedError
    y, _, backward = wkv7cupy.vjp(*tokens, decay="log")
    return y, backward


peer.decay = "log"


def test_peers_stand_beside_the_floor_in_the_table_and_the_plot(benchmark, tmp_path):
    plot = tmp_path / "speed.png"
    status, results = benchmark("bfloat16", "float32", *SMALL, "--peer", f"{__name__}:peer", "--plot", str(plot))
    assert status == 0
    assert [row["kernel"] for row in results["sections"]["bfloat16"]] == ["wkv7cupy", "peer", "floor"]
    assert [row["kernel"] for row in results["sections"]["float32"]] == ["wkv7cupy", "floor"]
    assert all(1e-3 < row["error"] < 2.5e-3 for row in results["sections"]["bfloat16"][:2])
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_peers_whose_functions_share_a_name_both_run(benchmark, monkeypatch):
    monkeypatch.setitem(sys.modules, "other", SimpleNamespace(peer=peer))
    _, results = benchmark("bfloat16", *SMALL, "--peer", f"{__name__}:peer", "--peer", "other:peer")
    assert [row["kernel"] for row in results["sections"]["bfloat16"][1:-1]] == [f"{__name__}:peer", "other:peer"]


def test_saved_results_load(benchmark, capsys, tmp_path):
    benchmark("float32", *SMALL)
    measured = capsys.readouterr().out
    assert benchmark("--load", str(tmp_path / "results.json"))[0] == 0
    assert measured.startswith(loaded := capsys.readouterr().out) and "floor" in loaded
    with pytest.raises(SystemExit):
        benchmark("--load", str(tmp_path / "results.json"), "--plot", str(tmp_path / "speed.png"))
    assert "--plot draws the bfloat16 section" in capsys.readouterr().err


@pytest.mark.parametrize("content", [None, b"", b"\x96", b"{}", b"[]"], ids=repr)
def test_other_files_do_not_load(benchmark, capsys, tmp_path, content):
    if content is not None:
        (tmp_path / "other").write_bytes(content)
    with pytest.raises(SystemExit):
        benchmark("--load", str(tmp_path / "other"))
    assert "must be a file that --json wrote" in capsys.readouterr().err


@pytest.mark.parametrize("section", ["sequences", "decay", "length", "advance", "torch", "jax"])
def test_a_section_checks_every_row(benchmark, monkeypatch, section):
    if section == "jax":
        if importlib.import_module("jax").default_backend() != "cpu":
            pytest.skip("JAX would move NumPy's arrays to the GPU")
        monkeypatch.setattr("jax.devices", lambda: [SimpleNamespace(platform="gpu")])
    status, results = benchmark(section)
    assert status == 0
    assert max(row["error"] for row in results["sections"][section]) < 2.5e-3


def test_whole_models_are_checked(benchmark, monkeypatch):
    models = importlib.import_module("benchmarking.models")
    small = {"BLOCK_TOKENS": (2, 20), "BLOCK_WIDTHS": [64], "MODELS": {"tiny": ((64, 2), [(1, 2, 1), (0, 2, 5)])}}
    small |= {"host_ms": lambda call: 1.0}
    for name, value in (small | {"graph_ms": lambda call: 2.0}).items():
        monkeypatch.setattr(models, name, value)
    monkeypatch.setattr(models.layer, "DEVICE", "cpu")
    monkeypatch.setattr("torch.compile", lambda module, **_: module)
    status, results = benchmark("block", "model")
    assert status == 0 and [len(rows) for rows in results["sections"].values()] == [2, 2]


def test_generate_is_timed(benchmark, monkeypatch):
    generating = importlib.import_module("benchmarking.generating")
    lengths = generating.unequal_lengths(1024, 100)
    assert (min(lengths), max(lengths), round(sum(lengths) / 1024)) == (1, 763, 100)
    work = {"unequal": generating.Work([2, 1]), "equal": generating.Work([1, 1], 3, has_equal_prompts=True)}
    monkeypatch.setattr(generating, "WORK", work)
    monkeypatch.setattr(generating, "MODEL", (64, 1))
    monkeypatch.setattr(generating.models.layer, "DEVICE", "cpu")
    status, results = benchmark("generate")
    assert status == 0 and [row["generate"] for row in results["sections"]["generate"]] == list(work)


def training_peer(state_dict, width, layers):
    model = importlib.import_module("benchmarking.models").random_model(width, layers, vocab_size=50)
    model.load_state_dict(state_dict)
    return lambda tokens, targets: model(tokens, targets=targets)[0]


training_peer.operator = "training_step"


def test_training_and_scoring_are_checked_and_timed(benchmark, monkeypatch):
    training = importlib.import_module("benchmarking.training")
    small = {"STEPS": {"tiny": (64, 2, 2, 9, 1)}, "SCORED_MODEL": (64, 1), "SCORED_LENGTHS": [9], "VOCAB_SIZE": 50}
    for name, value in (small | {"CHECKED_TOKENS": 5, "clock": lambda call, count: {"ms": 2.0}}).items():
        monkeypatch.setattr(training, name, value)
    monkeypatch.setattr(training.layer, "DEVICE", "cpu")
    status, results = benchmark("training", "scoring", "--peer", f"{__name__}:training_peer")
    steps, (scored,) = results["sections"].values()
    assert status == 0 and [row["kernel"] for row in steps] == ["wkv7cupy", "training_peer", "wkv7cupy"]
    assert all(0 < row["error"] < 1e-2 for row in (*steps, scored))


def test_a_wrong_result_is_not_timed(benchmark, monkeypatch):
    right = wkv7cupy.wkv7
    monkeypatch.setattr(wkv7cupy, "wkv7", lambda *tokens, **options: right(*tokens, reverse=True, **options))
    status, results = benchmark("float32", *SMALL)
    assert (status, results["sections"]) == (1, {})
    assert "the error is" in results["wrong"][0]


@pytest.mark.parametrize(
    ("arguments", "status", "start"), [(["--help"], 0, "usage: "), ([], 1, "The benchmark needs a GPU: CuPy is not")]
)
def test_without_cupy_it_gives_help_or_says_why_it_cannot_run(monkeypatch, tmp_path, arguments, status, start):
    (tmp_path / "cupy.py").write_text("raise ModuleNotFoundError(name='cupy')")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{EXAMPLES.parent}")
    result = subprocess.run([sys.executable, EXAMPLES / "benchmark.py", *arguments], capture_output=True, text=True)
    assert result.returncode == status
    assert (result.stdout + result.stderr).startswith(start)


def test_the_cpu_section_checks_every_row_with_no_cupy(monkeypatch, tmp_path):
    if not importlib.util.find_spec("rwkv"):
        pytest.skip("needs the rwkv package")
    (tmp_path / "cupy.py").write_text("raise ModuleNotFoundError(name='cupy')")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{EXAMPLES.parent}:{EXAMPLES}")
    small = "cpu.SHAPE, cpu.MODEL, cpu.PROMPT, cpu.DECODING_ROUNDS = (1, 70, 2, 16), (128, 2), 20, 2"
    small += "; cpu.VOCAB_SIZE = 50"
    program = f"import benchmark; from benchmarking import cpu; {small}; exit(benchmark.main())"
    subprocess.run([sys.executable, "-c", program, "cpu", "--json", tmp_path / "results.json"], check=True)
    rows = json.loads((tmp_path / "results.json").read_text())["sections"]["cpu"]
    assert [row["peer"] for row in rows[:4]] == ["reference", "reference", "rwkv", "rwkv"]
    assert all(0 < row["error"] < 1e-5 for row in rows)


@pytest.mark.gpu
def test_on_the_gpu(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", str(EXAMPLES.parent))
    arguments = ["float32", "--shape", "2,1024,8,64", "--json", tmp_path / "results.json"]
    subprocess.run([sys.executable, EXAMPLES / "benchmark.py", *arguments], check=True)
    own, _ = json.loads((tmp_path / "results.json").read_text())["sections"]["float32"]
    assert own["error"] < 2e-5
    assert own["peak GiB"] >= own["kept GiB"] > 0
