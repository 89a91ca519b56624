"""The reference against the definition, and its gradients against finite differences."""

import tracemalloc

import numpy as np
import pytest
from calls import TOKENS, tokens

from wkv7cupy import reference

DECAYS = {
    "factor": lambda w: w,
    "log": np.exp,
    "loglog": lambda w: np.exp(-np.exp(w)),
    "logit": lambda w: np.exp(-np.exp(-0.5) / (1 + np.exp(-w))),
}
MASK = np.array([[1, 0, 1, 1, 1, 0, 1]])


def random(shape, state_shape):
    rng, values = np.random.default_rng(0), (*shape[:3], state_shape[-2])
    x = {name: rng.uniform(-0.7, 0.7, values if name == "v" else shape) for name in TOKENS}
    return x | {"state": rng.standard_normal(state_shape)}


def test_two_tokens_worked_by_hand():
    """The first writes v under key 0. The second halves that, moves it to key 1 through a and b, and reads both."""
    r, w, k = [[1, 0], [1, 10]], [[1, 1], [0.5, 1]], [[1, 0], [0, 0]]
    v, a, b = [[2, 4], [7, 7]], [[0, 0], [1, 0]], [[0, 0], [0, 1]]
    y, state = reference.wkv7(*np.reshape([r, w, k, v, a, b], (6, 1, 2, 1, 2)), decay="factor")
    assert y[0, :, 0].tolist() == [[2, 4], [21, 42]]
    assert state[0, 0].tolist() == [[1, 2], [2, 4]]


@pytest.mark.parametrize("value_size", [4, 1, 7])
@pytest.mark.parametrize("decay", DECAYS)
def test_it_is_the_recurrence_in_matrices(decay, value_size):
    x = random((2, 6, 3, 4), (2, 3, value_size, 4))
    y, final = reference.wkv7(*tokens(x), x["state"], decay=decay)
    for row, head in np.ndindex(2, 3):
        S = x["state"][row, head]
        for t, (r, w, k, v, a, b) in enumerate(zip(*(x[name][row, :, head] for name in TOKENS))):
            S = S @ (np.diag(DECAYS[decay](w)) + np.outer(a, b)) + np.outer(v, k)
            np.testing.assert_allclose(y[row, t, head], S @ r, rtol=1e-11)
        np.testing.assert_allclose(final[row, head], S, rtol=1e-11)


@pytest.mark.parametrize("reverse", [False, True])
def test_packing_masking_and_reversing_select_and_order_the_tokens(reverse):
    x = random((1, 7, 2, 3), (3, 2, 3, 3))
    y, final = reference.wkv7(*tokens(x), x["state"], decay="log", mask=MASK, cu_seqlens=[0, 3, 3, 6], reverse=reverse)
    for sequence, kept in enumerate([[0, 2], [], [3, 4]]):
        kept = kept[::-1] if reverse else kept
        alone = reference.wkv7(*(t[:, kept] for t in tokens(x)), x["state"][sequence], decay="log")
        np.testing.assert_allclose(y[:, kept], alone[0], rtol=1e-12)
        np.testing.assert_allclose(final[[sequence]], alone[1], rtol=1e-12)
    assert not y[:, [1, 5, 6]].any()


@pytest.mark.parametrize(
    ("batch", "state_shape", "options"),
    [
        *((2, (2, 1, 2, 2), {"decay": decay}) for decay in DECAYS),
        (2, (1, 2, 2), {"decay": "log"}),
        (2, (2, 1, 3, 2), {"decay": "log"}),
        (2, (1, 1, 2), {"decay": "log"}),
        (2, (1, 1, 2, 2), {"decay": "log", "reverse": True}),
        (1, (3, 1, 2, 2), {"decay": "logit", "mask": MASK, "cu_seqlens": [0, 2, 2, 6]}),
        (1, (2, 1, 2, 2), {"decay": "logit", "mask": MASK, "cu_seqlens": [0, 1, 7], "reverse": True}),
    ],
)
def test_every_element_of_every_gradient_matches_finite_differences(batch, state_shape, options):
    x, step = random((batch, 7, 1, 2), state_shape), 1e-6
    y, final, backward = reference.vjp(*x.values(), **options)
    rng = np.random.default_rng(1)
    dy, dfinal = rng.standard_normal(y.shape), rng.standard_normal(final.shape)

    def loss(name, index, change):
        moved = x[name].copy()
        moved[index] += change
        y, final = reference.wkv7(*(x | {name: moved}).values(), **options)
        return np.vdot(y, dy) + np.vdot(final, dfinal)

    for name, gradient in backward(dy, dfinal)._asdict().items():
        slopes = [(loss(name, i, step) - loss(name, i, -step)) / (2 * step) for i in np.ndindex(x[name].shape)]
        assert gradient.shape == x[name].shape
        np.testing.assert_allclose(gradient.ravel(), slopes, rtol=1e-6, atol=1e-7, err_msg=name)


@pytest.mark.parametrize("length", [15, 16, 17, 50])
def test_recomputing_from_checkpoints_gives_the_gradients_of_one_token_at_a_time(length):
    x = random((2, length, 2, 3), (2, 2, 3, 3))
    x["w"][:, length // 2] = 0  # no earlier state could be had by dividing
    dy, dstate = np.cos(x["v"]), np.cos(x["state"])
    whole = reference.vjp(*x.values(), decay="factor")[2](dy, dstate)

    state, steps = x["state"], []
    for t in range(length):
        _, state, backward = reference.vjp(*(token[:, [t]] for token in tokens(x)), state, decay="factor")
        steps.append(backward)
    for t in reversed(range(length)):
        *gradients, dstate = steps[t](dy[:, [t]], dstate)
        np.testing.assert_allclose([gradient[:, [t]] for gradient in whole[:6]], gradients, rtol=1e-10, atol=1e-14)
    np.testing.assert_allclose(whole.state, dstate, rtol=1e-10, atol=1e-14)


def test_the_backward_pass_does_not_keep_every_state():
    length, size = 400, 128
    x = random((1, length, 1, size), (1, 1, size, size))
    tracemalloc.start()
    reference.vjp(*x.values(), decay="logit")[2](x["r"])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < length * x["state"].nbytes / 4


@pytest.mark.parametrize(
    ("decay", "w"),
    [("factor", 0), ("log", -np.inf), ("loglog", -1e9), ("loglog", 1e9), ("logit", -1e9), ("logit", 1e9)],
)
@pytest.mark.filterwarnings("error")
def test_extreme_decays_give_finite_results(decay, w):
    x = random((1, 5, 1, 3), (1, 1, 3, 3))
    x["w"][...] = w
    y, final, backward = reference.vjp(*x.values(), decay=decay)
    assert all(np.isfinite(result).all() for result in (y, final, *backward(y, final)))
