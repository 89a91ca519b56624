"""`forward` and `advance`, against the `rwkv` package and against each other."""

import copy
import io
from itertools import accumulate
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from models import VOCABULARY, gradients, oracle, random_model, random_tokens
from torch._dynamo.testing import CompileCounter
from torch_cases import assert_close, assert_equal, on_each_device

from wkv7cupy import compat
from wkv7cupy.nn import RWKV7, Block, State, TimeMix

BOUND, EXACT = 2e-5, 1e-10
LENGTHS = [9, 1, 0, 20]
OFFSETS = [0, *accumulate(LENGTHS)]


@pytest.fixture(params=[8, 64], ids="heads of {}".format)
def pair(request, tmp_path, device):
    model = random_model(width=3 * request.param, head_size=request.param)
    torch.save(model.state_dict(), tmp_path / "model.pth")
    return model.to(device), oracle(tmp_path / "model.pth")


def of_sequence(state, number):
    return [part[:, number] for part in state]


@on_each_device
def test_whole_in_pieces_and_token_by_token(pair, device):
    (model, published), tokens = pair, random_tokens(2, 21, device=device)
    want, want_state = published(tokens[1].tolist())
    for pieces in [21], [8, 0, 13], [1] * 21:
        state, pool, carried, advanced = None, model.new_pool(2), [], []
        for piece in tokens.split(pieces, 1):
            logits, state = model(piece, state)
            carried.append(logits[1])
            advanced.append(model.advance(piece, pool, every_token=True)[1])
        assert_close([torch.cat(carried), *of_sequence(state, 1)], [want, *want_state], BOUND)
        assert_close([torch.cat(advanced), *of_sequence(pool, 1)], [want, *want_state], BOUND)


@on_each_device
def test_packed(pair, device):
    (model, published), tokens, slots = pair, random_tokens(1, OFFSETS[-1] + 2, device=device), [4, 0, 1, 2]
    logits, state = model(tokens, cu_seqlens=OFFSETS)
    last = model.advance(tokens, pool := model.new_pool(5), slots=slots, cu_seqlens=np.array(OFFSETS))
    for number in 0, 1, 3:
        own = slice(*OFFSETS[number : number + 2])
        want, want_state = published(tokens[0, own].tolist())
        assert_close([logits[0, own], *of_sequence(state, number)], [want, *want_state], BOUND)
        assert_close([last[number], *of_sequence(pool, slots[number])], [want[-1], *want_state], BOUND)
    assert not any(x.any() for x in (last[2], *of_sequence(state, 2), *of_sequence(pool, [1, 3])))


@on_each_device
def test_padded_on_the_left_on_the_right_and_within(pair, device):
    (model, published), tokens = pair, random_tokens(3, 7, device=device)
    mask = torch.tensor([[0, 0, 0, 1, 1, 1, 1], [1, 1, 0, 0, 0, 0, 0], [1, 0, 1, 1, 0, 1, 0]], device=device)
    logits, state = model(tokens, mask=mask)
    last = model.advance(tokens, model.new_pool(3), mask=mask)
    for row, live in enumerate(mask.bool()):
        want, want_state = published(tokens[row, live].tolist())
        assert_close([logits[row, live], last[row], *of_sequence(state, row)], [want, want[-1], *want_state], BOUND)


@on_each_device
def test_a_packed_document_has_the_gradients_that_it_has_alone(device):
    model, tokens = random_model(device), random_tokens(1, OFFSETS[-1], device=device)
    packed = model(tokens, cu_seqlens=torch.tensor(OFFSETS), return_state=False)[0][:, OFFSETS[3] :]
    alone = model(tokens[:, OFFSETS[3] :])[0]
    assert_close(*([x, *gradients(model, x.square().sum())] for x in (packed, alone)), 1e-4)


def test_gradients_pass_through_a_carried_state():
    model, tokens = random_model(dtype=torch.float64), random_tokens(2, 9)
    carried = model(tokens[:, 4:], model(tokens[:, :4])[1])[0]
    assert_close(*(gradients(model, x.square().sum()) for x in (carried, model(tokens)[0][:, 4:])), EXACT)


