"""The random test's judgement, on the results of the kernels built for the host."""

from functools import partial

import numpy as np
import pytest
import torch
from comparing import compare, differentiate, error, rounding_errors, rounding_time_mix, widened
from host import layer, operations
from host.variants import ROOMY_SCAN, TILE

INPUTS = (*layer.TOKENS, *layer.RESIDUAL, *layer.WEIGHTS, "state")
BOUND = 1e-2


def tensor(x):
    return None if x is None else torch.from_numpy(x.astype(np.float32)).to(getattr(torch, x.dtype.name))


class Case:
    """A time mix in bfloat16: the kernels' results and the reference's, as the random test lists them."""

    def __init__(self, variant, length, seed, **options):
        x = layer.mix_inputs((1, length, 1, 64), "bfloat16", wide=True, seed=seed, **options)
        x["r"] += x["k"]
        x["dfinal"] *= 0
        with operations.placed(machine := variant.machine("host"), x) as placed:
            results, truths = operations.read(machine, layer.train(placed, kernel=variant.kernel)), layer.expected(x)
        self.names = ["out", "final", *(f"d{name}" for name in INPUTS if name in x)]
        self.got = [tensor(results[name]) for name in self.names]
        self.want = [tensor(truths[name]).float() for name in self.names]
        self.inputs, self.cotangents = (
            [tensor(x.get(name)) for name in INPUTS],
            [tensor(x["dout"]), tensor(x["dfinal"])],
        )
        self.reference = partial(rounding_time_mix, mask=tensor(x.get("mask")))
        self.moved = rounding_errors(self.reference, torch.bfloat16, self.inputs, self.cotangents)

    def judge(self, **factors):
        """After multiplying the results so named."""
        got = [x * factors.get(name, 1) for name, x in zip(self.names, self.got)]
        compare(BOUND, got, self.want, lambda: self.moved)


def test_a_token_whose_gradient_cancels_passes_but_not_with_a_fault():
    case = Case(ROOMY_SCAN, 1, seed=12, residual=False)
    with pytest.raises(AssertionError):
        compare(BOUND, case.got, case.want)
    case.judge()
    for fault in {"dk_a": 1.1}, {"dk_a": np.nan}, {"out": 1.012}:  # in what cancels, and barely in what does not
        with pytest.raises(AssertionError, match=f"^{case.names.index(*fault)}: "):
            case.judge(**fault)


def test_where_nothing_cancels_every_tensor_keeps_the_bound():
    case = Case(TILE, 40, seed=0, masked=True)
    case.judge()
    for name, truth in zip(case.names, case.want):
        case.got[case.names.index(name)] = truth
        with pytest.raises(AssertionError, match=f"^{case.names.index(name)}: "):
            case.judge(**{name: 1 + 1.05 * BOUND})


def test_without_its_rounding_the_reference_is_the_time_mix():
    case = Case(ROOMY_SCAN, 9, seed=0, masked=True)
    exact = differentiate(partial(case.reference, lambda x: x), widened(case.inputs), case.cotangents)
    assert max(map(error, exact, case.want)) < 2e-5
