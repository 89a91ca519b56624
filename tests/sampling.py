"""Calls of the sampler on their own, and the exact chances that it should draw with."""

import numpy as np
import torch

from wkv7cupy.nn._kernels import sample
from wkv7cupy.nn._sampler import Sampler

DEFAULTS = sample.Setting(1, 1, 0, 0, 1)


def new_tables(rows, vocabulary, device, seed=0, top_k=0, **settings):
    """A reply is about to begin in each slot. Its counts hold what an earlier one might have left."""
    sampler = Sampler(rows, seed, top_k, DEFAULTS._replace(**settings))
    tables = sample.Tables.new(rows, vocabulary, device)
    tables.cursors.copy_(torch.tensor([sampler.cursor(slot, 0, slot) for slot in range(rows)]).T)
    tables.settings.copy_(torch.from_numpy(sampler.settings))
    tables.counts.fill_(3)
    return tables


def copied(tables):
    return sample.Tables(*[x.clone() for x in tables])


def draw_often(logits, rows, rounds=1, **settings):
    """How often each token is drawn from one row of logits."""
    tables, slots = new_tables(rows, len(logits), logits.device, **settings), torch.arange(rows, device=logits.device)
    logits = logits.repeat(rows, 1)
    tokens = torch.cat([sample.sample(logits, slots, tables)[0] for _ in range(rounds)])
    return tokens.long().bincount(minlength=len(logits[0])).cpu().numpy()


def exact_chances(logits, temperature=1, top_k=0, top_p=1):
    values = logits.double().cpu().numpy()
    order = np.argsort(-values, kind="stable")[: top_k or None]
    weights = np.exp((values[order] - values.max()) / temperature)
    kept = np.searchsorted(weights.cumsum(), top_p * weights.sum()) + 1
    chances = np.zeros(len(values))
    chances[order[:kept]] = weights[:kept] / weights[:kept].sum()
    return chances


def deviations(counts, chances):
    """By how many standard deviations Pearson's statistic is above its mean. Rare tokens are taken together."""
    assert not counts[chances == 0].any()
    order = np.argsort(chances)
    expected = chances[order] * counts.sum()
    _, bins = np.unique(expected.cumsum() // 50, return_inverse=True)
    got, want = np.bincount(bins, counts[order]), np.bincount(bins, expected)
    got, want = got[want > 0], want[want > 0]
    return (((got - want) ** 2 / want).sum() - len(want)) / (2 * len(want)) ** 0.5


def compare_with_plain(logits, slots, tables):
    """One draw by each, from the same tables. Returns how many rows differ, as a near tie can make one."""
    others = copied(tables)
    got, want = sample.sample(logits, slots, tables), sample.plain(logits, slots, *others)
    is_same = got[0] == want[0]
    torch.testing.assert_close(got[1, is_same], want[1, is_same], rtol=1e-5, atol=2e-5)
    agreed = torch.ones(len(tables.counts), dtype=torch.bool, device=slots.device)
    agreed[slots[~is_same]] = False
    assert torch.equal(tables.cursors[:, agreed], others.cursors[:, agreed])
    agreed &= tables.settings[2:4].any(0) & (tables.cursors[1] >= 0)
    size = logits.shape[1]
    torch.testing.assert_close(tables.counts[agreed, :size], others.counts[agreed, :size], rtol=1e-6, atol=1e-30)
    return int((~is_same).sum())


def random_settings(rng, rows, vocabulary):
    choices = {
        "temperature": (0, 0.3, 1, 1, 2.5),
        "top_k": (0, 0, 0, 1, 2, 40, vocabulary - 1, vocabulary),
        "top_p": (1, 1, 0.9, 0.5, 0.05, 0),
        "presence_penalty": (0, 0.5, -3),
        "frequency_penalty": (0, 0.25),
        "penalty_decay": (1, 0.9, 0),
    }
    return {name: rng.choice(values, rows) for name, values in choices.items()}
