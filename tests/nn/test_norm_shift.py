"""The kernel for the residual sum, norm and token shift: against its plain form, and as the model uses it."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from host.tensors import kernels_on, on_the_host_and_the_gpu
from models import gradients, random_model, random_tokens
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch_cases import assert_close, assert_equal, differentiate, error, random

from wkv7cupy import token_shift, token_shift_advance
from wkv7cupy._cuda import launch
from wkv7cupy.nn import Block, ChannelMix, State, _projections
from wkv7cupy.nn._kernels import light, norm_shift

BF16, F32, EPS = torch.bfloat16, torch.float32, 1e-3
OFFSETS = [0, 1, 1, 8, 10, 21]
LAYOUTS = {
    "dense": ((3, 7), None, None),
    "no tokens": ((2, 0), None, None),
    "masked": ((3, 11), [[0] * 5 + [1] * 6, [0] * 11, [1, 0, 0, 0, 0, 0, 1, 1, 0, 1, 0]], None),
    "packed": ((1, 23), None, OFFSETS),
    "packed and masked": ((1, 23), [[t % 5 not in (0, 3) for t in range(23)]], OFFSETS),
}
BUILDS = {  # the width, the mixes, and the dtypes of the blends, the residual and the weights
    "bfloat16": (264, 6, BF16, BF16, BF16),
    "autocast": (256, 1, torch.float16, F32, F32),
    "float32": (24, 6, F32, F32, F32),  # which the model leaves to PyTorch, but which hides no error in rounding
}


def draw(layout, build, device):
    (shape, mask, offsets), (width, mixes, dtype, residual_dtype, weight_dtype) = LAYOUTS[layout], build
    x, added = random((2, *shape, width), device)
    last = random((len(offsets) - 1 if offsets else shape[0], width), device, dtype, seed=1)
    vectors = [each.clone() for each in random((2 + mixes, width), device, weight_dtype, seed=2) / 2 + 0.5]
    mask = mask and torch.tensor(mask, device=device).bool()
    sequences = {"mask": mask, "cu_seqlens": offsets and torch.tensor(offsets, device=device)}
    return [(x + 3).to(residual_dtype), added.to(dtype), last, *vectors], sequences


def fused(x, added, last, *vectors, mask, cu_seqlens):
    total, mixed, final, _ = norm_shift.norm_shift(x, added, [*vectors], last, mask, cu_seqlens, EPS, last.dtype, True)
    return total, *mixed, final


def plain(x, added, last, weight, bias, *mixes, **sequences):
    y = F.layer_norm(total := x + added, weight.shape, weight, bias, EPS)
    mixed, final = token_shift(y, torch.stack(mixes), last, **sequences)
    return total, *mixed, final


def compare(place, layout, build, capability=90):
    with kernels_on(place, capability, multiprocessors=1) as (device, launched):
        inputs, sequences = draw(layout, build, device)
        got, again = (differentiate(lambda *x: fused(*x, **sequences), inputs) for _ in range(2))
    sequences = {name: x if x is None else x.cpu() for name, x in sequences.items()}
    want = differentiate(lambda *x: plain(*x, **sequences), [x.cpu().double() for x in inputs])
    assert_close(got, want, {F32: 2e-6, torch.float16: 6e-4, BF16: 8e-3}[build[2]])
    assert_equal(again, got)
    return launched


@on_the_host_and_the_gpu
@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_is_its_plain_form_and_its_bits_repeat(place, layout, build):
    compare(place, layout, BUILDS[build])


@on_the_host_and_the_gpu
def test_the_widest_rows_keep_their_shares_in_shared_memory(place):
    launched = compare(place, "dense", (4096, 6, BF16, F32, BF16))
    assert any(dict(program.defines).get("CROWDED") for program in launched)


@pytest.mark.gpu
def test_the_released_widths():
    builds = [
        (width, mixes, BF16, wide, wide) for width in (768, 2048, 2560) for mixes in (1, 6) for wide in (BF16, F32)
    ]
    made = [norm_shift._Build(*x[:2], launch.properties(0).capability, *x[2:]) for x in builds]
    launch.load([each for x in made for each in (x.forward, x.save, x.backward)], 0)  # in parallel
    for build in builds:
        compare("gpu", "packed and masked", build)


@on_the_host_and_the_gpu
def test_a_sequence_gives_the_same_bits_however_it_is_cut(place):
    with kernels_on(place) as (device, _):
        (x, added, last, *vectors), sequences = draw("dense", BUILDS["bfloat16"], device)
        *whole, final = fused(x, added, last, *vectors, **sequences)
        for own in slice(0, 1), slice(1, 3), slice(3, 7):
            *piece, last = fused(x[:, own], added[:, own], last, *vectors, **sequences)
            assert_equal(piece, [each[:, own] for each in whole])
    assert_equal([last], [final])


@on_the_host_and_the_gpu
@pytest.mark.parametrize("saves", [False, True])
@pytest.mark.parametrize("layout", ["dense", "masked", "packed and masked"])
def test_on_a_pool_it_is_the_token_shifts_advance(place, layout, saves):
    with kernels_on(place) as (device, _):
        (x, added, last, weight, bias, *mixes), sequences = draw(layout, BUILDS["float32"], device)
        whole = random((9, 25), device, seed=3)  # so that slots lie at any alignment
        slots, save_to = torch.tensor([4, -1, 0, 2, 1][: len(last)], device=device, dtype=torch.int32), None
        if saves:
            save_to = torch.full(x.shape[:2], -1, device=device)
            save_to.view(-1)[[0, 6, 8, 20, -1]] = torch.tensor([5, 4, 6, 7, 8], device=device)
        want = whole.clone()
        arguments = x, added, [weight, bias, *mixes], whole[:, 1:], *sequences.values(), slots, save_to, EPS
        _, got = norm_shift.norm_shift_advance(*arguments)
        y = F.layer_norm(x + added, weight.shape, weight, bias, EPS)
        mixed = token_shift_advance(y, torch.stack(mixes), want[:, 1:], slots=slots, save_to=save_to, **sequences)
    assert_close([*got, *whole], [*mixed, *want], 2e-6)


@on_the_host_and_the_gpu
@pytest.mark.parametrize("seed", range(4))
def test_nonsense_indices_stay_within_the_arrays(place, seed):
    with kernels_on(place) as (device, _):
        (x, added, last, *vectors), sequences = draw("packed and masked", BUILDS["float32"], device)
        offsets, slots, save_to = (random((n,), device, seed=seed).mul(15).long() + 5 for n in (6, 5, 23))
        whole = random((3, 8, 24), device)
        before = whole.clone()
        norm_shift.norm_shift_advance(x, added, vectors, whole[1], sequences["mask"], offsets, slots, save_to, EPS)
        got = differentiate(lambda *x: fused(*x, mask=None, cu_seqlens=offsets), [x, added, last, *vectors])
    assert torch.equal(whole[::2], before[::2]) and all(each.isfinite().all() for each in got)


def small_model(device, dtype=BF16):
    return random_model(device, dtype, width=32, layers=2, head_size=16)


def count(launched, name="model_norm_shift"):
    return sum(program.name == name for program in launched)


@contextlib.contextmanager
def autocast(device, enabled):
    """On the host, where tensors only pose as a GPU's, the CPU's autocast poses as the GPU's."""
    posing = {"is_autocast_enabled": lambda *_: enabled, "get_autocast_dtype": lambda _: BF16}
    with (
        torch.autocast(device, BF16, enabled),
        mock.patch.multiple(torch, **posing) if device == "cpu" else mock.MagicMock(),
    ):
        yield


