"""`info`, and what it and a GPU call say when something is missing."""

import re
import sys
from unittest import mock

import fake_cupy
import numpy as np
import pytest
from calls import ROOT

import wkv7cupy
from wkv7cupy._cuda import runtime as _runtime
from wkv7cupy._precompile import precompile_at_import

FIELDS = ["gpu_available", "device_name", "compute_capability", "kernels", "cupy_version", "nvrtc_version", "problem"]


@pytest.mark.parametrize(("capability", "kernels"), [(75, ("scan",)), (121, ("scan", "tile"))])
def test_it_describes_the_current_gpu(fake, capability, kernels):
    fake.machine.capability = capability
    fake.cuda.runtime.setDevice(1)
    wanted = [True, "Fake GPU 1", divmod(capability, 10), kernels, "14.2.0", "13.0", None]
    assert vars(wkv7cupy.info()) == dict(zip(FIELDS, wanted))


@pytest.mark.gpu
def test_it_describes_a_real_gpu():
    import cupy

    found = wkv7cupy.info()
    assert (found.gpu_available, found.problem, found.cupy_version) == (True, None, cupy.__version__)
    assert "{}{}".format(*found.compute_capability) == cupy.cuda.Device().compute_capability


def test_it_prints_a_field_a_line_and_is_a_table_in_jupyter(fake):
    fake.cuda.nvrtc.getVersion = mock.Mock(side_effect=OSError("<libnvrtc> & co"))
    found = wkv7cupy.info()
    assert [line.split()[0] for line in str(found).splitlines()] == FIELDS
    assert re.findall(r"<tr><th[^>]*>(\w+)</th><td", found._repr_html_()) == FIELDS
    assert "&lt;libnvrtc&gt; &amp; co" in found._repr_html_()


def no_cupy(fake):
    sys.modules["cupy"] = None


def no_device(driver):
    def damage(fake):
        fake.cuda.runtime.getDeviceCount = mock.Mock(side_effect=fake_cupy.CUDARuntimeError("cudaErrorSomething"))
        fake.cuda.runtime.driverGetVersion = lambda: driver

    return damage


def no_nvrtc(fake):
    fake.cuda.nvrtc.getVersion = mock.Mock(side_effect=OSError("libnvrtc.so.13: cannot open shared object file"))


def gpu_of(capability):
    return lambda fake: setattr(fake.machine, "capability", capability)


def old_driver(fake):
    fake.cuda.runtime.driverGetVersion = lambda: 12080


def old_nvrtc(fake):
    fake.cuda.nvrtc.getVersion = lambda: (11, 7)


def failing_compile(fake):
    fake.RawModule = mock.Mock(side_effect=Exception("expected a ';'"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (no_cupy, "CuPy is not installed.*pip install cupy-cuda13x"),
        (no_device(0), "No NVIDIA driver.*nvidia-smi.*cudaErrorSomething"),
        (no_device(12040), "driver supports CUDA 12.*pip uninstall cupy-cuda13x.*pip install cupy-cuda12x"),
        (no_device(13000), "no GPU.*CUDA_VISIBLE_DEVICES.*WKV7CUPY_LAZY=1"),
        (no_nvrtc, "NVRTC.*did not load.*pip install .*nvidia-cuda-nvrtc.*libnvrtc.so.13"),
        (gpu_of(61), "NVRTC 13.0 compiles for sm_75 and up, but this GPU is sm_61.*pip install cupy-cuda12x"),
        (gpu_of(37), "this GPU is sm_37.*pip install cupy-cuda11x"),
        (gpu_of(130), "NVRTC 13.0 compiles for up to sm_120, but this GPU is sm_130"),
        (
            gpu_of(103),
            "NVRTC 13.0 compiles for only sm_75.*sm_100, sm_120, but this GPU is sm_103.*pip install cupy-cuda13x",
        ),
        (gpu_of(110), "NVRTC 13.0 compiles for only .*, but this GPU is sm_110.*pip install cupy-cuda13x"),
        (old_driver, "NVRTC 13.0 was loaded, but the driver supports only CUDA 12.*PyTorch"),
        (old_nvrtc, "NVRTC 11.7 is too old.*11.8"),
        (failing_compile, "did not compile and load for sm_90 with NVRTC 13.0.*expected a ';'"),
    ],
)
def test_a_problem_shows_in_info_and_at_the_first_gpu_call_but_not_at_import(fake, monkeypatch, damage, message):
    monkeypatch.delenv("WKV7CUPY_LAZY", raising=False)
    x = fake.asarray(np.zeros((1, 1, 1, 64), np.float32))
    damage(fake)
    fake_cupy.forget_the_runtime()
    precompile_at_import()
    found = wkv7cupy.info()
    assert (found.gpu_available, found.kernels) == (False, ())
    assert re.search(message, found.problem)
    with pytest.raises(RuntimeError, match=message):
        wkv7cupy.precompile(64, "float32")
    if damage is not no_cupy:  # without which there is no CuPy array to pass
        with pytest.raises(RuntimeError, match=message):
            wkv7cupy.wkv7(x, x, x, x, x, x, decay="log")


@pytest.mark.parametrize("major", [11, 12, 13])
def test_the_advice_names_the_packages_of_the_extra(major):
    extra = re.search(rf"^cuda{major} = (.*)", (ROOT / "pyproject.toml").read_text(), re.MULTILINE)[1]
    package = re.compile(r"(?:cupy|nvidia)[\w-]+")
    assert package.findall(_runtime._install(major)) == package.findall(extra)


def test_only_the_cuda_extras_bring_a_cupy():
    lines = (ROOT / "pyproject.toml").read_text().splitlines()
    assert [line.split()[0] for line in lines if "cupy-cuda" in line] == ["cuda13", "cuda12", "cuda11"]


@pytest.mark.parametrize(
    ("major", "files"),
    [
        (11, ["cuda_nvrtc/lib/libnvrtc-builtins.so.11.8", "cuda_nvrtc/lib/libnvrtc.so.11.2"]),
        (11, ["cuda_nvrtc/bin/nvrtc-builtins64_118.dll", "cuda_nvrtc/bin/nvrtc64_112_0.dll"]),
        (13, ["cu13/bin/x86_64/nvrtc-builtins64_130.dll", "cu13/bin/x86_64/nvrtc64_130_0.dll"]),
    ],
)
def test_nvrtc_is_found_where_its_wheel_puts_it(tmp_path, major, files):
    for file in *files, "cuda_nvrtc/bin/nvrtc64_120_0.dll", "cuda_nvrtc/lib/libnvrtc.so.12":
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).touch()
    package = mock.Mock(submodule_search_locations=[tmp_path])
    with mock.patch("importlib.util.find_spec", return_value=package), mock.patch("ctypes.CDLL") as load:
        _runtime._load_packaged_nvrtc(major)
    assert load.call_args_list == [mock.call(str(tmp_path / file)) for file in files]
