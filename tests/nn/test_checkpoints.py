"""`RWKV7.load`: each form of checkpoint, and each way for one to be wrong."""

import json
import re
from pathlib import Path

import pytest
import torch
from models import random_model
from safetensors.torch import save_file
from torch_cases import assert_equal, on_each_device

from wkv7cupy.nn import RWKV7

FLA_TOP = {"emb": "model.embeddings", "ln_out": "model.norm", "head": "lm_head"}
FLA_PARTS = {"ln0": "pre_norm", "ln1": "attn_norm", "ln2": "ffn_norm", "att": "attn", "ffn": "ffn"}
FLA_ATT = {"receptance": "r_proj", "key": "k_proj", "value": "v_proj", "output": "o_proj", "ln_x": "g_norm"}


@pytest.fixture
def weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return dict(random_model(dtype=torch.bfloat16).state_dict())


def as_fla(weights, stacked=False):
    named = {}
    for name, x in weights.items():
        top, *rest = name.split(".")
        if top != "blocks":
            named[f"{FLA_TOP[top]}.{rest[0]}"] = x
            continue
        layer, part, own, *rest = rest
        if re.fullmatch("[wavg][012]", own):
            own, x = f"{own[0]}_lora.lora.{['2.bias', '0.weight', '2.weight'][int(own[1])]}", x.squeeze().t()
        elif part == "ffn" or own in ("k_k", "k_a"):
            x = x.squeeze()
        own = FLA_ATT.get(own, own) if part == "att" else own
        named[".".join(["model.layers", layer, FLA_PARTS[part], own, *rest])] = x.contiguous()
    for prefix in [name[:-1] for name in named if stacked and name.endswith("attn.x_r")]:
        named[f"{prefix}x"] = torch.stack([named.pop(prefix + letter).squeeze() for letter in "rwkvag"])
    return named


