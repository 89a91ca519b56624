"""RWKV-LM's functions, whose tokens have heads and channels on one axis.

RWKV-LM calls them from TorchScript, which cannot compile `wkv7`. So each is one call of a composite operator:
a script sees an operator, and autograd and torch.compile see through it.
"""

import torch
from torch import Tensor

from .. import advance, wkv7
from ._autocast import uncast

_library = torch.library.Library("wkv7cupy", "FRAGMENT")
_TOKENS = "Tensor r, Tensor w, Tensor k, Tensor v, Tensor a, Tensor b"


def _split_heads(tokens: tuple[Tensor, ...], axes: str, head_size: int) -> list[Tensor]:
    if head_size < 1:
        raise ValueError(f"head_size is {head_size}, but must be at least 1")
    for name, x in zip("rwkvab", tokens, strict=True):
        if x.ndim != len(axes) or x.shape[-1] % head_size:
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}, but must be [{', '.join(axes)}] "
                f"with C a multiple of the head size, {head_size}"
            )
    return [x.unflatten(-1, (x.shape[-1] // head_size, head_size)) for x in tokens]


def _flat_wkv7(r: Tensor, w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, head_size: int, decay: str) -> Tensor:
    r, w, k, v, a, b = _split_heads((r, w, k, v, a, b), "BTC", head_size)
    return uncast(wkv7, r, w, k, v, a, b, decay=decay, return_state=False)[0].flatten(2)


def _flat_advance(state: Tensor, *tokens: Tensor) -> Tensor:
    if state.ndim != 3:
        raise ValueError(f"state has shape {tuple(state.shape)}, but must be [H, N, N]")
    with torch.no_grad():  # as in the original, whose callers need not turn gradients off
        r, w, k, v, a, b = (x[None] for x in _split_heads(tokens, "TC", state.shape[-1]))
        return uncast(advance, r, w, k, v, a, b, state[None], decay="loglog")[0].flatten(1)


_library.define(f"flat_wkv7({_TOKENS}, int head_size, str decay) -> Tensor")
_library.impl("flat_wkv7", _flat_wkv7, "CompositeImplicitAutograd")
_library.impl("flat_wkv7", _flat_wkv7, "FuncTorchDynamicLayerFrontMode")  # and torch.func, above its transforms
_library.define(f"flat_advance(Tensor(a!) state, {_TOKENS}) -> Tensor")
_library.impl("flat_advance", _flat_advance, "CompositeImplicitAutograd")


def RUN_CUDA_RWKV7g(q: Tensor, w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, head_size: int = 64) -> Tensor:
    """`[B, T, C]` tokens with log-log decay. Return `y`."""
    return torch.ops.wkv7cupy.flat_wkv7(q, w, k, v, a, b, head_size, "loglog")


def RWKV7_CLAMPW_CUDA(r: Tensor, w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, head_size: int = 64) -> Tensor:
    """`[B, T, C]` tokens with logit decay. Return `y`."""
    return torch.ops.wkv7cupy.flat_wkv7(r, w, k, v, a, b, head_size, "logit")


def RWKV7_OP(state: Tensor, r: Tensor, w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`[T, C]` tokens with log-log decay. Update the float32 `[H, N, N]` state in place and return `y`."""
    return torch.ops.wkv7cupy.flat_advance(state, r, w, k, v, a, b)
