"""wkv7cupy as a native PyTorch operator, in eager mode."""

import contextlib
from functools import partial

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch_cases import (
    BOUNDS,
    SHAPE,
    assert_close,
    assert_equal,
    cotangents,
    differentiate,
    expected,
    filled_allocations,
    leaves,
    make_inputs,
    make_tokens,
    on_each_device,
    random,
)

import wkv7cupy
from wkv7cupy._core import execute

wkv7 = partial(wkv7cupy.wkv7, decay="loglog")
advance = partial(wkv7cupy.advance, decay="loglog")


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        self.names.append(operator.name())
        return operator(*arguments, **options or {})


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_all_seven_gradients_from_both_outputs(device, dtype):
    inputs = make_inputs(device, dtype)
    results = differentiate(wkv7, inputs)
    assert_close(results, expected(inputs, decay="loglog"), BOUNDS[dtype])
    with Recorder():
        assert_equal(differentiate(wkv7, inputs), results)
    assert [(x.dtype, x.device) for x in results] == [(x.dtype, x.device) for x in (inputs[0], inputs[6], *inputs)]


@on_each_device
@pytest.mark.parametrize("used", [0, 1], ids=["y", "state"])
def test_an_unused_output_counts_as_a_zero_gradient(device, used):
    inputs = leaves(make_inputs(device))
    outputs = wkv7(*inputs)
    given = [x * (i == used) for i, x in enumerate(cotangents(outputs))]
    alone = torch.autograd.grad(outputs[used], inputs, given[used], retain_graph=True)
    assert_equal(alone, torch.autograd.grad(outputs, inputs, given))


@on_each_device
def test_training_runs_the_two_operators_and_fills_nothing(device):
    inputs = leaves(make_inputs(device))
    (dy,) = cotangents(inputs[:1])
    with Recorder() as recorder:
        torch.autograd.grad(wkv7(*inputs)[0], inputs, dy)
    assert [name for name in recorder.names if name != "aten::detach"] == ["wkv7cupy::forward", "wkv7cupy::backward"]


@on_each_device
@pytest.mark.parametrize("place", [list, np.int32, torch.tensor, None], ids=["list", "numpy", "host", "device"])
def test_packed_masked_and_reversed_with_a_shared_16_bit_state(device, place):
    offsets = (place or partial(torch.tensor, device=device))([0, 0, 5, 71, 75])
    inputs = [*make_tokens(device, torch.bfloat16, (1, 80, 2, 64)), random((2, 64, 64), device, torch.bfloat16)]
    options = {"decay": "logit", "cu_seqlens": offsets, "mask": (random((1, 80), device) > -1).long(), "reverse": True}
    results = differentiate(partial(wkv7cupy.wkv7, **options), inputs)
    assert_close(results, expected(inputs, **options), BOUNDS[torch.bfloat16])
    assert results[-1].dtype == torch.bfloat16
    assert_equal(wkv7cupy.wkv7(*inputs, **options), results[:2])


@on_each_device
def test_strides_and_alignment_change_nothing(device):
    r, w, k, v, a, b, state = inputs = leaves(make_inputs(device, torch.bfloat16))
    misaligned = torch.cat([r.new_zeros(1), r.flatten()])[1:].view(SHAPE)
    others = misaligned, w.mT.contiguous().mT, k.repeat_interleave(2, 1)[:, ::2], v, a, b, state.mT.contiguous().mT
    y, y_of_others = wkv7(*inputs)[0], wkv7(*others)[0]
    assert_equal([y_of_others], [y])
    # The gradient of a sum arrives with stride 0.
    assert_equal(torch.autograd.grad(y_of_others.sum(), inputs), torch.autograd.grad(y, inputs, torch.ones_like(y)))


@on_each_device
@pytest.mark.parametrize("shape", [(0, 3, 2, 64), (2, 0, 2, 64), (2, 3, 0, 64)], ids=str)
def test_no_tokens(device, shape):
    inputs = make_inputs(device, shape=shape)
    assert_close(differentiate(wkv7, inputs), expected(inputs, decay="loglog"), 0)


@pytest.mark.parametrize("decay", ["factor", "log", "loglog", "logit"])
def test_gradcheck(decay):
    inputs = make_inputs(dtype=torch.float64, shape=(2, 3, 1, 2))
    assert torch.autograd.gradcheck(partial(wkv7cupy.wkv7, decay=decay), leaves(inputs))


@pytest.mark.parametrize("output", [0, 1], ids=["y", "state"])
def test_a_vectorized_jacobian(output):
    inputs = tuple(make_inputs(shape=(1, 3, 1, 2)))
    jacobian = partial(torch.autograd.functional.jacobian, lambda *x: wkv7(*x)[output], inputs)
    assert_equal(jacobian(vectorize=True), jacobian())


