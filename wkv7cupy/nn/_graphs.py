"""A CUDA graph of PyTorch's work that disturbs nothing else in the process.

`torch.cuda.graph` would take over every thread's random generator, wait for the whole GPU, and capture on a stream that
others may have too. cuBLAS has one workspace for each stream, so two graphs that may run at once need a stream each.
"""

from __future__ import annotations

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor

from .._arrays.torch import private
from .._arrays.torch.tensors import TENSORS
from .._cuda import capture, launch, threads


class _Site:
    """Where graphs that take turns are captured. PyTorch keeps a stream's workspaces for ever, so it is used again."""

    def __init__(self, device: int) -> None:
        self.device, self.stream = device, torch.cuda.ExternalStream(capture.new_stream(), device)
        self.workspaces = torch.cuda.graph_pool_handle()  # never released, so that they outlive any clearing of caches
        self.replayed = torch.cuda.Event()
        self.executables: list[Any] = []

    def prepare(self, is_vacated: bool) -> None:
        self.replayed.synchronize()
        while is_vacated and self.executables:
            capture.destroy(self.executables.pop())
        with private.allocating_from(self.workspaces, self.device):
            ones = torch.ones(16, 16, dtype=torch.float16, device=self.device)
            torch.addmm(ones[0], ones, ones @ ones)  # takes those of cuBLAS and cuBLASLt
        self.stream.synchronize()


_free_sites: dict[int, list[_Site]] = defaultdict(list)


class Graph:
    """`output` is what the function returned, which each replay overwrites.

    It shares the site of the graph `beside`, and keeps that alive. The two must never run at once.
    """

    def __init__(self, function: Callable[[], Tensor], device: int, beside: Graph | None = None) -> None:
        self.beside = beside
        try:
            site = beside.site if beside else _free_sites[device].pop()
        except IndexError:
            site = _Site(device)
        self.site: _Site = site
        memory = torch.cuda.graph_pool_handle()
        with torch.cuda.stream(site.stream):
            site.prepare(is_vacated=not beside)
            with private.allocating_from(memory, device):
                weakref.finalize(self, _vacate, site, memory, not beside).atexit = False
                self.executable = capture.capture(site.stream.cuda_stream, lambda: setattr(self, "output", function()))
                site.executables.append(self.executable)
        self.output: Tensor

    def replay(self) -> Tensor:
        """On the current stream."""
        device = self.site.device
        try:
            with launch.current(device):
                capture.replay(self.executable, TENSORS.stream(device))
        finally:
            self.site.replayed.record(torch.cuda.current_stream(device))
        return self.output


def try_to_capture(function: Callable[[], Tensor], device: int, beside: Graph | None = None) -> Graph | None:
    """Return None if the function cannot be captured, or another thread spoils the capture.

    It runs on a thread of its own, which Ctrl-C cannot leave halfway, and whose stream and modes are nobody else's.
    """
    if torch.cuda.get_allocator_backend() != "native":  # the other has no private pools
        return None
    result: Future[Graph | None] = Future()

    def work() -> None:
        graph = None
        try:
            with launch.current(device):
                graph = Graph(function, device, beside)
        except Exception:
            pass  # If the function itself is at fault, it will say so again when it is called.
        finally:
            result.set_result(graph)

    if not threads.start(threading.Thread(target=work)):
        return None
    try:
        return result.result()
    except BaseException:
        result.result()  # or the caller's next wait for the GPU would fail, during the capture
        raise


def _vacate(site: _Site, memory: Any, owns_site: bool) -> None:
    """The collector may call this during someone's capture, so it asks nothing of the driver."""
    private.release_pool(memory, site.device)
    if owns_site:
        _free_sites[site.device].append(site)
