"""The sampler's part in the random test: a few draws with mixed settings, against the plain expression."""

import torch
from sampling import compare_with_plain, new_tables, random_settings

DRAWS = 4


def sampling(draw):
    vocabulary = draw.note("vocabulary", 256, 50277, 50304, 65536, 65536, draw.between(2, 300_000))
    rows = draw.note("rows", draw.between(1, 2**24 // vocabulary if vocabulary > 50_000 else 300))
    settings = random_settings(draw.rng, rows + 1, vocabulary)
    tables = new_tables(rows + 1, vocabulary, "cuda", int(draw.rng.integers(2**62)), **settings)
    tables.stops[::7] = True
    slots = torch.from_numpy(draw.rng.permutation(rows + 1)[:rows]).cuda().where(draw.uniform(rows) > 0.1, -1)
    spread, banned, differing = draw.note("spread", 0, 0.5, 3, 20), draw.note("banned", 0, 0.5), 0
    for _ in range(DRAWS):
        logits = (spread * draw.normal(rows, vocabulary)).masked_fill(
            draw.uniform(rows, vocabulary) < banned, -torch.inf
        )
        logits[draw.uniform(rows) < 0.01, -1] = torch.nan
        differing += compare_with_plain(logits.to(draw.dtype), slots, tables)
    # The two round differently, which decides a near tie. That happens in about one row of 100,000.
    assert differing <= 1, f"{differing} tokens differ"
