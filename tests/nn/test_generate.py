"""`generate` and `stream`."""

import numpy as np
import pytest
import torch
from models import VOCABULARY, random_model, random_tokens
from torch_cases import on_each_device

from wkv7cupy.nn import _generate
from wkv7cupy.nn._sampler import Sampler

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


@on_each_device
def test_a_list_has_a_state_for_each_prompt(device):
    model = random_model(device)
    want = model.generate([prompt * 2 for prompt in PROMPTS], 3, temperature=0)
    assert model.generate(PROMPTS, 3, temperature=0, state=[model([prompt])[1] for prompt in PROMPTS]) == want


@on_each_device
def test_neither_the_default_dtype_nor_the_kind_of_seed_matters(device):
    model = random_model(device)
    want = model.generate(PROMPTS, 4, seed=3, top_p=0.9)
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert model.generate(PROMPTS, 4, seed=np.int64(3), top_p=0.9) == want
    finally:
        torch.set_default_dtype(torch.float32)


def test_with_no_seed_pytorchs_decides():
    model, replies = random_model(), []
    for seed in 1, 1, 2:
        torch.manual_seed(seed)
        replies.append(model.generate(PROMPTS, 5))
    assert replies[0] == replies[1] != replies[2] != model.generate(PROMPTS, 5)


@on_each_device
@pytest.mark.parametrize(("tokens", "top_p", "kept"), [(4, 0.5, 2), (10, 0.3, 3), (10, 0.7, 7), (3, 0.34, 2)])
def test_top_p_keeps_the_fewest_tokens_that_reach_it(device, tokens, top_p, kept):
    logits = torch.zeros(2000, tokens, device=device)
    assert len(Sampler(1, top_p, 0, logits.device)(logits).unique()) == kept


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
    counts = Sampler(temperature, top_p, 0, logits.device)(logits).flatten().bincount(minlength=4).cpu()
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
        ({"stop": b"\n\n"}, "stop is b.*but must be a list of token ids"),
        ({"seed": 1.5}, "seed is 1.5"),
        ({"state": [None]}, r"state\[0\] is a NoneType"),
        ({"stop": [-1]}, "stop holds -1"),
    ],
)
def test_bad_arguments_are_refused_before_the_first_token_is_asked_for(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        random_model().stream(**{"prompts": [[1]], "max_new_tokens": 2} | arguments)
