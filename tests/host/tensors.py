"""Host tensors that pose as a GPU's, so that `nn`'s kernels run in the host build."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import torch
from torch_cases import filled_allocations

from wkv7cupy._core import execute
from wkv7cupy._cuda import launch
from wkv7cupy._cuda.device import Device
from wkv7cupy.nn._kernels import light

from .emulator import Emulator
from .memory import Memory

on_the_host_and_the_gpu = pytest.mark.parametrize("place", ["host", pytest.param("gpu", marks=pytest.mark.gpu)])


def bytes_of(x):
    """A view of all memory from a tensor's first element to its last."""
    size = (sum((length - 1) * stride for length, stride in zip(x.shape, x.stride())) + 1) * x.itemsize
    whole = torch.empty(0, dtype=torch.uint8).set_(x.untyped_storage()).numpy()
    return whole[x.storage_offset() * x.itemsize :][: size if x.numel() else 0]


class TensorEmulator(Emulator):
    """Each tensor of a light kernel is moved between guard pages for the launch."""

    def enqueue(self, launches, arguments, device, stream):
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
        self.launch(one.program, one.blocks, one.parameters(addresses))
        for own, before, after in moved.values():
            np.copyto(own, after, where=after != before)


@contextlib.contextmanager
def kernels_on(place, capability=90, multiprocessors=4):
    """Yields the device for tensors, and a list of the programs that are launched. New tensors start as NaN."""
    if place == "gpu":
        launched, enqueue = [], launch.enqueue

        def recorded(launches, *where):
            launched.extend(each.program for each in launches)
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
