"""The one validation: from the shapes, dtypes and devices of a call's arguments to its operator's problem.

`check` sees no array and only compares lengths, so a tracer can run it on symbolic shapes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from .._cuda.program import ELEMENT_TYPES
from .operator import INDICES, Array, Operator, P, Problem, Role, shape_of

CPU, META = -1, -2  # GPUs count from 0
MAX_COUNT = 2_000_000_000  # of what the kernels count in 32 bits
FLOAT_TYPES = (*ELEMENT_TYPES, "float64")
INTEGER_TYPES = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")

_LETTERS = {"batch": "B", "length": "T", "heads": "H", "size": "N", "width": "C"}

# An array's shape, the name of its dtype, and its device.
Description = tuple[tuple[int, ...], str, int]


class Argument(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str
    device: int


def check(operator: Operator, described: Sequence[Description | None], options: Sequence[Any]) -> Problem:
    """Return the problem that these arguments pose, or raise the TypeError or ValueError that says why not."""
    return pose_and_check(operator.pose, operator.inputs, described, options[: len(operator.options)])


def pose_and_check(
    pose: Callable[..., P], inputs: Sequence[Array], described: Sequence[Description | None], options: Sequence
) -> P:
    given = {
        spec.name: Argument(spec.label or spec.name, tuple(x[0]), x[1], x[2])
        for spec, x in zip(inputs, described)
        if x is not None
    }
    problem, first = pose(given, *options), given[inputs[0].name]
    for spec in inputs:
        if spec.name in given:
            _check_role(spec, given[spec.name], problem, "slots" in given)
            if given[spec.name].device != CPU or spec.role not in INDICES:
                check_device(given[spec.name], first)
    return problem


@functools.lru_cache(maxsize=4096)
def _check_concrete(operator: Operator, described: tuple[Any, ...], options: tuple[Any, ...]) -> Problem:
    problem = check(operator, described, options)
    # Not part of `check`, where it would put an upper bound on a tracer's symbolic lengths.
    for name, count in problem.counts().items():
        if count > MAX_COUNT and described[0][2] > CPU:
            raise ValueError(f"{name} is {count}, but on a GPU must be at most {MAX_COUNT}")
    return problem


def cached_check(*arguments: Any) -> Problem:
    """`check` for concrete shapes, at the cost of a look-up."""
    try:
        return _check_concrete(*arguments)
    except TypeError:
        pass  # Perhaps an option that cannot be hashed, which `check` will name.
    return check(*arguments)


def _check_role(spec: Array, x: Argument, problem: Problem, has_slots: bool) -> None:
    """`pose` has looked at the shapes and dtypes of the other roles."""
    if spec.role is Role.STATE:
        _check_state(spec, x, shape_of(spec, problem))
    elif spec.role is Role.POOL:
        _check_pool(spec, x, problem, has_slots)
    elif spec.role is Role.MASK:
        check_shape(spec, x, shape_of(spec, problem))
        if x.dtype not in ("bool", *INTEGER_TYPES, *FLOAT_TYPES):
            raise TypeError(f"mask has dtype {x.dtype}, but must be bool, or integers or floats that are 0 or 1")
    elif spec.role is Role.SLOTS:
        _check_indices(x)
        if x.shape[0] != problem.sequences:
            raise ValueError(
                f"slots has {x.shape[0]} entries, but must have one for each of {problem.sequences} sequences"
            )
    elif spec.role is Role.SAVE_TO:
        _check_integers(x)
        check_shape(spec, x, shape_of(spec, problem), ": a slot, or -1, for each token")
    elif spec.role is Role.GRADIENT:
        check_gradient(x, shape_of(spec, problem))


def check_gradient(x: Argument, shape: tuple[int, ...]) -> None:
    _check_float(x)
    if x.shape != shape:
        raise ValueError(f"{x.name} has shape {x.shape}, but must have its result's shape {shape}")


def check_saved(name: str, found: tuple[int, ...], shape: tuple[int, ...]) -> None:
    if found != shape:
        raise ValueError(
            f"{name} has shape {tuple(found)}, but this call's forward pass leaves {shape}: it is from another call"
        )


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}, but must be one of {', '.join(map(repr, choices))}")


def check_device(x: Argument, first: Argument) -> None:
    if x.device != first.device:
        raise ValueError(
            f"{x.name} is on {_place(x.device)} and {first.name} on {_place(first.device)}, but a call uses one device"
        )


def check_element_type(x: Argument) -> None:
    if x.dtype not in (FLOAT_TYPES if x.device <= CPU else ELEMENT_TYPES):
        raise TypeError(
            f"{x.name} has dtype {x.dtype} on {_place(x.device)}, but must be float32, bfloat16 or float16 "
            "(or float64, on the CPU only)"
        )


def check_shape(spec: Array, x: Argument, shape: tuple[int, ...], advice: str = "") -> None:
    if len(x.shape) != len(shape) or x.shape != shape:
        raise ValueError(f"{x.name} has shape {x.shape}, but must be {_axes(spec)} = {shape}{advice}")


def count_sequences(given: Mapping[str, Argument], first: Argument) -> int:
    if "offsets" not in given:
        return first.shape[0]
    _check_indices(offsets := given["offsets"])
    if offsets.shape[0] == 0:
        raise ValueError("cu_seqlens is empty, but must hold one more offset than there are sequences, from 0")
    if first.shape[0] != 1:
        raise ValueError(f"cu_seqlens packs sequences into one row, so B must be 1, but the shape is {first.shape}")
    return offsets.shape[0] - 1


def _place(device: int) -> str:
    return {CPU: "the CPU", META: "the meta device"}.get(device) or f"GPU {device}"


def _axes(spec: Array) -> str:
    return f"[{', '.join(_LETTERS.get(axis, axis) for axis in spec.axes)}]"


def _check_float(x: Argument) -> None:
    if x.dtype not in FLOAT_TYPES:
        raise TypeError(f"{x.name} has dtype {x.dtype}, but must be float32, bfloat16, float16 or float64")


def _check_integers(x: Argument) -> None:
    if x.dtype not in INTEGER_TYPES:
        raise TypeError(f"{x.name} has dtype {x.dtype}, but must hold integers")


def _check_indices(x: Argument) -> None:
    _check_integers(x)
    if len(x.shape) != 1:
        raise ValueError(f"{x.name} has shape {x.shape}, but must have one axis")


def _check_state(spec: Array, x: Argument, shape: tuple[int, ...]) -> None:
    one, rank = shape[1:], len(shape) - 1
    leading = x.shape[:-rank]
    # In this order, a tracer is never made to assume that two unrelated lengths differ.
    if len(leading) > 1 or x.shape[-rank:] != one or (leading and leading[0] != 1 and leading[0] != shape[0]):
        raise ValueError(
            f"{x.name} has shape {x.shape}, but must be {_axes(spec)} = {shape}, or {one} or {(1, *one)} to be shared"
        )
    _check_float(x)


def _check_pool(spec: Array, x: Argument, problem: Problem, has_slots: bool) -> None:
    sequences, *one = shape_of(spec, problem)
    if len(x.shape) != len(spec.axes) or x.shape[1:] != tuple(one):
        raise ValueError(f"{x.name} has shape {x.shape}, but must be a pool [slots, {', '.join(map(str, one))}]")
    if not has_slots and x.shape[0] < sequences:
        raise ValueError(f"{x.name} has {x.shape[0]} slots, but without `slots` needs one for each of {sequences}")
    if x.dtype != (dtype := getattr(problem, spec.dtype)):
        raise TypeError(f"{x.name} has dtype {x.dtype}, but a pool is updated in place, so must be {dtype}")
