"""What each rank does in test_distributed.py. Starting a rank costs seconds, so one launch runs many scenarios.

A scenario asserts only after its last collective, so that one rank's failure leaves the others in step.
"""

import copy
import datetime
import json
import os
import traceback
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable.fsdp import fully_shard  # its only home in PyTorch 2.5
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch_cases import (
    BOUNDS,
    assert_close,
    assert_equal,
    cotangents,
    differentiate,
    expected,
    leaves,
    make_inputs,
    random,
)

import wkv7cupy
from wkv7cupy import distributed

EXACT = BOUNDS[torch.float64]


def launch(folder, backend, count, scenarios):
    """Return for each scenario the tracebacks of the ranks on which it failed."""
    torch.multiprocessing.spawn(run_rank, (folder, backend, count, scenarios), count)
    reports = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(count)]
    return {name: [report[name] for report in reports if report[name]] for name in scenarios}


def run_rank(rank, folder, backend, count, scenarios):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    patience = datetime.timedelta(seconds=120)
    dist.init_process_group(backend, f"file://{folder}/store", patience, count, rank)
    # Of three ranks the last two, so that a rank's number in the group is not its number in the world.
    groups = {count: None} | ({2: dist.new_group([1, 2], patience)} if count == 3 else {})
    report = dict.fromkeys(scenarios)
    for name, (size, scenario) in scenarios.items():
        try:
            if dist.get_rank(groups[size]) >= 0:
                scenario(groups[size])
        except (Exception, pytest.fail.Exception):
            report[name] = f"rank {rank}: {traceback.format_exc()}"
    (folder / f"{rank}.json").write_text(json.dumps(report))
    dist.barrier()
    dist.destroy_process_group()


def own_piece(lengths, group):
    rank = dist.get_rank(group)
    return slice(sum(lengths[:rank]), sum(lengths[: rank + 1]))


def pieces_match_one_call(
    group, lengths, device="cpu", dtype=torch.float64, size=4, state="own", masked=False, decay="loglog", wrap=None
):
    rank, piece, shape = dist.get_rank(group), own_piece(lengths, group), (2, sum(lengths), 2, size)
    r, w, k, v, a, b, initial = make_inputs(device, dtype, shape)
    w = w - 6 if sum(lengths) > 100 else w - 1  # slow enough for the first piece to reach the end
    mask = random(shape[:2], device) > -0.5 if masked else None
    if masked:
        v[~mask] = torch.nan
    inputs = [r, w, k, v, a, b, *{"own": [initial], "shared": [initial[0]], None: []}[state]]
    y, final, *gradients = expected(inputs, decay=decay, mask=mask)
    dy, dfinal = cotangents([r, initial])

    mine = leaves([*(x[:, piece] for x in inputs[:6]), *inputs[6:]])
    call = partial(distributed.wkv7, decay=decay, mask=mask[:, piece] if masked else None, group=group)
    outputs = (wrap(call) if wrap else call)(*mine)
    share = torch.arange(size, device=device) % len(lengths) == rank  # each rank's loss reads its own part of the state
    got = torch.autograd.grad(outputs, mine, (dy[:, piece], dfinal * share))
    first_final = outputs[1].detach().clone()
    dist.broadcast(first_final, dist.get_global_rank(group or dist.group.WORLD, 0), group)
    if state:
        dist.all_reduce(got[6], group=group)

    want = [y[:, piece], final, *(x[:, piece] for x in gradients[:6]), *gradients[6:]]
    assert_close([*outputs, *got], want, BOUNDS[dtype])
    assert [x.dtype for x in (*outputs, *got)] == [x.dtype for x in (r, initial, *inputs)]
    assert_equal([outputs[1]], [first_final])


def checkpointed(call):
    return partial(checkpoint, call, use_reentrant=False)


def compiled(call):
    return torch.compile(lambda *inputs: call(*inputs), backend="eager")


