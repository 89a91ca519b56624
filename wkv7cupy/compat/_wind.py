"""wind_rwkv's function."""

import torch
from torch import Tensor

from .. import wkv7
from ._autocast import uncast


def attn_chunked_cuda(
    r: Tensor, w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, s0: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`[B, T, H, N]` tokens with log-log decay. Return `y`, and the state in `s0`'s dtype or else bfloat16."""
    y, state = uncast(wkv7, r, w, k, v, a, b, s0, decay="loglog")
    return y, state.to(torch.bfloat16 if s0 is None else s0.dtype)
