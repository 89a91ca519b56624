"""NVRTC from its wheels, through ctypes: it needs no GPU, and two versions can be loaded side by side."""

import ctypes
import functools
import importlib.metadata

from wkv7cupy._cuda.launch import translation_unit

CURRENT, KEPLER = "nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu11"


@functools.cache
def load(wheel):
    def open_library(prefix):
        file = next(file for file in importlib.metadata.files(wheel) if file.name.startswith(prefix))
        return ctypes.CDLL(str(file.locate()))

    open_library("libnvrtc-builtins.so")  # NVRTC opens it by bare name, which finds it only if it is loaded already
    return open_library("libnvrtc.so")


def compile_program(wheel, program, architecture):
    """Returns the PTX and the log. For a real architecture, as "sm_90", the log holds the assembler's report."""
    library, handle = load(wheel), ctypes.c_void_p()

    def fetch(what):
        size = ctypes.c_size_t()
        getattr(library, f"nvrtcGet{what}Size")(handle, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value + 1)
        getattr(library, f"nvrtcGet{what}")(handle, text)
        return text.value.decode()

    (source, options), name = translation_unit(program), f"{program.name}.cu"
    assert library.nvrtcCreateProgram(ctypes.byref(handle), source.encode(), name.encode(), 0, None, None) == 0
    options = [*options, *[f"-arch={architecture}"] * (not program.architecture), "-ftz=true", "--ptxas-options=-v"]
    encoded = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
    status = library.nvrtcCompileProgram(handle, len(options), encoded)
    ptx, log = fetch("PTX"), fetch("ProgramLog")
    library.nvrtcDestroyProgram(ctypes.byref(handle))
    assert status == 0, f"{program} does not compile for {architecture}:\n{log}"
    return ptx, log
