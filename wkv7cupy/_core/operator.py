"""The description of an operator, from which its checks, execution, schemas and derivatives follow.

A call is an operator, a tuple of its `inputs`, and a tuple of its `options` and then its `flags`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from .._cuda.device import Device
from .plan import Plan

# A named tuple of the operator's own: all that its plan depends on, and no array. It has `batch`, `length`, `sequences`
# and `packed`, each axis and dtype that the operator's arrays name, and `counts()`, which must fit 32 bits on a GPU.
Problem = Any
Buffers = Mapping[str, np.ndarray]


class Role(Enum):
    DATA = auto()  # differentiable, and cast by autocast
    PRECISE = auto()  # the same, but autocast leaves float32 alone
    STATE = auto()  # differentiable, in any float dtype, and one may serve all sequences
    POOL = auto()  # written in place
    MASK = auto()
    OFFSETS = auto()
    SLOTS = auto()
    SAVE_TO = auto()
    SAVED = auto()  # bytes that a forward pass leaves for its backward pass
    GRADIENT = auto()  # of a result, in any float dtype


INDICES = (Role.OFFSETS, Role.SLOTS, Role.SAVE_TO)  # which may be lists, or on the host


class Array(NamedTuple):
    name: str  # to the kernels, and in PyTorch's schema
    axes: tuple[str, ...] = ()  # names in the problem, as is
    dtype: str = "dtype"  # the dtype in which the kernels take it
    role: Role = Role.DATA
    optional: bool = False
    label: str = ""  # its name to the user, if that differs
    aligned: bool = True  # whether the kernels need it at a multiple of 16 bytes
    # Whether an optional result exists, from the problem and the call's inputs and flags by name.
    when: Callable[[Problem, Mapping[str, Any]], bool] | None = None


MASK = Array("mask", ("batch", "length"), role=Role.MASK, optional=True, aligned=False)
OFFSETS = Array("offsets", role=Role.OFFSETS, optional=True, label="cu_seqlens", aligned=False)
SLOTS = Array("slots", ("sequences",), role=Role.SLOTS, optional=True, aligned=False)
SAVE_TO = Array("save_to", ("batch", "length"), role=Role.SAVE_TO, optional=True, aligned=False)
SAVED = Array("saved", role=Role.SAVED, optional=True, when=lambda problem, given: given["save"])


class Operator:
    """
    Args:
        name: in `torch.ops.wkv7cupy`.
        options: the type of each.
        flags: options that only choose among the results.
        pose: from the arguments by name and the options to the problem. It checks what is particular to the operator.
        plan: from the problem, the GPU and whether anything is saved, to the launches.
        on_cpu: from the problem and the inputs by name, to the results by name.
        flops: from the problem to twice the multiply-adds of the operator's equations, whatever the kernels do.
        schema: the order of PyTorch's arguments, where stored programs need another than inputs, options, flags.
            `save_to` comes last, and may be left out.
    """

    def __init__(
        self,
        name: str,
        *,
        inputs: Sequence[Array],
        options: Mapping[str, type],
        flags: Sequence[str] = (),
        results: Sequence[Array],
        pose: Callable[..., Problem],
        plan: Callable[[Problem, Device, bool], Plan],
        on_cpu: Callable[[Problem, Buffers], Mapping[str, Any]],
        flops: Callable[[Problem], int] = lambda problem: 0,
        schema: Sequence[str] = (),
    ) -> None:
        self.name, self.inputs, self.options, self.results = name, tuple(inputs), dict(options), tuple(results)
        self.flags, self.pose, self.plan, self.on_cpu, self.flops = tuple(flags), pose, plan, on_cpu, flops
        self.parameters = (*(x.name for x in inputs), *options, *flags)
        self.schema = tuple(schema) or tuple(sorted(self.parameters, key=lambda name: name == SAVE_TO.name))
        # Places among the inputs.
        self.indices = self.places(*INDICES)
        self.pools = self.places(Role.POOL)
        self.differentiable = self.places(Role.DATA, Role.PRECISE, Role.STATE)
        # `differentiate` links an operator and its backward pass.
        self.forward: Operator | None = None
        self.backward: Operator | None = None
        self.kept: Callable[[Problem], dict[str, int]] = lambda problem: {}
        self.spacing: Mapping[str, int] = {}

    def places(self, *roles: Role) -> tuple[int, ...]:
        return tuple(place for place, x in enumerate(self.inputs) if x.role in roles)


def differentiate(
    forward: Operator,
    name: str,
    *,
    kept: Callable[[Problem], dict[str, int]],
    spacing: Mapping[str, int] = {},
    plan: Callable[[Problem, Device, bool], Plan],
    on_cpu: Callable[[Problem, Buffers], Mapping[str, Any]],
) -> Operator:
    """Return the backward pass of an operator whose last flag is "save" and whose last result is `SAVED`.

    It takes the forward pass's inputs, what that saved, and `dx` for each result `x`. It gives `dx` for each input `x`.
    `kept` is the bytes of each saved array. It gets no GPU, because tracing fixes sizes before one is known.
    Each is [B T // spacing, H, bytes], with a `spacing` of 1 unless one is given. The n tokens of a row that starts at
    token t use only the n // spacing entries from t // spacing on.
    """

    def incoming(x: Array) -> Array:
        return x._replace(name=f"d{x.name}", label=f"d{x.label or x.name}", role=Role.GRADIENT)

    def outgoing(x: Array) -> Array:
        return x._replace(name=f"d{x.name}", when=lambda problem, given: given[x.name] is not None)

    later = (SAVED, *map(incoming, forward.results[:-1]))
    backward = Operator(
        name,
        inputs=(*forward.inputs, *later),
        options=forward.options,
        results=[outgoing(forward.inputs[place]) for place in forward.differentiable],
        pose=forward.pose,
        plan=plan,
        on_cpu=on_cpu,
        flops=lambda problem: 2 * forward.flops(problem),  # a product has a gradient for each operand
        schema=(*(x.name for x in forward.inputs), *forward.options, *(x.name for x in later)),
    )
    forward.backward, forward.kept, forward.spacing, backward.forward = backward, kept, spacing, forward
    return backward


def shape_of(x: Array, problem: Problem) -> tuple[int, ...]:
    return tuple(getattr(problem, axis) for axis in x.axes)
