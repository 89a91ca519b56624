"""Keeps arrays alive for as long as a CUDA graph that uses them, which CuPy's memory pool does not.

CUDA calls a user object's destructor when the last copy of its graph is gone. It does so on a thread of its own, where
Python must not run, so the destructor here is the C function that releases a lock. A thread waits on that lock.
"""

from __future__ import annotations

import ctypes
import threading
from ctypes import byref, c_int, c_uint64, c_void_p
from typing import Any

from . import driver, threads

_NO_DESTRUCTOR_SYNC, _MOVE = 1, 1  # CU_USER_OBJECT_NO_DESTRUCTOR_SYNC, CU_GRAPH_USER_OBJECT_MOVE

_new_lock = ctypes.CFUNCTYPE(c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.CFUNCTYPE(c_int, c_void_p, c_int)(("PyThread_acquire_lock", ctypes.pythonapi))
_release = ctypes.CFUNCTYPE(None, c_void_p)(("PyThread_release_lock", ctypes.pythonapi))

_kept: dict[int, list[Any]] = {}  # by the capture's number


def keep(stream: int, arrays: Any) -> None:
    """`stream` is being captured, and its device is current."""
    status, capture, graph = c_int(), c_uint64(), c_void_p()
    driver.call("cuStreamGetCaptureInfo_v2", c_void_p(stream), byref(status), byref(capture), byref(graph), None, None)
    if capture.value not in _kept:
        _kept[capture.value] = []
        lock, guard = _new_lock(), c_void_p()
        _acquire(lock, True)
        driver.call("cuUserObjectCreate", byref(guard), c_void_p(lock), _release, 1, _NO_DESTRUCTOR_SYNC)
        driver.call("cuGraphRetainUserObject", graph, guard, 1, _MOVE)
        threads.start(threading.Thread(target=_drop_when_released, args=(lock, capture.value), daemon=True))
    _kept[capture.value].extend(arrays)


def _drop_when_released(lock: int, capture: int) -> None:
    _acquire(lock, True)
    del _kept[capture]
