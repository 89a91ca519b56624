"""Keeps the norms' epsilons in a model's `state_dict`, where PyTorch would leave them out.

A norm whose epsilon has changed adds a float64 scalar, such as `ln_out.eps`. This is a stored format.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def keep_in_state_dict(model: nn.Module) -> None:
    """Call it on a new model: the epsilons that its norms have now are not recorded."""
    for norm in norms(model).values():
        norm.register_state_dict_post_hook(partial(_record, norm.eps))
        norm.register_load_state_dict_pre_hook(_restore)


def norms(model: nn.Module) -> dict[str, nn.LayerNorm | nn.GroupNorm]:
    return {name: norm for name, norm in model.named_modules() if isinstance(norm, (nn.LayerNorm, nn.GroupNorm))}


def checked(name: str, epsilon: Any) -> float:
    number = epsilon.item() if isinstance(epsilon, Tensor) and epsilon.numel() == 1 else epsilon
    if type(number) not in (int, float) or not 0 < number < math.inf:
        raise ValueError(f"{name} is {number!r}, but must be a positive number")
    return float(number)


def _record(default: float, norm: Any, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
    if norm.eps != default:
        state_dict[f"{prefix}eps"] = torch.tensor(norm.eps, dtype=torch.float64, device="cpu")


def _restore(norm: Any, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Other programs' files record no epsilon, whatever theirs is, so without one the norm keeps its own."""
    if (name := f"{prefix}eps") in state_dict:
        norm.eps = checked(name, state_dict.pop(name))  # from PyTorch's copy of the caller's dictionary
