"""What each rank does in test_torch_dtensor.py, under the rules of ranks.py."""

from functools import partial

import fake_cupy
import pytest
import torch
import torch.distributed as dist
from any_operator import axis_of, differentiable, inputs, outputs
from calls import each
from host import pools
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch_cases import assert_close, assert_equal, tensors

import wkv7cupy
from wkv7cupy._arrays.torch.tensors import Tensors


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if DTensor in types:
            return NotImplemented  # to see what it does with its own tensors
        if "c10d" in operator.namespace and not any(word in operator.name() for word in ("wait", "wrap")):
            self.names.append(operator.name().partition("::")[2])
        return operator(*arguments, **options or {})


def mesh_of(group, device="cpu", axes=1):
    if axes == 2:
        return DeviceMesh(device, torch.arange(dist.get_world_size()).reshape(2, -1))
    return DeviceMesh.from_group(group or dist.group.WORLD, device)


def spread(x, mesh, letters, plain=()):
    def placements(name):
        return [Replicate() if (axis := axis_of(letter, name, x)) is None else Shard(axis) for letter in letters]

    return {name: x[name] if name in plain else distribute_tensor(x[name], mesh, placements(name)) for name in x}


def train(x, function=outputs):
    given = each(lambda array: array.detach().requires_grad_(), differentiable(x))
    results = function(x | given)
    incoming = [x[f"d{name}"] for name in results]
    gradients = torch.autograd.grad([*results.values()], [*given.values()], incoming)
    return results | {f"d{name}": gradient for name, gradient in zip(given, gradients)}


def moved(array, mesh):
    if not isinstance(array, DTensor):
        return array.to(mesh.device_type)
    local = array.to_local().to(mesh.device_type)
    return DTensor.from_local(local, mesh, array.placements, shape=array.shape, stride=array.stride())


def train_on_a_gpu(group, x):
    """Only the calls run there: with gloo, DTensor's own collectives on CUDA tensors may end the process."""
    results = train(each(partial(moved, mesh=mesh_of(group, "cuda")), x))
    return each(partial(moved, mesh=mesh_of(group)), results)


def matches_one_process(group, operator, letters, shape=(5, 6, 5, 4), device="cpu", plain=(), wrap=None, **options):
    """The gradient of an input that the cut does not cross needs one sum. Nothing else may be sent."""
    mesh, x = mesh_of(group, axes=len(letters)), tensors(inputs(operator, shape, **options))
    exact = "dtype" not in options
    x = each(lambda array: array.double() if array.is_floating_point() and exact else array, x)
    given = spread(x, mesh, letters, plain)
    want = each(torch.Tensor.cpu, train(each(lambda array: array.to(device), x)))
    if wrap:
        got = train(given, wrap(outputs))
    else:
        with Collectives() as passes:
            got = train(given) if device == "cpu" else train_on_a_gpu(group, given)
    with Collectives() as sums:
        for name in differentiable(x):
            got[f"d{name}"] = got[f"d{name}"].redistribute(placements=given[name].placements)
    found = [array.full_tensor() for array in got.values()]

    assert_close(found, want.values(), 1e-12 if exact else 2e-5)
    assert got["final"].placements == given["dfinal"].placements or letters == "N"
    if set(letters) <= set("BH"):
        assert wrap or passes.names == []
        uncut = [name for name in differentiable(x) for letter in letters if axis_of(letter, name, x) is None]
        assert wrap or sums.names == ["all_reduce"] * len(uncut)
    else:
        assert "all_gather_into_tensor" in passes.names


def on_a_fake_gpu(group, scenario):
    """There a forward pass saves bytes whose size and layout follow from the rank's own part."""
    with pytest.MonkeyPatch.context() as patch:
        fake = fake_cupy.install(patch)
        patch.setattr(Tensors, "describe", lambda self, x, original=Tensors.describe: (*original(self, x)[:2], 0))
        patch.setattr(Tensors, "stream", lambda self, device: 0)
        scenario(group)
    assert fake.machine.launched


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def checkpointed(function):
    return lambda x: checkpoint(function, x, use_reentrant=False)


def other_placements_are_brought_into_line(group):
    """The weights lie as FSDP leaves them, and `v` as a row-parallel projection does."""
    mesh, x = mesh_of(group), each(torch.Tensor.double, tensors(inputs("mix", (4, 6, 4, 4))))
    given = spread(x, mesh, "B") | spread({name: x[name] for name in ("w0", "k_k")}, mesh, "H")
    given["v"] = DTensor.from_local(x["v"] / mesh.size(), mesh, [Partial()])
    got = train(given)
    assert_close([array.full_tensor() for array in got.values()], train(x).values(), 1e-12)
    assert got["out"].placements == (Shard(0),)


def states_and_a_list_of_offsets(group):
    x = tensors(inputs("wkv7", (1, 6, 5, 4), state="bare"))

    def calls(x):
        history = wkv7cupy.states(*(x[name] for name in [*"wkvab", "state"]), decay="logit", every=2)
        return history, *outputs(x | {"offsets": [0, 2, 6]}).values()

    got = calls(spread(x, mesh_of(group), "H"))
    assert_equal([array.full_tensor() for array in got], calls(x))
    assert [array.placements for array in got] == [(Shard(2),), (Shard(2),), (Shard(1),)]


def refusals(group):
    mesh = mesh_of(group)
    for operator in "wkv7", "mix", "shift":
        x = tensors(inputs(operator, (3, 2, 3, 4)))
        given = spread(x, mesh, "B")
        pool = given.get("state", given.get("last"))
        before = pool.to_local().clone()
        with pytest.raises(TypeError, match=r"is a DTensor, but .*advance works in place"):
            pools.call(given | {"pool": pool}, view=lambda pool: pool)
        assert_equal([pool.to_local()], [before])
    with pytest.raises(TypeError, match="mix is a plain tensor and x a DTensor"):
        outputs(given | {"mix": x["mix"]})
    with pytest.raises(ValueError, match=r"mask has shape \(1, 2\)"):  # one rank's rows, where all are needed
        outputs(given | {"mask": torch.ones(1, 2)})
    for wrapped in differentiable(given), {"mix": given["mix"]}:
        with pytest.raises(TypeError, match=r"is a DTensor, but .* under torch\.func"):
            torch.func.grad(lambda wrapped: outputs(given | wrapped)["final"].sum())(wrapped)
    named = DeviceMesh.from_group(group or dist.group.WORLD, "cpu", mesh_dim_names=("other",))
    with pytest.raises(ValueError, match="one device mesh"):
        outputs(given | {"mix": DTensor.from_local(x["mix"], named, [Replicate()])})
