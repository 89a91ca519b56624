"""Builds a program for the host. Libraries are cached on disk under the hash of all that went into them."""

import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

from wkv7cupy._cuda.program import source as kernel_source

HERE = Path(__file__).parent
INSTRUCTIONS = HERE / "instructions.cuh"
CACHE = Path(tempfile.gettempdir()) / f"wkv7cupy-host-{os.getuid()}"

COMMON = ("-std=c++17", "-shared", "-fPIC", "-fno-plt", "-fno-strict-aliasing", "-march=native", "-g1", "-pipe")
# The scheduler supplies the sanitizer's handler, so the option is left out when linking.
KERNEL_OPTIONS = ("-O1", "-fsanitize=alignment", "-fvisibility=hidden", "-fno-exceptions", "-Werror=return-type")
RUNTIME_OPTIONS = ("-O3", "-fno-semantic-interposition", "-U_FORTIFY_SOURCE", "-fcf-protection=none")

ENTRY = """
template <class Parameters> Parameters parameters_of(void (*)(Parameters));
#pragma GCC visibility push(default)
extern "C" {{
decltype(parameters_of({name})) host_parameters;
int host_parameter_bytes = sizeof host_parameters, host_launch_bound = LAUNCH_BOUND;
void host_entry() {{ {name}(host_parameters); }}
}}
"""


def cache_path(name, *ingredients):
    CACHE.mkdir(mode=0o700, exist_ok=True)
    return CACHE / f"{name}-{hashlib.sha256(repr((COMMON, ingredients)).encode()).hexdigest()[:16]}.so"


def gxx(*arguments):
    result = subprocess.run(["g++", *COMMON, *arguments], capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"g++ failed:\n{result.stderr[:6000]}")


@functools.cache
def runtime():
    sources = [HERE / "scheduler.cpp", HERE / "instructions.cpp"]
    texts = [file.read_text("utf-8") for file in [*sources, HERE / "scheduler.h", INSTRUCTIONS]]
    path = cache_path("runtime", RUNTIME_OPTIONS, texts)
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            gxx(*RUNTIME_OPTIONS, *sources, "-o", f"{folder}/library")
            os.replace(f"{folder}/library", path)
    # PyDLL holds the GIL through a call, which keeps two Python threads out of the one scheduler.
    return ctypes.PyDLL(str(path), mode=ctypes.RTLD_GLOBAL)


@functools.cache
def library(program, capability):
    runtime()
    text = program.source(INSTRUCTIONS) if hasattr(program, "source") else kernel_source(program.name, INSTRUCTIONS)
    source = text + ENTRY.format(name=program.name)
    defines = (*program.defines, ("CAPABILITY", capability))
    options = (*KERNEL_OPTIONS, *(f"-D{name}={value}" for name, value in defines))
    path = cache_path(program.name, options, source)
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            Path(folder, "source").write_text(source, "utf-8")  # NVRTC may have changed the locale
            os.replace(f"{folder}/source", path.with_suffix(".cpp"))
            gxx(*options, "-c", path.with_suffix(".cpp"), "-o", f"{folder}/kernel.o")
            gxx(f"{folder}/kernel.o", "-o", f"{folder}/library")
            os.replace(f"{folder}/library", path)
    return ctypes.PyDLL(str(path))
