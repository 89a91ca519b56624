"""Host tensors that pose as a GPU's, so that `nn`'s kernels run in the host build."""

import contextlib
import ctypes
from unittest import mock

import numpy as np
import pytest
import torch
from torch_cases import filled_allocations

from wkv7cupy._core import execute
from wkv7cupy._cuda import launch
from wkv7cupy._cuda.device import Device
from wkv7cupy.nn._kernels import light

from . import build
from .emulator import Emulator, KernelFault
from .memory import Memory

on_the_host_and_the_gpu = pytest.mark.parametrize("place", ["host", pytest.param("gpu", marks=pytest.mark.gpu)])


def bytes_of(x):
    """A view of all memory from a tensor's first element to its last."""
    size = (sum((length - 1) * stride for length, stride in zip(x.shape, x.stride())) + 1) * x.itemsize
    whole = torch.empty(0, dtype=torch.uint8).set_(x.untyped_storage()).numpy()
    return whole[x.storage_offset() * x.itemsize :][: size if x.numel() else 0]


class TensorEmulator(Emulator):
    """Each tensor of a light kernel is moved between guard pages for the launch."""

    def __init__(self, device):
        super().__init__(device)
        self.unfinished = []  # what kernels that may still be running have written, as arrays of addresses

    def enqueue(self, launches, arguments, device, stream):
        self.unfinished = []
        for each in launches:
            self.launch(each.program, each.blocks, each.parameters(arguments))

    def enqueue_light(self, one, arrays):
        self.memory, moved, addresses = Memory(), {}, {}
        for name, x in arrays.items():
            own = bytes_of(x)
            if (key := (x.data_ptr(), own.size)) not in moved:
                skew = x.data_ptr() % 16
                moved[key] = own, own.copy(), self.memory.empty(name, (skew + own.size,), np.uint8)[skew:]
                moved[key][2][:] = own
            addresses[name] = moved[key][2].ctypes.data
        if one.program.overlaps and self.device.capability >= 90:
            self.try_before_the_wait(one, arrays, addresses)
            if any((after != before).any() for _, before, after in moved.values()):
                raise KernelFault(f"{one.program.name} writes before it waits")
        else:
            self.unfinished = []
        self.launch(one.program, one.blocks, one.parameters(addresses))
        for own, before, after in moved.values():
            if (changed := np.flatnonzero(after != before)).size:
                own[changed] = after[changed]
                self.unfinished.append(own.ctypes.data + changed)

    def try_before_the_wait(self, one, arrays, addresses):
        """Each thread runs up to its wait, with no memory behind the tensors that unfinished kernels write."""
        nowhere = {}
        for name, x in arrays.items():
            rows = [bytes_of(row) for row in x] if name.startswith("pool") else [bytes_of(x)]
            ends = np.sort([(row.ctypes.data, row.ctypes.data + row.size) for row in rows], axis=None)
            if any((np.searchsorted(ends, written, "right") % 2).any() for written in self.unfinished):
                nowhere[name] = self.memory.empty(f"{name}, before the wait", (0,), np.uint8).ctypes.data
        stops = ctypes.c_bool.in_dll(build.runtime(), "stops_at_the_wait")
        stopped = ctypes.c_int.in_dll(build.runtime(), "stopped_threads")
        stops.value, stopped.value = True, 0
        try:
            self.launch(one.program, one.blocks, one.parameters(addresses | nowhere))
            self.launched.pop()
        finally:
            stops.value = False
        if not stopped.value:
            raise KernelFault(f"{one.program.name} never waits, so the next kernel could pass the one before")


@contextlib.contextmanager
def kernels_on(place, capability=90, multiprocessors=4):
    """Yields the device for tensors, and a list of the programs that are launched. New tensors start as NaN."""
    if place == "gpu":
        launched, enqueue = [], launch.enqueue

        def recorded(launches, *where):
            launched.extend(each.program for each in launches)
            with launch.current(where[1]):  # or it would call itself
                enqueue(launches, *where)

        with mock.patch.object(launch, "enqueue", recorded):
            yield "cuda", launched
        return
    machine = TensorEmulator(Device(capability, multiprocessors))
    with (
        mock.patch.multiple(torch.Tensor, is_cuda=property(lambda _: True), get_device=lambda _: 0),
        mock.patch.object(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, create=True),
        mock.patch.multiple(launch, properties=lambda _: machine.device, enqueue=machine.enqueue),
        mock.patch.object(light, "enqueue", machine.enqueue_light),
        mock.patch.object(execute, "_records", {}),
        filled_allocations(),
    ):
        yield "cpu", machine.launched
