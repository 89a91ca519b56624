"""Finds CuPy, the driver and NVRTC, or says what is missing and how to mend it."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
from pathlib import Path
from typing import Any

# By CUDA version. The packages are those of the extras, named so that the command works however wkv7cupy was installed.
_PACKAGES = {
    13: 'cupy-cuda13x "nvidia-cuda-nvrtc==13.*" "nvidia-cuda-runtime==13.*"',
    12: "cupy-cuda12x nvidia-cuda-nvrtc-cu12 nvidia-cuda-runtime-cu12",
    11: 'cupy-cuda11x "nvidia-cuda-nvrtc-cu11>=11.8"',
}
_OLDEST_NVRTC = (11, 8)
# Where the wheels keep it, on Linux and on Windows, each after the library that it needs.
_NVRTC_LIBRARIES = (
    "*/lib/libnvrtc-builtins.so.{}*",
    "*/lib/libnvrtc.so.{}*",
    "*/bin/**/nvrtc-builtins64_{}*.dll",
    "*/bin/**/nvrtc64_{}?_0.dll",
)


def _install(major: int) -> str:
    return f"`pip install {_PACKAGES[min(max(major, 11), 13)]}`"


@functools.cache
def cupy() -> Any:
    try:
        import cupy
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            raise RuntimeError(
                f"CuPy is not installed. If nvidia-smi shows CUDA 13, run {_install(13)}. For CUDA 12 or a GPU before "
                f"sm_75, run {_install(12)}. For CUDA 11 or sm_37, run {_install(11)}."
            ) from None
        advice = "Point CUPY_CACHE_DIR at a folder that you can write to."
        if not isinstance(error, OSError):
            advice = f"Uninstall every cupy package, then for CUDA 13 run {_install(13)}."
        raise RuntimeError(f"CuPy failed to import. {advice} {type(error).__name__}: {error}") from error
    return cupy


def _cuda_major() -> int:
    """The CUDA version that this CuPy was built for."""
    return cupy().cuda.driver.get_build_version() // 1000


@functools.cache
def device_count() -> int:
    """Return the number of visible GPUs, which is never 0."""
    runtime = cupy().cuda.runtime
    try:
        return runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        driver = runtime.driverGetVersion() // 1000
        if driver == 0:
            advice = "No NVIDIA driver was found. Install one so that nvidia-smi runs (in Docker, pass --gpus all)."
        elif driver < _cuda_major():
            advice = (
                f"The driver supports CUDA {driver}, but CuPy was built for CUDA {_cuda_major()}. Update the driver, "
                f"or run `pip uninstall cupy-cuda{_cuda_major()}x` and {_install(driver)}."
            )
        else:
            advice = (
                "The driver offers no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES. If this process was forked "
                "after importing wkv7cupy, set WKV7CUPY_LAZY=1."
            )
        raise RuntimeError(f"{advice} ({error})") from None


def current_device() -> int:
    device_count()
    return cupy().cuda.runtime.getDevice()


@functools.cache
def nvrtc_version() -> tuple[int, int]:
    """Load NVRTC and return its version."""
    major = _cuda_major()
    try:
        _load_packaged_nvrtc(major)
        return cupy().cuda.nvrtc.getVersion()
    except Exception as error:
        raise RuntimeError(
            f"NVRTC, which compiles the kernels, did not load. Run {_install(major)}. {type(error).__name__}: {error}"
        ) from error


def _load_packaged_nvrtc(major: int) -> None:
    """Load pip's NVRTC by its full path. CuPy 13 would not find it, and CuPy 14 might prefer another version's."""
    package = importlib.util.find_spec("nvidia")
    for folder in (package and package.submodule_search_locations) or ():
        for pattern in _NVRTC_LIBRARIES:
            for library in Path(folder).glob(pattern.format(major)):
                ctypes.CDLL(str(library))


def check_compiler(capability: int) -> None:
    """Raise unless NVRTC loads, and makes code that this GPU and its driver can run."""
    major, minor = nvrtc_version()
    driver = cupy().cuda.runtime.driverGetVersion() // 1000
    if major > driver:
        raise RuntimeError(
            f"NVRTC {major}.{minor} was loaded, but the driver supports only CUDA {driver}. Another library, such as a "
            f"PyTorch built for CUDA {major}, loaded it first: install that library's build for CUDA {driver}, or "
            "update the driver."
        )
    if (major, minor) < _OLDEST_NVRTC:
        raise RuntimeError(f"NVRTC {major}.{minor} is too old: the kernels need 11.8 or newer. Run {_install(11)}.")
    targets = cupy().cuda.nvrtc.getSupportedArchs()
    if capability < min(targets):
        raise RuntimeError(
            f"NVRTC {major}.{minor} compiles for sm_{min(targets)} and up, but this GPU is sm_{capability}. "
            f"Uninstall CUDA {major}'s CuPy and NVRTC, which even an older CuPy loads if it finds it, then run "
            f"{_install(12 if capability >= 50 else 11)}."
        )
    # CuPy asks for the GPU's own target, or for the newest if that is older. Its code runs within its generation.
    target = min(capability, max(targets))
    if target not in targets or target // 10 != capability // 10:
        reach = f"up to sm_{target}" if target in targets else "only " + ", ".join(f"sm_{each}" for each in targets)
        raise RuntimeError(
            f"NVRTC {major}.{minor} compiles for {reach}, but this GPU is sm_{capability}. "
            f"Uninstall CuPy and NVRTC, then run {_install(driver)}."
        )
