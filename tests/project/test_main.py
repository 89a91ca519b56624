"""`python -m wkv7cupy` with no command."""

import re
from unittest import mock

import numpy as np
import pytest
from calls import output_of, start_python

from wkv7cupy._commands import check as command
from wkv7cupy._core import execute


@pytest.fixture
def small(monkeypatch):
    for name in "CHECKED_SHAPE", "GPU_SHAPE", "CPU_SHAPE":
        monkeypatch.setattr(command, name, (1, 20, 1, 64))
    monkeypatch.setattr(command, "TIMED_SECONDS", 0)


def verdicts(output):
    return re.findall(r"^(\w+) +(\w+)(?: +\S+){10} +(ok|FAILED)$", output, re.MULTILINE)


def layer_verdicts(output):
    return re.findall(r"^(\w+) +(\w+)(?: +\S+){4} +(ok|FAILED)$", output, re.MULTILINE)


def rates(output):
    return re.findall(r"^(\w+) +(\w+)(?: +[1-9][\d,]*){2}$", output, re.MULTILINE)


def test_with_no_gpu_it_says_why_runs_the_cpu_path_and_exits_0():
    output = output_of(start_python("-m", "wkv7cupy", CUDA_VISIBLE_DEVICES=""))
    assert re.search(r"^problem .*(nvidia-smi|pip install)", output, re.MULTILINE)
    assert verdicts(output) == [("cpu", "float32", "ok"), ("cpu", "bfloat16", "ok")]
    assert rates(output) == [("cpu", "float32"), ("cpu", "bfloat16")]


def test_with_a_gpu_it_checks_and_times_each_kernel(cupy, small, capsys):
    assert command.main() == 0
    output, paths = capsys.readouterr().out, command.available_paths(command.info())
    assert {path.kernel for path in paths} == set(command.info().kernels)
    assert verdicts(output) == layer_verdicts(output) == [(*path, "ok") for path in paths]
    assert rates(output) == paths


def test_cupy_13_is_checked_in_float16(fake):
    fake.__version__ = "13.6.0"
    assert command.available_paths(command.info()) == [("scan", "float32"), ("scan", "float16"), ("tile", "float16")]


@pytest.mark.parametrize("wrong", [lambda x: -x, lambda x: np.nan], ids=["sign", "nan"])
@pytest.mark.parametrize("name", ["y", "final", "dr", "dw", "dk", "dv", "da", "db", "dstate"])
def test_one_wrong_element_of_any_result_exits_1(small, monkeypatch, capsys, name, wrong):
    def run(operation, problem, buffers, original=execute.run_on_cpu):
        original(operation, problem, buffers)
        if name in buffers and operation.name in ("forward", "backward"):
            buffers[name].flat[-1] = wrong(buffers[name].flat[-1])

    monkeypatch.setattr(execute, "run_on_cpu", run)
    monkeypatch.setattr(command, "available_paths", lambda found: [command.Path("cpu", "float32")])
    assert command.main() == 1
    assert verdicts(capsys.readouterr().out) == [("cpu", "float32", "FAILED")]


@pytest.mark.parametrize("name", ["out", "dk_k", "dv_gate", "mixed1", "dmix"])
def test_a_wrong_result_of_the_time_mix_or_the_token_shift_exits_1(small, monkeypatch, capsys, name):
    def run(operator, problem, buffers, original=execute.run_on_cpu):
        original(operator, problem, buffers)
        if name in buffers:
            buffers[name].flat[0] = np.nan

    monkeypatch.setattr(execute, "run_on_cpu", run)
    monkeypatch.setattr(command, "available_paths", lambda found: [command.Path("cpu", "float32")])
    assert command.main() == 1
    assert layer_verdicts(capsys.readouterr().out) == [("cpu", "float32", "FAILED")]


def test_a_gpu_that_cannot_be_used_exits_1(fake, small, capsys):
    fake.cuda.nvrtc.getVersion = mock.Mock(side_effect=OSError)
    assert command.main() == 1
    assert "pip install" in capsys.readouterr().out
