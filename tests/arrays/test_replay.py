"""A call that is laid out as an earlier one repeats its launches, and must give what a first call gives."""

import numpy as np
import pytest
from any_operator import inputs
from calls import each, fetch
from host import cases

from wkv7cupy import _arrays, _operators
from wkv7cupy._core import execute
from wkv7cupy._core.operator import Call
from wkv7cupy._operators.wkv7 import SUMMARIZE, SUMMARIZE_ADJOINT

EVERY = [*(operator for folder in _operators.ALL for operator in folder.OPERATORS), SUMMARIZE, SUMMARIZE_ADJOINT]
OPTIONS = {"decay": "logit", "kernel": "auto", "reverse": False, "return_state": True, "eps": 1e-3, "every": 32}


def make_call(cupy, operator, seed):
    """With every optional input that it takes, all of them different for another seed."""
    family = "mix" if "mix" in operator.name else "shift" if "shift" in operator.name else "wkv7"
    packed = {"offsets": np.array([0, 1 + seed, 69 + seed % 2])} if "offsets" in operator.parameters else {}
    x = inputs(family, (1, 70, 1, 64), "bfloat16", masked=True, seed=seed, **packed)
    save_to = np.full((1, 70), -1)
    save_to[0, [0, 60 + seed]] = [seed % 2, 2]
    pool = np.concatenate([x.get("state", x.get("last"))] * 2)
    x = each(cupy.asarray, x | {"pool": pool, "slots": np.array([seed % 2, 1 - seed % 2]), "save_to": save_to})

    def call_of(operator):
        options = tuple(OPTIONS[name] for name in (*operator.options, *operator.flags))
        return Call(operator, [x.get(spec.name) for spec in operator.inputs], options, operator.backward is not None)

    if operator.forward:
        x["saved"] = run(call_of(operator.forward))["saved"]
    return call_of(operator)


def run(call):
    pools = {call.operator.inputs[place].name: call.arrays[place] for place in call.operator.pools}
    return execute.execute(_arrays.kind_of("", call.arrays[0]), call) | pools


@pytest.mark.parametrize("operator", EVERY, ids=lambda operator: operator.name)
def test_a_replayed_call_equals_a_first_one(cupy, monkeypatch, operator):
    earlier, first, again = (make_call(cupy, operator, seed) for seed in (0, 1, 1))
    monkeypatch.setattr(execute, "_records", {})
    want = fetch(run(first))
    execute._records.clear()
    run(earlier)
    monkeypatch.setattr(execute, "prepare", None)  # which a replay does not call
    got = fetch(run(again))
    assert got.keys() == want.keys()
    got.pop("saved", None)  # which has gaps that nothing writes
    cases.assert_same_bits(got, want)
