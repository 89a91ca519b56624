"""The one validation: from the shapes, dtypes and devices of a call's arguments to a `Problem`.

`check` sees no array and only compares lengths, so a tracer can run it on symbolic shapes.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from ._problem import DECAY_FORMS, ELEMENT_TYPES, TILE_HEAD_SIZES, Problem

CPU, META = -1, -2  # GPUs count from 0
MAX_HEAD_SIZE = 256
MAX_COUNT = 2_000_000_000  # of what the kernels count in 32 bits
KERNELS = ("auto", "scan", "tile")
FLOAT_TYPES = (*ELEMENT_TYPES, "float64")
INTEGER_TYPES = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")

# The token arrays that each operation takes, in order.
TOKENS = {
    "forward": ("r", "w", "k", "v", "a", "b"),
    "advance": ("r", "w", "k", "v", "a", "b"),
    "states": ("w", "k", "v", "a", "b"),
    "summarize": ("w", "k", "v", "a", "b"),
    "summarize_adjoint": ("r", "w", "a", "b", "dy"),
}

# An array's shape, the name of its dtype, and its device: `CPU` or a GPU's ordinal.
Description = tuple[tuple[int, ...], str, int]


class _Argument(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str
    device: int


def check(
    operation: str,
    tokens: tuple[Description, ...],
    state: Description | None,
    mask: Description | None,
    offsets: Description | None,
    slots: Description | None,
    decay: str,
    kernel: str,
    reverse: bool,
    every: int,
) -> Problem:
    """Return the problem that these arguments pose, or raise the TypeError or ValueError that says why not."""
    _check_choice("decay", decay, DECAY_FORMS)
    _check_choice("kernel", kernel, KERNELS)
    if operation == "states" and every < 1:
        raise ValueError(f"every is {every}, but must be at least 1")
    first, w = _check_tokens([_argument(name, x) for name, x in zip(TOKENS[operation], tokens)])
    _check_kernel(kernel, first)
    batch, length, heads, size = first.shape
    sequences = batch if offsets is None else _count_sequences(_argument("cu_seqlens", offsets), first)
    if mask is not None:
        _check_mask(_argument("mask", mask), first)
    if slots is not None:
        _check_slots(_argument("slots", slots), first, sequences)
    if operation == "advance":
        if state is None:
            raise TypeError("state is None, but advance needs a float32 pool [slots, H, N, N] to update")
        _check_pool(_argument("state", state), first, sequences if slots is None else 0)
    elif state is not None:
        _check_state(_argument("state", state), first, sequences)
    packed = offsets is not None
    return Problem(batch, length, heads, size, first.dtype, w.dtype, decay, kernel, sequences, packed, reverse, every)


@functools.lru_cache(maxsize=4096)
def _check_concrete(operation: str, tokens: tuple[Description, ...], *others: Any) -> Problem:
    problem = check(operation, tokens, *others)
    # Not part of `check`, where it would put an upper bound on a tracer's symbolic lengths.
    counts = {"T": problem.length, "sequences × H": problem.sequences * problem.heads, "every": problem.every}
    for name, count in counts.items():
        if count > MAX_COUNT and tokens[0][2] > CPU:
            raise ValueError(f"{name} is {count}, but on a GPU must be at most {MAX_COUNT}")
    return problem


def cached_check(*arguments: Any) -> Problem:
    """`check` for concrete shapes, at the cost of a look-up."""
    try:
        return _check_concrete(*arguments)
    except TypeError:
        pass  # Perhaps an option that cannot be hashed, which `check` will name.
    return check(*arguments)


def check_gradient(name: str, gradient: Description, shape: tuple[int, ...], device: int) -> None:
    """Check an incoming gradient against the shape and device of its result."""
    x = _argument(name, gradient)
    _check_float(x)
    if x.shape != shape:
        raise ValueError(f"{name} has shape {x.shape}, but must have its result's shape {shape}")
    if x.device != device:
        raise ValueError(f"{name} is on {_place(x.device)}, but must be on {_place(device)} with the inputs")


def check_pool_strides(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """Return the distance between a pool's slots, in elements like `strides`."""
    count, heads, size, _ = shape
    slot = heads * size * size
    if count == 0 or slot == 0:
        return slot
    if (heads > 1 and strides[1] != size * size) or (size > 1 and (strides[2] != size or strides[3] != 1)):
        raise ValueError(
            f"state has shape {tuple(shape)} and strides {tuple(strides)} in elements, but a pool is updated in place, "
            "so each slot must be contiguous"
        )
    if count == 1:
        return slot
    if abs(strides[0]) < slot:
        raise ValueError(f"state's slots are {strides[0]} elements apart, but must not overlap: each holds {slot}")
    return strides[0]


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


