"""Seeded random calls at full size on the GPU, against the scan in float32, in memory that is dirty and guarded.

pytest tests/kernels/test_random.py --random-cases 3000
pytest tests/kernels/test_random.py --random-cases 1 --random-seed 1234     # the case that a failure names
"""

import numpy as np
import pytest

pytestmark = pytest.mark.gpu

SHARDS = 6


@pytest.mark.parametrize("shard", range(SHARDS))
def test_random_calls_match_the_scan(pytestconfig, shard):
    from random_calls import run

    first, count = pytestconfig.getoption("random_seed"), pytestconfig.getoption("random_cases")
    failures = []
    for seed in range(first + shard, first + count, SHARDS):
        if failure := run(np.random.default_rng(seed)):
            failures.append(f"seed {seed}: {failure}")
    assert not failures, "\n".join(failures)
