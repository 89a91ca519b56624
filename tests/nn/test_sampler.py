"""The sampling kernel, and its plain expression."""

import contextlib

import numpy as np
import pytest
import torch
from host.tensors import kernels_on, on_the_host_and_the_gpu
from models import random_model
from sampling import compare_with_plain, deviations, draw_often, exact_chances, new_tables, random_settings
from torch_cases import assert_close, on_each_device, random

from wkv7cupy.nn._kernels import sample

everywhere = pytest.mark.parametrize("place", ["plain", "host", pytest.param("gpu", marks=pytest.mark.gpu)])


def on(place):
    return contextlib.nullcontext(("cpu", None)) if place == "plain" else kernels_on(place)


@on_the_host_and_the_gpu
@pytest.mark.parametrize(
    ("vocabulary", "rows", "dtype"),
    [(5, 40, torch.float32), (256, 40, torch.bfloat16), (2003, 24, torch.float16), (65536, 8, torch.bfloat16)],
)
def test_the_kernel_is_its_plain_expression(place, vocabulary, rows, dtype):
    rng = np.random.default_rng(vocabulary)
    with kernels_on(place) as (device, launched):
        tables = new_tables(rows + 2, vocabulary, device, **random_settings(rng, rows + 2, vocabulary))
        tables.stops[1::4] = True
        slots = torch.tensor([-1, *rng.permutation(rows + 2)[1:rows]], device=device)
        logits = (3 * random((rows, vocabulary), device)).to(dtype)
        logits[::2, ::3], logits[1] = -torch.inf, 0
        assert [compare_with_plain(logits, slots, tables) for _ in range(4)] == [0] * 4
    assert len(launched) == 4


@everywhere
def test_penalties_follow_the_counts(place):
    logits, counts, want = [5.0, 4.1, 3.3, -1], {}, []
    for _ in range(12):
        values = [x - (0.7 + 0.45 * counts[i] if i in counts else 0) for i, x in enumerate(logits)]
        want.append(token := int(np.argmax(values)))
        counts = {i: count * 0.8 for i, count in counts.items()}
        counts[token] = counts.get(token, 0) + 1
    with on(place) as (device, _):
        penalties = {"presence_penalty": [0.7, 9], "frequency_penalty": 0.45, "penalty_decay": [0.8, 0]}
        tables, given = new_tables(2, 4, device, temperature=0, **penalties), torch.tensor([logits] * 2, device=device)
        got = torch.stack([sample.sample(given, torch.arange(2, device=device), tables) for _ in want], -1)
    assert got[0, 0].tolist() == want and len(set(want)) == 3
    assert got[0, 1, :4].tolist() == [0, 1, 2, 3]  # a token is still present when its count has decayed to 0
    torch.testing.assert_close(got[1, 0], given[0].log_softmax(0)[want])


@everywhere
@pytest.mark.parametrize(
    ("tokens", "settings", "kept"),
    [
        (4, {"top_p": 0.5}, 2),
        (10, {"top_p": 0.3}, 3),
        (10, {"top_p": 0.7}, 7),
        (3, {"top_p": 0.34}, 2),
        (10, {"top_p": 1e-50}, 1),
        (10, {"top_k": 6}, 6),
        (10, {"top_k": 6, "top_p": 0.5}, 3),
        (3, {"top_k": 10**30}, 3),
    ],
)
def test_of_equal_chances_the_fewest_and_first_are_kept(place, tokens, settings, kept):
    with on(place) as (device, _):
        counts = draw_often(torch.tensor([-0.0, 0] * 5, device=device)[:tokens], 100, **settings)
    assert np.flatnonzero(counts).tolist() == list(range(kept))


@on_each_device
@pytest.mark.parametrize(
    ("temperature", "top_p", "weights"),
    [
        (1, 1, [2, 4, 1, 3]),
        (0.5, 1, [4, 16, 1, 9]),
        (1, 0.65, [0, 4, 0, 3]),
        (1, 0.75, [2, 4, 0, 3]),
        (1, 0, [0, 1, 0, 0]),
        (1e-29, 1, [0, 1, 0, 0]),
        (1e-300, 1, [0, 1, 0, 0]),
        (1e300, 1, [1, 1, 1, 1]),
    ],
)
def test_tokens_are_drawn_as_often_as_they_should_be(device, temperature, top_p, weights):
    logits, weights = torch.tensor([2.0, 4, 1, 3, 0], device=device).log() + 50, [*weights, 0]
    counts = draw_often(logits, 2000, 20, temperature=temperature, top_p=top_p)
    assert (counts / 40_000).tolist() == pytest.approx([weight / sum(weights) for weight in weights], abs=0.01)
    assert (counts > 0).tolist() == [weight > 0 for weight in weights]


@pytest.mark.parametrize(
    ("device", "vocabulary", "rounds"),
    [("cpu", 256, 8), *(pytest.param("cuda", size, 500, marks=pytest.mark.gpu) for size in (256, 50304, 65536))],
)
@pytest.mark.parametrize(
    "settings", [{}, {"top_p": 0.5}, {"temperature": 4}, {"temperature": 0.7, "top_k": 100, "top_p": 0.9}], ids=str
)
def test_frequencies_match_the_exact_chances(device, vocabulary, rounds, settings):
    logits = (2 * random((vocabulary,), device)).bfloat16()
    logits[::5] = -torch.inf
    assert deviations(draw_often(logits, 2000, rounds, **settings), exact_chances(logits, **settings)) < 4.5


@everywhere
@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_give_no_token(place, temperature):
    with on(place) as (device, _):
        logits = torch.full((4, 300), -torch.inf, device=device)
        logits[:3, 299], logits[1, 7], logits[2, 7] = 1, torch.nan, torch.inf
        tables = new_tables(4, 300, device, temperature=temperature, top_k=5, top_p=0.9)
        drawn = sample.sample(logits, torch.arange(4, device=device), tables)
    assert drawn.tolist() == [[299, -1, -1, -1], [0] * 4] and tables.cursors[1].tolist() == [0, -1, -1, -1]


def test_generate_gives_the_same_replies_on_the_kernels():
    model, prompts = random_model(width=64, layers=1, head_size=64), [[1, 2, 3], [4], [1, 2, 3]]
    options = {"seed": 0, "top_k": 20, "top_p": 0.9, "frequency_penalty": 1, "stop": range(8), "return_state": True}
    want = model.generate(prompts, 6, max_batch=2, **options)
    with kernels_on("host") as (_, launched):
        got = model.generate(prompts, 6, max_batch=2, **options)
    assert got == want and {reply.stopped for reply in got} == {False, True}
    assert_close([x for reply in got for x in reply.state], [x for reply in want for x in reply.state], 1e-4)
    assert "model_sample" in {program.name for program in launched}
