"""The originals ignore autocast, so the drop-ins heed it only for dtypes that they would otherwise refuse."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def uncast(function: Callable[..., Any], r: Tensor, w: Tensor, *others: Any, **options: Any) -> Any:
    """Call `wkv7` or `advance`, whose first six arguments are the tokens."""
    dtypes = [getattr(x, "dtype", None) for x in (r, w, *others[:4])]
    mixed = dtypes[1] not in (dtypes[0], torch.float32) or any(dtype != dtypes[0] for dtype in dtypes[2:])
    device = "cuda" if getattr(r, "is_cuda", False) else "cpu"
    if mixed or not torch.is_autocast_enabled(device):
        return function(r, w, *others, **options)
    with torch.autocast(device, enabled=False):
        return function(r, w, *others, **options)
