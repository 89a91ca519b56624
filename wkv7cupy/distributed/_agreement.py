"""One small exchange, after which every rank raises or none does, so that none is left waiting for another."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

import numpy as np
import torch

from .._core.checks import FLOAT_TYPES
from .._core.execute import is_checking
from .._core.values import check_mask_values
from .._operators.wkv7.problem import DECAY_FORMS, Problem
from ._exchange import Group, gather

# What the ranks must agree on, each with the values that its code stands for, unless it is a number itself.
_TERMS: dict[str, Sequence[object] | None] = {
    "B": None,
    "H": None,
    "N": None,
    "dtype": FLOAT_TYPES,
    "decay": DECAY_FORMS,
    "whether state is given": (False, True),
    "return_state": (False, True),
    "whether a gradient is needed": (False, True),
    "whether cu_seqlens is given": (False, True),
}
_REFUSED = -1


def refuse(device: torch.device, group: Group) -> None:
    """Take the place of `compare` on a rank whose arguments are not valid."""
    gather(torch.full((3 + len(_TERMS),), _REFUSED, device=device), group)


def compare(
    problem: Problem,
    offsets: np.ndarray | None,
    mask: torch.Tensor | None,
    flags: Sequence[bool],
    device: torch.device,
    group: Group,
) -> Sequence[int]:
    """Return each rank's T, which alone may differ."""
    terms = problem.batch, problem.heads, problem.size, problem.dtype, problem.decay, *flags, problem.packed
    codes = [term if values is None else values.index(term) for term, values in zip(terms, _TERMS.values())]
    own = torch.tensor([problem.length, _digest(offsets), _mark(mask), *codes], device=device)
    lengths, digests, marks, *columns = gather(own, group).T.tolist()
    if _REFUSED in lengths:
        raise ValueError(
            f"rank {lengths.index(_REFUSED)} passed arguments that are not valid, and its own error says why"
        )
    for (name, values), column in zip(_TERMS.items(), columns):
        if len(set(column)) > 1:
            found = (f"rank {rank} has {code if values is None else values[code]}" for rank, code in enumerate(column))
            raise ValueError(f"the ranks must agree on {name}, but {', '.join(found)}")
    if odd := [rank for rank, digest in enumerate(digests) if digest != digests[0]]:
        raise ValueError(
            f"the ranks must agree on cu_seqlens, but rank {odd[0]} has other offsets than rank 0: they count through "
            "the whole sequence, and not through each rank's piece"
        )
    check_mask_values(np.array(marks))  # each piece may hold one document's number, and so pass by itself
    return lengths


def _mark(mask: torch.Tensor | None) -> int:
    """The value that marks a token that counts, or 0 if there is none or the mask is not being checked."""
    if mask is None or mask.dtype == torch.bool or not mask.numel() or not (mask.is_cpu or is_checking()):
        return 0
    return min(int(mask.double().max()), 2**62)


def _digest(offsets: np.ndarray | None) -> int:
    content = b"" if offsets is None else offsets.astype("<i8").tobytes()
    return int.from_bytes(hashlib.blake2b(content, digest_size=7).digest(), "little")
