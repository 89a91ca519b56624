"""The description of an operator, from which its checks, execution, schemas and derivatives follow."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from .._cuda.device import Device
from .plan import Plan

Buffers = Mapping[str, np.ndarray]


class Problem(Protocol):
    """A named tuple of the operator's own: all that its plan depends on, and no array.

    It also has each axis and dtype that the operator's arrays name.
    """

    @property
    def batch(self) -> int: ...
    @property
    def length(self) -> int: ...
    @property
    def sequences(self) -> int: ...
    @property
    def packed(self) -> bool: ...
    @property
    def reverse(self) -> bool: ...

    def counts(self) -> dict[str, int]:
        """What must fit 32 bits on a GPU, by its name in an error."""

    def _replace(self, *_: Any, **changes: Any) -> Problem: ...


P = TypeVar("P", bound=Problem)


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
    when: Callable[[Any, Mapping[str, Any]], bool] | None = None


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
        results: `SAVED` comes last, if the operator has a backward pass.
        separable: the axes whose entries never meet, where `vmap` may join calls and sharding may divide one. These
            are "batch", for the sequences, and at most one more, such as the heads.
        pose: from the arguments by name and the options to the problem. It checks what is particular to the operator.
        plan: from the problem, the GPU and whether anything is saved, to the launches.
        on_cpu: given the problem, and the inputs and results by name, it fills the results.
        flops: from the problem to twice the multiply-adds of the operator's equations, whatever the kernels do.
        schema: the order of PyTorch's arguments, where stored programs need another than inputs, options, flags
            and "save". `save_to` comes last, and may be left out.
    """

    def __init__(
        self,
        name: str,
        *,
        inputs: Sequence[Array],
        options: Mapping[str, type],
        flags: Sequence[str] = (),
        results: Sequence[Array],
        separable: Sequence[str] = (),
        pose: Callable[..., P],
        plan: Callable[[P, Device, bool], Plan],
        on_cpu: Callable[[P, Buffers], None],
        flops: Callable[[Any], int] = lambda problem: 0,
        schema: Sequence[str] = (),
    ) -> None:
        self.name, self.inputs, self.options, self.results = name, tuple(inputs), dict(options), tuple(results)
        self.flags, self.outputs = tuple(flags), tuple(x for x in results if x.role is not Role.SAVED)
        self.pose: Callable[..., Problem] = pose
        self.plan: Callable[[Any, Device, bool], Plan] = plan
        self.on_cpu: Callable[[Any, Buffers], None] = on_cpu
        self.flops = flops
        self.parameters = (*(x.name for x in inputs), *options, *flags, *["save"] * (SAVED in results))
        self.schema = tuple(schema) or tuple(sorted(self.parameters, key=lambda name: name == SAVE_TO.name))
        # Places among the inputs.
        self.indices = self.places(*INDICES)
        self.pools = self.places(Role.POOL)
        self.differentiable = self.places(Role.DATA, Role.PRECISE, Role.STATE)
        # `differentiate` links an operator and its backward pass.
        self.forward: Operator | None = None
        self.backward: Operator | None = None
        self.kept: Callable[[Any], dict[str, int]] = lambda problem: {}
        self.spacing: Mapping[str, int] = {}
        self.separable, self.head_axis = tuple(separable), next((x for x in separable if x != "batch"), None)
        self._check_separable()

    def places(self, *roles: Role) -> tuple[int, ...]:
        return tuple(place for place, x in enumerate(self.inputs) if x.role in roles)

    def _check_separable(self) -> None:
        """The parts of a divided call are put side by side. Only a weight's gradient is summed, over sequences."""
        if len(set(self.separable) - {"batch"}) > 1:
            raise ValueError(f"{self.name} has separable={self.separable}, but may name only one axis beside 'batch'")
        for axis in self.separable:
            names = (axis, "sequences") if axis == "batch" else (axis,)
            inputs = [self.inputs[place] for place in ((0,) if axis == "batch" else self.differentiable)]
            for x in *inputs, *self.outputs:
                if sum(map(x.axes.count, names)) != 1:
                    raise ValueError(f"{self.name} is separable along {axis!r}, so {x.name} must have that axis once")


