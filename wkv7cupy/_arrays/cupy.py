"""CuPy arrays, and GPU arrays that DLPack can view as such."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import _copy, _graphs, _launch, _runtime
from .._checks import Description
from .._operations import Array
from . import dlpack
from .kind import EagerKind
from .numpy import dtype_name

cupy = _runtime.cupy()


class CuPy(EagerKind):
    name = "CuPy"
    array_type = cupy.ndarray

    def adopt(self, *arguments: Any) -> Sequence[Any]:
        return [x if x is None or isinstance(x, cupy.ndarray) else _view(x) for x in arguments]

    def describe(self, x: Array) -> Description:
        return x.shape, dtype_name(x.dtype), x.data.device_id

    def dense(self, x: Array, dtype: str, alignment: int = 1) -> Array:
        given = dtype_name(x.dtype)
        if given == dtype and x.flags.c_contiguous and x.data.ptr % alignment == 0:
            return x
        return self._copy(x, _copy.Copy(x.shape, x.strides, given, dtype))

    def total(self, x: Array, dtype: str) -> Array:
        return self._copy(x, _copy.Copy(x.shape[1:], x.strides[1:], dtype_name(x.dtype), dtype, len(x), x.strides[0]))

    def to_numpy(self, x: Array) -> np.ndarray:
        with _launch.current(x.data.device_id):
            return self.dense(x, "int64").get()  # only indices are ever read back

    def from_numpy(self, values: np.ndarray, like: Array) -> Array:
        with _launch.current(like.data.device_id):
            return cupy.asarray(values)

    def empty(self, shape: tuple[int, ...], dtype: str, like: Array) -> Array:
        if like.data.device_id == cupy.cuda.runtime.getDevice():
            return cupy.ndarray(shape, dtype)
        with _launch.current(like.data.device_id):
            return cupy.ndarray(shape, dtype)

    def address(self, x: Array) -> int:
        return x.data.ptr

    def strides(self, x: Array) -> tuple[int, ...]:
        return tuple(stride // x.itemsize for stride in x.strides)

    def stream(self, device: int) -> int:
        return cupy.cuda.get_current_stream(device).ptr

    def launch(self, launches: Sequence[Any], arrays: dict[str, Array], integers: dict[str, int], device: int) -> None:
        if _launch.is_capturing(device, stream := self.stream(device)):
            with _launch.current(device):
                _graphs.keep(stream, arrays.values())
        super().launch(launches, arrays, integers, device)

    def _copy(self, x: Array, copy: _copy.Copy) -> Array:
        device, result = x.data.device_id, self.empty(copy.shape, copy.target_dtype, x)
        if result.size:
            self.launch([copy], {"source": x, "target": result}, {}, device)
        return result


def _view(x: Any) -> Any:
    if not dlpack.is_foreign(x) or not dlpack.is_on_gpu(x):
        return x
    # CuPy has the producer wait on our stream. It also switches device and back, which this makes harmless.
    with _launch.current(x.__dlpack_device__()[1]):
        try:
            return cupy.from_dlpack(x)
        except NotImplementedError as error:
            raise TypeError(f"{error}. bfloat16 through DLPack needs CuPy 14, and this is {cupy.__version__}") from None


KIND = CuPy()
