"""The token shift's kernels against the reference: on the host, and on the GPU."""

import numpy as np
import pytest
from host import cases, layer, operations
from host.variants import PLACES, SCAN, SMALL_SCAN, TILE
from hypothesis import given, settings
from hypothesis import strategies as st

import wkv7cupy

pytestmark = pytest.mark.parametrize("place", PLACES)


def test_a_packed_document_gets_what_it_gets_alone_in_one_launch_each_way(place):
    machine, x = TILE.machine(place), layer.shift_inputs((1, 50, 128), "bfloat16", offsets=[0, 20, 50], last=False)
    packed = layer.check(machine, x)
    assert [program.name for program in machine.launched] == ["shift_forward", "shift_backward", "common_sum"]
    second = {name: array[:, 20:] for name, array in x.items() if array.ndim == 3}
    alone = layer.check(machine, second | {"mix": x["mix"]})
    cases.assert_same_bits({name: array[:, 20:] for name, array in packed.items() if array.ndim == 3}, alone)


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(variant=st.sampled_from([TILE, SCAN, SMALL_SCAN._replace(dtype="float16")]), data=st.data())
def test_any_combination(place, variant, data):
    length, width = data.draw(st.integers(0, 90)), data.draw(st.sampled_from([0, 1, 7, 8, 12, 64, 200, 1027]))
    offsets = data.draw(st.none() | st.lists(st.integers(0, length), min_size=1, max_size=9).map(sorted))
    options = {name: data.draw(st.booleans()) for name in ("wide", "last", "masked")}
    shape = 1 if offsets else data.draw(st.integers(0, 3)), length, width
    x = layer.shift_inputs(
        shape, variant.dtype, mixes=data.draw(st.integers(1, 8)), offsets=offsets and [0, *offsets], **options
    )
    if "mask" in x:
        x["mask"][:, 20:60] = False  # whole strips
    layer.check(variant.machine(place, data.draw(st.sampled_from([1, 132]))), x, reverse=data.draw(st.booleans()))


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(offsets=st.lists(st.integers(-5, 50) | st.integers(-(2**63), 2**63 - 1), min_size=4, max_size=4))
def test_no_offsets_make_a_kernel_leave_its_arrays(place, offsets):
    """`placed` asserts that."""
    machine = TILE.machine(place, 1)
    for x in (
        layer.shift_inputs((1, 40, 64), "bfloat16", offsets=[0, 1, 2, 40]),
        layer.mix_inputs((1, 40, 1, 64), "bfloat16", offsets=[0, 1, 2, 40]),
        layer.mix_inputs((1, 40, 1, 64), "float32", offsets=[0, 1, 2, 40]),
    ):
        with operations.placed(machine, x | {"offsets": np.int64(offsets)}) as placed:
            assert layer.train(placed, wkv7cupy, reverse=True)["final"].shape == x["dfinal"].shape
