"""Tuned states, alone and in a checkpoint, and `State`'s methods."""

import pytest
import torch
from checkpoints import as_web_rwkv, write
from models import oracle, random_model, random_tokens
from torch_cases import assert_close, assert_equal, on_each_device, random

from wkv7cupy.nn import RWKV7, State

WKV = random((3, 1, 3, 8, 8))
START = State(WKV, *torch.zeros(2, 3, 1, 24))
TUNED = {f"blocks.{layer}.att.time_state": x[0].clone() for layer, x in enumerate(WKV)}


@pytest.fixture
def plain(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return random_model()


@on_each_device
def test_a_checkpoint_starts_from_its_tuned_states(plain, device):
    model = RWKV7.load(write(plain.state_dict() | TUNED, "model.pth"), device)
    plain, start, tokens = plain.to(device), START.to(device), random_tokens(2, 6, device=device)
    for rows, options in (tokens, {}), (tokens[:1], {"cu_seqlens": [0, 2, 6]}), (tokens, {"targets": tokens}):
        assert_equal([model(rows, **options)[0]], [plain(rows, start, **options)[0]])
    assert_equal([model(tokens, plain.new_pool(2))[0]], [plain(tokens)[0]])
    assert_equal(model.new_pool(2), State.cat([start, start]))
    options = {"seed": 0, "max_batch": 1, "logprobs": True}
    got, want, untuned = (
        [reply.logprobs for reply in each.generate(tokens, 3, state=state, **options)]
        for each, state in [(model, None), (plain, start), (plain, None)]
    )
    assert got == want != untuned


@pytest.mark.parametrize("name", ["again.pth", "again.safetensors", "folder"])
def test_they_are_merged_saved_and_restored_without_rounding(plain, name):
    model, fresh = plain.bfloat16(), random_model()
    model.load_state_dict(TUNED, strict=False)
    model.save(name)
    fresh.load_state_dict(model.state_dict())
    for state in RWKV7.load(name).new_pool(1), State.load(name), fresh.new_pool(1):
        assert_equal([state.wkv], [WKV])


def test_the_axes_are_those_of_the_rwkv_package(plain):
    """What it remembers after some tokens, stored as RWKV-PEFT stores a tuned state, is what this model does."""
    tokens = random_tokens(1, 4)
    wkv = oracle(write(plain.state_dict(), "model.pth"))(tokens[0].tolist())[1][0]
    assert_close([State.load(write(dict(zip(TUNED, wkv)), "tuned.pth")).wkv], [plain(tokens)[1].wkv], 1e-5)


def test_each_form_gives_the_same_state(plain):
    rounded = START._replace(wkv=WKV.half().float())
    transposed = {name: x.mT.contiguous().half() for name, x in TUNED.items()}
    merged = write(as_web_rwkv(plain.state_dict()) | transposed, "model.st")
    assert_equal(RWKV7.load(merged).new_pool(1), rounded)
    for path, want in [
        (write(START, "saved.pt"), START),
        (write(TUNED, "tuned.safetensors"), START),
        (write({"state_dict": {f"model.{name}": x for name, x in TUNED.items()}}, "last.ckpt"), START),
        (write(transposed, "tuned.st"), rounded),
        (merged, rounded),
    ]:
        assert_equal(State.load(path).to("cpu"), want)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"blocks.1.att.time_state": None}, r"blocks\.1\.att\.time_state is missing"),
        ({"blocks.1.att.time_state": torch.ones(3, 8, 4)}, r"blocks\.1\.att\.time_state .*\(3, 8, 4\)"),
        ({"blocks.2.att.time_state": torch.ones(3, 8, 8).int()}, "int32"),
        ({"blocks.0.att.time_maa_x": torch.ones(1)}, "RWKV-6"),
    ],
)
def test_a_wrong_one_is_named(plain, changes, message):
    tuned = {name: x for name, x in (TUNED | changes).items() if x is not None}
    with pytest.raises(ValueError, match=message):
        State.load(write(tuned, "tuned.pth"))
    with pytest.raises(ValueError, match=message):
        RWKV7.load(write(plain.state_dict() | tuned, "model.pth"))


def test_other_files_are_no_state(plain):
    with pytest.raises(ValueError, match=r"rename it to \.safetensors"):
        State.load(write(TUNED, "tuned.st"))
    with pytest.raises(ValueError, match="not the three tensors"):
        State.load(write(START[:2], "two.pt"))
    with pytest.raises(ValueError, match="neither a State nor tuned states"):
        State.load(write({}, "empty.pth"))


@on_each_device
def test_select_copies_and_cat_joins(device):
    state = random_model()(random_tokens(3, 2))[1].to(device)
    for sequences, rows in (
        (1, [1]),
        (-1, [2]),
        (slice(2), [0, 1]),
        ([], []),
        (torch.tensor([2, 2], device=device), [2, 2]),
    ):
        assert_equal(state.select(sequences), [x[:, rows] for x in state])
    assert_equal(State.cat(state.select(row) for row in range(3)), state)
    assert state.select(slice(None)).wkv.data_ptr() != state.wkv.data_ptr() and state.select(0).wkv.requires_grad
    with pytest.raises(IndexError):
        state.select(3)
    with pytest.raises(TypeError, match="list of one or more States"):
        State.cat(state)
