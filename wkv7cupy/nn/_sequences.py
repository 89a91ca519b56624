"""A call's mask and indices: checked before any layer runs, and put on the model's device once for all layers."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._arrays.torch import KIND
from .._arrays.torch.tensors import TENSORS, is_unobserved
from .._core import execute
from .._core.values import check_mask_values
from .._operators.token_shift import ADVANCE, FORWARD
from ._kernels.light import schema_of


class Sequences(NamedTuple):
    mask: Any = None
    cu_seqlens: Any = None
    slots: Any = None
    save_to: Any = None

    def given(self) -> dict[str, Any]:
        return {name: x for name, x in zip(self._fields, self) if x is not None}

    def count_in(self, x: Tensor) -> int:
        return x.shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1

    def placed(self, x: Tensor, pool_size: int = -1) -> Sequences:
        """`x` is the `[B, T, C]` tokens. A call with no pool has no `pool_size`."""
        if pool_size < 0 and not self.given():
            return self
        mask, indices = self.mask, [_adopted(name, each) for name, each in zip(self._fields[1:], self[1:])]
        if torch.compiler.is_compiling():
            made = iter(_placed_at_run_time(x.detach(), pool_size, mask, *indices) if self.given() else ())
            return Sequences(*[None if each is None else next(made) for each in self])
        if not is_unobserved([x, *(each for each in (mask, *indices) if isinstance(each, Tensor))]):
            return Sequences(mask, *indices)  # as under `vmap`, where only the operators can read them
        return Sequences(*_placed(x, pool_size, mask, *indices))


def _adopted(name: str, indices: Any) -> Any:
    return indices if indices is None or isinstance(indices, Tensor) else KIND.adopt_indices(name, indices)


def _placed(x: Tensor, pool_size: int, mask: Any, *indices: Any) -> list[Any]:
    """The rules are the token shift's, so this poses one of a single channel."""
    one = x.new_empty((1, 1), dtype=torch.float32)
    tokens = one.expand(*x.shape[:2], 1)
    arrays: tuple
    options: tuple
    if pool_size < 0:
        operator, arrays, options = FORWARD, (tokens, one, None, mask, indices[0]), (False, False)
    else:
        operator, arrays, options = ADVANCE, (tokens, one, one.expand(pool_size, 1), mask, *indices), ()
    problem = execute.check(TENSORS, operator, arrays, options)
    mask, *placed = execute.place_indices(TENSORS, operator, problem, arrays)[3:]
    if mask is not None and mask.dtype != torch.bool and mask.is_cuda and not TENSORS.is_capturing(x):
        check_mask_values(TENSORS.to_numpy(mask))
    placed = [each if each is None or each.dtype == torch.int32 else each.long() for each in placed]
    placed = [None if mask is None else mask.bool(), *placed, None, None][: len(Sequences._fields)]
    return [each if each is None else each.contiguous() for each in placed]


def _copies(
    x: Tensor,
    pool_size: int,
    mask: Tensor | None,
    cu_seqlens: Tensor | None,
    slots: Tensor | None,
    save_to: Tensor | None,
) -> list[Tensor]:
    placed = _placed(x, pool_size, mask, cu_seqlens, slots, save_to)
    return [each.to(dtype, copy=True) for each, dtype in zip(placed, _DTYPES) if each is not None]


_placed_at_run_time = torch.library.custom_op(
    "wkv7cupy::place_sequences", _copies, mutates_args=(), schema=schema_of(_copies)
)


@_placed_at_run_time.register_fake
def _(x: Tensor, pool_size: int, *given: Tensor | None) -> list[Tensor]:
    return [x.new_empty(each.shape, dtype=dtype) for each, dtype in zip(given, _DTYPES) if each is not None]


_DTYPES = Sequences(torch.bool, torch.int64, torch.int64, torch.int64)
