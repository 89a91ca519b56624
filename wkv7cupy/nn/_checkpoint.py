"""From a checkpoint's tensors to a model of their sizes, which takes them over one at a time."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch
from torch import nn

from . import _config, _epsilons, _files, _names
from ._layers import Ranks
from ._names import Checkpoint

Model = TypeVar("Model", bound=nn.Module)

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_UNUSED = ("blocks.0.att.v0", "blocks.0.att.v1", "blocks.0.att.v2")
_OTHER_VERSIONS = {"att.time_maa_x": "RWKV-6", "att.time_faaaa": "RWKV-5", "att.time_first": "RWKV-4 or RWKV-5"}
_ADAPTER_PART = re.compile(r"\.(lora_[AB]|lora_embedding_[AB]|lora\.[01]$)")  # PEFT's, and web-rwkv's
# The matrix, and its axis, that gives each size.
_SIZES = {
    "vocab_size": ("emb.weight", 0),
    "width": ("emb.weight", 1),
    "head_size": ("blocks.0.att.r_k", 1),
    "hidden": ("blocks.0.ffn.key.weight", 0),
    "w": ("blocks.0.att.w1", 1),
    "a": ("blocks.0.att.a1", 1),
    "v": ("blocks.1.att.v1", 1),
    "g": ("blocks.0.att.g1", 1),
}


def load(
    build: Callable[..., Model], path: str | os.PathLike[str], device: torch.device | str, dtype: torch.dtype | None
) -> Model:
    if dtype is not None and dtype not in _DTYPES:
        raise TypeError(f"dtype is {dtype!r}, but must be torch.float32, bfloat16, float16 or float64")
    torch.empty(0, device=device)  # so that a wrong device is refused before a long read
    found, config = _read(Path(path).expanduser())
    with torch.device("meta"):
        model = _build(build, found)
    _set_epsilons(model, found, config)
    shapes = {name: x.shape for name, x in model.named_parameters()}
    _check(found, shapes)

    if config.tie_word_embeddings:
        del shapes["head.weight"]
    dtype, weights = dtype or found.tensors["emb.weight"].dtype, {}
    for name, shape in shapes.items():  # Each is copied, since a pickle's tensors may share their memory.
        x = found.tensors.pop(name).detach().reshape(shape)
        weights[name] = nn.Parameter(x.to(device, dtype, copy=True, memory_format=torch.contiguous_format))
    weights.setdefault("head.weight", weights["emb.weight"])
    model.load_state_dict(weights, assign=True)
    return model


def _read(path: Path) -> tuple[Checkpoint, _config.Config]:
    files, folder = _files.find(path)
    config = _config.read(path) if folder == path else _config.Config()
    found = _names.read(path, files)
    _check_kind(found)
    if folder and folder != path:  # A file may merely lie beside another model's configuration.
        width = _size(found, "blocks.0.ffn.key.weight", 1)
        config = _config.read(folder, {"hidden_size": width, "num_hidden_layers": _layers(found)})
    for name in _UNUSED:
        found.tensors.pop(name, None)
    if config.tie_word_embeddings:
        _share_head(found)
    return found, config


def _check_kind(found: Checkpoint) -> None:
    """Say what a file is, where the first tensor that it lacks would not."""
    for mark, version in _OTHER_VERSIONS.items():
        if f"blocks.0.{mark}" in found.tensors:
            raise found.error(f"blocks.0.{mark}", f"belongs to {version}, but only RWKV-7 is supported")
    if not found.tensors:
        raise ValueError(f"{found.path} holds no tensors")
    if any(map(_ADAPTER_PART.search, found.tensors)):
        raise ValueError(f"{found.path} {_files.ADAPTER}")
    if all(name.endswith(".time_state") for name in found.tensors):
        raise ValueError(f"{found.path} holds tuned states, but not the weights of their model")
    if not any(name in found.tensors for name, _ in _SIZES.values()):
        first = found.label(next(iter(found.tensors)))
        raise ValueError(f"{found.path} holds no RWKV-7 model, but tensors such as {first}")


def _share_head(found: Checkpoint) -> None:
    """A file may hold the tied matrix under either name, or both."""
    names = "emb.weight", "head.weight"
    given = [found.tensors[name] for name in names if name in found.tensors]
    if len(given) == 2 and not torch.equal(*given):
        raise found.error(names[1], f"differs from {found.label(names[0])}, but config.json has tie_word_embeddings")
    found.tensors.update((name, x) for name in names for x in given[:1])


def _layers(found: Checkpoint) -> int:
    return len({match[1] for name in found.tensors if (match := re.match(r"blocks\.(\d+)\.", name))})


def _size(found: Checkpoint, name: str, axis: int) -> int:
    if name not in found.tensors:
        raise found.error(name, "is missing")
    shape = tuple(found.tensors[name].shape)
    if len(shape) != 2 or 0 in shape:
        raise found.error(name, f"has shape {shape}, but must be a matrix")
    return shape[axis]


def _build(build: Callable[..., Model], found: Checkpoint) -> Model:
    layers = _layers(found)
    sizes = {size: 1 if size == "v" and layers == 1 else _size(found, *source) for size, source in _SIZES.items()}
    if sizes["width"] % sizes["head_size"] or sizes["head_size"] > 256:
        width = f"the width of {found.label('emb.weight')}, {sizes['width']}"
        raise found.error(
            "blocks.0.att.r_k", f"has heads of {sizes['head_size']}, but they must be up to 256 and divide {width}"
        )
    return build(layers=layers, ranks=Ranks(*map(sizes.pop, Ranks._fields)), **sizes)


def _set_epsilons(model: nn.Module, found: Checkpoint, config: _config.Config) -> None:
    for name, norm in _epsilons.norms(model).items():
        if (stored := found.tensors.pop(f"{name}.eps", None)) is not None:
            norm.eps = _epsilons.checked(f"in {found.path}, {name}.eps", stored)
        else:
            head_size = norm.num_channels // norm.num_groups if isinstance(norm, nn.GroupNorm) else None
            norm.eps = config.epsilon(head_size) or norm.eps


def _check(found: Checkpoint, shapes: dict[str, torch.Size]) -> None:
    missing = [f"{found.label(name)} is missing" for name in shapes if name not in found.tensors]
    unknown = [f"{found.label(name)} is no part of this RWKV-7 model" for name in found.tensors if name not in shapes]
    if missing or unknown:  # both, since either may be the cause of the other
        raise ValueError(f"in {found.path}, {', and '.join(missing[:1] + unknown[:1])}")
    for name, x in found.tensors.items():
        if x.dtype not in _DTYPES:
            raise found.error(name, f"has dtype {x.dtype}, but quantised weights are not supported")
        shape = tuple(shapes[name])
        if x.shape != shape and not (len(shape) == 3 and x.shape == shape[2:]):  # a vector may lack its two 1s
            sources = {
                found.label(source)
                for source, axis in _SIZES.values()
                if source in shapes and source != name and shapes[source][axis] in shape
            }
            raise found.error(
                name, f"has shape {tuple(x.shape)}, but must be {shape} to fit {' and '.join(sorted(sources))}"
            )
