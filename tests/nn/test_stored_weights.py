"""A model's stored `state_dict` still opens whole. Commit e748d2c wrote the file, and gave the logits."""

import torch
from calls import ROOT
from torch_cases import assert_close, assert_equal

from wkv7cupy.nn import RWKV7, Ranks, State

FILE = ROOT / "tests" / "project" / "stored" / "model_weights.pth"
TOKENS, LAST_LOGITS = [3, 1, 4, 1, 5, 2], [-1.114088, -0.753679, -0.1964, 0.412197, 0.913159, 1.175497]


def test_version_1_gives_the_same_logits_and_is_what_a_default_model_writes():
    stored, built = torch.load(FILE, weights_only=True), RWKV7(6, 4, 2, 2, ranks=Ranks(1, 2, 3, 5), hidden=7)
    built.load_state_dict(stored)
    for model in built, RWKV7.load(FILE):
        assert_close([model([TOKENS])[0][0, -1]], [torch.tensor(LAST_LOGITS)], 1e-5)
        assert list(model.state_dict()) == list(stored)
        assert_equal(model.state_dict().values(), stored.values())


def test_version_2_adds_each_changed_epsilon(tmp_path):
    changed = {"ln_out.eps": 1e-6, "blocks.1.att.ln_x.eps": 1e-3}
    added = {name: torch.tensor(value, dtype=torch.float64) for name, value in changed.items()}
    torch.save(torch.load(FILE, weights_only=True) | added, tmp_path / "model.pth")
    model = RWKV7.load(tmp_path / "model.pth")
    assert (model.ln_out.eps, model.blocks[1].att.ln_x.eps, model.blocks[0].att.ln_x.eps) == (1e-6, 1e-3, 64e-5)
    assert {name: x.item() for name, x in model.state_dict().items() if name.endswith(".eps")} == changed


def test_version_2_adds_tuned_states(tmp_path):
    tuned = torch.arange(16.0).view(2, 2, 2, 2)
    added = {"blocks.0.att.time_state": tuned[0], "blocks.1.att.time_state": tuned[1]}
    torch.save(torch.load(FILE, weights_only=True) | added, tmp_path / "model.pth")
    model = RWKV7.load(tmp_path / "model.pth")
    assert_equal([model.new_pool(1).wkv[:, 0], *map(model.state_dict().get, added)], [tuned, *added.values()])


def test_a_stored_state_opens_with_load():
    file = FILE.with_name("model_state.pt")
    assert_equal(State.load(file), torch.load(file, weights_only=True))
