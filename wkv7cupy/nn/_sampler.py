"""From logits to tokens: the temperature, then `top_p`, then the draw."""

from __future__ import annotations

import math
from numbers import Integral

import torch
from torch import Tensor

from .._core.values import number

NOT_FINITE = -1  # in place of a token

_SLACK = 1e-6  # chances that reach top_p but for rounding count as reaching it


class Sampler:
    """It has a generator of its own, since another thread's capture takes over PyTorch's on the GPU."""

    def __init__(self, temperature: float, top_p: float, seed: int | None, device: torch.device) -> None:
        self.temperature, self.top_p = number("temperature", temperature), number("top_p", top_p)
        if not 0 <= self.temperature < math.inf:
            raise ValueError(f"temperature is {temperature}, but must be 0 or a positive number")
        if not 0 <= self.top_p <= 1:
            raise ValueError(f"top_p is {top_p}, but must be from 0 to 1")
        if seed is not None and not (isinstance(seed, Integral) and -(2**63) <= int(seed) < 2**64):
            raise ValueError(f"seed is {seed!r}, but must be None or an integer of 64 bits")
        self.is_greedy = self.temperature <= torch.finfo(torch.float32).tiny
        if seed is None:
            seed = 0 if self.is_greedy else int(torch.randint(2**62, (), device="cpu"))
        self.generator = torch.Generator(device).manual_seed(int(seed))

    def __call__(self, logits: Tensor) -> Tensor:
        """Return a token for each row, without waiting for the GPU."""
        best, tokens = logits.max(-1, keepdim=True)
        if not self.is_greedy:
            chances = ((logits.float() - best) / self.temperature).softmax(-1)
            if self.top_p < 1:
                ordered, order = chances.sort(descending=True)
                has_reached = ordered.cumsum(-1)[:, :-1] >= self.top_p * (1 - _SLACK)
                chances.scatter_(-1, order[:, 1:], ordered[:, 1:].masked_fill(has_reached, 0))
            # The Gumbel-max trick. `multinomial` would abort the GPU's context on a NaN.
            tokens = (chances / torch.empty_like(chances).exponential_(generator=self.generator)).argmax(-1, True)
        return torch.where(best.isfinite(), tokens, NOT_FINITE)
