"""A real GPU behind the emulator's interface, so that the same tests run on it."""

import contextlib
from unittest import mock

import cupy
import numpy as np

from wkv7cupy._core import execute
from wkv7cupy._cuda import launch as _launch

from .memory import POISON

BAND = 4096


class GpuMemory:
    """Poisons every allocation, and a band on each side of it."""

    def __init__(self):
        self._blocks = []

    def allocate(self, size):
        block = cupy.get_default_memory_pool().malloc(BAND + size + BAND)
        block.memset_async(POISON, BAND + size + BAND, cupy.cuda.get_current_stream())
        self._blocks.append((block, size))
        return block + BAND

    def copy(self, name, array):
        with cupy.cuda.using_allocator(self.allocate):
            return cupy.array(array, order="C")

    def read(self, array):
        return array.get()

    def write(self, array, values):
        array.set(np.ascontiguousarray(values))

    def overruns(self):
        return [
            f"{side} a buffer of {size} bytes"
            for block, size in self._blocks
            for side, start in [("before", 0), ("after", BAND + size)]
            if (cupy.ndarray((BAND,), np.uint8, block + start).get() != POISON).any()
        ]


class Gpu:
    """Keeps its own capability, but plans for the given number of multiprocessors, to take the path under test."""

    def __init__(self, device):
        self.device = _launch.properties(cupy.cuda.Device().id)._replace(multiprocessors=device.multiprocessors)
        self.memory = GpuMemory()
        self.launched = []

    @contextlib.contextmanager
    def attached(self):
        def enqueue(launches, *where, original=_launch.enqueue):
            self.launched += [launch.program for launch in launches]
            original(launches, *where)

        with (
            cupy.cuda.using_allocator(self.memory.allocate),
            mock.patch.object(execute, "_records", {}),  # of plans for another number of multiprocessors
            mock.patch.multiple(_launch, properties=lambda device: self.device, enqueue=enqueue),
        ):
            yield

    def capture(self, function):
        """Records a call in a CUDA graph. Returns its result, still unwritten, and a function that replays it."""
        function()  # compiles
        cupy.cuda.runtime.deviceSynchronize()
        with cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            result = function()
            return result, stream.end_capture().launch
