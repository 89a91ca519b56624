"""The loss inside the model, against `cross_entropy` on its logits."""

import copy
from functools import cache, partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from host.tensors import kernels_on, on_the_host_and_the_gpu
from models import VOCABULARY, gradients, random_model, random_tokens
from torch import nn
from torch_cases import assert_close, assert_equal, cotangents, differentiate, error, on_each_device, random

from wkv7cupy.nn import RWKV7, _loss
from wkv7cupy.nn._kernels import cross_entropy, head_loss, light

BF16, F32 = torch.bfloat16, torch.float32
REDUCTIONS = ["mean", "sum", "none"]


@pytest.fixture
def small_pieces(monkeypatch):
    """Of 128 rows."""
    monkeypatch.setattr(head_loss, "MOST_LOGITS", {"cuda": 1, "cpu": 1})


def expected(logits, targets, reduction="mean", l2wrap=0.0):
    logits, counts = logits.to(torch.promote_types(logits.dtype, F32)), targets != -100
    pull = l2wrap / 2 * logits.max(-1).values.square() * counts
    losses = F.cross_entropy(logits.flatten(0, -2), targets.flatten(), reduction="none").view_as(targets)
    losses = losses + (pull - pull.detach())
    return losses if reduction == "none" else losses.sum() / (counts.sum() if reduction == "mean" else 1)


def with_gradients(model, loss):
    return [loss, *torch.autograd.grad(loss, [x for x in model.parameters() if x.requires_grad], cotangents([loss]))]


def some_targets(*shape, device="cpu", size=VOCABULARY):
    targets = torch.randint(size, shape, generator=torch.Generator().manual_seed(1))
    targets.view(-1)[1::3] = -100
    return targets.to(device)


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        like, (outputs, inputs) = base.weight, base.weight.shape
        self.base = base.requires_grad_(False)
        self.down, self.up = (nn.Parameter(0.1 * random(x).to(like)) for x in ((inputs, 4), (4, outputs)))

    def forward(self, x):
        return self.base(x) + x @ self.down @ self.up


