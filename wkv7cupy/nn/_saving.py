"""Writes a model as a pickle, as safetensors or as a Hugging Face folder. Only what `load` opens is written."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from . import _checkpoint, _config, _files, _names

Writer = Callable[[Path], Any]

_WEIGHTS = _files.FOLDER_WEIGHTS[0]


def save(model: Any, build: Callable[..., Any], path: str | os.PathLike[str]) -> None:
    path = Path(path).expanduser()
    if (suffix := path.suffix.lower()) not in (".pth", ".safetensors"):
        return save_folder(model, build, path, model.state_dict(), _earlier_settings(path))
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder, but its name is that of a file")
    if folder := _files.find(path)[1]:
        raise ValueError(f"{path} is read with the other files of {folder}: save to that folder, or by another name")
    tensors = _ordinary(_checked(build, path, model.state_dict()))
    path = path.resolve()  # a link stays, and its target is replaced
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    _write(path.parent, {path.name: partial(torch.save if suffix == ".pth" else _write_safetensors, tensors)})


def save_folder(
    model: Any,
    build: Callable[..., Any],
    folder: Path,
    state_dict: Mapping[str, Tensor],
    settings: dict[str, Any],
    others: Mapping[str, Writer] | None = None,
) -> None:
    """`settings` go into `config.json` where the model does not decide. The folder's other files stay."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file, but only a .pth or a .safetensors is saved as one")
    tensors = {name: x for name, x in _checked(build, folder, state_dict).items() if not name.endswith(".eps")}
    config = _config.written(model, settings)
    config["dtype"] = str(tensors["emb.weight"].dtype).removeprefix("torch.")
    if config["tie_word_embeddings"]:
        del tensors["head.weight"]
    width, rank = config["hidden_size"], config["v_low_rank_dim"]
    for name, shape in zip(_checkpoint.UNUSED, [(1, 1, width), (width, rank), (rank, width)]):
        tensors[name] = tensors["emb.weight"].new_zeros(shape)
    named = {("" if name == "head.weight" else "rwkv7.") + name: x for name, x in _ordinary(tensors).items()}
    text = json.dumps(config, indent=2, sort_keys=True) + "\n"
    old_shards = [shard for shard in _files.shards(folder, _WEIGHTS) if shard.parent == folder]
    writers: dict[str, Writer] = {_WEIGHTS: partial(_write_safetensors, named), **(others or {})}
    _write(folder.resolve(), writers | {"config.json": lambda file: file.write_text(text)})
    for file in folder / f"{_WEIGHTS}.index.json", *old_shards:
        if file.name != _WEIGHTS and file.name.endswith((".safetensors", ".index.json")):
            file.unlink(missing_ok=True)


def _earlier_settings(folder: Path) -> dict[str, Any]:
    """Such as token ids. Code that a folder names can still read it only if it was in this form."""
    with suppress(OSError, ValueError):
        if (settings := _files.read_json(folder / "config.json")).get("architectures") == [_config.ARCHITECTURE]:
            return settings
        if settings.get("model_type") == "rwkv7":
            return {key: value for key, value in settings.items() if key.endswith("_token_id")}
    return {}


def _checked(build: Callable[..., Any], path: Path, state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors by RWKV-LM's names."""
    found = _names.Checkpoint(path, {_names.unwrapped(name): x for name, x in state_dict.items()}, False)
    for name, x in found.tensors.items():
        if ".lora_" in name or ".base_layer." in name:
            raise ValueError(f"the model has an adapter, at {name}: save the result of its merge_and_unload()")
        if x.is_meta or hasattr(x, "device_mesh"):
            raise ValueError(f"{name} is sharded, or on the meta device: save a model that holds all of its weights")
    try:
        _checkpoint.empty_model(build, found._replace(tensors=dict(found.tensors)), _config.Config())
    except ValueError as fault:
        raise ValueError(f"the model is not saved, since it would not load: {fault}") from None
    return found.tensors


def _ordinary(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    taken: set[int] = set()
    return {name: _checkpoint.owned(x.detach().cpu(), taken) for name, x in tensors.items()}


def _write_safetensors(tensors: dict[str, Tensor], file: Path) -> None:
    safetensors.torch.save_file(tensors, file, {"format": "pt"})


def _write(folder: Path, writers: Mapping[str, Writer]) -> None:
    """Nothing is replaced until all the files are on the disk. One that is replaced keeps its mode."""
    if is_new := not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder.parent if is_new else folder) as temporary:
        (whole := Path(temporary, "whole")).mkdir()
        (blank := Path(temporary, "blank")).touch()  # has the usual mode, which safetensors does not give
        for name, write in writers.items():
            write(whole / name)
            with (whole / name).open("r+b") as written:
                os.fsync(written.fileno())
            shutil.copymode(folder / name if (folder / name).exists() else blank, whole / name)
        for name in [""] if is_new else writers:
            (whole / name).replace(folder / name)