@on_the_host_and_the_gpu
@pytest.mark.parametrize("dtype", [BF16, F32], ids=["bfloat16", "autocast"])
@pytest.mark.parametrize("recompute", [False, True])
def test_a_model_is_as_close_to_float64_with_it_as_without(place, dtype, recompute):
    def run(model, device):
        tokens = random_tokens(1, 23, device=device)
        start = State(*(random(x.shape, device, BF16).to(x.dtype).requires_grad_() for x in model.new_pool(1)))
        logits, state = model(tokens, start, mask=tokens > 5, cu_seqlens=OFFSETS)
        loss = logits[:, :21][tokens[:, :21] > 5].double().square().sum() + state.att_last.double().sum()
        found = [loss, *state, *torch.autograd.grad(loss, [*start, *model.parameters()])]
        return [x.detach().cpu() for x in found]

    want = run(small_model("cpu", dtype).double(), "cpu")
    with kernels_on(place) as (device, launched), autocast(device, dtype == F32):
        (model := small_model(device, dtype)).recompute = recompute
        got = run(model, device)
        assert count(launched) == 4 * (1 + recompute) and count(launched, "model_norm_shift_backward") == 4
        assert not any(program.name.startswith("shift") for program in launched)
        with mock.patch.object(norm_shift, "WIDEST", 0):
            unfused = run(model, device)
    assert [x.dtype for x in got] == [x.dtype for x in unfused]
    ours, theirs = (torch.tensor([*map(error, each, want)]) for each in (got, unfused))
    assert ours.mean() < 1.25 * theirs.mean() and ours.max() < 2 * theirs.max()


