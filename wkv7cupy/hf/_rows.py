"""Finds the padding and the packed documents in the rows of a batch."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


class Rows(NamedTuple):
    mask: Tensor | None = None  # [B, T], if there is padding
    starts: Tensor | None = None  # [B, T]: where a document begins, if a row has several

    @classmethod
    def of(cls, tokens: Tensor, seen: int, attention_mask: Tensor | None, position_ids: Tensor | None) -> Rows:
        """`attention_mask` may also cover the `seen` tokens that are in the cache."""
        (batch, length), device = tokens.shape[:2], tokens.device
        if attention_mask is None and (position_ids is None or length == 1):
            return cls()
        numbers = (
            torch.ones(batch, length, dtype=torch.bool, device=device) if attention_mask is None else attention_mask
        )
        if numbers.shape not in ((batch, length), (batch, seen + length)):
            raise ValueError(
                f"attention_mask has shape {tuple(numbers.shape)}, but must be ({batch}, {seen + length}), "
                f"for {seen} tokens in the cache and {length} new ones"
            )
        if position_ids is not None and position_ids.shape not in ((batch, length), (1, length)):
            raise ValueError(f"position_ids has shape {tuple(position_ids.shape)}, but must be ({batch}, {length})")
        numbers = numbers[:, numbers.shape[1] - length :].to(device)
        mask = numbers != 0
        if length <= 1:  # a step never waits for the GPU
            return cls(mask)

        latest = torch.arange(length, device=device).where(mask, -1).cummax(1).values[:, :-1]  # that is not padding
        previous = latest.clamp(min=0)
        restarts = numbers[:, 1:] != numbers.gather(1, previous)
        if position_ids is not None:
            positions = position_ids.to(device).expand(batch, -1)
            restarts |= positions[:, 1:] <= positions.gather(1, previous)
        restarts &= mask[:, 1:] & (latest >= 0)
        is_whole, is_packed, is_additive = torch.stack([mask.all(), restarts.any(), (numbers < 0).any()]).tolist()
        if is_additive:
            raise ValueError("attention_mask holds a negative number, but must be 0 for padding, and otherwise from 1")
        starts = torch.cat([torch.ones_like(mask[:, :1]), restarts], 1)
        return cls(None if is_whole else mask, starts if is_packed else None)

    def offsets(self) -> Tensor:
        """`cu_seqlens` for all the rows, laid end to end."""
        assert self.starts is not None
        return torch.cat([self.starts.flatten(), self.starts.new_ones(1)]).nonzero().flatten()

    def targets(self, labels: Tensor) -> Tensor:
        """What follows each token within its document."""
        following = labels.roll(-1, 1)
        following[:, -1:] = -100
        return following if self.starts is None else following.masked_fill(self.starts.roll(-1, 1), -100)
