"""Buffers for emulated kernels: NaN until written, between guard bands."""

import ctypes
import math
import mmap

import numpy as np

POISON = 0xFF  # NaN in every float format, and -1 as an integer
FENCE = 1 << 24  # unmapped bytes on both sides, where even a read faults

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class Memory:
    """Hands out arrays, and remembers them so that it can say which one was overrun."""

    def __init__(self):
        self._buffers = []

    def empty(self, name, shape, dtype, alignment=16):
        """An array that ends as near to its upper fence as its alignment allows. The slack around it is poisoned."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        mapped = (size // mmap.PAGESIZE + 2) * mmap.PAGESIZE
        whole = mmap.mmap(-1, FENCE + mapped + FENCE, flags=mmap.MAP_PRIVATE)
        pages = np.frombuffer(whole, np.uint8, mapped, FENCE)
        for fence in pages.ctypes.data - FENCE, pages.ctypes.data + mapped:
            assert _mprotect(fence, FENCE, 0) == 0
        pages[:] = POISON
        start = (mapped - size) // alignment * alignment
        self._buffers.append((name, pages, start, size))
        return np.ndarray(shape, dtype, pages, start)

    def copy(self, name, array):
        copy = self.empty(name, array.shape, array.dtype)
        copy[...] = array
        return copy

    def read(self, array):
        return array.copy()

    def write(self, array, values):
        array[...] = values

    def locate(self, address):
        for name, pages, start, size in self._buffers:
            if -FENCE <= address - pages.ctypes.data < len(pages) + FENCE:
                return f"byte {address - pages.ctypes.data - start} of {name}, which has {size}"
        return f"address {address:#x}"

    def overruns(self):
        """The places next to a buffer that were written."""
        places = []
        for _, pages, start, size in self._buffers:
            for band in pages[:start], pages[start + size :]:
                places += [self.locate(band.ctypes.data + int(i)) for i in np.flatnonzero(band != POISON)[:1]]
        return places
