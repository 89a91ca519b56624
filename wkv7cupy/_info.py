"""What wkv7cupy found on this machine."""

from __future__ import annotations

import html
from contextlib import suppress
from dataclasses import dataclass

from . import _launch, _precompile, _runtime
from ._problem import TILE_CAPABILITY


@dataclass(frozen=True, repr=False)
class Info:
    gpu_available: bool
    device_name: str | None
    compute_capability: tuple[int, int] | None
    kernels: tuple[str, ...]  # the values of `kernel=` that this GPU runs, besides "auto"
    cupy_version: str | None
    nvrtc_version: str | None
    problem: str | None  # why no GPU is available

    def __repr__(self) -> str:
        return "\n".join(f"{name:<20}{value}" for name, value in vars(self).items())

    def _repr_html_(self) -> str:
        cell = '<{0} style="text-align: left">{1}</{0}>'.format
        rows = (cell("th", name) + cell("td", html.escape(str(value))) for name, value in vars(self).items())
        return "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>"


def info() -> Info:
    """Describe the current GPU and the libraries in use, or say why there is no GPU. It never raises."""
    cupy_version = nvrtc_version = name = capability = None
    kernels: tuple[str, ...] = ()
    with suppress(RuntimeError):  # the same failure is met below, after those that need mending first
        cupy_version = _runtime.cupy().__version__
        nvrtc_version = "{}.{}".format(*_runtime.nvrtc_version())
    try:
        device = _runtime.current_device()
        name = _runtime.cupy().cuda.runtime.getDeviceProperties(device)["name"].decode()
        sm = _launch.properties(device).capability
        capability = divmod(sm, 10)
        _runtime.check_compiler(sm)
        problem = _precompile.failure_at_import
        if problem is None:
            kernels = ("scan", "tile") if sm >= TILE_CAPABILITY else ("scan",)
    except RuntimeError as error:
        problem = str(error)
    return Info(problem is None, name, capability, kernels, cupy_version, nvrtc_version, problem)
