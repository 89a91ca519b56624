"""From a checkpoint's tensors to a model of their sizes, which takes them over one at a time."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch
from torch import nn

from . import _files
from ._layers import Ranks

Model = TypeVar("Model", bound=nn.Module)

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_UNUSED = ("blocks.0.att.v0", "blocks.0.att.v1", "blocks.0.att.v2")
_OTHER_VERSIONS = {"att.time_maa_x": "RWKV-6", "att.time_faaaa": "RWKV-5", "att.time_first": "RWKV-4 or RWKV-5"}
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
    found = _files.read(Path(path).expanduser())
    for name in _UNUSED:
        found.tensors.pop(name, None)
    for mark, version in _OTHER_VERSIONS.items():
        if f"blocks.0.{mark}" in found.tensors:
            raise found.error(f"blocks.0.{mark}", f"belongs to {version}, but only RWKV-7 is supported")
    with torch.device("meta"):
        model = _build(build, found)
    shapes = {name: x.shape for name, x in model.named_parameters()}
    _check(found, shapes)

    dtype, weights = dtype or found.tensors["emb.weight"].dtype, {}
    for name, shape in shapes.items():
        weights[name] = found.tensors.pop(name).detach().reshape(shape).contiguous().to(device, dtype)
    model.load_state_dict(weights, assign=True)
    if found.norm_eps is not None:
        for norm in model.modules():
            if isinstance(norm, nn.LayerNorm):
                norm.eps = found.norm_eps
            elif isinstance(norm, nn.GroupNorm):
                norm.eps = found.norm_eps * norm.num_channels / norm.num_groups
    return model


def _build(build: Callable[..., Model], found: _files.Checkpoint) -> Model:
    layers = len({match[1] for name in found.tensors if (match := re.match(r"blocks\.(\d+)\.", name))})
    sizes = {"v": 1}  # which a model of one layer does not have
    for size, (name, axis) in _SIZES.items():
        if size == "v" and layers == 1:
            continue
        if name not in found.tensors:
            raise found.error(name, "is missing")
        shape = tuple(found.tensors[name].shape)
        if len(shape) != 2 or 0 in shape:
            raise found.error(name, f"has shape {shape}, but must be a matrix")
        sizes[size] = shape[axis]
    if sizes["width"] % sizes["head_size"] or sizes["head_size"] > 256:
        width = f"the width of {found.label('emb.weight')}, {sizes['width']}"
        raise found.error(
            "blocks.0.att.r_k", f"has heads of {sizes['head_size']}, but they must be up to 256 and divide {width}"
        )
    return build(layers=layers, ranks=Ranks(*map(sizes.pop, Ranks._fields)), **sizes)


def _check(found: _files.Checkpoint, shapes: dict[str, torch.Size]) -> None:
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
