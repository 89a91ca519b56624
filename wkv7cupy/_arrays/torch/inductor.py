"""Makes Inductor give a mutating operator the view that the program named. Left alone, it writes to another place.

Inductor rebuilds such a view as `as_strided(base, size, stride, sym_storage_offset(view))`, and:

- It takes every `sym_storage_offset` for 0 (pytorch/pytorch#198068), so with dynamic shapes `pool[1]` is `pool[0]`.
- Some versions count the offset of `as_strided` from an input's first element, not from its storage's.
- PyTorch 2.5 by default copies the whole storage instead, with the same mistake.

Each repair gives an operator the meaning that it has in eager mode.
"""

import functools
import inspect
from typing import Any

import torch

_CACHE_TAG = "+wkv7cupy"


def repair() -> None:
    """For an operator that is being traced, and so may be about to reach Inductor."""
    _replace_lowerings()
    torch._inductor.config.enable_auto_functionalized_v2 = True
    config: Any = getattr(torch.compiler, "config", None)
    if _CACHE_TAG not in getattr(config, "cache_key_tag", _CACHE_TAG):
        config.cache_key_tag += _CACHE_TAG  # or the wrong code would come back from the disk cache


@functools.cache
def _replace_lowerings() -> None:
    from torch._inductor import ir, lowering  # which takes seconds
    from torch._inductor.virtualized import V

    aten, lowerings = torch.ops.aten, lowering.lowerings
    as_strided = lowerings[aten.as_strided.default]

    def as_strided_in_storage(x: Any, size: Any, stride: Any, storage_offset: Any = None) -> Any:
        base = x.data.unwrap_view() if isinstance(x.data, ir.BaseView) else x.data
        if storage_offset is not None and isinstance(getattr(base, "data", base), ir.InputBuffer):
            graph: Any = V.graph.module.graph
            (given,) = graph.find_nodes(op="placeholder", target=base.get_name())
            storage_offset = _expression(storage_offset) - _expression(given.meta["val"].storage_offset())
        return as_strided(x, size, stride, storage_offset)

    lowerings[aten.sym_storage_offset.default] = lambda x: _expression(V.graph.current_node.meta["val"])
    if "storage_offset_relative_to_input_storage" not in inspect.signature(lowering.as_strided).parameters:
        lowerings[aten.as_strided.default] = as_strided_in_storage


def _expression(number: Any) -> Any:
    return number.node.expr if isinstance(number, torch.SymInt) else number