@on_the_host_and_the_gpu
@pytest.mark.parametrize(("size", "dtype"), [(5, BF16), (256, F32), (8195, F32), (50304, torch.float16), (65536, BF16)])
def test_the_row_kernel(place, size, dtype):
    with kernels_on(place) as (device, launched):
        logits, targets = 4 * random((6, size), device, dtype), some_targets(6, device=device, size=size)
        logits[0, [size - 1, size // 2, 1]] = 30  # a tie
        logits[2, targets[2]], logits[3, : size // 2], targets[3] = 40, -torch.inf, size - 1
        logits[5] -= 200
        got = differentiate(lambda x: cross_entropy.cross_entropy(x, targets, 0.01), [logits])
        losses = cross_entropy.overwrite(overwritten := logits.clone(), targets, cotangents(got[:1])[0], 0.01)
    want = differentiate(lambda x: expected(x, targets, "none", 0.01), [logits.double()])
    assert_close(got[:1], want[:1], 1e-6)
    assert_close(got[1], want[1], {F32: 5e-6, torch.float16: 1e-3, BF16: 4e-3}[dtype])
    assert_equal([losses, overwritten], got)
    assert len(launched) == 3


@pytest.mark.parametrize("place", ["cpu", "host", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_target_out_of_range_gives_nan_and_an_ignored_row_zero(place):
    with mock.MagicMock() if place == "cpu" else kernels_on(place):
        device = "cuda" if place == "gpu" else "cpu"
        logits, targets = random((6, 256), device), torch.tensor([256, -1, 2**40, 3, -100, 3], device=device)
        logits[3:5, 7] = torch.nan
        losses, gradient = differentiate(lambda x: cross_entropy.cross_entropy(x, targets, 1e-4), [logits])
        again = cross_entropy.overwrite(logits, targets, torch.ones(6, device=device), 1e-4)
    for x in losses, gradient, again, logits:
        assert x[:4].isnan().all() and not x[4].any() and x[5].isfinite().all()


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("head", ["plain", "frozen", "adapted", "tied"])
def test_it_is_the_cross_entropy_of_the_logits(small_pieces, reduction, head):
    model, tokens = random_model(dtype=torch.float64, layers=1), random_tokens(1, 220)
    model.head.requires_grad_(head != "frozen")
    if head == "tied":
        model.head.weight = model.emb.weight
    model.head = Adapted(model.head) if head == "adapted" else model.head
    targets, sequences = some_targets(1, 220), {"mask": tokens > 1, "cu_seqlens": [0, 50, 215]}
    live = sequences["mask"] & (torch.arange(220) < 215)
    want = expected(model(tokens, **sequences)[0], targets.where(live, -100), reduction, 0.1)
    got, _ = model(tokens, targets=targets.where(live, 999), reduction=reduction, l2wrap=0.1, **sequences)
    assert_close(with_gradients(model, got), with_gradients(model, want), 1e-10)


@on_the_host_and_the_gpu
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("ignores", [False, True])
def test_in_bfloat16_it_is_as_close_to_float64_as_the_logits_are(small_pieces, place, reduction, ignores):
    with kernels_on(place) as (device, launched):
        inputs = random((2, 150, 16), device, BF16), random((256, 16), device, BF16, seed=1) / 4
        targets = some_targets(2, 150, device=device, size=256)
        targets = targets if ignores else targets.abs()
        got = differentiate(lambda x, weight: _loss.of_matrix(weight, x, targets, reduction, 1e-4), inputs)
    assert len(launched) == (3 - ignores) * (1 + (reduction == "none"))
    theirs, want = (
        differentiate(lambda x, weight: expected(x @ weight.T, targets, reduction, 1e-4), each)
        for each in (inputs, [x.double() for x in inputs])
    )
    assert [x.dtype for x in got] == [F32, BF16, BF16]
    assert all(error(x, truth) <= 1.5 * error(y, truth) + 1e-6 for x, y, truth in zip(got, theirs, want))


@on_each_device
def test_float16_with_a_scaled_loss_does_not_underflow(device):
    inputs = random((4096, 8), device, torch.float16), random((512, 8), device, torch.float16, seed=1) / 1000
    targets = some_targets(4096, device=device, size=512)
    got = differentiate(lambda x, weight: 2**16 * _loss.of_matrix(weight, x, targets, "mean", 0), inputs)
    want = differentiate(lambda x, weight: 2**16 * expected(x @ weight.T, targets), [x.double() for x in inputs])
    assert_close(got, want, 1e-3)


@on_each_device
@pytest.mark.parametrize("length", [0, 3, 200])
def test_with_nothing_that_counts_the_mean_and_its_gradients_are_zero(small_pieces, device, length):
    model, tokens = random_model(device, layers=1), random_tokens(1, length, device=device)
    loss, _ = model(tokens, targets=torch.full_like(tokens, -100), l2wrap=1e-4)
    assert not any(x.any() for x in with_gradients(model, loss))


@pytest.mark.parametrize("adapted", [False, True])
def test_the_logits_are_not_kept(small_pieces, adapted):
    head, hidden = nn.Linear(8, 1000, bias=False), random((1, 512, 8)).requires_grad_()
    head, kept = Adapted(head) if adapted else head, []
    keeping = torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x)
    with keeping, mock.patch.object(cross_entropy, "plain", wraps=cross_entropy.plain) as plain:
        _loss.of_head(head, hidden, some_targets(1, 512).abs(), "mean", 0, 1000)
    assert [len(call.args[0]) for call in plain.call_args_list] == [128] * 4 and sum(kept) < 32 * 1000


@on_each_device
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_rows_that_count_are_counted_once_and_before_the_blocks(small_pieces, device, reduction):
    model, tokens = random_model(device, layers=1), random_tokens(1, 300, device=device)
    with mock.patch.object(head_loss, "_may_skip", wraps=head_loss._may_skip) as counts:
        model.blocks[0].register_forward_pre_hook(lambda *_: counts.assert_called_once())
        with mock.patch.object(head_loss, "overwrite", wraps=head_loss.overwrite) as piece:
            model(tokens, targets=some_targets(1, 300, device=device), reduction=reduction)[0].sum().backward()
    assert counts.call_count == 1 and [len(call.args[0]) for call in piece.call_args_list[-2:]] == [128, 72]


def test_a_hooked_head_is_called():
    model, tokens = random_model(layers=1), random_tokens(2, 5)
    model.head.register_forward_hook(lambda *call: 3 * call[-1].tanh())
    assert_close([model(tokens, targets=tokens)[0]], [expected(model(tokens)[0], tokens)], 1e-6)


def test_a_head_is_called_again_with_the_tensors_that_it_first_had(small_pieces):
    model, tokens = random_model(layers=1), random_tokens(1, 130)
    model.head, up = Adapted(model.head), random((4, VOCABULARY)).requires_grad_()
    call = partial(torch.func.functional_call, model, {"head.up": up}, tokens)
    losses = call({"targets": tokens})[0], expected(call()[0], tokens)
    assert_close(*(torch.autograd.grad(loss, [up, model.head.down]) for loss in losses), 1e-5)


def test_per_sample_gradients_match_a_loop(small_pieces):
    model, tokens = random_model(dtype=torch.float64, layers=1), random_tokens(2, 1, 130)

    def loss(parameters, row):
        return torch.func.functional_call(model, parameters, row, {"targets": row.roll(-1), "l2wrap": 0.1})[0]

    each = torch.func.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), tokens)
    assert_close(each.values(), map(torch.stack, zip(*(gradients(model, loss({}, row)) for row in tokens))), 1e-10)


@on_each_device
@pytest.mark.parametrize(("reduction", "adapted"), [("mean", False), ("none", False), ("sum", True)])
def test_it_is_compiled_whole(small_pieces, device, reduction, adapted):
    torch.compiler.reset()
    model = random_model(device, layers=1)
    model.head = Adapted(model.head) if adapted else model.head
    compiled, graphs = torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=not adapted), []
    for length in [130] if adapted else [9, 300]:
        tokens, targets = random_tokens(1, length, device=device), some_targets(1, length, device=device)
        losses = [run(tokens, targets=targets, reduction=reduction, l2wrap=0.1)[0] for run in (compiled, model)]
        assert_close(*(with_gradients(model, loss) for loss in losses), 2e-5)
        graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    assert graphs[0] == graphs[-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": [[1, VOCABULARY]]}, "targets holds 50, but the head has 50 tokens"),
        ({"targets": [[1, -1]]}, "targets holds -1"),
        ({"targets": [[1]]}, r"targets has shape \(1, 1\), but must have the tokens', \(1, 2\)"),
        ({"targets": torch.ones(1, 2)}, "targets has dtype torch.float32"),
        ({"targets": [[1, 2]], "reduction": "max"}, "reduction is 'max'"),
        ({"targets": [[1, 2]], "l2wrap": -1}, "l2wrap is -1"),
        ({"targets": [[1, 2]], "hidden": True}, "one result"),
        ({"l2wrap": 1e-4}, "targets is None"),
        ({"tokens": torch.ones(1, 2, 3)}, r"embeddings must be \[B, T, 24\]"),
    ],
)
def test_refusals_come_before_any_layer_runs(options, message):
    model = random_model(layers=1)
    model.blocks[0].register_forward_pre_hook(lambda *_: pytest.fail("it ran"))
    with pytest.raises((TypeError, ValueError), match=message):
        model(**{"tokens": [[1, 2]]} | options)


