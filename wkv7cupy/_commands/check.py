"""Say what this machine has, check each kernel that it can run against the reference, and time it.

The exit status is 1 if a check fails or a GPU is present but cannot be used, and otherwise 0.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import wkv7cupy

from .. import TimeMixWeights, info, reference, vjp, wkv7
from .._cuda import runtime
from .._info import Info

Shape = tuple[int, int, int, int]

CHECKED_SHAPE = (2, 100, 3, 64)
GPU_SHAPE = (8, 512, 12, 64)
CPU_SHAPE = (2, 128, 4, 64)
TIMED_SECONDS = 0.2
RESULTS = ("y", "state", "dr", "dw", "dk", "dv", "da", "db", "dstate")


class Path(NamedTuple):
    """A kernel, or "cpu", on one dtype."""

    kernel: str
    dtype: str

    @property
    def options(self) -> dict[str, Any]:
        return {"decay": "logit", "kernel": "auto" if self.kernel == "cpu" else self.kernel}

    @property
    def bound(self) -> float:
        return 8e-3 if self.kernel == "tile" else 2e-5 if self.dtype == "float32" else 2.5e-3

    def place(self, x: np.ndarray) -> Any:
        return x if self.kernel == "cpu" else runtime.cupy().asarray(x)

    def fetch(self, x: Any) -> np.ndarray:
        return x if self.kernel == "cpu" else x.get()

    def wait(self) -> None:
        if self.kernel != "cpu":
            runtime.cupy().cuda.get_current_stream().synchronize()


def available_paths(found: Info) -> list[Path]:
    if not found.gpu_available:
        return [Path("cpu", "float32"), Path("cpu", "bfloat16")]
    has_bfloat16 = not str(found.cupy_version).startswith("13.") and np.lib.NumpyVersion(np.__version__) >= "2.1.2"
    narrow = "bfloat16" if has_bfloat16 else "float16"
    return [Path("scan", "float32"), *(Path(kernel, narrow) for kernel in found.kernels)]


def random_inputs(shape: Shape, dtype: str) -> list[np.ndarray]:
    """r, w, k, v, a, b and a state like those of RWKV-7, then gradients for y and the final state."""
    rng = np.random.default_rng(0)
    r, w, k, v, key, dy = rng.standard_normal((6, *shape), np.float32)
    key /= np.linalg.norm(key, axis=-1, keepdims=True)
    state, dstate = rng.standard_normal((2, shape[0], shape[2], shape[3], shape[3]), np.float32)
    tokens = [x.astype(dtype) for x in (r, 2 * w - 1, k, v, -key, key * rng.random(shape, np.float32))]
    return [*tokens, state, dy.astype(dtype), dstate]


def wkv7_results(library: Any, x: list[Any], options: dict[str, Any]) -> list[Any]:
    y, state, backward = library.vjp(*x[:7], **options)
    return [y, state, *backward(*x[7:])]


def time_mix_results(library: Any, x: list[Any], options: dict[str, Any]) -> list[Any]:
    r, w, k, v, a, _, state, dy, dstate = x
    weights = TimeMixWeights(*(v[0, t] for t in range(8)))
    options = {name: value for name, value in options.items() if name != "decay"}
    out, state, backward = library.time_mix_vjp(r, w, k, v, dy, v, weights, state, v_first=k, v_gate=a, **options)
    gradients = backward(dy, dstate)
    return [out, state, *gradients[:6], *gradients.weights, *gradients[7:]]


def token_shift_results(library: Any, x: list[Any], options: dict[str, Any]) -> list[Any]:
    r, w, k, v = (tokens.reshape(*tokens.shape[:2], -1) for tokens in x[:4])
    mixed, last, backward = library.token_shift_vjp(r, w[0, :2], k[:, 0])
    return [*mixed, last, *backward([k, v], v[:, 0])]


def errors(path: Path, results: Callable[..., list[Any]]) -> list[float]:
    """The relative error in norm of each result, or a quarter of that at its worst element if that is more."""

    def error(got: Any, wanted: np.ndarray) -> float:
        miss = np.abs(path.fetch(got).astype(np.float64) - wanted)
        return float(np.maximum(np.linalg.norm(miss) / np.linalg.norm(wanted), miss.max() / np.abs(wanted).max() / 4))

    arrays = random_inputs(CHECKED_SHAPE, path.dtype)
    got = results(wkv7cupy, [path.place(x) for x in arrays], path.options)
    return list(map(error, got, results(reference, arrays, {"decay": "logit"})))


def tokens_per_second(path: Path, shape: Shape) -> tuple[float, float]:
    """In inference and in training, with Python's time included."""
    *arrays, _, dy, _ = map(path.place, random_inputs(shape, path.dtype))

    def rate(call: Callable[[], object]) -> float:
        def seconds(count: int) -> float:
            start = time.perf_counter()
            for _ in range(count):
                call()
            path.wait()
            return (time.perf_counter() - start) / count

        seconds(1)  # fills the memory pool
        count = max(int(TIMED_SECONDS / 3 / seconds(1)), 1)
        return shape[0] * shape[1] / statistics.median(seconds(count) for _ in range(3))

    return rate(lambda: wkv7(*arrays, **path.options)), rate(lambda: vjp(*arrays, **path.options)[2](dy))


def print_row(label: tuple[str, str], cells: list[Any], width: int) -> None:
    print(f"{label[0]:<7}{label[1]:<9}" + "".join(f"{cell:>{width}}" for cell in cells), flush=True)


def print_verdict(path: Path, found: list[float], bounds: list[float], shown: list[float]) -> bool:
    within = all(error <= bound for error, bound in zip(found, bounds))  # which NaN is not
    print_row(path, [*(f"{error:.1e}" for error in shown), "ok" if within else "FAILED"], 8)
    return within


def check(paths: list[Path]) -> bool:
    print(f"\nRelative error against the float64 reference at (B, T, H, N) = {CHECKED_SHAPE}")
    print_row(("", ""), [*RESULTS, "bound"], 8)
    passed = True
    for path in paths:
        found = errors(path, wkv7_results)
        passed &= print_verdict(path, found, [path.bound] * len(found), [*found, path.bound])
    print("\nThe worst among the results and gradients of time_mix and token_shift")
    print_row(("", ""), ["mix", "bound", "shift", "bound"], 8)
    for path in paths:
        mix, shift = (float(np.max(errors(path, results))) for results in (time_mix_results, token_shift_results))
        bounds = [5e-5, 2e-5] if path.dtype == "float32" else [1e-2, 2.5e-3]
        passed &= print_verdict(path, [mix, shift], bounds, [mix, bounds[0], shift, bounds[1]])
    return passed


def measure(paths: list[Path], shape: Shape) -> None:
    print(f"\nTokens per second at (B, T, H, N) = {shape}")
    print_row(("", ""), ["inference", "training"], 16)
    for path in paths:
        print_row(path, [f"{rate:,.0f}" for rate in tokens_per_second(path, shape)], 16)


def main() -> int:
    found = info()
    print(found)
    if not found.gpu_available:
        print("\nNo GPU can be used, for the reason above, so this runs the CPU path.")
    paths = available_paths(found)
    if not check(paths):
        return 1
    measure(paths, GPU_SHAPE if found.gpu_available else CPU_SHAPE)
    return 0 if found.gpu_available or found.device_name is None else 1
