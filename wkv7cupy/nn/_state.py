"""What a model remembers of each sequence."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._arrays.torch.tensors import is_unobserved
from .._core.indices import check_pool_strides
from .._core.values import host_integers, type_name
from . import _checkpoint, _hub

_SEQUENCE_AXES = -4, -2, -2


class State(NamedTuple):
    """A state, or a pool of them. One layer's has no first axis."""

    wkv: Tensor  # [layers, sequences, H, value, key]
    att_last: Tensor  # [layers, sequences, C]: the last token that each time mix was given
    ffn_last: Tensor  # the same for each channel mix

    @staticmethod
    def load(path: str | os.PathLike[str], **hub: Any) -> State:
        """Open a `State` from `torch.save`, or a file's tuned states, on the CPU. The arguments are `RWKV7.load`'s."""
        return State(*_checkpoint.load_state(_hub.locate(path, **hub)))

    @staticmethod
    def cat(states: Iterable[State]) -> State:
        """Join the sequences of some states."""
        if not (states := list(states)) or not all(isinstance(each, State) for each in states):
            raise TypeError("states must be a list of one or more States")
        return State(*[torch.cat(parts, axis) for parts, axis in zip(zip(*states), _SEQUENCE_AXES)])

    def select(self, sequences: Any) -> State:
        """Copy some sequences: one number, or a slice, list or tensor of them. They may repeat."""
        device, count = self.wkv.device, self.att_last.shape[-2]
        if isinstance(sequences, Tensor) and not sequences.is_cpu and sequences.dtype in (torch.int32, torch.int64):
            numbers = sequences.to(device)  # with no wait for the GPU
        else:
            index = sequences if isinstance(sequences, (slice, Tensor)) else host_integers("sequences", sequences)
            numbers = torch.arange(count)[index].to(device)
        return State(*[x.index_select(axis, numbers.reshape(-1)) for x, axis in zip(self, _SEQUENCE_AXES)])

    def to(self, device: Any) -> State:
        return State(*[x.to(device=device) for x in self])


State.__module__ = "wkv7cupy.nn"  # which is how stored states name their class
torch.serialization.add_safe_globals([State])


class InPlace:
    """Marks a layer's state as a pool to update. It is no tuple or dataclass, because FSDP casts copies of those."""

    def __init__(self, pool: Tensor) -> None:
        self.pool = pool


def check_state(name: str, state: Any, like: State) -> None:
    """`like` may hold any number of sequences."""
    if not isinstance(state, (tuple, list)) or len(state) != len(like) or not all(map(torch.is_tensor, state)):
        raise TypeError(f"{name} is a {type_name(state)}, but must be a wkv7cupy.nn.State of three tensors")
    for field, x, model in zip(State._fields, state, like):
        shape = (len(model), *state[0].shape[1:2], *model.shape[2:])
        if x.dim() != model.dim() or x.shape != shape:
            axes = ", ".join(map(str, (len(model), "sequences", *model.shape[2:])))
            raise ValueError(
                f"{name}.{field} has shape {tuple(x.shape)}, but this model's is [{axes}], "
                "with the same sequences in all three tensors"
            )
        if x.device != model.device:
            raise ValueError(f"{name}.{field} is on {x.device}, but the model is on {model.device}")
        if not x.is_floating_point():
            raise TypeError(f"{name}.{field} has dtype {x.dtype}, but must hold floats")


def check_pool(pool: State, like: State) -> None:
    """Refuse now what an operator would refuse only after the one before it had written."""
    check_state("pool", pool, like)
    for field, x in zip(State._fields, pool):
        if x.dtype not in (torch.float32, torch.float16, torch.bfloat16, like.att_last.dtype):
            raise TypeError(f"pool.{field} has dtype {x.dtype}, but must be float32, float16 or bfloat16")
        if not torch.compiler.is_compiling():
            check_pool_strides(f"pool.{field}", x.shape[1:], x.stride()[1:])
            if len(x) > 1 and x.numel() and not x.stride(0):
                raise ValueError(f"pool.{field} has one memory for all layers, but a pool is updated in place")
    if is_unobserved(pool) and pool[1].numel() and pool[1].data_ptr() == pool[2].data_ptr():
        raise ValueError("pool.att_last and pool.ffn_last are one memory, but a pool is updated in place")


def check_uncast(model: Any) -> None:
    """FSDP casts the arguments of a method that is registered with it, so `advance` would update a copy of its pool."""
    if hasattr(model, "_get_fsdp_state") and "advance" in vars(model):
        policy = model._get_fsdp_state()._mp_policy
        if policy.cast_forward_inputs and policy.param_dtype is not None:
            raise RuntimeError(
                "FSDP would pass advance a copy of the pool: give the root's policy cast_forward_inputs=False"
            )
