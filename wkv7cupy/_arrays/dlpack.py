"""Arrays of libraries that have no front end of their own, which the NumPy and CuPy front ends view through DLPack."""

from __future__ import annotations

import ctypes
import sys
from typing import Any

import ml_dtypes
import numpy as np

from .._checks import type_name

_HOST_DEVICES = (1, 3)  # kDLCPU, kDLCUDAHost
_GPU_DEVICES = (2, 13)  # kDLCUDA, kDLCUDAManaged
_UINT, _BFLOAT = 1, 4  # kDLUInt, kDLBfloat
_OWN_FRONT_ENDS = (("numpy", "ndarray"), ("cupy", "ndarray"), ("torch", "Tensor"), ("jax", "Array"))

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}


class _Tensor(ctypes.Structure):
    """The beginning of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )


def _tensor_in(capsule: Any) -> _Tensor:
    name = _capsule_name(capsule)
    return _Tensor.from_address(_capsule_pointer(capsule, name) + _TENSOR_OFFSETS[name])


def is_foreign(x: Any) -> bool:
    return hasattr(x, "__dlpack__") and not any(
        library in sys.modules and isinstance(x, getattr(sys.modules[library], name))
        for library, name in _OWN_FRONT_ENDS
    )


def is_on_gpu(x: Any) -> bool:
    device, _ = x.__dlpack_device__()
    if device not in _HOST_DEVICES + _GPU_DEVICES:
        raise TypeError(f"a {type_name(x)} is on DLPack device type {device}, but must be on the CPU or a CUDA GPU")
    return device in _GPU_DEVICES


def address(x: Any) -> int:
    """Return where a whole buffer starts, whatever its dtype and device."""
    capsule = x.__dlpack__()  # which owns the tensor, so must outlive the read
    return _tensor_in(capsule).data


def to_numpy(x: Any) -> np.ndarray:
    """View a host array."""
    export = _BitsOfBfloat(x)
    array = np.from_dlpack(export)
    return array.view(ml_dtypes.bfloat16) if export.relabelled else array


class _BitsOfBfloat:
    """Exports bfloat16 as uint16, since NumPy refuses a type that it does not define, and other types as they are."""

    def __init__(self, array: Any) -> None:
        self.array = array
        self.relabelled = False

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.array.__dlpack__(**options)
        tensor = _tensor_in(capsule)
        if tensor.type_code == _BFLOAT:
            tensor.type_code, self.relabelled = _UINT, True
        return capsule
