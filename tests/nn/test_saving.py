"""`RWKV7.save`."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
from checkpoints import as_fla, write_folder
from models import oracle, random_model, random_tokens
from torch_cases import assert_close, assert_equal

from wkv7cupy.nn import RWKV7

each_form = pytest.mark.parametrize("name", ["model.pth", "model.safetensors", "rwkv7-0.1B"])


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return random_model()


def files():
    return {str(path): path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def assert_same_model(got, want):
    assert list(got.state_dict()) == list(want.state_dict())
    assert_equal(got.state_dict().values(), want.state_dict().values())


@each_form
@pytest.mark.parametrize(("dtype", "layers"), [(torch.float32, 3), (torch.bfloat16, 1)])
def test_what_is_saved_loads(model, name, dtype, layers):
    (model := random_model(dtype=dtype, layers=layers)).save(name)
    assert_same_model(RWKV7.load(name), model)
    assert [path.name for path in Path().iterdir()] == [name]


def test_a_file_is_ordinary_whatever_the_models_memory_and_wrappers(model):
    want, tokens = random_model(), random_tokens(1, 5)
    torch.nn.utils.vector_to_parameters(torch.nn.utils.parameters_to_vector(want.parameters()), model.parameters())
    model.lay_out_for_decoding().blocks[1] = torch.nn.ModuleDict({"_orig_mod": model.blocks[1]})
    model.save("model.pth")
    stored = torch.load("model.pth")
    assert list(stored) == list(want.state_dict())
    assert all(x.is_contiguous() and x.untyped_storage().nbytes() == x.nbytes for x in stored.values())
    assert_close([oracle(Path("model.pth"))(tokens[0].tolist())[0]], [want(tokens)[0][0]], 1e-5)


def test_a_folder_has_the_published_names_and_settings(model):
    random_model(width=128, head_size=64, layers=2).lay_out_for_decoding().save("new/folder")
    assert json.loads(Path("new/folder/config.json").read_text()) == {
        **{"model_type": "rwkv7", "architectures": ["Rwkv7ForCausalLM"], "dtype": "float32", "vocab_size": 50},
        **{"hidden_size": 128, "num_hidden_layers": 2, "head_dim": 64, "num_heads": 2, "intermediate_size": 40},
        **{"decay_low_rank_dim": 4, "a_low_rank_dim": 5, "v_low_rank_dim": 6, "gate_low_rank_dim": 7},
        **{"norm_eps": 1e-5, "norm_bias": True, "tie_word_embeddings": False},
        **{"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0},
    }
    stored = safetensors.torch.load_file("new/folder/model.safetensors")
    assert [name for name in stored if not name.startswith("rwkv7.")] == ["head.weight"]
    assert [stored[f"rwkv7.blocks.0.att.v{i}"].shape for i in range(3)] == [(1, 1, 128), (128, 6), (6, 128)]


@each_form
@pytest.mark.parametrize("config", [{"norm_eps": 1e-3}, {"norm_eps": 1e-3, "group_norm_epsilon": 0.5}])
def test_epsilons_and_tied_embeddings_are_kept(model, name, config):
    weights = {key: x for key, x in model.state_dict().items() if key != "head.weight"}
    (model := RWKV7.load(write_folder(weights, tie_word_embeddings=True, **config))).save(name)
    assert_same_model(again := RWKV7.load(name), model)
    if Path(name).is_dir():
        assert again.head.weight is again.emb.weight
        is_published_form = json.loads(Path(name, "config.json").read_text())["norm_eps"] is not None
        assert is_published_form == ("group_norm_epsilon" not in config)


def test_a_folder_refuses_an_epsilon_that_only_one_norm_has(model):
    model.blocks[1].ln2.eps = 1e-3
    with pytest.raises(ValueError, match=r"blocks\.1\.ln2\.eps is 0\.001 .* Save a \.pth"):
        model.save("folder")
    assert not files()


@each_form
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.head.add_module("lora_A", torch.nn.Linear(1, 1)), "an adapter.*merge_and_unload"),
        (lambda model: model.add_module("value_head", torch.nn.Linear(1, 1)), "value_head.weight is no part"),
        (lambda model: setattr(model, "head", torch.nn.Linear(24, 2, False)), "head.weight has shape"),
        (lambda model: model.to("meta"), "meta device"),
    ],
)
def test_what_would_not_load_is_not_written(model, name, change, message):
    change(model)
    with pytest.raises(ValueError, match=message):
        model.save(name)
    assert not files()


@each_form
@pytest.mark.parametrize("exists", [False, True])
def test_a_failed_save_leaves_all_as_it_was(model, monkeypatch, name, exists):
    def fill_the_disk(*arguments):
        next(each for each in arguments if isinstance(each, Path)).write_bytes(b"half")
        raise OSError("no space left")

    if exists:
        random_model(layers=1).save(name)
    before = files()
    last_write = {".pth": "torch.save", ".safetensors": "safetensors.torch.save_file", ".1B": "pathlib.Path.write_text"}
    monkeypatch.setattr(last_write[Path(name).suffix], fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        model.save(name)
    assert files() == before


@each_form
def test_saving_keeps_a_mode_and_follows_a_link(model, name):
    random_model(layers=1).save(target := Path(f"old-{name}"))
    weights = target / "model.safetensors" if target.is_dir() else target
    (usual := Path("usual")).touch()
    assert weights.stat().st_mode == usual.stat().st_mode
    weights.chmod(0o640)
    (link := Path(name)).symlink_to(target)
    model.save(link)
    assert link.is_symlink() and weights.stat().st_mode & 0o777 == 0o640
    assert_same_model(RWKV7.load(target), model)


def test_a_folder_keeps_its_other_files_and_loses_its_old_shards(model):
    old = as_fla(random_model(layers=2).state_dict())
    folder = write_folder(old, shards=2, eos_token_id=7, norm_eps=0.1, auto_map={"AutoModel": "theirs.Model"})
    (folder / "tokenizer.json").write_text("mine")
    for _ in range(2):
        model.save(folder)
        assert {path.name for path in folder.iterdir()} == {"config.json", "model.safetensors", "tokenizer.json"}
        config = json.loads((folder / "config.json").read_text())
        assert config["eos_token_id"] == 7 and "auto_map" not in config
        assert_same_model(RWKV7.load(folder), model)


def test_a_path_that_cannot_be_meant_is_refused(model):
    model.save("folder")
    Path("file").write_text("mine"), Path("folder.pth").mkdir()
    before = files()
    for path, error, message in [
        ("file", NotADirectoryError, "file is a file"),
        ("folder.pth", IsADirectoryError, "is a folder"),
        ("absent/model.pth", FileNotFoundError, "there is no folder"),
        ("folder/model.safetensors", ValueError, "save to that folder"),
    ]:
        with pytest.raises(error, match=message):
            model.save(path)
    assert files() == before
