"""What each rank does in test_distributed.py. Starting a rank costs seconds, so one launch runs many scenarios.

A scenario asserts only after its last collective, so that one rank's failure leaves the others in step.
"""

import contextlib
import copy
import datetime
import json
import os
import traceback
from functools import partial
from unittest import mock

import fake_cupy
import numpy as np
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
    group,
    lengths,
    device="cpu",
    dtype=torch.float64,
    size=4,
    state="own",
    masked=False,
    decay="loglog",
    wrap=None,
    offsets=None,
    return_state=True,
):
    batch, sequences = (2, 2) if offsets is None else (1, len(offsets) - 1)
    rank, piece, shape = dist.get_rank(group), own_piece(lengths, group), (batch, sum(lengths), 2, size)
    r, w, k, v, a, b, initial = make_inputs(device, dtype, shape, sequences=sequences)
    w = w - 6 if sum(lengths) > 100 else w - 1  # slow enough for the first piece to reach the end
    mask = random(shape[:2], device) > -0.5 if masked else None
    if masked:
        v[~mask] = torch.nan
    if offsets is not None:
        v[:, offsets[-1] :] = torch.nan
    shared = 4 * random(initial.shape[1:], device, initial.dtype, seed=1)
    inputs = [r, w, k, v, a, b, *{"own": [initial], "shared": [shared], "one": [shared[None]], None: []}[state]]
    options = {"decay": decay, "cu_seqlens": offsets, "return_state": return_state}
    y, *rest = expected(inputs, mask=mask, **options)
    finals, gradients = rest[:return_state], rest[return_state:]
    dy, dfinal = cotangents([r, initial])

    mine = leaves([*(x[:, piece] for x in inputs[:6]), *inputs[6:]])
    call = partial(distributed.wkv7, mask=mask[:, piece] if masked else None, group=group, **options)
    outputs = [x for x in (wrap(call) if wrap else call)(*mine) if x is not None]
    share = torch.arange(size, device=device) % len(lengths) == rank  # each rank's loss reads its own part of the state
    got = torch.autograd.grad(outputs, mine, (dy[:, piece], dfinal * share)[: len(outputs)])
    largest_finals = [x.detach().clone() for x in outputs[1:]]
    for x in largest_finals:
        dist.all_reduce(x, dist.ReduceOp.MAX, group)
    if state:
        dist.all_reduce(got[6], group=group)

    want = [y[:, piece], *finals, *(x[:, piece] for x in gradients[:6]), *gradients[6:]]
    assert_close([*outputs, *got], want, BOUNDS[dtype])
    assert [x.dtype for x in (*outputs, *got)] == [x.dtype for x in (r, *[initial] * return_state, *inputs)]
    assert_equal(outputs[1:], largest_finals)


def random_documents_match_one_call(group, count):
    """So few tokens that empty pieces, empty documents and ends on a boundary keep meeting."""
    rng, failures = np.random.default_rng(0), []
    for _ in range(count):
        lengths = rng.integers(0, 4, dist.get_world_size(group)).tolist()
        offsets = [0, *sorted(rng.integers(0, sum(lengths) + 1, rng.integers(0, 5)).tolist())]
        state, (masked, return_state) = rng.choice(["own", "shared", "one", None]), (rng.random(2) < 0.5).tolist()
        try:
            pieces_match_one_call(
                group, lengths, offsets=offsets, state=state, masked=masked, return_state=return_state
            )
        except AssertionError as error:
            failures.append((lengths, offsets, state, masked, return_state, error))
    assert not failures


def a_nan_stays_in_its_document(group):
    tokens, piece = make_inputs(shape=(1, 9, 2, 4))[:6], own_piece((3, 3, 3), group)
    tokens[1][:, 1] = tokens[1][:, 8] = torch.nan
    call = partial(distributed.wkv7, decay="log", cu_seqlens=[0, 2, 7, 9], group=group)
    y, final, *gradients = differentiate(call, [x[:, piece] for x in tokens])
    middle = torch.tensor([False] * 2 + [True] * 5 + [False] * 2)[piece]
    assert all(x[:, middle].isfinite().all() for x in (y, *gradients))
    assert final.isfinite().flatten(1).all(1).tolist() == [False, True, False]


