"""Tuned states: where a model starts in place of zeros. This is a stored format, which is RWKV-PEFT's.

Each layer has a buffer `blocks.N.att.time_state`, `[H, value, key]`, or none has. The last tokens start at zero.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

NAME = "time_state"


def key(layer: int) -> str:
    return f"blocks.{layer}.att.{NAME}"


def of(model: Any) -> list[Tensor]:
    """Each layer's, or none."""
    if getattr(getattr(model.blocks[0], "att", None), NAME, None) is None:
        return []
    return [getattr(block.att, NAME) for block in model.blocks]


def as_state(layers: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """The fields of a `State` of one sequence."""
    wkv = torch.stack(list(layers))[:, None]
    wkv = wkv.to(torch.promote_types(wkv.dtype, torch.float32))
    shape = len(layers), 1, wkv.shape[2] * wkv.shape[3]
    return wkv, wkv.new_zeros(shape), wkv.new_zeros(shape)


def make_room(model: Any, state_dict: dict[str, Tensor], prefix: str = "", *_: Any) -> None:
    """A hook of `load_state_dict`: give the model its buffers, if these weights come with tuned states."""
    if not of(model) and any(prefix + key(layer) in state_dict for layer in range(model.layers)):
        for block in model.blocks:
            like, size = block.att.r_k, model.head_size
            dtype = torch.promote_types(like.dtype, torch.float32)
            block.att.register_buffer(NAME, torch.zeros(len(like), size, size, dtype=dtype, device=like.device))
