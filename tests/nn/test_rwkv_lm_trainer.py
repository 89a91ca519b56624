"""What RWKV-LM's trainer is given in place of its extensions: the time mix's ranks, and its losses."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch_cases import assert_close, on_each_device, random

from wkv7cupy.compat import RWKV_Tmix_x070, head_l2wrap_cross_entropy, l2wrap_cross_entropy


def ranks(layer, **given):
    with torch.device("meta"):
        att = RWKV_Tmix_x070(SimpleNamespace(n_embd=2048, n_layer=24, head_size=64, **given), layer)
    return tuple(x.shape[1] for x in (att.w1, att.a1, att.v1, att.g1))


@pytest.mark.parametrize("layer", [0, 1])
def test_args_may_give_any_of_the_ranks(layer):
    assert ranks(layer) == (128, 128, 64, 224)
    assert ranks(layer, D_DECAY_LORA=96, D_AAA_LORA=96, D_MV_LORA=64, D_GATE_LORA=256) == (96, 96, 64, 256)
    assert ranks(layer, D_DECAY_LORA=0, D_AAA_LORA=5, D_MV_LORA=7) == (128, 5, 7, 224)
    with pytest.raises(ValueError, match=r"args\.D_GATE_LORA is '256'"):
        ranks(layer, D_GATE_LORA="256")


@on_each_device
@pytest.mark.parametrize("ignored", [0, 6, 16])
def test_both_losses_pull_on_the_largest_logit_of_each_token_that_counts(device, ignored):
    inputs = hidden, weight = [x.requires_grad_() for x in (random((2, 8, 5), device), 10 * random((11, 5), device))]
    targets = (torch.arange(16) % 11).masked_fill(torch.arange(16) < ignored, -100).view(2, 8).to(device)

    logits, count = (hidden @ weight.T).flatten(0, 1)[ignored:], max(16 - ignored, 1)
    loss = F.cross_entropy(logits, targets.flatten()[ignored:], reduction="sum") / count
    want = [loss, *torch.autograd.grad(loss + 0.5e-4 * logits.amax(1).square().sum() / count, inputs)]
    for got in l2wrap_cross_entropy(hidden @ weight.T, targets), head_l2wrap_cross_entropy(hidden, weight, targets):
        assert_close([got, *torch.autograd.grad(got, inputs)], want, 1e-5)