def on_the_fake_gpu(group, scenario):
    """Host tensors pose as a GPU's, so the scenario runs the kernels as built for the host."""
    with pytest.MonkeyPatch.context() as patch:
        machine = fake_cupy.install(patch).machine
        patch.setattr(torch.Tensor, "is_cuda", True)
        patch.setattr(torch.Tensor, "get_device", lambda x: 0)
        patch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: 0, raising=False)
        scenario(group)
    assert machine.launched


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


def sent(group, inputs, **options):
    """Each collective of a training step, with the bytes that this rank gives it."""
    watched = mock.Mock(wraps=dist)
    with contextlib.ExitStack() as stack:
        for module in distributed, distributed._exchange, distributed._sequences, distributed._documents:
            stack.enter_context(mock.patch.object(module, "dist", watched))
        differentiate(partial(distributed.wkv7, decay="log", group=group, **options), inputs)
    calls = [call for call in watched.mock_calls if not call[0].startswith("get_")]
    return [(name, arguments[name == "all_gather"].nbytes) for name, arguments, _ in calls]


def one_exchange_each_way_of_a_fixed_size(group):
    found = [sent(group, make_inputs(shape=(2, length, 3, 4))) for length in (1, 40)]
    assert found == [[("all_gather", 8 * 2 * 3 * 4 * 4)] * 2] * 2


def documents_send_no_more_for_more_tokens(group):
    found, state_bytes = [], 4 * 3 * 4 * 4
    for length in (2, 40):
        tokens, offsets = make_inputs(shape=(1, length, 3, 4))[:6], [0, 1, 1, 2 * length + 1, 3 * length]
        found += [sent(group, tokens, cu_seqlens=offsets, return_state=wanted) for wanted in (False, True)]
    terms, summary, finals = ("all_gather", 96), ("all_gather", 2 * state_bytes), ("all_reduce", 4 * state_bytes)
    assert found == [[terms, summary, summary], [terms, summary, finals, summary, finals]] * 2


def a_second_derivative_is_refused(group, **options):
    inputs = leaves(make_inputs(shape=(1, 2, 1, 4)))
    y, _ = distributed.wkv7(*inputs, decay="log", group=group, **options)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(y.sum(), inputs, create_graph=True)


@mock.patch.dict(os.environ, WKV7CUPY_CHECK="1")
def agreeing_ranks_pass_the_check(group):
    pieces_match_one_call(group, (2, 0, 3))
    pieces_match_one_call(group, (2, 0, 3), offsets=[0, 1, 5])


def every_rank_is_told(group, message, own_message=None, own_error=ValueError, check="1", usual=(), **odd):
    """Rank 1 passes `odd` on top of what is `usual`."""

    def call(shape=(1, 2, 1, 4), dtype=torch.float32, decay="log", count=7, prepare=list, **options):
        distributed.wkv7(*prepare(make_inputs(dtype=dtype, shape=shape)[:count]), decay=decay, group=group, **options)

    is_odd = dist.get_rank(group) == 1
    error, message = (own_error, own_message) if is_odd and own_message else (ValueError, message)
    with mock.patch.dict(os.environ, WKV7CUPY_CHECK=check), pytest.raises(error, match=message):
        call(**dict(usual) | (odd if is_odd else {}))


def with_smaller_values(inputs):
    r, w, k, v, a, b, state = inputs
    return r, w, k, v[..., :2], a, b, state[:, :, :2]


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


def trains_as_one_process(group, parallel, lengths=None, **options):
    """The ranks divide the batch, or with `lengths` each sequence."""
    rank, count, alone = dist.get_rank(group), dist.get_world_size(group), Layer()
    model = parallel(copy.deepcopy(alone), group)
    optimizers, got, want = [torch.optim.SGD(m.parameters(), 0.01) for m in (alone, model)], [], []
    for step in range(2):
        x = random(
            (1 if "cu_seqlens" in options else 2 * count, sum(lengths or [7]), 8), dtype=torch.float64, seed=step
        )
        if lengths:
            y = model(x[:, own_piece(lengths, group)], partial(distributed.wkv7, group=group, **options))
        else:
            y = model(x.chunk(count)[rank])
        (y.square().sum() * count).backward()  # both wrappers average the ranks' gradients
        alone(x, partial(wkv7cupy.wkv7, **options)).square().sum().backward()
        got += [p.grad.full_tensor() if parallel is with_fsdp else p.grad.clone() for p in model.parameters()]
        want += [p.grad for p in alone.parameters()]
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_close(got, want, EXACT)