@on_each_device
@pytest.mark.parametrize("name", ["forward", "forward with options", "backward", "advance", "states"])
def test_opcheck(device, name):
    inputs = make_inputs(device, torch.bfloat16, (1, 70, 1, 64))
    mask, offsets = random((1, 70), device) > 0, torch.tensor([0, 3, 70], device=device)
    plain, packed = (None, None, "loglog", "auto", False), (mask, offsets, "log", "auto", True)
    arguments = {
        "forward": (*leaves(inputs), *plain, True, True),
        "forward with options": (*leaves(inputs[:6]), None, *packed, False, True),
        "backward": (*inputs, *packed, None, inputs[0].clone(), None),
        "advance": (*inputs, mask, offsets, torch.tensor([-1, 0], device=device), "loglog", "auto"),
        "states": (*inputs[1:], "loglog", mask, 32),
    }
    # opcheck compares every result of two runs, and the padding in what a forward pass saves is never written.
    with filled_allocations():
        outcomes = torch.library.opcheck(getattr(torch.ops.wkv7cupy, name.split()[0]), arguments[name])
    assert set(outcomes.values()) == {"SUCCESS"}


@on_each_device
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(device, reentrant):
    inputs = leaves(make_inputs(device, torch.bfloat16))
    outputs = checkpoint(wkv7, *inputs, use_reentrant=reentrant)
    torch.autograd.backward(outputs, cotangents(outputs))
    assert_equal([*outputs, *(x.grad for x in inputs)], differentiate(wkv7, inputs))


@on_each_device
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("watcher", [contextlib.nullcontext, Recorder], ids=["direct", "dispatched"])
def test_inference_saves_nothing(device, mode, watcher, monkeypatch):
    inputs = leaves(make_inputs(device, torch.bfloat16))
    want, kept = wkv7(*inputs), []

    def prepare(*arguments, original=execute.prepare):
        task = original(*arguments)
        kept.append(task.results.get("saved"))
        return task

    monkeypatch.setattr(execute, "prepare", prepare)
    monkeypatch.setattr(execute, "_records", {})
    with mode(), watcher():
        outputs = wkv7(*inputs)
    assert kept == [None]
    assert not any(x.requires_grad for x in outputs)
    assert_equal(outputs, want)


@on_each_device
def test_an_operator_that_saved_nothing_still_has_gradients(device):
    inputs = make_inputs(device, torch.bfloat16)
    unsaved = differentiate(
        lambda *x: torch.ops.wkv7cupy.forward(*x, None, None, "loglog", "auto", False, True, False)[:2], inputs
    )
    assert_equal(unsaved, differentiate(wkv7, inputs))


@on_each_device
def test_autocast_casts_tokens_but_not_the_state_or_a_float32_w(device):
    r, w, k, v, a, b, state = make_inputs(device)
    mixed = r.bfloat16(), w, k, v.half(), a, b, state

    def by_hand(*inputs):
        return wkv7(*(x if i in (1, 6) else x.bfloat16() for i, x in enumerate(inputs)))

    results = differentiate(torch.autocast(device, torch.bfloat16)(wkv7), mixed)
    assert_equal(results, differentiate(by_hand, mixed))
    with pytest.raises(TypeError, match="k has dtype float32"):
        wkv7(*mixed)
    with torch.autocast(device, torch.bfloat16):
        history = wkv7cupy.states(*mixed[1:], decay="loglog", every=SHAPE[1])
        y = advance(*mixed)
    assert y.dtype == torch.bfloat16
    assert_close([y, state, history[:, 0]], [results[0], results[1], results[1]], BOUNDS[torch.bfloat16])


def test_autocast_leaves_float64_alone():
    inputs = make_inputs(dtype=torch.float64)
    assert_equal(torch.autocast("cpu")(wkv7)(*inputs), wkv7(*inputs))


