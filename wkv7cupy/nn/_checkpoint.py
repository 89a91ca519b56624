"""From a checkpoint's tensors to a model of their sizes, which takes them over one at a time."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, nn

from . import _config, _epsilons, _files, _names, _tuned
from ._names import Checkpoint

Model = TypeVar("Model", bound=nn.Module)

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
UNUSED = ("blocks.0.att.v0", "blocks.0.att.v1", "blocks.0.att.v2")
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


def load(build: Callable[..., Model], path: Path, device: torch.device | str, dtype: torch.dtype | None) -> Model:
    found, config = _read(path)
    model = empty_model(build, found, config)
    dtype, weights, taken = dtype or found.tensors["emb.weight"].dtype, dict[str, Tensor](), set[int]()
    for name, like in [*model.named_parameters(), *model.named_buffers()]:
        if name == "head.weight" and config.tie_word_embeddings:
            weights[name] = weights["emb.weight"]
            continue
        is_parameter = isinstance(like, nn.Parameter)  # or a tuned state, which is not rounded to 16 bits
        x = found.tensors.pop(name).detach().reshape(like.shape)
        x = owned(x.to(device, dtype if is_parameter else torch.promote_types(dtype, torch.float32)), taken)
        weights[name] = nn.Parameter(x) if is_parameter else x
    model.load_state_dict(weights, assign=True)
    return model


def check_request(device: torch.device | str, dtype: torch.dtype | None) -> None:
    """Before a long download or read."""
    if dtype is not None and dtype not in _DTYPES:
        raise TypeError(f"dtype is {dtype!r}, but must be torch.float32, bfloat16, float16 or float64")
    torch.empty(0, device=device)


def empty_model(build: Callable[..., Model], found: Checkpoint, config: _config.Config) -> Model:
    """One on the meta device, with a place for each of these tensors. Their epsilons are taken out."""
    with torch.device("meta"):
        model = _build(build, found)
    _set_epsilons(model, found, config)
    _tuned.make_room(model, found.tensors)
    _check(found, {name: x.shape for name, x in (*model.named_parameters(), *model.named_buffers())})
    return model


def owned(x: Tensor, taken: set[int]) -> Tensor:
    """Return `x` if it is contiguous and has its memory to itself, or else a copy. `taken` has earlier addresses."""
    if not x.is_contiguous() or x.untyped_storage().nbytes() != x.nbytes or x.data_ptr() in taken:
        x = x.clone(memory_format=torch.contiguous_format)
    taken.add(x.data_ptr())
    return x


def load_state(path: Path) -> tuple[Tensor, ...]:
    """The fields of a saved `State`, or of a checkpoint's tuned states."""
    contents = [(file, _files.read(file)) for file in _files.find(path)[0]]
    if isinstance(saved := contents[0][1], tuple):
        if [x.dim() if isinstance(x, Tensor) else None for x in saved] != [5, 3, 3]:
            raise ValueError(f"{path} holds a tuple, but not the three tensors of a whole model's State")
        return tuple(x.detach() for x in saved)
    found = _names.read(path, contents)
    if not any(name.endswith(_tuned.NAME) for name in found.tensors):
        raise ValueError(f"{path} holds neither a State nor tuned states, such as {_tuned.key(0)}")
    _check_version(found)
    layers: list[Tensor] = []
    for name in map(_tuned.key, range(max(_layers(found), 1))):
        if (x := found.tensors.get(name)) is None:
            raise found.error(name, "is missing")
        if x.dtype not in _DTYPES or x.dim() != 3 or x.shape[1] != x.shape[2] or x.shape != [*layers, x][0].shape:
            raise found.error(name, f"is {x.dtype} {tuple(x.shape)}, but must be [H, N, N] floats, alike in all layers")
        layers.append(x.detach())
    return _tuned.as_state(layers)


def _read(path: Path) -> tuple[Checkpoint, _config.Config]:
    files, folder = _files.find(path)
    config = _config.read(path) if folder == path else _config.Config()
    found = _names.read(path, ((file, _files.read(file)) for file in files))
    _check_kind(found)
    if folder and folder != path:  # A file may merely lie beside another model's configuration.
        width = _size(found, "blocks.0.ffn.key.weight", 1)
        config = _config.read(folder, {"hidden_size": width, "num_hidden_layers": _layers(found)})
    for name in UNUSED:
        found.tensors.pop(name, None)
    if config.tie_word_embeddings:
        _share_head(found)
    return found, config


def _check_version(found: Checkpoint) -> None:
    for mark, version in _OTHER_VERSIONS.items():
        if f"blocks.0.{mark}" in found.tensors:
            raise found.error(f"blocks.0.{mark}", f"belongs to {version}, but only RWKV-7 is supported")


def _check_kind(found: Checkpoint) -> None:
    """Say what a file is, where the first tensor that it lacks would not."""
    _check_version(found)
    if not found.tensors:
        raise ValueError(f"{found.path} holds no tensors")
    if any(map(_ADAPTER_PART.search, found.tensors)):
        raise ValueError(f"{found.path} {_files.ADAPTER}")
    if all(name.endswith(".time_state") for name in found.tensors):
        raise ValueError(f"{found.path} holds tuned states, but no weights: open it with State.load")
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
    return build(layers=layers, ranks=tuple(map(sizes.pop, "wavg")), **sizes)


def _set_epsilons(model: nn.Module, found: Checkpoint, config: _config.Config) -> None:
    for name, norm in _epsilons.norms(model).items():
        if (stored := found.tensors.pop(f"{name}.eps", None)) is not None:
            norm.eps = _epsilons.checked(f"in {found.path}, {name}.eps", stored)
        else:
            norm.eps = config.epsilon(norm)


def _check(found: Checkpoint, shapes: dict[str, torch.Size]) -> None:
    missing = [f"{found.label(name)} is missing" for name in shapes if name not in found.tensors]
    unknown = [f"{found.label(name)} is no part of this RWKV-7 model" for name in found.tensors if name not in shapes]
    if missing or unknown:  # both, since either may be the cause of the other
        raise ValueError(f"in {found.path}, {', and '.join(missing[:1] + unknown[:1])}")
    for name, x in found.tensors.items():
        if x.dtype not in _DTYPES:
            raise found.error(name, f"has dtype {x.dtype}, but quantised weights are not supported")
        shape = tuple(shapes[name])
        if x.shape != shape and (1, 1, *x.shape) != shape:  # a vector may lack its two 1s
            sources = {
                found.label(source)
                for source, axis in _SIZES.values()
                if source in shapes and source != name and shapes[source][axis] in shape
            }
            raise found.error(
                name, f"has shape {tuple(x.shape)}, but must be {shape} to fit {' and '.join(sorted(sources))}"
            )
