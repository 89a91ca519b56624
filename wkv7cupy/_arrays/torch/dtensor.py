"""DTensors. Each rank makes an ordinary call on its own sequences and heads, so what that saves never leaves it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from ..._core import cuts
from ..._core.execute import problem_of
from ..._core.operator import Array, Call, Operator, Problem, Role, shape_of
from . import private
from .tensors import TENSORS, refuse_transformed_dtensor


def on_each_rank(run: Callable[[Call], dict], call: Call) -> dict:
    operator, arrays = call.operator, call.arrays
    if operator.pools:
        raise TypeError(
            f"an input is a DTensor, but {operator.name} works in place on one device's pool: pass each rank's own "
            "tensors, from to_local(), or use the call that returns its state"
        )
    if private.is_transformed():
        refuse_transformed_dtensor()
    problem = problem_of(TENSORS, call)
    given = [(spec, x) for spec, x in zip(operator.inputs, arrays) if x is not None]
    sharded = [(spec, x) for spec, x in given if isinstance(x, DTensor)]
    mesh = sharded[0][1].device_mesh
    for spec, x in given:
        _check_mesh(spec, x, sharded[0][0], mesh)
    chosen = [_cut_of(operator, sharded, problem, axis) for axis in range(mesh.ndim)]

    def placements(spec: Array, shape: Sequence[int], uncut: Any) -> tuple:
        crossing = cuts.crossing(operator, spec, problem, shape)
        return tuple(
            Replicate() if not cut else Shard(crossing.index(cut)) if cut in crossing else uncut for cut in chosen
        )

    def local(spec: Array, x: Any) -> Any:
        if x is None or (spec.role is Role.OFFSETS and not isinstance(x, DTensor)):
            return x
        if not isinstance(x, DTensor):
            x = DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim, run_check=False)
        if x.placements != (wanted := placements(spec, x.shape, Replicate())):
            x = x.redistribute(mesh, wanted)
        return x.to_local(grad_placements=placements(spec, x.shape, Partial()))

    def whole(spec: Array, x: Tensor) -> Tensor:
        shape = torch.Size(shape_of(spec, problem))
        placed, stride = placements(spec, shape, Replicate()), torch.empty(shape, device="meta").stride()
        return DTensor.from_local(x, mesh, placed, run_check=False, shape=shape, stride=stride)

    results = run(call.on([local(spec, x) for spec, x in zip(operator.inputs, arrays)]))
    return {spec.name: whole(spec, results[spec.name]) for spec in operator.outputs if spec.name in results}


def _check_mesh(spec: Array, x: Tensor, first: Array, mesh: Any) -> None:
    name, other = spec.label or spec.name, first.label or first.name
    if isinstance(x, DTensor) and x.device_mesh != mesh:
        raise ValueError(f"{name} is on {x.device_mesh} and {other} on {mesh}, but a call uses one device mesh")
    if not isinstance(x, DTensor) and spec.role not in (Role.MASK, Role.OFFSETS):
        raise TypeError(f"{name} is a plain tensor and {other} a DTensor, but only mask and cu_seqlens may stay plain")


def _cut_of(operator: Operator, sharded: Sequence[tuple[Array, Any]], problem: Problem, axis: int) -> str | None:
    """What an axis of the mesh divides: what it does in the first input that is sharded at a cut."""
    for spec, x in sharded:
        placement = x.placements[axis]
        if type(placement) is Shard and (cut := cuts.crossing(operator, spec, problem, x.shape)[placement.dim]):
            return cut
    return None
