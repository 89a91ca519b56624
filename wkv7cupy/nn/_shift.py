"""What lies between two layers: the residual sum, a norm and the token shift. One kernel may do all three."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import token_shift, token_shift_advance
from .._arrays.torch.private import is_plain
from . import _cpu_step
from ._kernels import light, norm_shift
from ._sequences import Sequences
from ._state import InPlace


class Residual:
    """The residual stream. A layer's output is added only when the sum is read, so that the reader can do it."""

    norm: Any  # that of the layer which was last given the stream itself

    def __init__(self, x: Tensor, return_state: bool) -> None:
        self.x, self.return_state = x, return_state
        self.added: Tensor | None = None

    def add(self, out: Tensor) -> None:
        self.x, self.added = self.total(), out

    def total(self) -> Tensor:
        if self.added is not None:
            self.x, self.added = self.x + self.added, None
        return self.x

    def normed(self, norm: nn.Module, layer: nn.Module, kind: type) -> Any:
        """The input of `layer`. If no other code can see that, it is the stream, and `shift` applies the norm."""
        if light.applies(self.x) and is_plain(norm, nn.LayerNorm) and is_plain(layer, kind):
            self.norm = norm
            return self
        return norm(self.total())

    def shift(self, mixes: list[Tensor], last: Any, sequences: dict[str, Any]) -> tuple[Sequence[Tensor], Any]:
        vectors, dtype = [self.norm.weight, self.norm.bias, *mixes], working_dtype(self.x)
        if not self._fuses(vectors, dtype, last, sequences):
            return shift(self.norm(self.total()), mixes, last, sequences)
        given, eps = Sequences(**sequences), self.norm.eps
        if isinstance(last, InPlace):
            self.x, stacked = norm_shift.norm_shift_advance(self.x, self.added, vectors, last.pool, *given, eps)
            mixed = stacked.unbind()
        else:
            inputs = self.x, self.added, vectors, None if last is None else last.to(dtype), given.mask, given.cu_seqlens
            self.x, mixed, final, _ = norm_shift.norm_shift(*inputs, eps, dtype, self.return_state)
            last = final if self.return_state else None
        self.added = None
        return mixed, last

    def _fuses(self, vectors: list[Any], dtype: torch.dtype, last: Any, sequences: dict[str, Any]) -> bool:
        """Anything unusual goes the plain way, which also says what is wrong with it."""
        x, added, is_pool = self.x, self.added, isinstance(last, InPlace)
        last, names = last.pool if is_pool else last, Sequences._fields[: 4 if is_pool else 2]
        tensors = [x, *vectors, *[each for each in (added, last, *sequences.values()) if each is not None]]
        if not all(isinstance(each, Tensor) for each in tensors) or not light.applies(tensors) or x.dim() != 3:
            return False
        mask, offsets, width = sequences.get("mask"), sequences.get("cu_seqlens"), x.shape[2]
        if offsets is not None and not (offsets.dtype in _INDICES and offsets.dim() == x.shape[0] == 1 < len(offsets)):
            return False
        if is_pool:  # `advance` has checked the shapes of the pool and its indices
            last_fits = last.dtype == dtype and last.stride(1) == 1 and last.stride(0) >= width
        else:
            last_fits = last is None or last.shape == (x.shape[0] if offsets is None else len(offsets) - 1, width)
        return (
            last_fits
            and norm_shift.supports(width, dtype, x.dtype, vectors[0].dtype)
            and all(name in names for name in sequences)
            and all(each.dtype == vectors[0].dtype and each.shape[-1] == each.numel() == width for each in vectors)
            and all(sequences[name].dtype in _INDICES for name in names[2:] if sequences.get(name) is not None)
            and (added is None or (added.dtype == dtype and added.shape == x.shape))
            and (mask is None or (mask.dtype == torch.bool and mask.shape == x.shape[:2]))
        )


_INDICES = (torch.int32, torch.int64)


def shift(x: Any, mixes: list[Tensor], last: Any, sequences: dict[str, Any]) -> tuple[Sequence[Tensor], Any]:
    """Return a blend of `x` for each of `mixes`, and the new `last`."""
    if isinstance(x, Residual):
        return x.shift(mixes, last, sequences)
    if isinstance(last, InPlace) and not sequences and _cpu_step.applies(x) and last.pool.dtype == x.dtype:
        return _cpu_step.shift(x, mixes, last.pool), last
    dtype, mix = working_dtype(x), (torch.cat(mixes) if len(mixes) > 1 else mixes[0]).flatten(1)
    if not isinstance(last, InPlace):
        return token_shift(x, mix, None if last is None else last.to(dtype), **sequences)
    if last.pool.dtype == dtype:
        return token_shift_advance(x, mix, last.pool, **sequences), last
    with torch.autocast(x.device.type, enabled=False):  # a pool cannot be cast, so the tokens are
        mixed = token_shift_advance(x.to(last.pool.dtype), mix.float(), last.pool, **sequences)
    return tuple(each.to(dtype) for each in mixed), last


def working_dtype(x: Tensor) -> torch.dtype:
    """That of a matrix product of `x`."""
    is_cast = torch.is_autocast_enabled(device := "cuda" if x.is_cuda else "cpu") and x.dtype != torch.float64
    return torch.get_autocast_dtype(device) if is_cast else x.dtype
