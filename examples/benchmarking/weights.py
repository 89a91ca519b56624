"""Models of the released sizes, with random weights."""

from __future__ import annotations

from statistics import NormalDist

import torch

from wkv7cupy.nn import RWKV7, Ranks

RANKS = {768: Ranks(64, 64, 32, 128), 2048: Ranks(96, 96, 64, 256), 4096: Ranks(128, 128, 96, 480)}
ACTIVE = 0.1  # rwkv-sglang measured 14% on the released 1.5B, and 10% on the 7.2B


@torch.no_grad()
def random_model(width: int, layers: int, dtype: torch.dtype, vocab_size: int, device: str) -> RWKV7:
    """A released model's sizes, with no weight of zero. About `ACTIVE` of the channel mix's units pass its ReLU."""
    torch.manual_seed(0)
    with torch.device("meta"):
        module = RWKV7(vocab_size, width, layers, ranks=RANKS.get(width))
    for name, x in module.to(dtype).to_empty(device=device).named_parameters():
        if x.dim() == 2 and not name.endswith("r_k"):
            x.normal_(0, 0.5 * x.shape[-1 if name.endswith("weight") else 0] ** -0.5)
        elif name.endswith("weight"):
            x.fill_(1)
        elif ".x_" in name or ".k_" in name:
            x.uniform_(0.2, 0.8)
        else:
            x.normal_(-2 if name.endswith("w0") else 0, 0.1)
    for each in module.blocks:  # Every unit weighs a constant input negatively, against a spread of 0.39.
        each.ln2.bias.fill_(0.2)
        each.ffn.key.weight.add_(NormalDist().inv_cdf(ACTIVE) * 0.39 / (0.2 * width))
    return module
