"""`generate` and `stream`."""

import inspect
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from models import LETTERS, VOCABULARY, random_model, random_tokens
from torch_cases import assert_close, on_each_device

from wkv7cupy.nn import RWKV7, Tokenizer, _runner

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
    monkeypatch.setattr(_runner, "PIECE", piece)
    model.emb.register_forward_pre_hook(lambda _, given: lengths.append(given[0].shape[1]))
    assert model.generate(PROMPTS, 5, temperature=0) == want
    assert max(lengths) == min(piece, 17)  # a prompt's last token is read by a step


@torch.no_grad()
def plain_loop(model, prompt, state, count, stop):
    """A greedy reply's tokens, text, whether it stopped, log-probabilities and state."""
    tokens, logprobs = [], []
    logits, state = model([prompt], state)
    while True:
        text = LETTERS.decode(tokens)
        for end in range(len(text) + 1):
            if met := [each for each in stop if isinstance(each, str) and text[:end].endswith(each)]:
                return tokens, text[: end - max(map(len, met))], True, logprobs, state
        token = int(logits[0, -1].argmax())
        if len(tokens) == count or token in stop:
            return tokens, text, len(tokens) < count, logprobs, state
        tokens.append(token)
        logprobs.append(float(logits[0, -1].log_softmax(0)[token]))
        logits, state = model([[token]], state)


@on_each_device
@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(
    requests=st.lists(
        st.tuples(st.sampled_from(PROMPTS), st.integers(0, 1), st.integers(0, 7)), min_size=1, max_size=9
    ),
    stop=st.lists(st.integers(0, VOCABULARY - 1) | st.text("abcd", min_size=2, max_size=3), max_size=8),
    max_batch=st.integers(1, 6),
)
def test_greedy_replies_are_those_of_a_plain_loop(device, requests, stop, max_batch):
    model, (prompts, kinds, counts) = random_model(device, layers=2), zip(*requests)
    starts = model.new_pool(1), model([PROMPTS[0]])[1]
    states, options = [starts[kind] for kind in kinds], {"tokenizer": LETTERS, "max_batch": max_batch, "stop": stop}
    replies = model.generate(prompts, counts, temperature=0, state=states, logprobs=True, return_state=True, **options)
    assert model.generate(prompts, counts, temperature=0, state=states, **options) == replies
    for reply, *request in zip(replies, prompts, states, counts):
        *want, logprobs, state = plain_loop(model, *request, stop)
        assert [reply, reply.text, reply.stopped] == want
        assert reply.logprobs == pytest.approx(logprobs, abs=1e-4)
        assert_close(reply.state, state, 1e-4)


@on_each_device
def test_a_reply_depends_only_on_the_seed_its_number_and_its_own_options(device):
    model = random_model(device)
    options = {"temperature": [1, 2, 0, 1, 1], "top_k": np.array([0, 5, 0, 0, 9]), "presence_penalty": (0, 1, 2, 0, 1)}
    want = model.generate(PROMPTS, 8, seed=5, top_p=0.9, **options)
    assert model.generate(PROMPTS, 8, seed=5, top_p=torch.tensor([0.9] * 5), max_batch=2, **options) == want
    for number, prompt in enumerate(PROMPTS):
        own = {name: values[number] for name, values in options.items()}
        assert model.generate([prompt] * 5, 6, seed=5, top_p=0.9, **own)[number] == want[number][:6]
    assert len({tuple(reply) for reply in model.generate(PROMPTS[:1] * 5, 8, seed=5)}) == 5


@pytest.mark.parametrize("max_batch", [1, 3, 100])
def test_equal_prompts_are_read_once_and_finished_replies_give_up_their_places(max_batch):
    model, shapes, slots = random_model(), [], set()
    model.emb.register_forward_pre_hook(lambda _, given: shapes.append(given[0].shape))
    model.blocks[0].register_forward_pre_hook(lambda _, given: slots.add(len(given[2][0].pool)))
    counts = [12, *[1] * 9]
    assert list(map(len, model.generate([PROMPTS[2], PROMPTS[3]] * 5, counts, max_batch=max_batch))) == counts
    steps = [rows for rows, length in shapes if length == 1]
    assert sum(length for _, length in shapes if length > 1) == 11 + 3 and slots == {min(max_batch, 10) + 1}
    assert sum(steps) == sum(counts) and len(steps) == (21 if max_batch == 1 else 12)


@pytest.mark.gpu
def test_many_prompts_take_the_memory_of_one_batch():
    model, peaks = random_model("cuda", torch.bfloat16, width=256, head_size=64), []
    for count in 1024, 1024, 8192:
        torch.cuda.reset_peak_memory_stats()
        model.generate(random_tokens(count, 8).tolist(), 4)
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[2] < 1.01 * max(peaks[:2])


def test_a_stream_keeps_the_state_that_it_was_given():
    model = random_model()
    state = model([PROMPTS[0]])[1]
    want = model.generate(PROMPTS, 3, seed=0, state=state)
    tokens = model.stream(PROMPTS, 3, seed=0, state=state, max_batch=1)
    state.wkv.data.zero_()
    assert len(list(tokens)) == 15 and tokens.replies == want


def test_a_reply_is_a_list_with_only_what_was_asked_for(capsys):
    reply = pickle.loads(pickle.dumps(random_model().generate(PROMPTS, 3, logprobs=True, progress=True)[0]))
    assert isinstance(reply, list) and len(reply.logprobs) == 3
    assert (reply.text, reply.stopped, reply.state) == (None, False, None)
    assert "5/5" in capsys.readouterr().err and "top_k" in inspect.signature(RWKV7.generate).parameters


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
    assert len(passes) == 4 and torch.is_grad_enabled()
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
        ({"prompts": "text"}, "prompts is one str"),
        ({"max_new_tokens": [1, 2]}, "max_new_tokens has 2 values"),
        ({"temperature": [float("nan")]}, r"temperature\[0\] is nan"),
        ({"top_k": 0.5}, "top_k is 0.5"),
        ({"presence_penalty": float("inf")}, "presence_penalty is inf"),
        ({"frequency_penalty": "1"}, "frequency_penalty is '1'"),
        ({"penalty_decay": 1.5}, "penalty_decay is 1.5"),
        ({"max_batch": 0}, "max_batch is 0"),
        ({"logprobs": [True]}, "logprobs is a list"),
        ({"tokenizer": "bytes"}, "tokenizer is a str"),
        ({"tokenizer": Tokenizer.load("bytes")}, "has 256 tokens, but the model has only 50"),
        ({"tokenizer": LETTERS, "stop": [""]}, "empty string"),
    ],
)
def test_bad_arguments_are_refused_before_the_first_token_is_asked_for(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        random_model().stream(**{"prompts": [[1]], "max_new_tokens": 2} | arguments)
