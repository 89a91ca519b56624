"""Importing wkv7cupy, in new interpreters. tests/arrays/test_devices.py has what it compiles, and where."""

import pytest
from calls import ROOT, output_of, start_python

import wkv7cupy

CPU_CALL = "import numpy; wkv7cupy.wkv7(*numpy.ones((6, 1, 1, 1, 1)), decay='log')"
GPU_CALL = """
import cupy, numpy, wkv7cupy
assert wkv7cupy.info().gpu_available, wkv7cupy.info()
x = cupy.asarray(numpy.ones((1, 2, 1, 64), numpy.float32))
print(wkv7cupy.wkv7(x, x, x, x, x, x, decay="factor")[0].get()[0, :, 0, 0])
"""
GPU_RESULT = "[  64. 4224.]"  # S is 1 everywhere, and then 1 + 64 + 1


def last_line(code, **variables):
    return output_of(start_python("-c", code, **variables)).splitlines()[-1]


def test_the_public_names():
    public = {name for name in vars(wkv7cupy) if not name.startswith("_")} - {"compat", "distributed", "hf", "nn"}
    assert public == set(wkv7cupy.__all__)
    assert public == {
        *("wkv7", "vjp", "advance", "states", "info", "precompile", "reference"),
        *("TimeMixWeights", "time_mix", "time_mix_vjp", "time_mix_advance"),
        *("token_shift", "token_shift_vjp", "token_shift_advance"),
    }


def test_it_imports_no_framework_and_nothing_that_is_on_request():
    unwanted = "{'torch', 'jax', 'wkv7cupy.compat', 'wkv7cupy.distributed', 'wkv7cupy.nn'}"
    assert last_line(f"import sys, wkv7cupy; {CPU_CALL}; print({unwanted} & set(sys.modules))") == "set()"


def test_a_lazy_import_leaves_even_cupy_alone():
    assert last_line(f"import sys, wkv7cupy; {CPU_CALL}; print('cupy' in sys.modules)", WKV7CUPY_LAZY="1") == "False"


@pytest.mark.parametrize(
    ("failure", "advice"),
    [
        ("ModuleNotFoundError(name='cupy')", "CuPy is not installed"),
        ("PermissionError('/.cupy')", "CUPY_CACHE_DIR"),
        ("ImportError('libcudart.so.12')", "Uninstall every cupy package"),
    ],
)
def test_it_survives_a_cupy_that_does_not_import(tmp_path, failure, advice):
    (tmp_path / "cupy.py").write_text(f"raise {failure}")
    code = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import wkv7cupy; {CPU_CALL}; print(wkv7cupy.info())"
    assert advice in last_line(code)


@pytest.mark.gpu
def test_eight_processes_share_one_cold_cache_whose_path_is_not_ascii(tmp_path):
    cache = tmp_path / "кэш 缓存 é"
    processes = [start_python("-c", GPU_CALL, CUPY_CACHE_DIR=str(cache), WKV7CUPY_LAZY="0") for _ in range(8)]
    assert all(GPU_RESULT in output for output in list(map(output_of, processes)))
    written = {file: file.stat().st_mtime_ns for file in cache.iterdir()}
    assert {file.suffix for file in written} == {".cubin"}
    assert last_line(GPU_CALL, CUPY_CACHE_DIR=str(cache), LC_ALL="C", PYTHONUTF8="0") == GPU_RESULT
    assert {file: file.stat().st_mtime_ns for file in cache.iterdir()} == written


@pytest.mark.gpu
def test_a_child_forked_after_a_lazy_import_can_use_the_gpu():
    code = f"import os, wkv7cupy\nif os.fork(): os.wait()\nelse: exec({GPU_CALL!r})"
    assert last_line(code, WKV7CUPY_LAZY="1") == GPU_RESULT


@pytest.mark.parametrize(
    "runtime", ["fake_cupy.install(pytest.MonkeyPatch())", pytest.param("", marks=pytest.mark.gpu)]
)
def test_a_thread_that_outlives_the_main_one_can_compile(runtime):
    code = (
        f"import sys; sys.path.append({str(ROOT / 'tests')!r}); import fake_cupy, pytest, threading; {runtime}\n"
        f"threading.Thread(target=lambda: (threading.main_thread().join(), exec({GPU_CALL!r}))).start()"
    )
    assert last_line(code, WKV7CUPY_LAZY="1") == GPU_RESULT


def test_an_older_pytorch_is_refused_with_the_pool_as_it_was():
    code = (
        "import torch, wkv7cupy\n"
        "torch.__version__ = type(torch.__version__)('2.4.1')\n"
        "pool = torch.zeros(1, 1, 1, 1)\n"
        "try: wkv7cupy.advance(*torch.ones(6, 1, 1, 1, 1), pool, decay='log')\n"
        "except RuntimeError as error: print(error, pool.item())"
    )
    assert last_line(code) == "wkv7cupy needs PyTorch 2.5 or newer, but this is 2.4.1 0.0"


def test_the_changelog_begins_with_this_version():
    headings = [line for line in (ROOT / "CHANGELOG.md").read_text(encoding="utf-8").splitlines() if line[:3] == "## "]
    assert headings[0] == f"## {wkv7cupy.__version__}"
