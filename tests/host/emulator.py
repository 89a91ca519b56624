"""Stands where the launch layer meets CUDA, and runs host-built programs as a GPU of a chosen kind would."""

import contextlib
import ctypes
import re
import subprocess
from unittest import mock

import numpy as np

from wkv7cupy import _arrays
from wkv7cupy._arrays.numpy import NumPy
from wkv7cupy._cuda import launch as _launch

from . import build
from .memory import Memory


class KernelFault(AssertionError):
    """A kernel did what a GPU would refuse, or would get wrong some day."""


class Failure(ctypes.Structure):
    _fields_ = (
        ("message", ctypes.c_char * 256),
        ("address", ctypes.c_void_p),
        ("frames", ctypes.c_void_p * 32),
        ("depth", ctypes.c_int),
    )


class DeviceArrays(NumPy):
    """NumPy arrays that claim to be on GPU 0."""

    def __init__(self, memory):
        self.memory = memory

    def describe(self, x):
        return x.shape, x.dtype.name, 0

    def empty(self, shape, dtype, like):
        return self.memory.empty(f"a new {dtype} {list(shape)}", shape, dtype)


class Emulator:
    """One device and its memory. Threads take turns in an order that flips with every block and every launch."""

    def __init__(self, device, reversed_threads=False):
        self.device = device
        self.memory = Memory()
        self.reversed_threads = reversed_threads
        self.launched = []
        self.apart = {}

    @contextlib.contextmanager
    def attached(self):
        """Sends the public calls here."""
        kind = DeviceArrays(self.memory)
        with (
            mock.patch.object(_arrays, "kind_of", lambda name, x: kind),
            mock.patch.multiple(_launch, properties=lambda device: self.device, enqueue=self.enqueue),
        ):
            yield

    def capture(self, function):
        """Records a call as a CUDA graph would. Returns its result, still unwritten, and a function that replays it."""
        with mock.patch.object(_launch, "enqueue") as recorded:
            result = function()
        return result, lambda: [self.enqueue(*call.args) for call in recorded.call_args_list]

    def enqueue(self, launches, arguments, device, stream):
        for launch in launches:
            places, apart = list(launch.places), {}
            for i, place in enumerate(places):
                if place.buffer in ("saved", "workspace") and arguments.get(place.buffer):
                    apart[str(i)] = self.guarded(place, arguments[place.buffer])
                    places[i] = place._replace(buffer=str(i), offset=0)
            parameters = launch._replace(places=places).parameters(arguments | apart)
            self.launch(launch.program, launch.blocks, parameters)

    def guarded(self, place, base):
        """The plan lays its arrays side by side, where one could overrun another unseen. Here each has its own."""
        key = base + place.offset, place.size
        if key not in self.apart:
            self.apart[key] = self.memory.empty(place.field, (place.size,), np.uint8)
        return self.apart[key].ctypes.data

    def launch(self, program, blocks, parameters):
        library = build.library(program, self.device.capability)
        assert 0 < blocks < 2**31
        assert 0 < program.threads <= ctypes.c_int.in_dll(library, "host_launch_bound").value <= 1024
        assert len(parameters) == ctypes.c_int.in_dll(library, "host_parameter_bytes").value
        (ctypes.c_char * len(parameters)).in_dll(library, "host_parameters").raw = parameters
        shared = self.memory.empty("shared memory", (program.shared_bytes,), np.uint8, alignment=1024)
        failure = Failure()
        build.runtime().run_grid(
            library.host_entry,
            blocks,
            program.threads,
            ctypes.c_void_p(shared.ctypes.data),
            ctypes.c_size_t(shared.size),
            self.reversed_threads,
            ctypes.byref(failure),
        )
        self.reversed_threads = not self.reversed_threads
        self.launched.append(program)
        if failure.message:
            place = f" at {self.memory.locate(failure.address)}" if failure.address else ""
            raise KernelFault(f"{program.name}, {failure.message.decode()}{place}\n{source_lines(library, failure)}")
        if overruns := self.memory.overruns():
            raise KernelFault(f"{program.name} wrote outside its memory at {overruns[0]}")


def source_lines(library, failure):
    """The kernel's part of the call stack, as lines of the source that was built."""
    base = ctypes.c_size_t.from_address(library._handle).value  # a handle points to a link map, which opens with it
    offsets = [hex(frame - base - 1) for frame in failure.frames[: failure.depth] if frame and frame > base]
    command = ["addr2line", "--inlines", "--exe", library._name, "0", *offsets]
    lines = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
    return "\n".join(line for line in lines if re.search(r"\.(cpp|cuh?):\d", line))
