"""What is left in a pool when `advance` is refused, or stops halfway."""

import numpy as np
import pytest
import torch
from models import random_model, random_tokens
from torch_cases import assert_equal, on_each_device

from wkv7cupy.nn import State, _rollback

CALLS = {  # and the slots that each writes
    "in order": ({}, [0, 1]),
    "slots": ({"slots": [4, -1]}, [4]),
    "save_to": ({"slots": [0, 0], "save_to": [[-1, 2], [5, 3]]}, [2, 3, 5]),
}


def used_pool(model, slots=6):
    model.advance(random_tokens(slots, 3, seed=9), pool := model.new_pool(slots))
    return pool


def copied(pool):
    return State(*(x.clone() for x in pool))


def fail_in_layer_1(model, error):
    def fail(*_):
        raise error

    return model.blocks[1].ffn.register_forward_hook(fail)


@on_each_device
def test_indices_in_any_form_reach_every_layer(device):
    model, tokens = random_model(device), random_tokens(2, 2)
    want = [model.advance(tokens, pool := model.new_pool(2), slots=[1, 0]), *pool]
    for slots in np.argsort([3, 5])[::-1], np.array([1, 0], ">u2"), torch.tensor([1, 9, 0], dtype=torch.uint8)[::2]:
        assert_equal([model.advance(tokens, pool := model.new_pool(2), slots=slots), *pool], want)


@on_each_device
@pytest.mark.parametrize("kernel", ["fastest", "tile"])
def test_a_later_layers_kernel_is_refused_before_the_first_runs(device, kernel):
    model = random_model(device)
    model.blocks[2].att.kernel = kernel
    model.blocks[0].register_forward_pre_hook(lambda *_: pytest.fail("it ran"))
    with pytest.raises(ValueError, match=f"kernel is '{kernel}'"):
        model.advance([[1]], model.new_pool(1))


@on_each_device
@pytest.mark.parametrize("compiled", [False, True])
def test_a_mask_of_document_numbers_is_refused(device, compiled):
    model, tokens = random_model(device, layers=1), random_tokens(1, 5, device=device)
    pool, mask = model.new_pool(1), torch.tensor([[1, 1, 1, 2, 2]], device=device)
    torch.compiler.reset()
    for call, rest in (model, ()), (model.advance, (pool,)):
        call = torch.compile(call, fullgraph=True, backend="aot_eager") if compiled else call
        with pytest.raises(ValueError, match="cu_seqlens"):
            call(tokens, *rest, mask=mask)
    assert not any(x.any() for x in pool)


@on_each_device
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("slots", [4, 6])
@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_a_failure_leaves_the_pool_as_it_was(device, call, slots, error):
    model, options = random_model(device), {name: np.minimum(x, slots - 1) for name, x in CALLS[call][0].items()}
    options |= {"save_to": [[1, 2], [-1, 3]]} if "save_to" in options else {}
    before = copied(pool := used_pool(model, slots))
    with fail_in_layer_1(model, error("as raised")), pytest.raises(error, match=r"^as raised$"):
        model.advance(random_tokens(2, 2), pool, **options)
    assert_equal(pool, before)


@on_each_device
@pytest.mark.parametrize("call", CALLS)
def test_slots_too_large_to_copy_give_nan_and_the_error_says_so(device, call, monkeypatch):
    monkeypatch.setattr(_rollback, "MOST_COPIED_BYTES", 0)
    model, (options, written) = random_model(device), CALLS[call]
    before, others = copied(pool := used_pool(model)), [slot for slot in range(6) if slot not in written]
    with fail_in_layer_1(model, KeyboardInterrupt()), pytest.raises(KeyboardInterrupt, match="now hold NaN"):
        model.advance(random_tokens(2, 2), pool, **options)
    assert_equal([x[:, others] for x in pool], [x[:, others] for x in before])
    assert model.advance(random_tokens(len(written), 1), pool, slots=written).isnan().all()
