"""As much of CuPy as wkv7cupy and its tests use, over four imaginary GPUs whose kernels run on the host emulator.

It keeps CUDA's rules on what is current, records which devices were given a context, and lets a stream's work wait
until something synchronises, so that work on the wrong device or stream goes wrong here too.
"""

import contextlib
import ctypes
import importlib.util
import math
import re
import sys
import threading
import types

import numpy as np
from host import build
from host.emulator import Emulator
from host.memory import Memory

from wkv7cupy import _arrays, _precompile
from wkv7cupy._core import execute
from wkv7cupy._cuda import graphs as _graphs
from wkv7cupy._cuda import launch as _launch
from wkv7cupy._cuda import runtime as _runtime
from wkv7cupy._cuda.device import Device
from wkv7cupy._cuda.program import Program

DEVICES = 4
FIRST_CONTEXT = 0x1000
CUDA = 2  # DLPack's name for the device type


class CUDARuntimeError(RuntimeError):
    pass


class OutOfMemoryError(MemoryError):
    pass


class Machine:
    """What a test sets, and what it reads afterwards."""

    def __init__(self):
        self.capability = 90
        self.executes = True  # False skips the kernels, for tests that only look at what was launched where
        self.touched = set()  # the devices that have a context
        self.compiled = []  # (name, device)
        self.launched = []  # (name, device, stream)
        self.functions = []
        self.memory = Memory()
        self.streams = {}
        self.exported = {}  # the array behind each DLPack capsule
        self.thread = Thread()
        self.lock = threading.RLock()


class Thread(threading.local):
    def __init__(self):
        self.context, self.allocator, self.streams = 0, None, {}


machine = Machine()


def get_device():
    return max(machine.thread.context - FIRST_CONTEXT, 0)


def set_device(device):
    assert 0 <= device < DEVICES
    machine.touched.add(device)
    machine.thread.context = FIRST_CONTEXT + device


def device_properties(device):
    major, minor = divmod(machine.capability, 10)
    return {"name": f"Fake GPU {device}".encode(), "major": major, "minor": minor, "multiProcessorCount": 132}


@contextlib.contextmanager
def on_device(device):
    previous = get_device()
    set_device(device)
    yield
    set_device(previous)


class Stream:
    """The default stream runs its work at once, and any other when it is synchronised."""

    def __init__(self, non_blocking=False, ptr=None):
        self.ptr, self.device_id = id(self) if ptr is None else ptr, get_device()
        self.waiting, self.captured, self.kept = [], None, []
        machine.streams[self.ptr] = self

    def __enter__(self):
        machine.thread.streams.setdefault(self.device_id, []).append(self)
        return self

    def __exit__(self, *_):
        machine.thread.streams[self.device_id].pop()

    def submit(self, work):
        (self.waiting if self.captured is None else self.captured).append(work)
        if not self.ptr:
            self.synchronize()

    def launch_host_func(self, callback, argument):
        self.submit(lambda: callback(argument))

    def synchronize(self):
        assert self.captured is None, "a stream that is being captured cannot be synchronised"
        with machine.lock:
            while self.waiting:
                self.waiting.pop(0)()

    def begin_capture(self):
        self.captured = []

    def end_capture(self):
        captured, self.captured = self.captured, None
        return types.SimpleNamespace(launch=lambda stream: [stream.submit(work) for work in captured])


def get_current_stream(device=-1):
    stack = machine.thread.streams.get(get_device() if device == -1 else device)
    return stack[-1] if stack else machine.streams[0]


def alloc(size):
    if size > 2**40:
        raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes")
    machine.touched.add(get_device())
    # Never freed, since work that waits on a stream holds only addresses.
    return machine.memory.empty("an allocation", (size,), np.uint8)


@contextlib.contextmanager
def using_allocator(allocator):
    machine.thread.allocator = allocator
    try:
        yield
    finally:
        machine.thread.allocator = None


class MemoryPointer:
    def __init__(self, ptr, device_id):
        self.ptr, self.device_id = ptr, device_id

    def copy_from_device_async(self, source, size):
        get_current_stream().submit(lambda: ctypes.memmove(self.ptr, source.ptr, size))


class ndarray:
    """It has no arithmetic, casts or copies, since CuPy would compile a kernel for each."""

    def __init__(self, shape, dtype):
        memory = (machine.thread.allocator or alloc)(math.prod(shape) * np.dtype(dtype).itemsize)
        self._wrap(np.ndarray(shape, dtype, memory), get_device())

    def _wrap(self, host, device):
        self._host, self.data = host, MemoryPointer(host.ctypes.data, device)
        for name in ("shape", "dtype", "strides", "itemsize", "size", "nbytes", "flags"):
            setattr(self, name, getattr(host, name))
        return self

    def _view(self, host):
        assert np.may_share_memory(host, self._host) or not host.size
        return object.__new__(ndarray)._wrap(host, self.data.device_id)

    def __len__(self):
        return len(self._host)

    def __getitem__(self, index):
        return self._view(self._host[index])

    def reshape(self, *shape):
        return self._view(self._host.reshape(*shape))

    def transpose(self, *axes):
        return self._view(self._host.transpose(*axes))

    def get(self):
        get_current_stream(self.data.device_id).synchronize()
        return self._host.copy()

    def set(self, values):
        assert (values.shape, values.dtype) == (self.shape, self.dtype)
        values = values.copy()
        get_current_stream(self.data.device_id).submit(lambda: np.copyto(self._host, values))

    def __dlpack_device__(self):
        return CUDA, self.data.device_id

    def __dlpack__(self, *, stream, **options):
        producer, consumer = get_current_stream(self.data.device_id), machine.streams[0 if stream == 1 else stream]
        if consumer is not producer:
            consumer.submit(producer.synchronize)
        capsule = self._host.view(f"u{self.itemsize}").__dlpack__(**options)
        machine.exported[id(capsule)] = self
        return capsule


