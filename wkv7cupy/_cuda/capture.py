"""Captures and replays a CUDA graph through the driver, which touches no state of any library's.

The device must be current.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from ctypes import byref, c_uint64, c_void_p

from . import driver

_NON_BLOCKING, _THREAD_LOCAL = 1, 1  # CU_STREAM_NON_BLOCKING, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL


def new_stream() -> int:
    driver.call("cuStreamCreate", byref(stream := c_void_p()), _NON_BLOCKING)
    return stream.value or 0


def capture(stream: int, work: Callable[[], object]) -> c_void_p:
    """Return an executable graph of what `work` puts on `stream`. The capture ends whatever happens."""
    graph, executable = c_void_p(), c_void_p()
    driver.call("cuStreamBeginCapture_v2", c_void_p(stream), _THREAD_LOCAL)
    try:
        try:
            work()
        finally:
            driver.call("cuStreamEndCapture", c_void_p(stream), byref(graph))
        driver.call("cuGraphInstantiateWithFlags", byref(executable), graph, c_uint64(0))
    finally:
        with suppress(RuntimeError):  # a spoilt capture leaves none
            driver.call("cuGraphDestroy", graph)
    return executable


def replay(executable: c_void_p, stream: int) -> None:
    driver.call("cuGraphLaunch", executable, c_void_p(stream))


def destroy(executable: c_void_p) -> None:
    driver.call("cuGraphExecDestroy", executable)