class Call(NamedTuple):
    operator: Operator
    arrays: Sequence[Any]  # for the operator's inputs, with None for one that is absent
    options: tuple  # for its options and then its flags
    save: bool = False  # whether a forward pass leaves `SAVED`

    @staticmethod
    def from_arguments(operator: Operator, arguments: Sequence[Any]) -> Call:
        """From a value for each of the operator's `parameters`."""
        arrays = len(operator.inputs)
        options = arrays + len(operator.options) + len(operator.flags)
        return Call(operator, arguments[:arrays], tuple(arguments[arrays:options]), *arguments[options:])

    def arguments(self) -> tuple:
        return (*self.arrays, *self.options, self.save)[: len(self.operator.parameters)]

    def saving(self, save: bool = True) -> Call:
        return Call(self.operator, self.arrays, self.options, save)

    def on(self, arrays: Sequence[Any]) -> Call:
        return Call(self.operator, arrays, self.options, self.save)

    def backward(self, saved: Any, gradients: Sequence[Any]) -> Call:
        """This call's backward pass, given the gradient of each output."""
        backward = self.operator.backward
        assert backward is not None
        return Call(backward, (*self.arrays, saved, *gradients), self.options[: len(backward.options)])

    def by_name(self) -> dict[str, Any]:
        return dict(zip(self.operator.parameters, self.arguments()))

    def present(self, problem: Problem) -> list[Array]:
        """The results that this call has."""
        given = self.by_name()
        return [x for x in self.operator.results if x.when is None or x.when(problem, given)]


def differentiate(
    forward: Operator,
    name: str,
    *,
    kept: Callable[[P], dict[str, int]],
    spacing: Mapping[str, int] = {},
    plan: Callable[[P, Device, bool], Plan],
    on_cpu: Callable[[P, Buffers], None],
) -> Operator:
    """Return the backward pass of an operator whose last result is `SAVED`.

    It takes the forward pass's inputs, what that saved, and `dx` for each result `x`. It gives `dx` for each input `x`.
    `kept` is the bytes of each saved array. It gets no GPU, because tracing fixes sizes before one is known.

    If the operator is separable, those arrays must divide as it does. Each is then [B T // spacing, H, bytes], where H
    is the separable axis beside "batch", or 1, and `spacing` is 1 unless one is given. The n tokens of a row that
    starts at token t use only the n // spacing entries from t // spacing on. Otherwise they may have any layout.
    """
    if forward.results != (*forward.outputs, SAVED):
        raise ValueError(f"{forward.name} has a backward pass, so its last result must be SAVED")

    def incoming(x: Array) -> Array:
        return x._replace(name=f"d{x.name}", label=f"d{x.label or x.name}", role=Role.GRADIENT)

    def outgoing(x: Array) -> Array:
        return x._replace(name=f"d{x.name}", when=lambda problem, given: given[x.name] is not None)

    later = (SAVED, *map(incoming, forward.outputs))
    pose: Callable[..., Any] = forward.pose
    backward = Operator(
        name,
        inputs=(*forward.inputs, *later),
        options=forward.options,
        results=[outgoing(forward.inputs[place]) for place in forward.differentiable],
        pose=pose,
        plan=plan,
        on_cpu=on_cpu,
        flops=lambda problem: 2 * forward.flops(problem),  # a product has a gradient for each operand
        schema=(*(x.name for x in forward.inputs), *forward.options, *(x.name for x in later)),
    )
    forward.backward, forward.kept, forward.spacing, backward.forward = backward, kept, spacing, forward
    backward.separable, backward.head_axis = forward.separable, forward.head_axis
    return backward


def shape_of(x: Array, problem: Problem) -> tuple[int, ...]:
    return tuple(getattr(problem, axis) for axis in x.axes)