@on_each_device
def test_a_second_derivative_is_refused(device):
    inputs = leaves(make_inputs(device))
    (dr,) = torch.autograd.grad(wkv7(*inputs)[0].sum(), inputs[0], create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        dr.sum().backward()


def test_a_forward_derivative_is_refused():
    r, *others = make_inputs()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        wkv7(forward_ad.make_dual(r, torch.ones_like(r)), *others)


@on_each_device
@pytest.mark.parametrize("watcher", [contextlib.nullcontext, Recorder], ids=["direct", "dispatched"])
def test_advance_updates_named_slots_of_one_layer(device, watcher):
    tokens, pool = make_tokens(device, shape=(3, 1, 2, 64)), random((4, 2, 2, 64, 64), device)
    want_y, final = wkv7(*tokens, pool[[3, 1, 0], 1])
    want_pool = pool.clone()
    want_y[1], want_pool[[3, 0], 1] = 0, final[[0, 2]]
    with watcher():
        y = advance(*tokens, pool[:, 1], slots=[3, -1, 0])
    assert_equal([y, pool], [want_y, want_pool])


@on_each_device
@pytest.mark.parametrize("watcher", [contextlib.nullcontext, Recorder], ids=["direct", "dispatched"])
def test_autograd_notices_that_advance_changed_the_pool(device, watcher):
    *tokens, pool = make_inputs(device)
    y, _ = wkv7(*leaves(tokens), pool)
    with watcher():
        advance(*tokens, pool)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@on_each_device
@pytest.mark.parametrize(("index", "name"), [(2, "k"), (6, "state")])
def test_advance_refuses_inputs_that_need_gradients(device, index, name):
    inputs = make_inputs(device)
    before, want = inputs[6].clone(), wkv7(*inputs)
    inputs[index].requires_grad_()
    with pytest.raises(ValueError, match=f"^{name} requires a gradient"):
        advance(*inputs)
    assert_equal([inputs[6]], [before])
    with torch.no_grad():
        assert_equal([advance(*inputs), inputs[6]], want)


@on_each_device
def test_advance_in_inference_mode(device):
    with torch.inference_mode():
        inputs = make_inputs(device, torch.bfloat16)
        want = wkv7(*inputs)
        assert_equal([advance(*inputs), inputs[6]], want)


@on_each_device
def test_states_has_no_gradient(device):
    inputs = leaves(make_inputs(device))
    history = wkv7cupy.states(*inputs[1:], decay="loglog", every=35)
    assert not history.requires_grad
    assert_close([history[:, 1]], [wkv7(*inputs)[1]], BOUNDS[torch.float32])


@on_each_device
def test_a_gradient_of_zeros_that_has_no_memory(device):
    inputs = leaves(make_inputs(device))
    for output in 0, 0, 1:
        assert not any(x.any() for x in torch.autograd.grad(wkv7(*inputs)[output].sgn().sum(), inputs))


@on_each_device
@pytest.mark.parametrize("index", [3, 6], ids=["v", "state"])
def test_tensors_whose_memory_does_not_hold_their_values(device, index):
    inputs = make_inputs(device)
    x = inputs[index]
    for lazy in torch._neg_view(x), torch._efficientzerotensor(x.shape, device=device):
        inputs[index] = torch.empty_like(x).copy_(lazy)
        want = wkv7(*inputs)
        inputs[index] = lazy
        assert_equal(wkv7(*inputs), want)
        if index == 6:
            with pytest.raises(ValueError, match="state is a negated view or a tensor of zeros"):
                advance(*inputs)


@pytest.mark.parametrize("name", ["r", "v", "state", "mask", "cu_seqlens"])
def test_a_meta_tensor_among_real_ones_is_refused(name):
    given = dict(zip([*"rwkvab", "state"], make_inputs(shape=(1, 5, 1, 4))))
    given |= {"mask": torch.ones(1, 5), "cu_seqlens": torch.tensor([0, 5])}
    with pytest.raises(ValueError, match=f"{name} (is )?on the meta device"):
        wkv7(**given | {name: given[name].to("meta")})


def test_meta_tensors_give_shapes():
    results = differentiate(wkv7, make_inputs("meta", torch.bfloat16))
    assert [(x.shape, x.dtype) for x in results[:2]] == [(SHAPE, torch.bfloat16), ((2, 2, 64, 64), torch.float32)]


def test_inputs_can_still_be_freed_as_fsdp_frees_them():
    inputs = make_inputs()
    wkv7(*inputs)
    assert all(x.untyped_storage().resizable() for x in inputs)


def test_refusals_name_their_cause():
    r, w, k, v, a, b, state = make_inputs()
    with pytest.raises(TypeError, match=r"torch\.autograd"):
        wkv7cupy.vjp(r, w, k, v, a, b, decay="log")
    with pytest.raises(TypeError, match=r"w is a numpy\.ndarray"):
        wkv7(r, w.numpy(), k, v, a, b)
    with pytest.raises(TypeError, match="complex64"):
        wkv7(r, w, k, v, a, b, state.to(torch.complex64))
    with pytest.raises(ValueError, match="decay is None"):
        wkv7cupy.wkv7(*leaves([r, w, k, v, a, b]), decay=None)
    with pytest.raises(ValueError, match="cu_seqlens ends at 71"):
        wkv7(*leaves(x[:1] for x in (r, w, k, v, a, b)), cu_seqlens=torch.tensor([0, 71]))
    with pytest.raises(ValueError, match="contiguous"):
        advance(r, w, k, v, a, b, state.transpose(0, 1))