@on_the_host_and_the_gpu
@pytest.mark.parametrize(("dtype", "casts"), [(F32, False), (BF16, False), (F32, True)])
@pytest.mark.parametrize("of_state", [False, True])
def test_projections_in_one_node_have_autograds_gradients(place, dtype, casts, of_state):
    def run():
        logits, state = model(tokens)
        loss = (state.wkv if of_state else logits).float().square().sum()
        return torch.autograd.grad(loss, [x for x in model.parameters() if x.requires_grad], materialize_grads=True)

    with kernels_on(place) as (device, _), autocast(device, casts):
        model, tokens, seen = small_model(device, dtype), random_tokens(2, 16, device=device), []
        for frozen in model.blocks[0].att.key, model.blocks[1].att.w1, model.blocks[1].att.g2:
            frozen.requires_grad_(False)
        with mock.patch.object(_projections._Projections, "apply", wraps=_projections._Projections.apply) as node:
            got = run()
            with model.blocks[1].att.value.register_forward_hook(lambda *_: seen.append(1)):
                model(tokens)
            model(tokens[:, :4])
        assert node.call_count == (3 if casts else 5) and seen
        with mock.patch.object(_projections, "together", lambda *_: None):
            assert_close(got, run(), 1e-5 if dtype == F32 and not casts else 2e-2)


@on_the_host_and_the_gpu
def test_an_unobserved_step_skips_the_dispatcher(place):
    with (
        kernels_on(place) as (device, _),
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as seen,
    ):
        model, tokens = small_model(device), random_tokens(2, 5, device=device)
        model(tokens, targets=tokens)[0].backward()
    names = {event.name for event in seen.events()}
    assert "wkv7cupy_nn_norm_shift_forwardBackward" in names and not any("wkv7cupy::" in name for name in names)


@on_the_host_and_the_gpu
def test_advance_uses_it_and_gives_what_forward_does(place):
    with kernels_on(place) as (device, launched):
        model, tokens = small_model(device), random_tokens(1, 21, device=device)
        for block in model.blocks:
            block.att.kernel = "scan"
        pool, slots = model.new_pool(6), [5, 4, 3, 2, 0]
        got = model.advance(tokens, pool, slots=slots, cu_seqlens=OFFSETS, every_token=True)
        assert count(launched) == 4
        want, state = model(tokens, cu_seqlens=OFFSETS)
    assert_equal([got, *(x[:, slots] for x in pool)], [want, *state])


class Doubled(nn.LayerNorm):
    def forward(self, x):
        return 2 * super().forward(x)


def wrap_forward(module, seen):
    inner = module.forward
    module.forward = lambda x, *rest, **options: seen.append(x) or inner(x, *rest, **options)


WATCHERS = {
    "hook": lambda module, seen: module.register_forward_hook(lambda _, given, __: seen.append(given[0])),
    "pre-hook": lambda module, seen: module.register_forward_pre_hook(lambda _, given: seen.append(given[0])),
    "backward hook": lambda module, seen: module.register_full_backward_hook(lambda _, d, __: seen.append(d[0])),
    "forward": wrap_forward,
}


@pytest.mark.parametrize("watcher", WATCHERS)
def test_whatever_watches_a_module_sees_what_it_sees_on_the_cpu(watcher):
    def seen_in(model):
        seen = []
        for name in "0.ln1", "0.ffn", "1", "1.ln0", "1.att", "1.ln2":
            WATCHERS[watcher](model.blocks.get_submodule(name), seen)
        gradients(model, model(random_tokens(2, 5), return_state=False)[0].float().square().sum())
        return seen

    want = seen_in(small_model("cpu"))
    with kernels_on("host") as (_, launched):
        assert_close(seen_in(small_model("cpu")), want, 8e-2)
    assert len(want) == 6 and not count(launched)


