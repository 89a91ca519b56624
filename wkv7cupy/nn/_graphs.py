"""Decoding in a CUDA graph, where a step costs the host one launch and independent products run at once."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor

from .._arrays.torch.tensors import TENSORS

_MANY_TOKENS = 128
_capturing = threading.Lock()  # captures share their streams


@functools.cache
def _stream(device: torch.device, purpose: str) -> torch.cuda.Stream:
    """Always the same few, since cuBLAS keeps a workspace for every stream that it has run on."""
    return torch.cuda.Stream(device)


def side_by_side(jobs: Mapping[str, Callable[[], Tensor]], like: Tensor, large: Collection[str]) -> dict[str, Tensor]:
    """Return each job's result. In a graph for inference each is a branch, as a few tokens do not fill a GPU.

    With many tokens each of the `large` jobs does, and would only hold the others up. Those then go last, in turn.

    No tensor needs `record_stream`: every branch has joined before its inputs are freed, and a branch reuses its
    results' memory only after it has forked again.
    """
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or not TENSORS.is_capturing(like):
        return {name: job() for name, job in jobs.items()}
    trunk, results = torch.cuda.current_stream(like.device), {}
    fork = trunk.record_event()
    in_turn = large if like.shape[0] * like.shape[1] >= _MANY_TOKENS else ()
    for name in sorted(jobs, key=in_turn.__contains__):
        branch = _stream(like.device, "in turn" if name in in_turn else name)
        branch.wait_event(fork)
        with torch.cuda.stream(branch):
            results[name] = jobs[name]()
        trunk.wait_stream(branch)
    return results


class Replayed:
    """Calls a function of one GPU tensor: as it is the first time, which compiles its kernels, and then by a graph.

    Each call may overwrite the result of the one before.
    """

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self.function = function
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, x: Tensor) -> Tensor:
        with torch.cuda.device(x.device):
            if self.graph is None:
                result = self.function(x)
                self.graph = self._capture(x)
                return result
            self.input.copy_(x)
            self.graph.replay()
            return self.output

    def _capture(self, x: Tensor) -> torch.cuda.CUDAGraph:
        self.input, graph = x.clone(), torch.cuda.CUDAGraph()
        with (
            _capturing,
            # Weights that autocast has cached are freed when it ends, which a graph may outlive.
            torch.autocast("cuda", enabled=torch.is_autocast_enabled("cuda"), cache_enabled=False),
            torch.cuda.graph(graph, stream=_stream(x.device, "capture"), capture_error_mode="thread_local"),
        ):
            self.output = self.function(self.input)
        return graph
