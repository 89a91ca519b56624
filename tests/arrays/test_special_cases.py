"""The manual's table of other recurrences: each row's own text, against a loop of that recurrence as published."""

import re

import numpy as np
import pytest
from calls import ROOT

import wkv7cupy

T, K, V = 12, 4, 6
I = np.eye(K)  # noqa: E741

# One token's update. The first two keep the state as [value, key], and the last two as [key, value].
PUBLISHED = {
    "The delta rule": lambda S, k, v, beta, g: S - beta * np.outer(S @ k - v, k),
    "The gated delta rule": lambda S, k, v, beta, g: (
        S @ (np.exp(g) * (I - beta * np.outer(k, k))) + beta * np.outer(v, k)
    ),
    "KDA": lambda S, k, v, beta, g: (I - beta * np.outer(k, k)) @ np.diag(np.exp(g)) @ S + beta * np.outer(k, v),
    "GLA": lambda S, k, v, beta, g: np.diag(np.exp(g)) @ S + np.outer(k, v),
}
KEYS_FIRST = ("KDA", "GLA")


def arguments_in_the_manual(name, **symbols):
    """The row's w, k, a and b."""
    page = (ROOT / "docs/interface.md").read_text(encoding="utf-8")
    cells = re.search(rf"^\| {name}\b.*", page, re.M)[0].split("|")[-5:-1]
    return [eval(cell.strip(" `"), {"exp": np.exp, **symbols}) + np.zeros((T, K)) for cell in cells]


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_row_is_its_recurrence(name):
    rng, keys_first = np.random.default_rng(0), name in KEYS_FIRST
    q, k, v, start = (rng.standard_normal(shape) for shape in ((T, K), (T, K), (T, V), (V, K)))
    k /= np.linalg.norm(k, axis=1, keepdims=True)
    beta, g = rng.random((T, 1)), -rng.random((T, K if keys_first else 1))

    S, outputs = start.T if keys_first else start, []
    for t in range(T):
        S = PUBLISHED[name](S, k[t], v[t], beta[t], g[t])
        outputs.append(q[t] @ S if keys_first else S @ q[t])

    w, written, a, b = arguments_in_the_manual(name, k=k, beta=beta, g=g)
    y, final = wkv7cupy.wkv7(*(x[None, :, None] for x in (q, w, written, v, a, b)), start[None], decay="log")
    np.testing.assert_allclose(y[0, :, 0], outputs, rtol=1e-11)
    np.testing.assert_allclose(final[0, 0], S.T if keys_first else S, rtol=1e-11)
