"""The chain of kernels for one token a sequence, against the model's plain path."""

import copy
from unittest import mock

import pytest
import torch
from host import build
from host.emulator import KernelFault
from host.tensors import kernels_on, on_the_host_and_the_gpu
from models import random_model, random_tokens
from torch import nn
from torch_cases import assert_close, assert_equal, error

from wkv7cupy._cuda import launch
from wkv7cupy.nn import RWKV7, ChannelMix, Ranks, State, _decode
from wkv7cupy.nn._decode import plan, products
from wkv7cupy.nn._kernels import light

HALF, BRAIN = torch.float16, torch.bfloat16
BOUNDS = {HALF: 4e-3, BRAIN: 3e-2}


def aligned_model(dtype, width=128, hidden=1096):
    torch.manual_seed(0)
    model = RWKV7(72, width, 2, ranks=Ranks(32, 40, 8, 72), hidden=hidden)
    for x in model.parameters():
        x.data += torch.randn_like(x) * (x.shape[-1] ** -0.5 if x.dim() == 2 else 0.2)
    return model.to(dtype)


def used_pool(model, slots, dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)
    return State(*(torch.randn(x.shape, generator=generator).to(x) for x in model.new_pool(slots, dtype)))


@pytest.fixture(autouse=True)
def fresh_plans():
    yield
    plan.chain.cache_clear()  # some tests change its limits


def names(launched):
    return [program.name.removeprefix("decode_") for program in launched]


def check(place, model, count, pool=None, capability=90, multiprocessors=16, view=lambda pool: pool, **indices):
    """One step against the float32 model on the CPU. Returns what was launched."""
    pool, tokens = used_pool(model, count) if pool is None else pool, random_tokens(count, 1)
    indices = {name: torch.tensor(x) for name, x in indices.items()}
    want_pool = State(*(x.to(torch.float32, copy=True) for x in pool))
    want = copy.deepcopy(model).float().advance(tokens, view(want_pool), **indices)
    with kernels_on(place, capability, multiprocessors) as (device, launched):
        got_pool = State(*(x.to(device, copy=True) for x in pool))
        got = model.to(device).advance(tokens, view(got_pool), **{name: x.to(device) for name, x in indices.items()})
    counts = (indices.get("slots", torch.zeros(count)) >= 0) & indices.get("mask", torch.ones(count, 1)).bool()[:, 0]
    assert_close(
        [got[counts], *got_pool], [want[counts], *want_pool], BOUNDS[got.dtype] + 5e-3 * (pool.wkv.dtype == BRAIN)
    )
    for before, after, wanted in zip(pool, got_pool, want_pool):
        untouched = (before == wanted).flatten(2).all(2)
        assert_equal([after.cpu()[untouched]], [before[untouched]])
    return launched


@on_the_host_and_the_gpu
@pytest.mark.parametrize(
    ("dtype", "count", "capability"), [(BRAIN, 1, 90), (BRAIN, 9, 90), (HALF, 8, 80), (HALF, 19, 86)]
)
@pytest.mark.parametrize("laid_out", [False, True])
def test_a_step_is_the_models_own(place, dtype, count, capability, laid_out):
    model = aligned_model(dtype)
    launched = check(place, model.lay_out_for_decoding() if laid_out else model, count, capability=capability)
    layer = ["norm", "products", "products", "step", "products", "norm", "products", "products"]
    assert names(launched) == ["norm", *layer, *layer, "norm", "products"]
    assert [program.overlaps for program in launched] == [False] + [True] * (len(launched) - 1)


@on_the_host_and_the_gpu
@pytest.mark.parametrize(("count", "most_low_rank"), [(67, 512), (67, 64)])
def test_many_sequences_take_cublas(place, count, most_low_rank):
    with mock.patch.object(products, "MOST_LOW_RANK_SEQUENCES", most_low_rank):
        launched = check(place, aligned_model(BRAIN, 64, 96), count, multiprocessors=1)
    assert names(launched).count("model_squared_relu") == 2


@on_the_host_and_the_gpu
@pytest.mark.parametrize("count", [3, 34])
def test_odd_widths_ranks_and_strides(place, count):
    model = random_model(dtype=HALF, width=21, layers=2, head_size=7).lay_out_for_decoding()
    att = model.blocks[1].att
    att.w2.data, att.g1.data = att.w2.T.contiguous().T, att.g1.repeat(1, 2)[:, :7]
    check(place, model, count)