def test_embeddings_go_in_and_hidden_states_come_out():
    model, tokens = random_model(), random_tokens(2, 5)
    hidden, _ = model(model.emb(tokens).double(), hidden=True)
    assert_equal(*(with_gradients(model, x) for x in (model.head(hidden), model(tokens)[0])))


def test_checkpointing_is_set_through_a_wrapper():
    wrapper = torch.compile(model := random_model())
    wrapper.gradient_checkpointing_enable()
    assert model.recompute
    wrapper.gradient_checkpointing_disable()
    assert not model.recompute


@cache
def initial(vocab_size):
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = RWKV7(vocab_size, 256, 2)
    with torch.no_grad():
        for x in model.parameters():
            x += 0.03 * torch.randn_like(x)
    return model.bfloat16()


def full_size(vocab_size, dtype):
    torch.manual_seed(1)
    return copy.deepcopy(initial(vocab_size)).to(dtype)


def without_fast_paths():
    return mock.patch.object(light, "applies", lambda *_: False)


@pytest.mark.gpu
@pytest.mark.parametrize("vocab_size", [256, 50304, 65536])
@pytest.mark.parametrize("dtype", [BF16, F32], ids=["bfloat16", "autocast"])
@pytest.mark.parametrize("adapted", [False, True])
def test_at_full_size_it_is_as_close_to_float32_as_the_logits_are(vocab_size, dtype, adapted):
    model, tokens = full_size(vocab_size, dtype), torch.randint(vocab_size, (1, 10_000), device="cuda")
    model.head = Adapted(model.head) if adapted else model.head
    targets, options = some_targets(1, 10_000, device="cuda", size=vocab_size), {"cu_seqlens": [0, 7, 6000, 10_000]}
    exact = copy.deepcopy(model).float()
    want = with_gradients(exact, expected(exact(tokens, **options)[0], targets, l2wrap=1e-4))
    with torch.autocast("cuda", BF16, dtype == F32):
        ours = model(tokens, targets=targets, l2wrap=1e-4, **options)[0]
    ours = with_gradients(model, ours)
    with torch.autocast("cuda", BF16, dtype == F32):
        theirs = expected(model(tokens, **options)[0], targets, l2wrap=1e-4)
    for x, y, truth in zip(ours, with_gradients(model, theirs), want, strict=True):  # `error` would copy to the host
        assert (x - truth).norm() <= 1.5 * (y - truth).norm() + 1e-5 * truth.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, F32], ids=["bfloat16", "autocast"])