def test_a_replaced_norm_is_called_and_the_others_stay_fused():
    model, tokens = small_model("cpu"), random_tokens(2, 5)
    model.blocks[0].ln2, model.blocks[1].ln1 = Doubled(32, dtype=BF16), nn.LayerNorm(32, bias=False, dtype=BF16)
    model.blocks[1].ln2.eps = 5.0
    want = copy.deepcopy(model).double()(tokens)[0]
    with kernels_on("host") as (_, launched):
        assert_close([model(tokens)[0]], [want], 3e-2)
        assert count(launched) == 2
        with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
            model(tokens)
        assert count(launched) == 2


@pytest.mark.parametrize("kind", [nn.LayerNorm, ChannelMix, Block])
def test_a_forward_that_is_patched_in_its_class_is_called(monkeypatch, kind):
    seen, inner = [], kind.forward
    monkeypatch.setattr(kind, "forward", lambda self, x, *rest, **more: seen.append(x) or inner(self, x, *rest, **more))
    with kernels_on("host"):
        small_model("cpu")(random_tokens(2, 5))
    assert [x.shape for x in seen] == [(2, 5, 32)] * (6 if kind is nn.LayerNorm else 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": torch.ones(2, 4, dtype=torch.bool)}, "mask has shape"),
        ({"cu_seqlens": torch.tensor([0, 5])}, "B must be 1"),
        ({"state": (None, torch.ones(1, 32), None)}, "last has shape"),
        ({"slots": torch.tensor([0, 1])}, "slots"),
    ],
)
def test_a_block_still_refuses_what_does_not_fit(options, message):
    with kernels_on("host"), pytest.raises((TypeError, ValueError), match=message):
        small_model("cpu").blocks[0](random((2, 5, 32), dtype=BF16), **options)


@contextlib.contextmanager
def compiling_on(place):
    """Dynamo is not taken in by the host's tensors, so there it is told that the kernels apply."""
    torch.compiler.reset()
    applies = light.applies if place == "gpu" else lambda *_: True
    with kernels_on(place) as both, mock.patch.object(light, "applies", applies):
        yield both


@on_the_host_and_the_gpu
@pytest.mark.parametrize("recompute", [False, True])
def test_a_compiled_model_uses_it(place, recompute):
    with compiling_on(place) as (device, launched):
        model, tokens, results = small_model(device), random_tokens(1, 23, device=device), []
        model.recompute, offsets = recompute, torch.tensor(OFFSETS, device=device)
        for run in model, torch.compile(model, fullgraph=True, backend="aot_eager"):
            loss, state = run(tokens, targets=tokens.roll(-1), mask=tokens > 5, cu_seqlens=offsets)
            results.append([loss, *state, *gradients(model, loss)])
    assert count(launched, "model_norm_shift_backward") == 8
    assert_close(*results, 2e-2)


@on_the_host_and_the_gpu
def test_compiled_blocks_use_it_and_share_their_code(place):
    with compiling_on(place) as (device, launched):
        model, counter = random_model(device, BF16, width=32, layers=4, head_size=16), CompileCounter()
        want = model(tokens := random_tokens(2, 5, device=device))[0]
        for block in model.blocks:
            block.compile(fullgraph=True, backend=counter)
        assert_equal([model(tokens)[0]], [want])
    assert counter.frame_count == 2 and count(launched) == 16


@on_the_host_and_the_gpu
def test_a_compiled_advance_uses_it(place):
    with compiling_on(place) as (device, launched):
        model, tokens = small_model(device), random_tokens(2, 5, device=device)
        compiled = torch.compile(model.advance, fullgraph=True, backend="inductor" if place == "gpu" else "aot_eager")
        pools, slots = [model.new_pool(3) for _ in range(2)], torch.tensor([2, 0], device=device)
        results = [[run(tokens, pool, slots=slots), *pool] for run, pool in zip((model.advance, compiled), pools)]
    assert count(launched) == 8
    assert_close(*results, 3e-2)