def autocast_and_no_grad(group):
    inputs, piece = make_inputs(shape=(2, 9, 2, 16)), own_piece((2, 3, 4), group)
    with torch.autocast("cpu"), torch.no_grad():
        y, final = distributed.wkv7(*(x[:, piece] for x in inputs[:6]), inputs[6], decay="logit", group=group)
        want_y, want_final = wkv7cupy.wkv7(*inputs, decay="logit")
    assert y.dtype == torch.bfloat16
    assert_close([y], [want_y[:, piece]], BOUNDS[torch.bfloat16])
    assert_close([final], [want_final], BOUNDS[torch.float32])


def one_exchange_each_way_of_a_fixed_size(group):
    for length in (1, 40):
        with mock.patch.object(distributed, "dist", wraps=dist) as watched:
            differentiate(partial(distributed.wkv7, decay="log", group=group), make_inputs(shape=(2, length, 3, 4)))
        calls = [call for call in watched.mock_calls if not call[0].startswith("get_")]
        assert [(name, arguments[1].nbytes) for name, arguments, _ in calls] == [("all_gather", 8 * 2 * 3 * 4 * 4)] * 2


def a_second_derivative_is_refused(group):
    inputs = leaves(make_inputs(shape=(1, 2, 1, 4)))
    y, _ = distributed.wkv7(*inputs, decay="log", group=group)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(y.sum(), inputs, create_graph=True)


@mock.patch.dict(os.environ, WKV7CUPY_CHECK="1")
def agreeing_ranks_pass_the_check(group):
    pieces_match_one_call(group, (2, 0, 3))


@mock.patch.dict(os.environ, WKV7CUPY_CHECK="1")
def every_rank_is_told(group, message, own_message=None, **odd):
    def call(shape=(1, 2, 1, 4), dtype=torch.float32, decay="log", count=7, prepare=list):
        distributed.wkv7(*prepare(make_inputs(dtype=dtype, shape=shape)[:count]), decay=decay, group=group)

    is_odd = dist.get_rank(group) == 1
    with pytest.raises(ValueError, match=own_message if is_odd and own_message else message):
        call(**odd if is_odd else {})


class Layer(nn.Module):
    """A small RWKV-7 time mix with a learnt initial state. It has no token shift, so a piece needs no neighbour."""

    def __init__(self, heads=2, size=4):
        super().__init__()
        torch.manual_seed(0)
        self.inputs = nn.Linear(heads * size, 5 * heads * size, dtype=torch.float64)
        self.output = nn.Linear(heads * size, heads * size, dtype=torch.float64)
        self.state = nn.Parameter(torch.randn(heads, size, size, dtype=torch.float64))

    def forward(self, x, wkv7=wkv7cupy.wkv7):
        r, w, k, v, gate = self.inputs(x).unflatten(2, (5, *self.state.shape[:2])).unbind(2)
        key = nn.functional.normalize(k, dim=-1)
        y, _ = wkv7(r, w, k, v, -key, key * gate.sigmoid(), self.state, decay="logit")
        return self.output(y.flatten(2))


def with_ddp(layer, group):
    return DistributedDataParallel(layer, process_group=group)


def with_fsdp(layer, group):
    return fully_shard(layer, mesh=DeviceMesh.from_group(group or dist.group.WORLD, "cpu"), reshard_after_forward=True)


def trains_as_one_process(group, parallel, lengths=None):
    """The ranks divide the batch, or with `lengths` each sequence."""
    rank, count, alone = dist.get_rank(group), dist.get_world_size(group), Layer()
    model = parallel(copy.deepcopy(alone), group)
    optimizers, got, want = [torch.optim.SGD(m.parameters(), 0.01) for m in (alone, model)], [], []
    for step in range(2):
        x = random((2 * count, sum(lengths or [7]), 8), dtype=torch.float64, seed=step)
        if lengths:
            y = model(x[:, own_piece(lengths, group)], partial(distributed.wkv7, group=group))
        else:
            y = model(x.chunk(count)[rank])
        (y.square().sum() * count).backward()  # both wrappers average the ranks' gradients
        alone(x).square().sum().backward()
        got += [p.grad.full_tensor() if parallel is with_fsdp else p.grad.clone() for p in model.parameters()]
        want += [p.grad for p in alone.parameters()]
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_close(got, want, EXACT)
