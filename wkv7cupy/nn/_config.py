"""The settings in a Hugging Face `config.json` that change what a model computes, read and written."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from . import _epsilons
from ._files import read_json

ARCHITECTURE = "Rwkv7ForCausalLM"  # the RWKV organisation's class

# Settings of flash-linear-attention and rwkv-publisher, each with the only value that is supported.
_FIXED = {
    "model_type": "rwkv7",
    "hidden_act": "sqrelu",
    "norm_first": True,
    "norm_bias": True,
    "attn": None,  # softmax attention in some layers
    "quantization_config": None,
}


class Config(NamedTuple):
    layer_norm_epsilon: float | None = None
    group_norm_epsilon: float | None = None
    tie_word_embeddings: bool = False

    def epsilon(self, norm: nn.LayerNorm | nn.GroupNorm) -> float:
        """The configuration's for this norm, or else its own."""
        if isinstance(norm, nn.LayerNorm):
            return self.layer_norm_epsilon or norm.eps
        head_size = norm.num_channels // norm.num_groups
        return self.group_norm_epsilon or (self.layer_norm_epsilon or 0) * head_size or norm.eps


def read(folder: Path, sizes: dict[str, int] | None = None) -> Config:
    """With a model's `sizes`, a configuration that describes another model is passed over."""
    if not (file := folder / "config.json").is_file():
        return Config()
    given = {key: value for key, value in read_json(file).items() if value is not None}
    is_rwkv = "rwkv" in str(given.get("model_type", "rwkv7")).lower()
    if sizes is not None and not (is_rwkv and all(given.get(key, size) == size for key, size in sizes.items())):
        return Config()
    try:
        return parsed(given)
    except ValueError as fault:
        raise ValueError(f"in {file}, {fault}") from None


def described(model: Any) -> dict[str, Any]:
    """A model's sizes and settings, by the RWKV organisation's names. `load` takes the sizes from the tensors."""
    block = model.blocks[-1]
    ranks = {"decay": "w1", "a": "a1", "v": "v1", "gate": "g1"}
    return {
        "vocab_size": model.vocab_size,
        "hidden_size": model.width,
        "num_hidden_layers": model.layers,
        "head_dim": model.head_size,
        "num_heads": model.width // model.head_size,
        "intermediate_size": block.ffn.key.out_features,
        **{
            f"{kind}_low_rank_dim": getattr(block.att, name).shape[1] if hasattr(block.att, name) else 1
            for kind, name in ranks.items()
        },
        "norm_eps": model.ln_out.eps,
        "group_norm_epsilon": block.att.ln_x.eps,
        "tie_word_embeddings": model.head.weight is model.emb.weight,
    }


def written(model: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """A folder's `config.json`. What the model does not decide comes from `settings`."""
    config = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0, **settings, **described(model)}
    config |= {"model_type": "rwkv7", "architectures": [ARCHITECTURE], "norm_bias": True}
    for key in "layer_norm_epsilon", "value_dim", "torch_dtype":  # other names for what is now given
        config.pop(key, None)
    for name, norm in _epsilons.norms(model).items():
        if norm.eps != (usual := config["group_norm_epsilon" if isinstance(norm, nn.GroupNorm) else "norm_eps"]):
            raise ValueError(
                f"{name}.eps is {norm.eps} and another norm's is {usual}, but a folder has one for each kind of norm. "
                "Save a .pth or a .safetensors"
            )
    if config["group_norm_epsilon"] == config["norm_eps"] * model.head_size:
        del config["group_norm_epsilon"]
    else:  # That class knows only `norm_eps`. Without it, it refuses the folder rather than compute something else.
        config |= {"layer_norm_epsilon": config["norm_eps"], "norm_eps": None}
    return config


def parsed(given: dict[str, Any]) -> Config:
    given = {key: value for key, value in given.items() if value is not None}
    for key, value in _FIXED.items():
        if given.get(key, value) != value:
            raise ValueError(f"{key} is {given[key]!r}, but only {value!r} is supported")
    width, value_widths = given.get("hidden_size"), given.get("value_dim", [])
    if width and any(each != width for each in (value_widths if isinstance(value_widths, list) else [value_widths])):
        raise ValueError(f"value_dim is {value_widths!r}, but only hidden_size, {width}, is supported")
    if (is_tied := given.get("tie_word_embeddings", False)) not in (True, False):
        raise ValueError(f"tie_word_embeddings is {is_tied!r}, but must be true or false")
    synonym, layer, group = (
        _epsilons.checked(key, given[key]) if key in given else None
        for key in ("norm_eps", "layer_norm_epsilon", "group_norm_epsilon")
    )
    if synonym and layer and synonym != layer:
        raise ValueError(f"norm_eps is {synonym} and layer_norm_epsilon is {layer}, but both set the layer norms")
    return Config(layer or synonym, group, is_tied)