def test_training_follows_the_plain_path(dtype):
    def train(loss_of):
        model, losses = full_size(256, dtype), []
        optimizer = torch.optim.AdamW(model.parameter_groups(1e-3, 0.01), fused=True)
        for _ in range(200):
            text = torch.randint(4, (16, 129), device="cuda").cumsum(1) % 256
            with torch.autocast("cuda", BF16, dtype == F32):
                losses.append(loss_of(model, text[:, :-1], text[:, 1:]))
            optimizer.zero_grad()
            losses[-1].backward()
            optimizer.step()
        return torch.stack(losses).detach().view(20, 10).mean(1)

    got = train(lambda model, tokens, targets: model(tokens, targets=targets, return_state=False)[0])
    with without_fast_paths():
        want = train(lambda model, tokens, targets: expected(model(tokens, return_state=False)[0], targets))
    assert want[-1] < want[0] / 2 and (got / want - 1).abs().max() < 0.02


@pytest.mark.gpu
def test_a_whole_step_is_captured(small_pieces):
    model, tokens = full_size(256, BF16), random_tokens(2, 200, device="cuda")
    targets = tokens.roll(-1)

    def step():
        loss, _ = model(tokens, targets=targets, l2wrap=1e-4, return_state=False)
        return [loss.detach(), *gradients(model, loss)]

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            got = step()
        targets[:, ::2] = -100
        graph.replay()
        assert_close(got, step(), 1e-2)
