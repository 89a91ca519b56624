"""Seeded random calls at full size on the GPU, against float32, in memory that is dirty and guarded.

pytest tests/kernels/test_random.py --random-cases 3000
pytest tests/kernels/test_random.py --random-cases 1 --random-seed 1234     # the case that a failure names
"""

import numpy as np
import pytest

pytestmark = pytest.mark.gpu

SHARDS = 6


@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.parametrize("kind", ["operators", "model"])
def test_random_calls_match_float32(pytestconfig, kind, shard):
    from random_calls import CALLS, MODEL_CALLS, run

    first, count = pytestconfig.getoption("random_seed"), pytestconfig.getoption("random_cases")
    failures = []
    for seed in range(first + shard, first + count, SHARDS):
        if failure := run(np.random.default_rng(seed), CALLS if kind == "operators" else MODEL_CALLS):
            failures.append(f"seed {seed}: {failure}")
    assert not failures, "\n".join(failures)
