"""flash-linear-attention's functions: log decay, a scale on `r`, and states as `[key, value]`.

As in the originals, each input may have its own float dtype, `y` has `v`'s, and unknown keywords are ignored.
"""

from typing import Any

import torch
from torch import Tensor

from .. import wkv7
from ._autocast import uncast


def chunk_rwkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    scale: float | None = 1.0,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    safe_gate: bool = False,
    chunk_size: int | None = None,
    disable_recompute: bool = False,
    cp_context: object = None,
    lower_bound: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Return `y` and the final state or None. The arguments that tune the original's kernels have no effect."""
    if cp_context is not None:
        raise ValueError("cp_context is not supported: split sequences across GPUs with wkv7cupy.distributed.wkv7")
    return _run(
        (r, w, k, v, a, b), scale, initial_state, kwargs, return_state=output_final_state, cu_seqlens=cu_seqlens
    )


def chunk_dplr_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    gk: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    safe_gate: bool = False,
    chunk_size: int | None = None,
    disable_recompute: bool = False,
    cp_context: object = None,
    lower_bound: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """As `chunk_rwkv7`, with `q` for `r` and `gk` for `w`, and by default a scale of `K ** -0.5`."""
    return chunk_rwkv7(
        q, gk, k, v, a, b, scale, initial_state, output_final_state, cu_seqlens, cp_context=cp_context, **kwargs
    )


def fused_recurrent_rwkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = True,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """As `chunk_rwkv7`, but by default with a scale of `K ** -0.5` and with the final state."""
    return chunk_rwkv7(r, w, k, v, a, b, scale, initial_state, output_final_state, cu_seqlens, **kwargs)


def fused_mul_recurrent_rwkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    kk: Tensor,
    a: Tensor,
    scale: float | None = 1.0,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """As `chunk_rwkv7`, from the unit key `kk` and its gate `a`."""
    if a.shape != kk.shape:
        raise ValueError(f"a has shape {tuple(a.shape)}, but must have kk's, {tuple(kk.shape)}")
    options = {"return_state": output_final_state, "cu_seqlens": cu_seqlens, "reverse": reverse}
    return _run((r, w, k, v, -kk, kk * a), scale, initial_state, kwargs, **options)


def _run(
    tokens: tuple[Tensor, ...], scale: float | None, state: Tensor | None, keywords: dict[str, Any], **options: Any
) -> tuple[Tensor, Tensor | None]:
    r, w, k, v, a, b = tokens
    if keywords.get("head_first"):
        raise ValueError("head_first=True is not supported: pass [B, T, H, N] tokens, as x.transpose(1, 2)")
    if state is not None and k.shape[-1] != v.shape[-1] and k.dim() == 4:
        _check_unequal_state(state, k, v, options["cu_seqlens"])
    if scale != 1:
        r = r * (r.shape[-1] ** -0.5 if scale is None else scale)
    if all(x.is_floating_point() for x in tokens):  # or else `wkv7` names the one that is not
        r, k, a, b = (x.to(v.dtype) for x in (r, k, a, b))
        w = w if w.dtype == v.dtype else w.to(torch.promote_types(v.dtype, torch.float32))
    y, final = uncast(wkv7, r, w, k, v, a, b, None if state is None else state.mT, decay="log", **options)
    # Contiguous, because flash-linear-attention's own kernels may be the next to read it.
    return y.to(v.dtype), None if final is None else final.mT.contiguous()


def _check_unequal_state(state: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None) -> None:
    """`wkv7` sees the state transposed, and so would ask for the very shape that was wrong."""
    one, sequences = (*k.shape[2:], v.shape[-1]), len(k) if cu_seqlens is None else len(cu_seqlens) - 1
    if tuple(state.shape) not in (one, (1, *one), (sequences, *one)):
        raise ValueError(
            f"initial_state has shape {tuple(state.shape)}, but must be [sequences, H, K, V] = {(sequences, *one)}"
        )