@on_the_host_and_the_gpu
@pytest.mark.parametrize(("count", "hidden"), [(1, 1096), (3, 9000)])
def test_a_laid_out_model_skips_the_rows_of_inactive_units(place, count, hidden):
    model = aligned_model(HALF, 64, hidden).lay_out_for_decoding()
    with mock.patch.object(products, "_SMALLEST_SPARSE", 0):
        launched = check(place, model, count, multiprocessors=3)
        assert sum(dict(program.defines).get("SPARSE", 0) > 0 for program in launched) == 2
        ffn = model.blocks[0].ffn
        ffn.key.weight.data[5], ffn.value.weight.data[:, 5] = 0, torch.nan
        with kernels_on(place, multiprocessors=3):
            assert model.advance(random_tokens(count, 1), model.new_pool(count)).isfinite().all()


@on_the_host_and_the_gpu
@pytest.mark.parametrize("dtype", [torch.float32, HALF, BRAIN])
@pytest.mark.parametrize("saves", [False, True])
def test_slots_masks_and_each_kind_of_pool(place, dtype, saves):
    model, mask = aligned_model(BRAIN), [[True], [False], [True], [True]]
    indices = {"slots": [5, 5, -1, 0], "save_to": [[1], [2], [3], [-1]]} if saves else {"slots": [5, 1, -1, 0]}

    def view(pool):
        return State(pool.wkv[:, ::2].mT if dtype == HALF else pool.wkv[:, ::2], *(x[:, ::2] for x in pool[1:]))

    check(place, model, 4, used_pool(model, 12, dtype), view=view, mask=mask, **indices)


@on_the_host_and_the_gpu
def test_a_nan_or_a_slot_past_the_pool_reaches_no_other_sequence(place):
    with kernels_on(place) as (device, _):
        model, tokens = aligned_model(BRAIN).to(device), random_tokens(3, 1)
        want = model.advance(tokens, used_pool(model, 3))
        (pool := used_pool(model, 3)).att_last[0, 0, 5] = torch.nan
        got = model.advance(tokens, pool, slots=torch.tensor([0, 1, 3], device=device))
    assert got[0].isnan().all() and got[2].isnan().all() and torch.equal(got[1], want[1])


CHANGES = {
    "hook": lambda model: model.blocks[1].ln2.register_forward_hook(lambda _, x, y: -y),
    "hook on a block": lambda model: model.blocks[1].register_forward_pre_hook(lambda _, x: (-x[0], *x[1:])),
    "wrapper": lambda model: setattr(model, "head", nn.Sequential(model.head, nn.Tanh())),
    "bias": lambda model: setattr(model.blocks[0].att.key, "bias", nn.Parameter(model.ln_out.weight.data)),
    "parametrised": lambda model: nn.utils.parametrize.register_parametrization(model.head, "weight", nn.ReLU()),
    "forward": lambda model: setattr(model.blocks[0].ffn.value, "forward", lambda x: x[..., :128]),
    "data": lambda model: model.blocks[1].att.output.weight.data.neg_(),
    "new data": lambda model: setattr(model.ln_out.bias, "data", model.ln_out.bias.data + 1),
    "epsilon": lambda model: setattr(model.blocks[1].att.ln_x, "eps", 1e4),
}


@on_the_host_and_the_gpu
@pytest.mark.parametrize("change", CHANGES)
def test_no_change_to_the_model_is_ignored(place, change):
    with kernels_on(place) as (device, _):
        model, tokens = aligned_model(BRAIN).to(device), random_tokens(1, 1)
        before = model.advance(tokens, used_pool(model, 1))
        CHANGES[change](model)
        got = model.advance(tokens, used_pool(model, 1))
        with mock.patch.object(_decode, "gather", lambda *_: None):
            want = model.advance(tokens, used_pool(model, 1))
    assert error(got, want) < BOUNDS[BRAIN] < error(got, before)


def test_what_keeps_the_plain_path():
    model, x = aligned_model(BRAIN), torch.zeros(1, 1, 128, dtype=BRAIN)

    def applies(capability=90):
        with kernels_on("host", capability):
            return _decode.gather(model, x, model.new_pool(1)) is not None

    assert applies() and not applies(capability=75)
    with mock.patch.object(ChannelMix, "forward", lambda *_: None):
        assert not applies()
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert not applies()
    model.blocks[1].att.kernel = "scan"
    assert not applies()


