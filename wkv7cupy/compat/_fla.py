"""flash-linear-attention's functions: log decay, a scale on `r`, and states as `[key, value]`."""

from typing import Any

from torch import Tensor

from .. import wkv7


def _run(
    tokens: tuple[Tensor, ...], scale: float | None, state: Tensor | None, head_first: bool, **options: Any
) -> tuple[Tensor, Tensor | None]:
    r, w, k, v, a, b = tokens
    if head_first:
        raise ValueError("head_first=True is not supported: pass [B, T, H, N] tokens, as x.transpose(1, 2)")
    if k.shape[-1] != v.shape[-1]:
        raise ValueError(f"k has head size {k.shape[-1]} and v has {v.shape[-1]}, but they must be equal")
    if scale != 1:
        r = r * (r.shape[-1] ** -0.5 if scale is None else scale)
    y, final = wkv7(r, w, k, v, a, b, None if state is None else state.mT, decay="log", **options)
    # Contiguous, because flash-linear-attention's own kernels may be the next to read it.
    return y, None if final is None else final.mT.contiguous()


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
    *,
    head_first: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Returns `y` and the final state or `None`. The arguments that tune the original's kernels have no effect."""
    if cp_context is not None:
        raise ValueError("cp_context is not supported: split sequences across GPUs with wkv7cupy.distributed.wkv7")
    tokens = (r, w, k, v, a, b)
    return _run(tokens, scale, initial_state, head_first, return_state=output_final_state, cu_seqlens=cu_seqlens)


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
    *,
    head_first: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """As `chunk_rwkv7`, from the unit key `kk` and its gate `a`."""
    if a.shape != kk.shape:
        raise ValueError(f"a has shape {tuple(a.shape)}, but must have kk's, {tuple(kk.shape)}")
    tokens = (r, w, k, v, -kk, (kk * a).to(kk.dtype))
    options = {"return_state": output_final_state, "cu_seqlens": cu_seqlens, "reverse": reverse}
    return _run(tokens, scale, initial_state, head_first, **options)