def asarray(values):
    array = ndarray(values.shape, values.dtype)
    array.set(values)
    return array


def from_dlpack(x):
    with on_device(x.__dlpack_device__()[1]):
        return machine.exported.pop(id(x.__dlpack__(stream=get_current_stream().ptr or 1)))


class RawModule:
    def __init__(self, *, code, options):
        self.code = code.encode("ascii").decode()  # CuPy writes it in the locale's encoding

    def get_function(self, name):
        macros = re.match(r"(#define \w+ \d+\n)*", self.code)[0]
        defines = tuple((key, int(value)) for key, value in re.findall(r"(\w+) (\d+)", macros))
        kernel = types.SimpleNamespace(name=name, defines=defines, device=get_device())
        kernel.max_dynamic_shared_size_bytes = 48 * 1024
        with machine.lock:
            kernel.kernel = types.SimpleNamespace(ptr=len(machine.functions))
            machine.functions.append(kernel)
            machine.compiled.append((name, kernel.device))
            machine.touched.add(kernel.device)
        return kernel


def launch_kernel(function, blocks, grid_y, grid_z, threads, block_y, block_z, shared_bytes, stream, pointers, extra):
    kernel, queue = machine.functions[function], machine.streams[stream]
    assert (grid_y, grid_z, block_y, block_z, extra) == (1, 1, 1, 1, 0)
    assert machine.thread.context == FIRST_CONTEXT + kernel.device, "the kernel's device is not current"
    assert not stream or queue.device_id == kernel.device, "the stream is another device's"
    assert shared_bytes <= kernel.max_dynamic_shared_size_bytes
    machine.launched.append((kernel.name, kernel.device, stream))
    if machine.executes:
        program = Program(name=kernel.name, defines=kernel.defines, threads=threads, shared_bytes=shared_bytes)
        size = ctypes.c_int.in_dll(build.library(program, machine.capability), "host_parameter_bytes").value
        parameters = ctypes.string_at(ctypes.c_void_p.from_address(pointers).value, size)
        queue.submit(lambda: Emulator(Device(machine.capability, 132)).launch(program, blocks, parameters))


def make_module():
    space = types.SimpleNamespace
    cuda = space(
        runtime=space(
            CUDARuntimeError=CUDARuntimeError,
            driverGetVersion=lambda: 13000,
            getDeviceCount=lambda: DEVICES,
            getDeviceProperties=device_properties,
            getDevice=get_device,
            setDevice=set_device,
            memGetInfo=lambda: set_device(get_device()),
            streamIsCapturing=lambda stream: machine.streams[stream].captured is not None,
        ),
        driver=space(
            get_build_version=lambda: 13000,
            ctxGetCurrent=lambda: machine.thread.context,
            ctxSetCurrent=lambda context: setattr(machine.thread, "context", context),
            launchKernel=launch_kernel,
        ),
        nvrtc=space(getVersion=lambda: (13, 0), getSupportedArchs=lambda: (75, 80, 86, 89, 90, 100, 120)),
        memory=space(OutOfMemoryError=OutOfMemoryError),
        Device=on_device,
        Stream=Stream,
        get_current_stream=get_current_stream,
        using_allocator=using_allocator,
    )
    names = {"ndarray": ndarray, "asarray": asarray, "from_dlpack": from_dlpack, "RawModule": RawModule}
    names["get_default_memory_pool"] = lambda: space(malloc=alloc)
    return space(__version__="14.2.0", cuda=cuda, machine=machine, **names)


def forget_the_runtime():
    for cache in _runtime.cupy, _runtime.device_count, _runtime.nvrtc_version, _launch.properties, _launch._context:
        cache.cache_clear()


def install(monkeypatch):
    """Returns a fresh fake, which wkv7cupy meets as if it had been imported with WKV7CUPY_LAZY=1."""
    machine.__init__()
    Stream(ptr=0)
    module = make_module()
    monkeypatch.setitem(sys.modules, "cupy", module)
    monkeypatch.setattr(_launch, "_kernels", {})
    monkeypatch.setattr(execute, "_records", {})
    monkeypatch.setattr(_graphs, "keep", lambda stream, arrays: machine.streams[stream].kept.extend(arrays))
    monkeypatch.setattr(_launch, "can_overlap", lambda device: False)
    monkeypatch.setattr(_precompile, "failure_at_import", None)
    monkeypatch.setattr(_runtime, "_load_packaged_nvrtc", lambda major: None)
    forget_the_runtime()
    # The front end binds CuPy when it is imported, so the fake gets a copy of its own.
    spec = importlib.util.find_spec("wkv7cupy._arrays.cupy")
    front_end = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(front_end)
    monkeypatch.setitem(sys.modules, spec.name, front_end)
    monkeypatch.setattr(_arrays, "cupy", front_end, raising=False)
    return module
