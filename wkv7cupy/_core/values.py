"""Checks of what arguments hold, for those on the host."""

from __future__ import annotations

from typing import Any

import numpy as np


def host_integers(name: str, values: Any) -> np.ndarray:
    """Copy a list or host array of indices to NumPy."""
    accepted = "must be a list of integers, a host array, or an array of the inputs' kind"
    try:
        array = np.asarray(values).copy()  # `np.array` warns about a PyTorch tensor
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} is a {type_name(values)}, but {accepted} ({error})") from None
    if array.dtype == object and array.ndim == 0:
        raise TypeError(f"{name} is a {type_name(values)}, but {accepted}")
    if array.dtype == object:
        raise TypeError(f"{name} is a {type_name(values)} that does not hold 64-bit integers, as it must")
    return array if array.size else array.astype(np.int64)  # NumPy takes [] for floats


def check_mask_values(mask: np.ndarray) -> None:
    values = mask.astype(np.float64)
    wrong = values[~(np.isfinite(values) & (values >= 0) & (values == np.floor(values)))]
    if wrong.size:
        raise ValueError(
            f"mask holds {wrong[0]:g}, but must be 1 for a token that counts and 0 for one that does not. "
            "For an additive mask, pass `mask == 0`"
        )
    marks = values[values != 0]
    if marks.size and marks.min() != marks.max():
        raise ValueError(
            f"mask holds both {marks.min():.0f} and {marks.max():.0f}, but only says which tokens count, and would let "
            "packed documents mix. Pass their offsets as cu_seqlens, or else pass `mask != 0`"
        )


def flag(name: str, x: Any) -> bool:
    """Take for a truth value only what is one value: a list or a string would be true whatever it held."""
    if x is None or isinstance(x, (int, float)) or (hasattr(x, "shape") and all(length == 1 for length in x.shape)):
        return bool(x)
    raise TypeError(f"{name} is a {type_name(x)}, but must be True or False, for the whole call")


def number(name: str, x: Any) -> float:
    if isinstance(x, (float, int, np.floating, np.integer)):
        return float(x)
    raise TypeError(f"{name} is a {type_name(x)}, but must be a number")


def type_name(x: object) -> str:
    package = type(x).__module__.partition(".")[0]
    return type(x).__name__ if package == "builtins" else f"{package}.{type(x).__name__}"
