"""PyTorch's private APIs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def allocating_from(pool: Any, device: int) -> Iterator[None]:
    """Send the current stream's allocations to a private pool. A `torch.cuda.MemPool` waits for the GPU when freed."""
    internals: Any = torch._C
    end = getattr(internals, "_cuda_endAllocateToPool", None) or internals._cuda_endAllocateCurrentStreamToPool
    internals._cuda_beginAllocateCurrentStreamToPool(device, pool)
    try:
        yield
    finally:
        end(device, pool)


def release_pool(pool: Any, device: int) -> None:
    torch._C._cuda_releasePool(device, pool)


def has_global_hooks() -> bool:
    """Whether a forward hook is registered for every module."""
    return bool(torch.nn.modules.module._global_forward_hooks or torch.nn.modules.module._global_forward_pre_hooks)


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def wants_plain_operators() -> bool:
    """Whether a transform or forward-mode derivative is under way, or a program is being traced to be stored."""
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return True
    # Up to PyTorch 2.11, Dynamo takes `is_exporting()` for true in any graph.
    return torch.jit.is_tracing() or getattr(torch.compiler, "_is_exporting_flag", False)


def constant_to_dynamo(function: Any) -> Any:
    """As `torch.compiler.assume_constant_result`, which takes seconds to import Dynamo."""
    function._dynamo_marked_constant = True
    return function
