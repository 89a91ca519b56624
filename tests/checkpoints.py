"""Writes weights in the forms that other programs do."""

import json
import re
from pathlib import Path

import torch
from safetensors.torch import save_file

FLA_TOP = {"emb": "model.embeddings", "ln_out": "model.norm", "head": "lm_head"}
FLA_PARTS = {"ln0": "pre_norm", "ln1": "attn_norm", "ln2": "ffn_norm", "att": "attn", "ffn": "ffn"}
FLA_ATT = {"receptance": "r_proj", "key": "k_proj", "value": "v_proj", "output": "o_proj", "ln_x": "g_norm"}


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
    (save_file if str(path).lower().endswith(("safetensors", ".st")) else torch.save)(weights, path)
    return Path(path)


def as_web_rwkv(weights):
    return {name: x.T.contiguous() if re.search("[wavg][12]$", name) else x for name, x in weights.items()}