def check_offset_values(offsets: np.ndarray, length: int) -> None:
    if offsets[0] != 0:
        raise ValueError(f"cu_seqlens starts at {offsets[0]}, but must start at 0")
    (falls,) = np.nonzero(offsets[1:] < offsets[:-1])
    if falls.size:
        i = falls[0] + 1
        raise ValueError(f"cu_seqlens falls from {offsets[i - 1]} to {offsets[i]} at index {i}, but must not decrease")
    if int(offsets[-1]) > length:
        raise ValueError(f"cu_seqlens ends at {offsets[-1]}, but must not pass the {length} tokens given")


def check_slot_values(slots: np.ndarray, pool_size: int) -> None:
    used = np.sort(slots[slots >= 0])
    if used.size and int(used[-1]) >= pool_size:
        raise ValueError(f"slots holds {used[-1]}, but must stay below the pool's size, {pool_size}")
    repeated = used[1:][used[1:] == used[:-1]]
    if repeated.size:
        raise ValueError(f"slots holds {repeated[0]} more than once, but only negative slots may repeat")


def check_mask_values(mask: np.ndarray) -> None:
    values = mask.astype(np.float64)
    wrong = values[~(np.isfinite(values) & (values >= 0) & (values == np.floor(values)))]
    if wrong.size:
        raise ValueError(
            f"mask holds {wrong[0]:g}, but must be 1 for a token that counts and 0 for one that does not. "
            "For an additive mask, pass `mask == 0`"
        )


def flag(name: str, x: Any) -> bool:
    """Take for a truth value only what is one value: a list or a string would be true whatever it held."""
    if x is None or isinstance(x, (int, float)) or (hasattr(x, "shape") and all(length == 1 for length in x.shape)):
        return bool(x)
    raise TypeError(f"{name} is a {type_name(x)}, but must be True or False, for the whole call")


def type_name(x: object) -> str:
    package = type(x).__module__.partition(".")[0]
    return type(x).__name__ if package == "builtins" else f"{package}.{type(x).__name__}"


def _argument(name: str, description: Description) -> _Argument:
    shape, dtype, device = description
    return _Argument(name, tuple(shape), dtype, device)


def _place(device: int) -> str:
    return {CPU: "the CPU", META: "the meta device"}.get(device) or f"GPU {device}"


def _check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}, but must be one of {', '.join(map(repr, choices))}")


def _check_float(x: _Argument) -> None:
    if x.dtype not in FLOAT_TYPES:
        raise TypeError(f"{x.name} has dtype {x.dtype}, but must be float32, bfloat16, float16 or float64")


def _check_device(x: _Argument, first: _Argument) -> None:
    if x.device != first.device:
        raise ValueError(
            f"{x.name} is on {_place(x.device)} and {first.name} on {_place(first.device)}, but a call uses one device"
        )


def _check_tokens(tokens: list[_Argument]) -> tuple[_Argument, _Argument]:
    """Return the array that sets the shape, dtype and device, and `w`."""
    w, first = (tokens[0], tokens[1]) if tokens[0].name == "w" else (tokens[1], tokens[0])
    for x in tokens:
        if len(x.shape) != 4:
            advice = ": split the channels into heads of size N with .reshape(B, T, C // N, N)" * (len(x.shape) == 3)
            raise ValueError(f"{x.name} has shape {x.shape}, but must be [B, T, H, N]{advice}")
        if x.shape != first.shape:
            raise ValueError(f"{x.name} has shape {x.shape} and {first.name} {first.shape}, but they must be equal")
        _check_device(x, first)
        if x.dtype not in (FLOAT_TYPES if x.device <= CPU else ELEMENT_TYPES):
            raise TypeError(
                f"{x.name} has dtype {x.dtype} on {_place(x.device)}, but must be float32, bfloat16 or float16 "
                "(or float64, on the CPU only)"
            )
    for x in tokens:
        wide_w = x.name == "w" and x.dtype == "float32" and first.dtype != "float64"
        if x.dtype != first.dtype and not wide_w:
            raise TypeError(
                f"{x.name} has dtype {x.dtype} and {first.name} {first.dtype}, but they must be equal "
                "(only w may be float32 beside 16-bit inputs)"
            )
    if not 1 <= first.shape[3] <= MAX_HEAD_SIZE:
        raise ValueError(f"{first.name} has shape {first.shape}, but the head size N must be from 1 to {MAX_HEAD_SIZE}")
    return first, w


