"""A launch that may start before the kernel before it has ended, which CUDA calls programmatic dependent launch."""

from __future__ import annotations

import ctypes
from ctypes import c_int, c_uint, c_void_p

from . import driver
from .program import Program

# A CUlaunchAttribute, which sets CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION to 1.
_ATTRIBUTE = (c_int * 18)(6, 0, 1)


class _Configuration(ctypes.Structure):  # CUlaunchConfig
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


def launch(function: int, blocks: int, program: Program, stream: int, arguments: int) -> None:
    sizes = (blocks, 1, 1), (program.threads, 1, 1), program.shared_bytes
    configuration = _Configuration(*sizes, stream, ctypes.addressof(_ATTRIBUTE), 1)
    driver.call("cuLaunchKernelEx", ctypes.byref(configuration), c_void_p(function), c_void_p(arguments), None)
