"""Arrays of libraries that have no front end of their own, which the NumPy and CuPy front ends view through DLPack."""

from __future__ import annotations

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np

from .._core.values import type_name

_HOST_DEVICES = (1, 3)  # kDLCPU, kDLCUDAHost
_GPU_DEVICES = (2, 13)  # kDLCUDA, kDLCUDAManaged
_TYPE_CODES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_READ_ONLY, _IS_COPIED = 1, 2
_OWN_FRONT_ENDS = {"numpy.ndarray", "cupy.ndarray", "torch.Tensor"}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    """DLTensor."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    """DLManagedTensorVersioned."""

    _fields_ = (("version_and_owner", ctypes.c_uint64 * 3), ("flags", ctypes.c_uint64), ("tensor", _Tensor))


def _open(capsule: Any) -> tuple[_Tensor, int]:
    """Return the tensor, which lives as long as the capsule, and its flags."""
    name = _capsule_name(capsule)
    pointer = _capsule_pointer(capsule, name)
    if name == b"dltensor":
        return _Tensor.from_address(pointer), 0
    managed = _Versioned.from_address(pointer)
    return managed.tensor, managed.flags


def is_foreign(x: Any) -> bool:
    if not hasattr(x, "__dlpack__") or hasattr(x, "aval"):  # only JAX's arrays have the latter
        return False
    return _OWN_FRONT_ENDS.isdisjoint(f"{base.__module__}.{base.__name__}" for base in type(x).__mro__)


def is_on_gpu(x: Any) -> bool:
    device, _ = x.__dlpack_device__()
    if device not in _HOST_DEVICES + _GPU_DEVICES:
        raise TypeError(f"a {type_name(x)} is on DLPack device type {device}, but must be on the CPU or a CUDA GPU")
    return device in _GPU_DEVICES


def address(x: Any) -> int:
    """Return where a whole buffer starts, whatever its dtype and device."""
    capsule = x.__dlpack__()
    return _open(capsule)[0].data


def _export(x: Any, **options: Any) -> Any:
    try:
        return x.__dlpack__(**options | {"max_version": (1, 0)})
    except TypeError:  # A producer from before DLPack 1.0 takes only a stream, and never copies.
        return x.__dlpack__(**{name: value for name, value in options.items() if name == "stream"})


class InPlace:
    """Exports an array's own memory, to be written, or says why it cannot."""

    def __init__(self, name: str, array: Any) -> None:
        self.name, self.array = name, array
        self.__dlpack_device__ = array.__dlpack_device__

    def __dlpack__(self, **options: Any) -> Any:
        try:
            capsule = _export(self.array, **options | {"copy": False})
        except BufferError as error:
            raise ValueError(
                f"{self.name} cannot be exported with no copy, but is updated in place ({error})"
            ) from None
        _, flags = _open(capsule)
        if flags & (_READ_ONLY | _IS_COPIED):
            found = "read-only" if flags & _READ_ONLY else "exported as a copy"
            raise ValueError(f"{self.name} is {found}, but is updated in place")
        return capsule


def to_numpy(x: Any) -> np.ndarray:
    """View a host array. `np.from_dlpack` refuses bfloat16, and in older versions bool, and any writing."""
    capsule = _export(x)
    tensor, _ = _open(capsule)
    kind = _TYPE_CODES.get(tensor.type_code)
    if kind is None or tensor.lanes != 1:
        raise TypeError(f"a {type_name(x)} has DLPack type code {tensor.type_code}, but must hold ordinary numbers")
    dtype, shape = np.dtype(kind if kind == "bool" else f"{kind}{tensor.bits}"), tuple(tensor.shape[: tensor.ndim])
    strides = tensor.strides[: tensor.ndim] if tensor.strides else None
    return view_memory(tensor.data + tensor.byte_offset, shape, strides, dtype, owner=capsule)


def view_memory(address: int, shape: tuple[int, ...], strides: Any, dtype: np.dtype, owner: object) -> np.ndarray:
    """View host memory, and keep its owner alive. Strides are in elements, or None if it is contiguous."""
    if 0 in shape:
        return np.empty(shape, dtype)
    strides = None if strides is None else tuple(stride * dtype.itemsize for stride in strides)
    layout = {"data": (address, False), "shape": shape, "strides": strides, "typestr": f"V{dtype.itemsize}"}
    return np.asarray(SimpleNamespace(__array_interface__=layout, owner=owner)).view(dtype)
