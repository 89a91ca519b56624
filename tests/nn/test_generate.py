"""`generate` and `stream`."""

import pytest
import torch
from models import VOCABULARY, random_model, random_tokens
from torch_cases import assert_close, on_each_device

from wkv7cupy.nn import _generate

PROMPTS = [random_tokens(length, seed=length).tolist() for length in (3, 1, 12, 4, 2)]


def greedy(model, prompt, count):
    text = list(prompt)
    for _ in range(count):
        text.append(int(model([text])[0][0, -1].argmax()))
    return text[len(prompt) :]


@on_each_device
@pytest.mark.parametrize("piece", [4, 5, 100])
def test_each_reply_is_what_its_prompt_gets_alone(device, piece, monkeypatch):
    model, lengths = random_model(device), []
    want = [greedy(model, prompt, 5) for prompt in PROMPTS]
    monkeypatch.setattr(_generate, "PIECE", piece)
    model.emb.register_forward_pre_hook(lambda _, given: lengths.append(given[0].shape[1]))
    assert model.generate(PROMPTS, 5, temperature=0) == want
    assert max(lengths) == min(piece, 22)


@on_each_device
def test_a_stop_token_ends_its_own_reply_and_is_left_out(device):
    model = random_model(device)
    whole = model.generate(PROMPTS, 8, seed=1)
    stops = {whole[0][0], whole[2][4]}
    want = [reply[: min([*(reply.index(stop) for stop in stops & {*reply}), 8])] for reply in whole]
    assert model.generate(PROMPTS, 8, seed=1, stop=stops) == want
    assert {0, 8} < set(map(len, want))


def test_a_stream_yields_before_it_has_finished():
    model, passes = random_model(), []
    model.head.register_forward_hook(lambda *_: passes.append(1))
    tokens = model.stream(PROMPTS[:2], 10**9, temperature=0)
    got = [next(tokens) for _ in range(4)]
    assert len(passes) == 3 and torch.is_grad_enabled()
    first, second = model.generate(PROMPTS[:2], 2, temperature=0)
    assert got == [(0, first[0]), (1, second[0]), (0, first[1]), (1, second[1])]


@on_each_device
def test_a_seed_repeats_and_leaves_the_global_generator_alone(device):
    model = random_model(device)
    before = torch.get_rng_state()
    assert (
        model.generate(PROMPTS, 5, seed=3) == model.generate(PROMPTS, 5, seed=3) != model.generate(PROMPTS, 5, seed=4)
    )
    assert torch.equal(before, torch.get_rng_state())


@on_each_device
def test_from_a_shared_state_and_on_a_small_pool(device):
    model = random_model(device)
    want = model.generate([PROMPTS[2] + prompt for prompt in PROMPTS], 3, temperature=0)
    assert model.generate(PROMPTS, 3, temperature=0, state=model([PROMPTS[2]])[1], pool_dtype=torch.float16) == want


@pytest.mark.gpu
def test_the_graph_gives_the_logits_of_eager_steps_under_autocast():
    model = random_model("cuda", width=256, head_size=64)
    with torch.autocast("cuda", torch.bfloat16):
        pools = [model.new_pool(3) for _ in range(2)]
    replayed = _generate.Replayed(lambda tokens: model.advance(tokens, pools[0]))
    for tokens in random_tokens(20, 3, 1, device="cuda"):
        with torch.autocast("cuda", torch.bfloat16):
            assert_close([replayed(tokens), *pools[0]], [model.advance(tokens, pools[1]), *pools[1]], 1e-2)


@on_each_device
@pytest.mark.parametrize(
    ("temperature", "top_p", "weights"),
    [
        (1, 1, [2, 4, 1, 3]),
        (0.5, 1, [4, 16, 1, 9]),
        (1, 0.65, [0, 4, 0, 3]),
        (1, 0.75, [2, 4, 0, 3]),
        (1, 0, [0, 1, 0, 0]),
        (1e-37, 1, [0, 1, 0, 0]),
        (1e-300, 1, [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_as_often_as_they_should_be(device, temperature, top_p, weights):
    logits = torch.tensor([2.0, 4, 1, 3], device=device).log().expand(40_000, 4) + 50
    counts = _generate.Sampler(temperature, top_p, 0, logits.device)(logits).flatten().bincount(minlength=4).cpu()
    assert (counts / 40_000).tolist() == pytest.approx([weight / sum(weights) for weight in weights], abs=0.01)
    assert (counts > 0).tolist() == [weight > 0 for weight in weights]


@on_each_device
@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_give_an_error_and_no_token(device, temperature):
    model = random_model(device)
    model.emb.weight.data[7] = torch.nan
    with pytest.raises(FloatingPointError, match=r"prompts\[1\]"):
        model.generate([[1], [7]], 2, temperature=temperature)


def test_nothing_to_do():
    model = random_model()
    assert (model.generate([], 3), model.generate([[1], [2]], 0)) == ([], [[], []])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompts": [[1], []]}, r"prompts\[1\] is empty"),
        ({"prompts": [1, 2]}, r"prompts\[0\] has shape \(\), but must be \[T\] token ids"),
        ({"prompts": ["text"]}, r"prompts\[0\].*must be \[T\] token ids"),
        ({"prompts": [["a", "b"]]}, r"prompts\[0\].*must hold integers"),
        ({"prompts": [[1.5]]}, r"prompts\[0\].*must hold integers"),
        ({"prompts": [[1], [VOCABULARY]]}, r"prompts\[1\] holds 50"),
        ({"max_new_tokens": -1}, "max_new_tokens is -1"),
        ({"temperature": -1}, "temperature is -1"),
        ({"top_p": 2}, "top_p is 2"),
        ({"stop": 0}, r"stop.*must be \[T\] token ids"),
        ({"stop": ["\n"]}, "stop.*must hold integers"),
        ({"stop": [-1]}, "stop holds -1"),
    ],
)
def test_bad_arguments_are_refused_before_the_first_token_is_asked_for(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        random_model().stream(**{"prompts": [[1]], "max_new_tokens": 2} | arguments)