def _check_kernel(kernel: str, first: _Argument) -> None:
    if kernel != "auto" and first.device <= CPU:
        raise ValueError(f"kernel is {kernel!r}, which needs a GPU, but CPU arrays accept only 'auto'")
    if kernel == "tile" and first.dtype == "float32":
        raise ValueError("kernel is 'tile', which needs bfloat16 or float16, but the inputs are float32: use 'auto'")
    if kernel == "tile" and first.shape[3] not in TILE_HEAD_SIZES:
        raise ValueError(
            f"kernel is 'tile', which needs a head size in {TILE_HEAD_SIZES}, but N is {first.shape[3]}: use 'auto'"
        )


def _check_indices(x: _Argument, first: _Argument) -> None:
    if x.dtype not in INTEGER_TYPES:
        raise TypeError(f"{x.name} has dtype {x.dtype}, but must hold integers")
    if len(x.shape) != 1:
        raise ValueError(f"{x.name} has shape {x.shape}, but must have one axis")
    if x.device != CPU:
        _check_device(x, first)


def _count_sequences(offsets: _Argument, first: _Argument) -> int:
    _check_indices(offsets, first)
    if offsets.shape[0] == 0:
        raise ValueError("cu_seqlens is empty, but must hold one more offset than there are sequences, from 0")
    if first.shape[0] != 1:
        raise ValueError(f"cu_seqlens packs sequences into one row, so B must be 1, but the shape is {first.shape}")
    return offsets.shape[0] - 1


def _check_slots(slots: _Argument, first: _Argument, sequences: int) -> None:
    _check_indices(slots, first)
    if slots.shape[0] != sequences:
        raise ValueError(f"slots has {slots.shape[0]} entries, but must have one for each of {sequences} sequences")


def _check_mask(mask: _Argument, first: _Argument) -> None:
    if mask.shape != first.shape[:2]:
        raise ValueError(f"mask has shape {mask.shape}, but must be [B, T] = {first.shape[:2]}")
    if mask.dtype not in ("bool", *INTEGER_TYPES, *FLOAT_TYPES):
        raise TypeError(f"mask has dtype {mask.dtype}, but must be bool, or integers or floats that are 0 or 1")
    _check_device(mask, first)


def _check_state(state: _Argument, first: _Argument, sequences: int) -> None:
    _, _, heads, size = first.shape
    one, leading = (heads, size, size), state.shape[:-3]
    # In this order, a tracer is never made to assume that two unrelated lengths differ.
    if len(leading) > 1 or state.shape[-3:] != one or (leading and leading[0] != 1 and leading[0] != sequences):
        raise ValueError(
            f"state has shape {state.shape}, but must be [sequences, H, N, N] = {(sequences, *one)}, or {one} or "
            f"{(1, *one)} to be shared"
        )
    _check_float(state)
    _check_device(state, first)


def _check_pool(pool: _Argument, first: _Argument, least_slots: int) -> None:
    _, _, heads, size = first.shape
    if pool.shape[1:] != (heads, size, size):
        raise ValueError(f"state has shape {pool.shape}, but must be a pool [slots, {heads}, {size}, {size}]")
    if pool.shape[0] < least_slots:
        raise ValueError(f"state has {pool.shape[0]} slots, but without `slots` needs one for each of {least_slots}")
    if pool.dtype != "float32" and not pool.dtype == first.dtype == "float64":
        raise TypeError(f"state has dtype {pool.dtype}, but a pool is updated in place, so must be float32")
    _check_device(pool, first)
