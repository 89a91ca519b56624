"""The light form of a kernel: plain PyTorch as its reference and its fallback, and a function that launches it.

That function allocates its results and calls `run`. It is also run on fake tensors, for which `run` does nothing, so it
must not branch on a length that may vary. `squared_relu.py` is the example.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, get_args, get_origin, get_type_hints

import torch
from torch import Tensor

from ..._arrays.torch import inductor, private
from ..._arrays.torch.operators import refuse_second_derivative
from ..._arrays.torch.tensors import DTYPES, TENSORS, is_unobserved
from ..._cuda import launch
from ..._cuda.arguments import Bound, Launch, Place
from ..._cuda.device import Device
from ..._cuda.program import ELEMENT_TYPES, Program
from .derivative import Derivative, tensors_in

ELEMENTS = {DTYPES[name]: number for number, name in enumerate(ELEMENT_TYPES)}  # a kernel's ELEMENT, by dtype

_ORDINARY = (Tensor, torch.nn.Parameter)
_SPELLINGS = {Tensor: "Tensor", int: "SymInt", float: "float", bool: "bool", str: "str", type(None): "()"}
_SPELLINGS |= {torch.dtype: "ScalarType"}
_ANY_GPU = Device(capability=80, multiprocessors=108)


class Sizes(NamedTuple):
    """Of a model on a GPU."""

    vocab_size: int
    width: int
    head_size: int
    hidden: int
    ranks: tuple[int, ...]
    dtype: torch.dtype  # of the products
    weight_dtype: torch.dtype
    capability: int


_listers: list[Callable[[Sizes], Iterable[Program]]] = []
ahead = _listers.append  # takes a function that lists all that a kernel's file can launch for a model


def programs(sizes: Sizes) -> list[Program]:
    return list(dict.fromkeys(program for lister in _listers for program in lister(sizes)))


def applies(*arguments: Any) -> bool:
    """Whether a kernel may stand in for the plain expression. Transforms and stored programs get that instead."""
    tensors = tensors_in(arguments)
    if not all(type(x) in _ORDINARY and x.is_cuda and x.dtype != torch.float64 for x in tensors):
        return False
    return len({x.device for x in tensors}) == 1 and not private.wants_plain_operators()


def is_fake(x: Tensor) -> bool:
    return type(x) not in _ORDINARY or x.is_meta


@functools.cache
def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_ordinary(*tensors: Tensor) -> bool:
    """Whether none is of a subclass, such as a DTensor or a quantised weight."""
    return all(type(x) in _ORDINARY for x in tensors)


def dense(x: Any, dtype: torch.dtype | None = None) -> Any:
    """`x` as a kernel reads it: contiguous, and at a multiple of 16 bytes. None stays None."""
    if x is None or type(x) not in _ORDINARY:
        return x if x is None else x.to(dtype or x.dtype).contiguous()
    return TENSORS.dense(x, name_of(dtype or x.dtype), 16)


def like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A contiguous result of the same shape. `new_empty` takes the host twice as long."""
    return torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)


def gpu(x: Tensor) -> Device:
    """The one that `x` is on. The results' shapes must not depend on it, since a fake tensor has none."""
    return launch.properties(x.get_device()) if type(x) in _ORDINARY and x.is_cuda else _ANY_GPU


def run(program: Program, blocks: int, /, **fields: Any) -> None:
    """Launch on the current stream. Each field of the kernel's struct is a tensor, None, an int or a float."""
    arrays = {name: x for name, x in fields.items() if isinstance(x, Tensor)}
    if not is_fake(next(iter(arrays.values()))) and blocks:
        enqueue(_bound(program, blocks, tuple(arrays), *[x for x in fields.items() if x[0] not in arrays]), arrays)


@functools.lru_cache(1024)
def _bound(program: Program, blocks: int, arrays: tuple[str, ...], *others: tuple[str, float | None]) -> Bound:
    """Unlike a call's arrays, each of these must name a field, as must each None."""
    pointers = (*arrays, *(name for name, x in others if x is None))
    numbers = {name: x for name, x in others if x is not None}
    return Launch(program, blocks, numbers, tuple(Place(name, name) for name in pointers)).bind({}, arrays)


def enqueue(one: Launch | Bound, arrays: dict[str, Tensor]) -> None:
    device = next(iter(arrays.values())).get_device()
    launch.enqueue([one], {name: x.data_ptr() for name, x in arrays.items()}, device, TENSORS.stream(device))


class Kernel:
    """A function that launches, as an operator in `torch.ops.wkv7cupy`. Its annotations give the schema.

    Args:
        gives: a name for each result, which is a tensor or a list of them. One that does not exist is empty.
        updates: the arguments that it writes in place.
    """

    derivative: Derivative | None = None

    def __init__(self, function: Callable[..., Any], gives: Sequence[str] = (), updates: Sequence[str] = ()) -> None:
        self.function, self.gives, self.takes = function, tuple(gives), tuple(inspect.signature(function).parameters)
        self.pools = [self.takes.index(name) for name in updates]
        module = function.__module__.rpartition(".")[2]
        self.name = name = f"nn_{module.strip('_')}_{function.__name__.strip('_')}"
        schema = schema_of(function, updates)
        self.registered = torch.library.custom_op(f"wkv7cupy::{name}", function, mutates_args=updates, schema=schema)
        self.registered.register_fake(function)
        self.operator = getattr(torch.ops.wkv7cupy, name).default
        if updates:
            inductor.protect(name)

    def __call__(self, *arguments: Any) -> Any:
        """A call that nothing observes skips the dispatcher, which would cost the host more than all the rest."""
        tensors = tensors_in(arguments)
        if not is_unobserved(tensors):
            return self.operator(*arguments)
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            return self.derivative.apply(arguments, tensors) if self.derivative else self.operator(*arguments)
        results = self.function(*arguments)
        for pool in tensors_in([arguments[place] for place in self.pools]):
            torch.autograd.graph.increment_version(pool)
        return results

    def differentiate(self, function: Callable[..., Any], gives: Sequence[str], same: Mapping[str, str] = {}) -> None:
        """Add a backward pass. It takes inputs, results and gradients `dx` by their names, and only those are kept.

        A gradient that nothing sent is None. `needs` says for each input whether it needs one. It gives `dx` for some
        inputs `x`. An operator cannot give one tensor twice, so `same` names what stands in for one that is left empty.
        """
        backward = Kernel(function, gives)
        backward.registered.register_autograd(refuse_second_derivative)
        self.derivative = Derivative(self, backward, same)

    def each(self, output: Any) -> Sequence[Any]:
        return output if len(self.gives) > 1 else [output]


def schema_of(function: Callable[..., Any], updates: Sequence[str] = ()) -> str:
    """From its annotations. PyTorch 2.5 cannot infer one from `list[...]`."""

    def spelt(kind: Any, mark: str = "") -> str:
        origin, parts = get_origin(kind), get_args(kind)
        if origin is tuple:
            return f"({', '.join(map(spelt, parts))})"
        return spelt(parts[0], mark) + ("[]" if origin is list else "?") if origin else _SPELLINGS[kind] + mark

    *takes, (_, gives) = get_type_hints(function).items()
    marks = {name: f"(a{place}!)" for place, name in enumerate(updates)}
    return f"({', '.join(spelt(kind, marks.get(name, '')) + f' {name}' for name, kind in takes)}) -> {spelt(gives)}"
