"""A whole model under DDP and FSDP, on two gloo ranks."""

import copy
from contextlib import nullcontext
from functools import partial

import pytest
import ranks
import torch
import torch.distributed as dist
from models import gradients, random_model, random_tokens
from torch.distributed._composable.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.device_mesh import DeviceMesh
from torch_cases import assert_close


def sharded(model, _group, dtype=None, root_casts=True):
    for module in *model.blocks, model:
        policy = MixedPrecisionPolicy(dtype, cast_forward_inputs=root_casts or module is not model)
        fully_shard(module, mesh=DeviceMesh.from_group(dist.group.WORLD, "cpu"), mp_policy=policy)
    return model


def trains_as_one_process(group, parallel, recompute=False, finds_loss=False):
    alone, rank = random_model(dtype=torch.float64), dist.get_rank(group)
    alone.recompute = recompute
    model = parallel(copy.deepcopy(alone), group)

    def loss(model, tokens):
        if finds_loss:
            return model(tokens, targets=tokens.roll(-1), cu_seqlens=[0, 3, 7])[0]
        return model(tokens, cu_seqlens=[0, 3, 7])[0].square().sum()

    for step in range(2):  # DDP complains of an unused parameter only at the second
        tokens = random_tokens(2, 1, 7, seed=step)
        model.zero_grad()
        loss(model, tokens[rank]).backward()
        got = [x.grad.full_tensor() if parallel is sharded else x.grad for x in model.parameters()]
    want = gradients(alone, sum(loss(alone, x) for x in tokens) / 2)
    assert_close(got, want, 1e-10)


def a_pool_is_written_in_mixed_precision(group, root_casts):
    """Or else the call is refused."""
    alone, tokens = random_model(), random_tokens(2, 5)
    model = sharded(copy.deepcopy(alone), group, torch.bfloat16, root_casts)
    register_fsdp_forward_method(model, "advance")
    with pytest.raises(RuntimeError, match="cast_forward_inputs=False") if root_casts else nullcontext():
        got, want = ([each.advance(tokens, pool := alone.new_pool(2)), *pool] for each in (model, alone))
        assert_close(got, want, 5e-2)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="FSDP needs a GPU there")
def test_scenarios(tmp_path):
    scenarios = {
        "DDP": partial(trains_as_one_process, parallel=ranks.with_ddp),
        "DDP, recomputing": partial(trains_as_one_process, parallel=ranks.with_ddp, recompute=True),
        "DDP, with targets": partial(trains_as_one_process, parallel=ranks.with_ddp, finds_loss=True),
        "FSDP, with targets": partial(trains_as_one_process, parallel=sharded, finds_loss=True),
        "FSDP": partial(trains_as_one_process, parallel=sharded),
        "FSDP, recomputing": partial(trains_as_one_process, parallel=sharded, recompute=True),
        "FSDP, advancing": partial(a_pool_is_written_in_mixed_precision, root_casts=False),
        "FSDP, refusing to advance a copy": partial(a_pool_is_written_in_mixed_precision, root_casts=True),
    }
    failures = ranks.launch(tmp_path, "gloo", 2, {name: (2, scenario) for name, scenario in scenarios.items()})
    assert not any(failures.values()), "\n".join(f"{name}, {text}" for name in failures for text in failures[name])
