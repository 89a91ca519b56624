"""The settings in a Hugging Face `config.json` that change what a model computes. Its tensors give the sizes."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

from . import _epsilons
from ._files import read_json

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

    def epsilon(self, head_size: int | None) -> float | None:
        """That of a group norm over such heads, or with None of a layer norm, if the configuration gives it."""
        if head_size is None:
            return self.layer_norm_epsilon
        return self.group_norm_epsilon or (self.layer_norm_epsilon and self.layer_norm_epsilon * head_size)


def read(folder: Path, sizes: dict[str, int] | None = None) -> Config:
    """With a model's `sizes`, a configuration that describes another model is passed over."""
    if not (file := folder / "config.json").is_file():
        return Config()
    given = {key: value for key, value in read_json(file).items() if value is not None}
    is_rwkv = "rwkv" in str(given.get("model_type", "rwkv7")).lower()
    if sizes is not None and not (is_rwkv and all(given.get(key, size) == size for key, size in sizes.items())):
        return Config()
    try:
        return _parsed(given)
    except ValueError as fault:
        raise ValueError(f"in {file}, {fault}") from None


def _parsed(given: dict[str, Any]) -> Config:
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
