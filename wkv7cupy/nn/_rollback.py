"""A model writes its pool a layer at a time. If it fails halfway, no slot may be left looking whole."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from .._arrays.torch.tensors import TENSORS, is_unobserved
from ._sequences import Sequences
from ._state import State

MOST_COPIED_BYTES = 2**28


def guarded(work: Callable[[], Tensor], pool: State, count: int, sequences: Sequences) -> Tensor:
    """Return what `work` does with `count` sequences. If it fails, put back the slots that it writes, or spoil them."""
    size = pool.wkv.shape[1]
    if not size or not is_unobserved([*pool, *sequences]) or TENSORS.is_capturing(pool.wkv):
        return work()
    named = sequences.slots if sequences.save_to is None else sequences.save_to.flatten()
    # `save_to` may name few slots in many entries, but only the GPU knows which.
    is_gathered = named is not None and len(named) < size
    rows = len(named) if is_gathered else count if named is None else size
    copies = None
    if sum(x.nbytes for x in pool) // size * rows <= MOST_COPIED_BYTES:
        copies = [x[:, named.clamp(0, size - 1)] if is_gathered else x[:, :rows].clone() for x in pool]
    try:
        return work()
    except BaseException as error:
        entries = range(count) if named is None else named.tolist()
        written = {slot: row if is_gathered else slot for row, slot in enumerate(entries) if 0 <= slot < size}
        with torch.inference_mode():  # in which any tensor may be written
            for field, x in enumerate(pool):
                for slot, row in written.items():  # one by one, since there may be no memory for more
                    x[:, slot] = torch.nan if copies is None else copies[field][:, row]
        if copies is None:
            loss = "advance stopped halfway, so the slots that it was to write now hold NaN: reset them."
            error.args = (f"{error} {loss}".lstrip(),)
        raise
