"""What the tests of the front ends share: small inputs, and a public call's results under the reference's names."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from host import cases
from host.operations import TOKENS

import wkv7cupy

ROOT = Path(__file__).parent.parent


class Foreign:
    """An array of some other library, which offers DLPack and nothing else."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class Exporter:
    """Exports a pool as a copy unless told not to, as DLPack 1.0 allows, and with its flags: 1 read-only, 2 copied."""

    def __init__(self, array, copy, flags):
        self.array, self.copy, self.flags = array, copy, flags
        self.__dlpack_device__ = array.__dlpack_device__

    def __dlpack__(self, *, copy=None, **options):
        capsule = (self.array if copy is False else self.copy).__dlpack__(**options | {"max_version": (1, 0)})
        pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)
        managed = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
        ctypes.c_uint64.from_address(managed + 24).value |= self.flags
        return capsule


def each(function, arrays):
    return {name: function(array) for name, array in arrays.items()}


def fetch(arrays):
    return each(lambda array: array if isinstance(array, np.ndarray) else array.get(), arrays)


def tokens(x):
    return [x[name] for name in TOKENS]


def train(x, decay="logit", **options):
    """Forward, then backward, through `vjp`."""
    options = {"mask": x.get("mask"), "cu_seqlens": x.get("offsets")} | options
    y, final, backward = wkv7cupy.vjp(*tokens(x), x.get("state"), decay=decay, **options)
    gradients = backward(x["dy"], x.get("dfinal"))._asdict()
    return {"y": y, "final": final} | {f"d{name}": array for name, array in gradients.items() if array is not None}


def assert_right(results, x, kernel="auto", decay="logit", reverse=False):
    """`kernel` is "tile" if the tile kernels may have run."""
    cases.assert_within(
        cases.bound(kernel, x["r"].dtype.name), results, cases.expected(x, decay=decay, reverse=reverse)
    )


def start_python(*arguments, **variables):
    """A new interpreter that imports this checkout."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path} | variables
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen([sys.executable, *arguments], env=environment, text=True, **pipes)


def output_of(process):
    output, _ = process.communicate(timeout=600)
    assert process.returncode == 0, output
    return output