def test_a_misshapen_matrix_is_refused():
    model = aligned_model(BRAIN)
    model.blocks[1].att.a2.data = model.blocks[1].att.a2.data[:-1]
    with kernels_on("host") as (_, launched), pytest.raises(ValueError, match="do not lead from 128 channels to 128"):
        model.advance([[1]], model.new_pool(1))
    assert not launched


def test_laying_out_changes_only_strides():
    model, tokens = random_model(), random_tokens(2, 3)
    parameters, want = list(model.parameters()), copy.deepcopy(model)
    assert model.lay_out_for_decoding().lay_out_for_decoding() is model
    assert all(x is y for x, y in zip(model.parameters(), parameters))
    assert_equal(model.state_dict().values(), want.state_dict().values())
    assert [name for name, x in model.named_parameters() if not x.is_contiguous()] == [
        f"blocks.{layer}.ffn.value.weight" for layer in range(3)
    ]
    for each in model, want:
        each(tokens)[0].sum().backward()
        torch.optim.SGD(each.parameters(), 0.1).step()
    assert_close(model.parameters(), want.parameters(), 1e-5)


def test_the_cpu_skips_the_rows_of_inactive_units_too():
    model, tokens = random_model(), random_tokens(1, 1)
    model.blocks[0].ffn.key.weight.data[5] = model.blocks[1].ffn.key.weight.data[:] = 0
    want = model.advance(tokens, model.new_pool(1))
    model.lay_out_for_decoding().blocks[0].ffn.value.weight.data[:, 5] = torch.nan
    assert_close([model.advance(tokens, model.new_pool(1))], [want], 1e-5)
    with model.blocks[0].ffn.value.register_forward_hook(lambda *_: None):
        assert model.advance(tokens, model.new_pool(1)).isnan().all()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("  await_previous_kernel();\n  i64 at", "  i64 at", "before the wait"),
        (
            "  await_previous_kernel();\n  i64 at",
            "  if (call.sum) *call.sum = 1;\n  await_previous_kernel();\n  i64 at",
            "before",
        ),
    ],
    ids=["reads", "writes"],
)
def test_the_host_build_catches_a_kernel_that_does_not_wait(old, new, message, monkeypatch):
    source, model = build.kernel_source, aligned_model(BRAIN)
    monkeypatch.setattr(build, "kernel_source", lambda *arguments: source(*arguments).replace(old, new))
    monkeypatch.setattr(build, "library", mock.Mock(wraps=build.library.__wrapped__))
    with kernels_on("host"), pytest.raises(KernelFault, match=message):
        model.advance([[1]], model.new_pool(1))


@on_the_host_and_the_gpu
def test_it_compiles_whole(place, monkeypatch):
    torch.compiler.reset()
    if place == "host":  # Dynamo sees through the tensors' pose
        monkeypatch.setattr(light, "applies", lambda *_: True)
    with kernels_on(place) as (device, launched):
        model, tokens = aligned_model(BRAIN).to(device), random_tokens(2, 1, device=device)
        compiled = torch.compile(model.advance, fullgraph=True, backend="inductor" if place == "gpu" else "aot_eager")
        pools = used_pool(model, 3), used_pool(model, 3)
        got, want = (run(tokens, pool, slots=[2, 0]) for run, pool in zip((compiled, model.advance), pools))
        assert_equal([got, *pools[0]], [want, *pools[1]])
    assert names(launched).count("step") == 4


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 3, 16, 80])
def test_replays_give_the_bits_of_steps_that_do_not_overlap(count):
    model = aligned_model(BRAIN, 2048, 8192).cuda().lay_out_for_decoding()
    start = random_tokens(count, 1, device="cuda")

    def replayed():
        tokens, pool = start.clone(), model.new_pool(count, HALF)
        model.advance(tokens, pool)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            logits = model.advance(tokens, pool)
            tokens.copy_(logits.view(torch.int16).sum(1, keepdim=True) % 72)
        for _ in range(10_000 if count < 16 else 1000):
            graph.replay()
        assert logits.isfinite().all()
        return [logits, *pool]

    got = replayed()
    with mock.patch.object(launch, "can_overlap", lambda _: False):
        assert_equal(got, replayed())
