"""CuPy arrays, and GPU arrays that DLPack can view as such."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from .._core.checks import Description
from .._core.kind import EagerKind
from .._cuda import graphs, launch, runtime
from .._cuda.arguments import Launch, Launches
from .._cuda.copy import copy
from . import dlpack
from .front_end import FrontEnd
from .numpy import dtype_name

Array = Any

cupy = runtime.cupy()


class CuPy(FrontEnd, EagerKind):
    name = "CuPy"
    array_type = cupy.ndarray

    def view(self, x: Any) -> Any:
        if not dlpack.is_on_gpu(x):
            return x
        # CuPy has the producer wait on our stream. It also switches device and back, which this makes harmless.
        with launch.current(x.__dlpack_device__()[1]):
            try:
                return cupy.from_dlpack(x)
            except NotImplementedError as error:
                raise TypeError(f"{error}. bfloat16 through DLPack needs CuPy 14, not {cupy.__version__}") from None

    def describe(self, x: Array) -> Description:
        return x.shape, dtype_name(x.dtype), x.data.device_id

    def dense(self, x: Array, dtype: str, alignment: int = 1) -> Array:
        given = dtype_name(x.dtype)
        if given == dtype and x.flags.c_contiguous and x.data.ptr % alignment == 0:
            return x
        return self._fill(self.empty(x.shape, dtype, x), x, copy(x.shape, x.strides, given, dtype))

    def total(self, x: Array, dtype: str) -> Array:
        adding = copy(x.shape[1:], x.strides[1:], dtype_name(x.dtype), dtype, len(x), x.strides[0])
        return self._fill(self.empty(x.shape[1:], dtype, x), x, adding)

    def resize(self, x: Array, axis: int, length: int, repeat: bool = False) -> Array:
        dtype, before, old, after = dtype_name(x.dtype), x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        x = self.dense(x, dtype).reshape(math.prod(before), old, math.prod(after))
        if length > old:  # The copy kernel writes only contiguous arrays, so the axis goes in front meanwhile.
            x = x.transpose(1, 0, 2)
            longer = self.empty((length, *x.shape[1:]), dtype, x)
            self._fill(longer[:old], x, copy(x.shape, x.strides, dtype, dtype))
            extension = copy(longer[old:].shape, (0, *x.strides[1:]), dtype, dtype, terms=int(repeat))
            self._fill(longer[old:], x[-1:], extension)
            x = longer.transpose(1, 0, 2)
        return self.dense(x[:, :length], dtype).reshape(*before, length, *after)

    def to_numpy(self, x: Array) -> np.ndarray:
        with launch.current(x.data.device_id):
            return self.dense(x, "int64" if x.dtype.kind in "iu" else "float64").get()

    def from_numpy(self, values: np.ndarray, like: Array) -> Array:
        with launch.current(like.data.device_id):
            return cupy.asarray(values)

    def empty(self, shape: tuple[int, ...], dtype: str, like: Array) -> Array:
        if like.data.device_id == cupy.cuda.runtime.getDevice():
            return cupy.ndarray(shape, dtype)
        with launch.current(like.data.device_id):
            return cupy.ndarray(shape, dtype)

    def address(self, x: Array) -> int:
        return x.data.ptr

    def layouts(self, arrays: Sequence[Any]) -> Hashable:
        if all(x is None or isinstance(x, cupy.ndarray) for x in arrays):
            return tuple([x if x is None else (x.shape, x.strides, x.dtype, x.data.device_id) for x in arrays])
        return None

    def stream(self, device: int) -> int:
        return cupy.cuda.get_current_stream(device).ptr

    def launch(
        self, launches: Launches, arguments: dict[str, int], device: int, inputs: Iterable[Any], results: dict[str, Any]
    ) -> None:
        if launch.is_capturing(device, stream := self.stream(device)):
            with launch.current(device):
                graphs.keep(stream, [*inputs, *results.values()])
        launch.enqueue(launches, arguments, device, stream)

    def _fill(self, target: Array, source: Array, copying: Launch) -> Array:
        if target.size:
            addresses = {"source": source.data.ptr, "target": target.data.ptr}
            self.launch([copying], addresses, source.data.device_id, [source], {"target": target})
        return target


KIND = CuPy()
