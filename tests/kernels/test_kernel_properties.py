"""Shapes, dtypes and options in combinations that nobody thought to write down."""

import numpy as np
import pytest
from host import cases, operations
from host.variants import FEWEST_FOR_TILES, PLACES, SCANS, SMALL_TILE, TILES
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from wkv7cupy._operators.wkv7.problem import DECAY_FORMS

pytestmark = pytest.mark.parametrize("place", PLACES)

seeded = settings(derandomize=True, database=None, deadline=None)
# At head size 1 a tensor can be a single number, whose relative error no kernel can bound.
VARIANTS = st.sampled_from([variant for variant in SCANS + TILES if variant.size > 1])


@st.composite
def calls(draw, variant, longest):
    """Inputs, and their decay form."""
    decay, length = draw(st.sampled_from(DECAY_FORMS)), draw(st.integers(0, longest))
    heads, batch, offsets = draw(st.integers(1, 1 if variant.size > 64 else 3)), draw(st.integers(1, 2)), None
    if draw(st.booleans()):
        ends = sorted(draw(st.lists(st.integers(0, length), min_size=1, max_size=5)))
        batch, offsets = 1, np.array([0, *ends], draw(st.sampled_from([np.int32, np.int64])))
    x = variant.inputs(
        batch,
        length,
        heads,
        decay,
        offsets=offsets,
        w_dtype=draw(st.sampled_from([None, "float32"])),
        state=draw(st.sampled_from(["own", "shared", None])),
        masked=draw(st.booleans()),
        strength=draw(st.sampled_from([1, cases.SLOW, 12])),
        seed=draw(st.integers(0, 99)),
    )
    # From zeros, one token's y is v times the one number k·r, whose relative error no kernel can bound either.
    live = np.isfinite(x["r"][..., 0].astype(np.float32)).sum()
    assume("state" in x or not 0 < live < 3)
    assume(variant.kernel != "tile" or not 0 < live < FEWEST_FOR_TILES)
    return x, decay


@settings(seeded, max_examples=150)
@given(variant=VARIANTS, reverse=st.booleans(), data=st.data())
def test_training_matches_the_reference(place, variant, reverse, data):
    x, decay = data.draw(calls(variant, longest=70 if variant.size > 128 else 150))
    variant.check(variant.machine(place), x, decay=decay, reverse=reverse)


@settings(seeded, max_examples=60)
@given(variant=VARIANTS, data=st.data())
def test_advance_matches_the_reference(place, variant, data):
    x, decay = data.draw(calls(variant, longest=70).filter(lambda call: "state" in call[0]))
    truths = cases.expected(x, decay=decay)
    slots = np.array(data.draw(st.permutations(range(len(truths["final"])))))
    pool = np.empty(truths["final"].shape, np.float32)
    pool[slots] = x["state"]
    x |= {"state": pool, "slots": slots}
    y, after = operations.advance(variant.machine(place), x, decay=decay, kernel=variant.kernel).values()
    cases.assert_within(variant.bound, {"y": y, "final": after[slots]}, truths)


@settings(seeded, max_examples=12)
@given(
    lengths=st.lists(st.integers(0, 300) | st.integers(2500, 3500), min_size=1, max_size=3),
    multiprocessors=st.integers(1, 12),
    reverse=st.booleans(),
    masked=st.booleans(),
)
def test_any_split_of_a_packed_batch_matches_the_reference(place, lengths, multiprocessors, reverse, masked):
    offsets = np.cumsum([0, *lengths])
    x = SMALL_TILE.inputs(1, offsets[-1] + 5, 1, "log", offsets=offsets, masked=masked, strength=cases.SLOW)
    SMALL_TILE.check(SMALL_TILE.machine(place, multiprocessors), x, decay="log", reverse=reverse)
