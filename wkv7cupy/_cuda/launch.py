"""Compiles programs with CuPy and launches them, on any GPU and stream, from any thread.

A call on a GPU needs only `properties`, `is_capturing` and `enqueue`. A thread's current device is left as it was, and
no device is touched but the one named.
"""

from __future__ import annotations

import ctypes
import functools
import logging
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from . import overlap, runtime, threads
from .arguments import Launches
from .device import DEFAULT_SHARED_BYTES, Device
from .program import Program, layout_of, source

_PATIENCE_SECONDS = 1.0

_kernels: dict[tuple[Program, int], Any] = {}
_loading = threading.Lock()


@functools.cache
def properties(device: int) -> Device:
    runtime.device_count()
    found = runtime.cupy().cuda.runtime.getDeviceProperties(device)
    return Device(10 * found["major"] + found["minor"], found["multiProcessorCount"])


@functools.cache
def can_overlap(device: int) -> bool:
    """Graphs keep the overlap from CUDA 12.3 on."""
    return properties(device).capability >= 90 and runtime.cupy().cuda.runtime.driverGetVersion() >= 12030


def is_capturing(device: int, stream: int) -> bool:
    if not stream:
        return False  # the default stream cannot be captured, and even asking would spoil another stream's capture
    with current(device):
        return runtime.cupy().cuda.runtime.streamIsCapturing(stream)


def enqueue(launches: Launches, arguments: dict[str, int], device: int, stream: int) -> None:
    """Launch in order, first compiling whatever has not been."""
    driver = runtime.cupy().cuda.driver
    if driver.ctxGetCurrent() != _context(device):
        with current(device):
            return enqueue(launches, arguments, device, stream)
    kernels: list[Any] = [_kernels.get((launch.program, device)) for launch in launches]
    if None in kernels:
        kernels = load_at_first_use([launch.program for launch in launches], device)
    # The driver's own call takes any library's stream as it is, and saves microseconds over CuPy's wrapper.
    for launch, kernel in zip(launches, kernels):
        program, pointer = launch.program, ctypes.c_char_p(launch.parameters(arguments))
        pointers = ctypes.addressof(pointer)  # a list of one, since every kernel takes one struct
        if program.overlaps and can_overlap(device):
            overlap.launch(kernel.ptr, launch.blocks, program, stream, pointers)
            continue
        driver.launchKernel(
            kernel.ptr, launch.blocks, 1, 1, program.threads, 1, 1, program.shared_bytes, stream, pointers, 0
        )


@contextmanager
def current(device: int) -> Iterator[None]:
    """Make a GPU current. Going back with cudaSetDevice would create a context on a device that may be another's."""
    context, driver = _context(device), runtime.cupy().cuda.driver
    previous = driver.ctxGetCurrent()
    driver.ctxSetCurrent(context)
    try:
        yield
    finally:
        driver.ctxSetCurrent(previous)


def load(programs: Iterable[Program], device: int) -> None:
    """Compile these programs for a GPU in parallel, or take them from CuPy's disk cache."""
    with _loading:
        missing = [program for program in dict.fromkeys(programs) if (program, device) not in _kernels]
        if missing:
            runtime.check_compiler(properties(device).capability)
            for program in missing:
                layout_of(program.name)  # reads its source here, since threads would only contend for Python's lock
            for program, kernel in zip(missing, threads.run_each(functools.partial(_compile, device), missing)):
                _kernels[program, device] = kernel


def load_at_first_use(programs: Sequence[Program], device: int) -> list[Any]:
    """Load and return the kernels for a caller who did not ask to wait, and say why if that takes long."""
    notice = threading.Timer(_PATIENCE_SECONDS, _explain_the_wait)
    threads.start(notice)
    try:
        load(programs, device)
    finally:
        notice.cancel()
    return [_kernels[program, device] for program in programs]


def translation_unit(program: Program) -> tuple[str, tuple[str, ...]]:
    """Return the source and options that CuPy gets.

    The macros go in the source, because for each new set of options CuPy runs NVRTC once even if its cache is warm.
    CuPy writes the source to a file in the locale's encoding, so the symbols in its comments are left out.
    """
    macros = "".join(f"#define {name} {value}\n" for name, value in program.defines)
    target = (f"-arch={program.architecture}",) if program.architecture else ()
    return macros + source(program.name).encode("ascii", "ignore").decode(), ("-std=c++17", *target)


def within_reach(program: Program) -> Program:
    """CuPy names a target too, and before 12.9 NVRTC refuses a second. A kernel then does without its instructions."""
    return program if runtime.nvrtc_version() >= (12, 9) else program._replace(architecture=None)


def _compile(device: int, program: Program) -> Any:
    cupy = runtime.cupy()
    code, options = translation_unit(within_reach(program))
    try:
        with current(device):
            kernel = cupy.RawModule(code=code, options=options).get_function(program.name)
            if program.shared_bytes > DEFAULT_SHARED_BYTES:
                kernel.max_dynamic_shared_size_bytes = program.shared_bytes
            if program.overlaps:  # kernels share a multiprocessor only if they agree on how much of it is cache
                kernel.preferred_shared_memory_carveout = 100
            return kernel.kernel
    except Exception as error:
        major, minor = runtime.nvrtc_version()
        raise RuntimeError(
            f"The kernel {program.name} did not compile and load for sm_{properties(device).capability} with NVRTC "
            f"{major}.{minor}. {type(error).__name__}: {error}"
        ) from error


@functools.cache
def _context(device: int) -> int:
    """Return a GPU's primary context, found on another thread so that this one's current device stays."""
    runtime.device_count()
    cuda = runtime.cupy().cuda

    def find(device: int) -> int:
        cuda.runtime.setDevice(device)
        cuda.runtime.memGetInfo()  # before CUDA 12, choosing a device does not create its context
        return cuda.driver.ctxGetCurrent()

    return threads.run_each(find, [device])[0]


@functools.cache  # once in a process
def _explain_the_wait() -> None:
    logging.getLogger("wkv7cupy").warning(
        "wkv7cupy is compiling kernels for a head size or dtype at its first use. This takes a few seconds and is "
        "cached on disk. wkv7cupy.precompile(head_size, dtype) does it ahead of time."
    )