def write_folder(weights, name="model.safetensors", shards=1, **config):
    (folder := Path("folder")).mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": "rwkv7", **config}))
    files = {key: f"{place % shards}-" * (shards > 1) + name for place, key in enumerate(weights)}
    for file in set(files.values()):
        write({key: weights[key] for key in weights if files[key] == file}, folder / file)
    if shards > 1:
        (folder / f"{name}.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def write(weights, path):
    (save_file if str(path).endswith("safetensors") else torch.save)(weights, path)
    return Path(path)


def prefixed(prefix, weights):
    unused = {f"blocks.0.att.v{i}": weights[f"blocks.1.att.v{i}"].clone() for i in range(3)}
    return {prefix + name: x for name, x in (weights | unused).items()}


FORMS = {
    "pth": lambda weights: str(write(weights, "модель 1.pth")),
    "safetensors": lambda weights: write(weights, "model.safetensors"),
    "DeepSpeed's prefix": lambda weights: write(prefixed("_forward_module.", weights), "model.pth"),
    "another prefix": lambda weights: write(prefixed("rwkv7.", weights), "model.safetensors"),
    "folder": lambda weights: write_folder(as_fla(weights)),
    "sharded folder": lambda weights: write_folder(as_fla(weights), shards=3),
    "folder of pickles": lambda weights: write_folder(as_fla(weights), "pytorch_model.bin", 2),
    "folder with stacked blends": lambda weights: write_folder(as_fla(weights, stacked=True)),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_trainable_model(weights, form):
    model = RWKV7.load(FORMS[form](weights))
    assert (model.vocab_size, model.width, model.layers, model.head_size) == (50, 24, 3, 8)
    assert list(model.state_dict()) == list(weights)
    assert_equal(model.state_dict().values(), weights.values())
    assert all(x.requires_grad and x.is_contiguous() for x in model.parameters())


@on_each_device
def test_one_layer_in_another_dtype(tmp_path, device):
    want = random_model(layers=1)
    model = RWKV7.load(write(want.state_dict(), tmp_path / "model.pth"), device, torch.float16)
    assert_equal(model.parameters(), want.to(device, torch.float16).parameters())


def test_a_folders_epsilons_are_those_that_its_library_uses(weights):
    model = RWKV7.load(write_folder(as_fla(weights), norm_eps=1e-3))
    assert (model.ln_out.eps, model.blocks[0].ln0.eps, model.blocks[2].att.ln_x.eps) == (1e-3, 1e-3, 8e-3)


@pytest.mark.parametrize("name", ["model.pth", "model.safetensors"])
def test_a_model_does_not_depend_on_its_file(weights, name):
    model = RWKV7.load(path := write(weights, name))
    path.write_bytes(bytes(path.stat().st_size))
    assert_equal(model.parameters(), weights.values())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"emb.weight": None}, "emb.weight is missing"),
        ({"blocks.2.att.k_a": None}, "blocks.2.att.k_a is missing"),
        ({"blocks.1.ffn.s1": torch.ones(2)}, "blocks.1.ffn.s1 is no part of this RWKV-7 model"),
        ({"blocks.9.ln1.bias": torch.ones(24)}, "blocks.3.ln1.weight is missing, and blocks.9.ln1.bias is no part"),
        ({"blocks.0.att.time_maa_x": torch.ones(2)}, "blocks.0.att.time_maa_x belongs to RWKV-6"),
        ({"blocks.2.att.w2": torch.ones(24, 4)}, r"blocks.2.att.w2 has shape \(24, 4\), but must be \(4, 24\)"),
        ({"blocks.0.att.a1": torch.ones(24, 9)}, r"must be \(9, 24\) to fit blocks.0.att.a1"),
        ({"blocks.0.att.r_k": torch.ones(24)}, r"blocks.0.att.r_k has shape \(24,\), but must be a matrix"),
        ({"blocks.0.att.r_k": torch.ones(3, 7)}, "blocks.0.att.r_k has heads of 7"),
        ({"head.weight": torch.ones(50, 24, dtype=torch.int8)}, "head.weight has dtype torch.int8"),
        ({"rwkv7.head.weight": torch.ones(50, 24)}, "head.weight is given again, as rwkv7.head.weight"),
        ({"epoch": 3}, "epoch is a int, but a checkpoint holds only tensors"),
    ],
)
def test_a_wrong_tensor_is_named(weights, changes, message):
    with pytest.raises(ValueError, match=f"model.pth, .*{message}"):
        RWKV7.load(write({name: x for name, x in (weights | changes).items() if x is not None}, "model.pth"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.pop("model.layers.1.attn.w_lora.lora.2.bias"), "model.layers.1.attn.w_lora.lora.2.bias.* missing"),
        (lambda x: x.pop("model.layers.2.ffn.key.weight"), "model.layers.2.ffn.key.weight.* missing"),
        (lambda x: x.pop("lm_head.weight"), "lm_head.weight.* missing"),
        (lambda x: x.update({"model.layers.1.attn.q_proj.weight": torch.ones(1)}), "model.layers.1.attn.q_proj.weight"),
        (lambda x: x.update({"model.layers.1.attn.o_proj.weight": torch.ones(1)}), "attn.o_proj.weight.* has shape"),
    ],
)
def test_a_folders_wrong_tensor_has_the_folders_name(weights, change, message):
    change(named := as_fla(weights))
    with pytest.raises(ValueError, match=message):
        RWKV7.load(write_folder(named))


@pytest.mark.parametrize("name", ["model.pth", "model.safetensors"])
@pytest.mark.parametrize("kept", [0, 3, 2000, -1000, -1])
def test_a_truncated_file_is_named(weights, name, kept):
    path = write(weights, name)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match=f"{name} .*is no checkpoint"):
        RWKV7.load(path)


class Code:
    def __reduce__(self):
        return open, ("ran", "w")


def test_no_code_in_a_file_is_run(weights):
    with pytest.raises(ValueError, match="None of its code was run"):
        RWKV7.load(write(weights | {"head.weight": Code()}, "model.pth"))
    assert not Path("ran").exists()


def test_other_things_that_are_no_checkpoint(weights):
    with pytest.raises(FileNotFoundError, match=r"absent\.pth"):
        RWKV7.load("absent.pth")
    with pytest.raises(FileNotFoundError, match=r"has no model\.safetensors"):
        RWKV7.load(".")
    with pytest.raises(ValueError, match="holds a list"):
        RWKV7.load(write([], "list.pth"))
    with pytest.raises(TypeError, match="dtype is 'bf16'"):
        RWKV7.load("list.pth", dtype="bf16")
    folder = write_folder(as_fla(weights), shards=2)
    (folder / "1-model.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"1-model\.safetensors"):
        RWKV7.load(folder)
    for config, message in ('{"model_type": "rwkv6"}', "model_type is 'rwkv6'"), ("{", r"config\.json is truncated"):
        (folder / "config.json").write_text(config)
        with pytest.raises(ValueError, match=message):
            RWKV7.load(folder)