def test_one_learned_state_serves_every_packed_sequence():
    model, tokens = random_model(dtype=torch.float64), random_tokens(1, OFFSETS[-1])
    start = State(*(torch.randn_like(x).requires_grad_() for x in model.new_pool(1, torch.float64)))
    packed = model(tokens, start, cu_seqlens=OFFSETS)[0]
    alone = torch.cat([model(document, start)[0] for document in tokens.split(LENGTHS, 1)], 1)
    assert_close(*([x, *torch.autograd.grad(x.square().sum(), start)] for x in (packed, alone)), EXACT)


def test_per_sample_gradients_match_a_loop():
    model, tokens = random_model(dtype=torch.float64, layers=2), random_tokens(3, 1, 5)

    def loss(parameters, row):
        return torch.func.functional_call(model, parameters, row)[0].square().sum()

    each = torch.func.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), tokens)
    want = zip(*(gradients(model, loss({}, row)) for row in tokens))
    assert_close(each.values(), map(torch.stack, want), EXACT)


def test_recomputing_keeps_less_and_gives_the_same_gradients():
    model, tokens, results, kept = random_model(), random_tokens(1, OFFSETS[-1]), [], []
    for model.recompute in False, True:
        kept.append(sizes := [])
        with torch.autograd.graph.saved_tensors_hooks(lambda x, s=sizes: s.append(x.nbytes) or x, lambda x: x):
            logits, state = model(tokens, cu_seqlens=OFFSETS)
        results.append(gradients(model, logits.square().sum() + state.wkv.sum()))
    assert_close(*results, 1e-6)
    assert sum(kept[1]) < sum(kept[0]) / 4


@on_each_device
def test_autocast_with_a_state_or_pool_made_on_either_side_of_it(device):
    model, tokens = random_model(device, width=128, head_size=64), random_tokens(2, 20, device=device)
    want, outside = model(tokens)[0], model(tokens[:, :5])[1]
    with torch.autocast(device, torch.bfloat16):
        logits, inside = model(tokens[:, :5])
        pools = [model.new_pool(2), model.new_pool(2, torch.float16)]
    assert [x.dtype for x in (logits, *inside)] == [torch.bfloat16, torch.float32, torch.bfloat16, torch.bfloat16]
    assert {x.dtype for x in gradients(model, logits.float().sum())} == {torch.float32}
    for enabled, pool in zip((False, True), pools):
        with torch.autocast(device, torch.bfloat16, enabled):
            got = [model(tokens[:, 5:], state)[0] for state in (inside, outside)]
            got.append(model.advance(tokens, pool, every_token=True)[:, 5:])
            got.append(model.advance(tokens[:, 5:], State(*(x.detach().clone() for x in outside)), every_token=True))
        assert_close(got, [want[:, 5:]] * 4, 4e-2)


@on_each_device
@pytest.mark.parametrize("recompute", [False, True])
def test_training_compiles_whole(device, recompute):
    torch.compiler.reset()
    model = random_model(device, layers=2)
    model.recompute, start = recompute, model(random_tokens(1, 3, device=device))[1]
    start = State(*(x.detach() for x in start))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    tokens = random_tokens(1, OFFSETS[-1], device=device)
    results = [run(tokens, start, mask=tokens > 5, cu_seqlens=OFFSETS) for run in (compiled, model)]
    assert_close(*([x, *state, *gradients(model, x.square().sum())] for x, state in results), BOUND)


@on_each_device
def test_a_compiled_advance_writes_every_layer(device):
    torch.compiler.reset()
    model = random_model(device, layers=2)
    compiled, pools = torch.compile(model.advance, fullgraph=True), [model.new_pool(3) for _ in range(2)]
    for seed, slots in enumerate([[2, 0], [0, 1]]):
        tokens, slots = random_tokens(2, 1, device=device, seed=seed), torch.tensor(slots, device=device)
        got, want = (run(tokens, pool, slots=slots) for run, pool in zip((compiled, model.advance), pools))
        assert_close([got, *pools[0]], [want, *pools[1]], BOUND)


