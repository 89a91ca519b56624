"""What wkv7cupy found on this machine."""

from __future__ import annotations

import html
from contextlib import suppress
from dataclasses import dataclass

from . import _precompile
from ._cuda import launch, runtime
from ._operators.wkv7.plan import FAMILIES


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
        cupy_version = runtime.cupy().__version__
        nvrtc_version = "{}.{}".format(*runtime.nvrtc_version())
    try:
        device = runtime.current_device()
        name = runtime.cupy().cuda.runtime.getDeviceProperties(device)["name"].decode()
        sm = launch.properties(device).capability
        capability = divmod(sm, 10)
        runtime.check_compiler(sm)
        problem = _precompile.failure_at_import
        if problem is None:
            kernels = tuple(family.name for family in FAMILIES if sm >= family.oldest_gpu)
    except RuntimeError as error:
        problem = str(error)
    return Info(problem is None, name, capability, kernels, cupy_version, nvrtc_version, problem)
