"""A `config.json` is honoured or refused, and the epsilons that it sets stay with the weights."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from checkpoints import as_fla, write, write_folder
from models import random_model, random_tokens
from torch_cases import assert_equal

from wkv7cupy.nn import RWKV7

DEFAULTS = 1e-5, 64e-5


@pytest.fixture
def weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return dict(random_model().state_dict())


def epsilons(model):
    """Fails unless all the layer norms agree, and all the group norms."""
    kinds = torch.nn.LayerNorm, torch.nn.GroupNorm
    (layer,), (group,) = ({norm.eps for norm in model.modules() if isinstance(norm, kind)} for kind in kinds)
    return layer, group


@pytest.mark.parametrize(
    ("config", "want"),
    [
        ({"norm_eps": 1e-3}, (1e-3, 8e-3)),
        ({"layer_norm_epsilon": 1e-3}, (1e-3, 8e-3)),
        ({"group_norm_epsilon": 1e-2}, (1e-5, 1e-2)),
        ({"norm_eps": 1e-3, "layer_norm_epsilon": 1e-3, "group_norm_epsilon": 1}, (1e-3, 1)),
        ({"norm_eps": None, "attn": None, "norm_bias": True, "hidden_size": 24, "value_dim": [24] * 3}, DEFAULTS),
    ],
)
def test_a_folder_and_its_file_have_the_configured_epsilons(weights, config, want):
    folder = write_folder(as_fla(weights), **config)
    assert epsilons(RWKV7.load(folder)) == epsilons(RWKV7.load(folder / "model.safetensors")) == want


def test_links_lead_to_the_configuration_from_either_end(weights):
    file = write_folder(weights, norm_eps=1e-3) / "model.safetensors"
    Path("latest.safetensors").symlink_to(file)
    assert epsilons(RWKV7.load("latest.safetensors")) == (1e-3, 8e-3)
    file.symlink_to(file.rename("blob").absolute())  # as in the Hub's cache
    assert epsilons(RWKV7.load(file)) == (1e-3, 8e-3)


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("other.safetensors", {}),
        ("model.pth", {}),
        ("model.safetensors", {"model_type": "gpt2"}),
        ("model.safetensors", {"hidden_size": 768}),
        ("model.safetensors", {"num_hidden_layers": 12}),
    ],
)
def test_another_models_configuration_does_not_count(weights, name, config):
    assert epsilons(RWKV7.load(write_folder(weights, name, layer_norm_epsilon=1e-3, **config) / name)) == DEFAULTS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"model_type": "rwkv6"}', "model_type is 'rwkv6'"),
        ('{"hidden_act": "gelu"}', "hidden_act is 'gelu'"),
        ('{"norm_bias": false}', "norm_bias is False"),
        ('{"norm_first": false}', "norm_first is False"),
        ('{"attn": {"layers": [1]}}', "attn is"),
        ('{"quantization_config": {}}', "quantization_config is"),
        ('{"hidden_size": 24, "value_dim": 48}', "value_dim is 48"),
        ('{"tie_word_embeddings": "no"}', "tie_word_embeddings is 'no'"),
        ('{"norm_eps": "1e-5"}', "norm_eps is '1e-5', but must be a positive number"),
        ('{"layer_norm_epsilon": [1]}', "layer_norm_epsilon is"),
        ('{"group_norm_epsilon": 0}', "group_norm_epsilon is 0"),
        ('{"norm_eps": NaN}', "norm_eps is nan"),
        ('{"norm_eps": 1e-5, "layer_norm_epsilon": 1e-6}', "both set the layer norms"),
        ("[]", "must hold a JSON object"),
        ("{", "is truncated"),
    ],
)
def test_what_cannot_be_honoured_is_refused(weights, text, message):
    folder = write_folder(weights)
    (folder / "config.json").write_text(text)
    for path in folder, folder / "model.safetensors":
        with pytest.raises(ValueError, match=rf"config\.json.*{message}"):
            RWKV7.load(path)


@pytest.mark.parametrize("left_out", ["head.weight", "emb.weight", None])
def test_tied_embeddings_are_one_parameter(weights, left_out):
    weights["head.weight"] = weights["emb.weight"].clone()
    held = {name: x for name, x in weights.items() if name != left_out}
    model = RWKV7.load(write_folder(as_fla(held), tie_word_embeddings=True) / "model.safetensors", dtype=torch.float64)
    assert model.head.weight is model.emb.weight
    assert_equal(model.state_dict().values(), [x.double() for x in weights.values()])


def test_tied_embeddings_that_differ_are_refused(weights):
    with pytest.raises(ValueError, match=r"lm_head\.weight differs from model\.embeddings\.weight"):
        RWKV7.load(write_folder(as_fla(weights), tie_word_embeddings=True))


@pytest.mark.parametrize("name", ["again.pth", "again.safetensors"])
def test_epsilons_survive_saving(weights, name):
    model, tokens = RWKV7.load(write_folder(weights, norm_eps=1e-6)), random_tokens(1, 5)
    again = RWKV7.load(write(model.state_dict(), name))
    assert epsilons(again) == (1e-6, 8e-6)
    assert_equal([again(tokens)[0]], [model(tokens)[0]])


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_records_and_restores_its_own_epsilons(weights, copied):
    original = RWKV7.load(write(weights, "model.pth"))
    source, target = copied(original), copied(original)
    source.blocks[1].att.ln_x.eps = 1e-7
    recorded = source.half().state_dict()
    target.load_state_dict(recorded)
    assert set(recorded) - set(weights) == {"blocks.1.att.ln_x.eps"}
    assert [block.att.ln_x.eps for block in target.blocks] == [64e-5, 1e-7, 64e-5]
    assert list(original.state_dict()) == list(weights)


def test_weights_that_record_no_epsilon_leave_the_models_own(weights):
    model = RWKV7.load(write_folder(weights, norm_eps=1e-3))
    model.load_state_dict(weights)
    assert epsilons(model) == (1e-3, 8e-3)


def test_a_recorded_epsilon_must_be_a_positive_number(weights):
    with pytest.raises(ValueError, match=r"model\.pth, ln_out\.eps is 0\.0"):
        RWKV7.load(write(weights | {"ln_out.eps": torch.tensor(0.0)}, "model.pth"))
