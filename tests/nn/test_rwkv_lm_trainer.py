"""What RWKV-LM's trainer is given in place of its extensions: the time mix's ranks, and the manual's loss."""

import re
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from calls import ROOT
from torch_cases import assert_close, random

from wkv7cupy.compat import RWKV_Tmix_x070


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


@pytest.mark.parametrize("ignored", [0, 6, 8, 16])
def test_the_manuals_loss_is_the_same_in_pieces(ignored):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/switching.md").read_text(encoding="utf-8"), re.S)
    exec(next(block for block in blocks if "def head_l2wrap" in block), manual := {"torch": torch})
    inputs = hidden, weight = random((2, 8, 5)).requires_grad_(), (10 * random((11, 5))).requires_grad_()
    targets = (torch.arange(16) % 11).masked_fill(torch.arange(16) < ignored, -100).view(2, 8)

    logits = (hidden @ weight.T).flatten(0, 1)
    loss = F.cross_entropy(logits, targets.flatten()) if ignored < 16 else torch.tensor(0.0)
    want = [loss, *torch.autograd.grad(loss + 0.5e-4 * logits.amax(1).square().mean(), inputs)]
    for got in (
        manual["l2wrap_cross_entropy"](hidden @ weight.T, targets),
        manual["head_l2wrap_cross_entropy"](hidden, weight, targets, rows=8),
    ):
        assert_close([got, *torch.autograd.grad(got, inputs)], want, 1e-5)