@on_each_device
def test_save_to_caches_a_prefix_and_drops_rejected_drafts(device):
    model, tokens = random_model(device), random_tokens(1, 6, device=device)
    pool = model.new_pool(3)
    model.advance(tokens, pool, slots=[0], save_to=[[-1, 1, -1, -1, 2, -1]])
    assert not any(x.any() for x in of_sequence(pool, 0))
    got = model.advance([[7], [8]], pool, slots=[1, 2])
    want = [model([[*tokens[0, :kept].tolist(), token]])[0][0, -1] for kept, token in ((2, 7), (5, 8))]
    assert_close(got, want, BOUND)


def test_tokens_in_any_integer_form():
    model, tokens = random_model(), random_tokens(2, 5)
    forms = tokens.tolist(), tokens.numpy().astype(np.uint16), tokens.to(torch.uint8), tokens.T.contiguous().T
    assert_equal([model(form)[0] for form in forms], [model(tokens)[0]] * 4)


def test_a_state_survives_a_default_load():
    torch.save(state := random_model().new_pool(2, torch.float16), file := io.BytesIO())
    assert b"wkv7cupy.nn\nState" in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert type(loaded) is State
    assert_equal(loaded, state)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda pool: {"tokens": [[1, VOCABULARY], [1, 1]]}, "tokens holds 50, but this model's tokens are 0 to 49"),
        (lambda pool: {"tokens": [1, 2]}, r"tokens has shape \(2,\), but must be \[B, T\]"),
        (lambda pool: {"tokens": torch.ones(2, 2)}, "tokens has dtype torch.float32"),
        (lambda pool: {"slots": [1, 1]}, "slots holds 1 more than once"),
        (lambda pool: {"save_to": [[0, 0], [-1, 5]]}, "save_to holds 5"),
        (lambda pool: {"cu_seqlens": [0, 2]}, "B must be 1"),
        (lambda pool: {"pool": pool.wkv}, "pool is a torch.Tensor, but must be a wkv7cupy.nn.State"),
        (lambda pool: {"pool": pool._replace(wkv=pool.wkv[:2])}, r"pool.wkv has shape \(2, 2, 3, 8, 8\)"),
        (lambda pool: {"pool": pool._replace(ffn_last=pool.ffn_last[:, :1])}, "pool.ffn_last has shape"),
        (lambda pool: {"pool": pool._replace(wkv=pool.wkv.double())}, "pool.wkv has dtype torch.float64"),
        (lambda pool: {"pool": pool._replace(ffn_last=pool.att_last)}, "are one memory"),
        (lambda pool: {"pool": pool._replace(wkv=pool.wkv[:1].expand_as(pool.wkv))}, "one memory for all layers"),
        (lambda pool: {"pool": pool._replace(wkv=pool.wkv.to("meta"))}, "pool.wkv is on meta"),
        (lambda pool: {"pool": pool._replace(wkv=torch.zeros(3, 2, 3, 8, 9)[..., :8])}, "pool.wkv.*contiguous"),
    ],
)
def test_a_refused_advance_writes_nothing(change, message):
    pool = (model := random_model()).new_pool(2)
    with pytest.raises((TypeError, ValueError), match=message):
        model.advance(**{"tokens": [[1, 2], [3, 4]], "pool": pool} | change(pool))
    assert not any(x.any() for x in pool)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model([[1]] * 3, model.new_pool(2)), "state holds 2 sequences, but must hold 3, or one for all"),
        (lambda model: model.new_pool(2, torch.int8), "dtype is torch.int8"),
        (lambda model: model.blocks[1](torch.ones(1, 1, 24)), "v_first is None, but layer 1 needs"),
        (lambda _: RWKV7(10, 100, 2), "width is 100, but must be a multiple of head_size, 64"),
        (lambda _: RWKV7(10, 64, 0), "layers is 0"),
        (lambda _: Block(64, 2, 2), "layer is 2"),
    ],
)
def test_other_refusals(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(random_model())


def test_a_new_model_has_the_papers_initial_values():
    model = RWKV7(512, 128, 3)
    att, ffn = model.blocks[1].att, model.blocks[1].ffn
    for linear, gain in (att.receptance, 1), (att.key, 0.1), (att.value, 1), (ffn.key, 1), (model.head, 1):
        assert_close([linear.weight.T @ linear.weight], [gain**2 * torch.eye(128)], 1e-5)
    assert not any(x.any() for x in (att.output.weight, ffn.value.weight, att.w1, att.a1, att.v1, att.g1))
    assert 0 < model.emb.weight.abs().max() <= 1e-4
    assert att.ln_x.weight[0].item() == pytest.approx((2 / 3) ** 0.7)
    assert att.w0[0, 0, [0, -1]].tolist() == pytest.approx([-8, 3])
    assert [x.shape[1] for x in (att.w1, att.a1, att.v1, att.g1)] == [32, 32, 32, 64]


def test_rwkv_lms_layers_are_the_models_own():
    args = SimpleNamespace(n_embd=128, dim_att=128, n_layer=2, head_size=64)
    torch.manual_seed(0)
    x, v_first = torch.randn(2, 5, 128), torch.empty(2, 5, 128)
    for layer in range(2):
        block, att, ffn = Block(128, layer, 2), compat.RWKV_Tmix_x070(args, layer), compat.RWKV_CMix_x070(args, layer)
        for parameter in block.parameters():
            torch.nn.init.normal_(parameter, std=0.2)
        assert att.state_dict().keys() == TimeMix(128, 1, 2).state_dict().keys()
        att.load_state_dict(copy.deepcopy(block.att.state_dict()), strict=layer > 0)
        ffn.load_state_dict(block.ffn.state_dict())
        assert_equal([*att(x, v_first), ffn(x)], [*block.att(x, v_first)[:2], block.ffn(x)[0]])
        _, v_first = att(x, v_first)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_from_the_meta_device_gets_its_initial_values(dtype):
    torch.set_default_dtype(dtype)
    try:
        want = RWKV7(512, 128, 3)
        with torch.device("meta"):
            model = RWKV7(512, 128, 3)
    finally:
        torch.set_default_dtype(torch.float32)
    for x in model.to_empty(device="cpu").parameters():
        x.data.fill_(torch.nan)
    model.reset_parameters()
    for (name, x), y in zip(model.named_parameters(), want.parameters(), strict=True):
        assert x.dtype == y.dtype == dtype
        is_random = x.dim() == 2 and not name.endswith("r_k")
        assert_close(*([z.float().norm() if is_random else z] for z in (x, y)), 1e-2 * is_random)


def test_a_grown_vocabulary_takes_its_new_tokens():
    model = random_model()
    model.emb, model.head = torch.nn.Embedding(60, 24), torch.nn.Linear(24, 60, bias=False)
    assert model([[59]])[0].shape == (1, 1, 60) and model.vocab_size == 60
    assert len(model.generate([[59]], 2)[0]) == 2
    with pytest.raises(ValueError, match="0 to 59"):
        model([[60]])


def test_blocks_share_their_compiled_code():
    torch.compiler.reset()
    model, tokens = random_model(layers=10), random_tokens(1, 3)
    want, counter = model(tokens)[0], CompileCounter()
    for block in model.blocks:
        block.compile(fullgraph=True, backend=counter)
    assert_equal([model(tokens)[0]], [want])
    assert counter.frame_count == 2


def test_only_matrices_decay_and_w0_learns_twice_as_fast():
    model = random_model(layers=2)
    model.head.weight.requires_grad_(False)
    names, groups = {x: name for name, x in model.named_parameters()}, model.parameter_groups(1e-3, 0.1)
    found = {names[x]: (each["lr"], each["weight_decay"]) for each in groups for x in each["params"]}
    assert found.keys() == {*names.values()} - {"head.weight"}
    decaying = {name.split(".", 2)[-1] for name, (_, decay) in found.items() if decay == 0.1}
    linear = "att.receptance", "att.key", "att.value", "att.output", "ffn.key", "ffn.value"
    assert decaying == {"weight", *(f"{name}.weight" for name in linear)} and found["ln_out.weight"] == (1e-3, 0)
    assert [name for name, (rate, _) in found.items() if rate != 1e-3] == ["blocks.0.att.w0", "blocks.1.att.w0"]
    assert found["blocks.1.att.w0"] == (2e-3, 0)
