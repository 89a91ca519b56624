"""Loading by Hub id."""

from pathlib import Path

import hub
import pytest
import torch
from checkpoints import as_fla, write, write_folder
from models import random_model
from tokenizers import Tokenizer, models
from torch_cases import assert_equal

from wkv7cupy.__main__ import main
from wkv7cupy.nn import RWKV7, State

WEIGHTS = dict(random_model().state_dict())


@pytest.fixture
def sent(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with hub.serve(tmp_path / "hub", monkeypatch) as sent:
        yield sent


def publish(name="model.safetensors", shards=1, place="main"):
    (folder := Path("hub/org/name", place)).parent.mkdir(parents=True, exist_ok=True)
    write_folder(as_fla(WEIGHTS), name, shards, norm_eps=1e-3).rename(folder)
    (folder / "modeling_rwkv7.py").write_text("raise SystemExit")
    write(WEIGHTS, folder / "other.pth")
    return folder


@pytest.mark.parametrize(
    ("name", "shards", "inside"),
    [
        ("model.safetensors", 1, ""),
        ("model.safetensors", 2, ""),
        ("pytorch_model.bin", 2, ""),
        ("model.safetensors", 1, "/model.safetensors"),
        ("model.safetensors", 1, "/small"),
    ],
)
def test_only_a_folders_weights_and_configuration_are_fetched_and_only_once(sent, monkeypatch, name, shards, inside):
    folder = publish(name, shards, "main/small" if inside == "/small" else "main")
    needed = {path.name for path in folder.iterdir()} - {"modeling_rwkv7.py", "other.pth"}
    write(WEIGHTS, folder / ("pytorch_model.bin" if name == "model.safetensors" else "more.bin"))
    for is_offline in False, False, True:
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", is_offline)
        model = RWKV7.load(f"org/name{inside}")
        assert_equal(model.parameters(), WEIGHTS.values())
        assert model.ln_out.eps == 1e-3
        assert sorted(Path(file).name for file, _ in sent) == sorted(needed)


def test_one_file_of_a_revision_is_fetched_with_the_token(sent):
    write(WEIGHTS | {"ln_out.bias": torch.ones(24)}, publish(place="v2") / "other.pth")
    publish()
    assert RWKV7.load("org/name/other.pth", revision="v2", token="mine").ln_out.bias.eq(1).all()
    assert sent == [("other.pth", "Bearer mine")]


def test_offline_a_configuration_must_be_cached_or_known_to_be_absent(sent):
    (publish() / "config.json").unlink()
    assert RWKV7.load("org/name").ln_out.eps == RWKV7.load("org/name", local_files_only=True).ln_out.eps == 1e-5
    next(Path("hub/cache").rglob("config.json")).unlink()
    with pytest.raises(FileNotFoundError, match="there is no local org/name"):
        RWKV7.load("org/name", local_files_only=True)


def test_a_failure_says_what_was_tried(sent):
    (publish() / "model.safetensors").unlink()
    for name, message in [
        ("org/name", "name a file, as in org/name/model.pth"),
        ("org/name/absent.pth", "there is no local org/name/absent.pth, and the Hub did not give it"),
        ("org/absent", "there is no local org/absent, and the Hub did not give it"),
    ]:
        with pytest.raises(FileNotFoundError, match=message):
            RWKV7.load(name)
    with pytest.raises(TypeError, match="branch is no option"):
        RWKV7.load("org/name", branch="v2")


@pytest.mark.parametrize("name", ["runs/model.pth", "./org/name", Path("org/name"), "hub/name", "hub/a/model.pth"])
def test_a_mistyped_local_path_never_reaches_the_hub(sent, monkeypatch, name):
    publish()
    monkeypatch.delattr("wkv7cupy.nn._hub._Repository")
    with pytest.raises(FileNotFoundError, match=str(Path(name))):
        RWKV7.load(name)


def test_a_command_fetches_the_model_its_tokenizer_and_a_state(sent, capsys):
    folder, state = publish(), random_model()([[1, 2]])[1]
    Tokenizer(models.WordLevel({f"w{token}": token for token in range(50)}, "w0")).save(str(folder / "tokenizer.json"))
    write(state, folder / "state.pt")
    assert_equal(State.load("org/name/state.pt"), state)
    assert main(["generate", "org/name", "w3", "--state", "org/name/state.pt", "--tokens=1", "--temperature=0"]) == 0
    assert capsys.readouterr().out == f"w3w{RWKV7.load(folder)([[3]], state)[0].argmax()}\n"
