"""Finds the files of a checkpoint, and reads the tensors in each under the names that it gives them."""

from __future__ import annotations

import json
import pickle
import zipfile
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from .._core.values import type_name

FOLDER_WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # what a `config.json` describes, in order of preference
_TRAINER_KEYS = ("state_dict", "model_state_dict", "model", "module")  # the weights, beside an optimiser's state
ADAPTER = "holds an adapter, such as a LoRA: merge it into its base model, and load that"


def find(path: Path) -> tuple[list[Path], Path | None]:
    """The files to read, and the Hugging Face folder whose weights they are, if any. One shard stands for all."""
    if not path.is_dir():  # A link comes first: in the Hub's cache, its target has neither name nor neighbours.
        return _with_folder(path) or _with_folder(path.resolve()) or ([path], None)
    for name in FOLDER_WEIGHTS:
        if files := [path / name] if (path / name).exists() else shards(path, name):
            return files, path
    if (path / "adapter_config.json").exists():
        raise ValueError(f"{path} {ADAPTER}")
    raise FileNotFoundError(f"{path} has no model.safetensors or pytorch_model.bin, nor an index of their shards")


def shards(folder: Path, name: str) -> list[Path]:
    if not (index := folder / f"{name}.index.json").exists():
        return []
    places = read_json(index).get("weight_map")
    if not places or not isinstance(places, dict) or not all(isinstance(shard, str) for shard in places.values()):
        raise ValueError(f"in {index}, weight_map must give the name of each tensor's file")
    return [folder / shard for shard in sorted(set(places.values()))]


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is truncated, or is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{file} holds a {type_name(content)}, but must hold a JSON object")
    return content


def read(file: Path) -> Any:
    """Nothing stays mapped from the file, so a model can be saved over the file that it came from."""
    file.open("rb").close()  # so that a file that cannot be opened is not called truncated
    if not (is_safetensors := file.suffix.lower() in (".safetensors", ".st")):
        _check_pickle(file)
    try:
        return _safetensors(file) if is_safetensors else torch.load(file, "cpu", weights_only=True, mmap=False)
    except pickle.UnpicklingError as error:
        raise ValueError(f"{file} holds more than tensors, or is no checkpoint. None of its code was run") from error
    except (safetensors.SafetensorError, RuntimeError, OSError, EOFError, LookupError, ValueError) as error:
        raise ValueError(f"{file} is truncated, or is no checkpoint: {error}") from error


def tensors_in(file: Path, entries: Any) -> dict[str, Tensor]:
    """`entries` is what the file holds."""
    if not isinstance(entries, dict):
        raise ValueError(f"{file} holds a {type_name(entries)}, but a checkpoint is a dictionary of a model's weights")
    if len(keys := [key for key in _TRAINER_KEYS if isinstance(entries.get(key), dict)]) > 1:
        raise ValueError(f"{file} holds both {keys[0]} and {keys[1]}, and either may be the weights")
    tensors = entries[keys[0]] if keys else entries
    for name, x in tensors.items():
        if not isinstance(name, str) or not isinstance(x, Tensor):
            raise ValueError(f"in {file}, {name} is a {type_name(x)}, but a checkpoint holds only tensors, by name")
    return tensors


def _with_folder(file: Path) -> tuple[list[Path], Path] | None:
    if file.name.lower() in FOLDER_WEIGHTS and file.with_name("config.json").exists():
        return [file], file.parent
    for name in FOLDER_WEIGHTS:
        if file.suffix == Path(name).suffix and file in (files := shards(file.parent, name)):
            return files, file.parent
    return None


def _check_pickle(file: Path) -> None:
    if torch.__version__ < "2.6":
        raise ValueError(
            f"{file} would be read as a pickle, and PyTorch {torch.__version__} can run code in one even with "
            "weights_only=True. Upgrade to PyTorch 2.6 or later, or convert a file that you trust to safetensors"
        )
    try:
        with zipfile.ZipFile(file) as archive:
            is_program = any(name.endswith("/constants.pkl") for name in archive.namelist())
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError):
        return  # PyTorch's older format, or a damaged file, which `torch.load` reports
    if is_program:
        raise ValueError(f"{file} is a TorchScript archive, which holds code: save the model's state_dict() instead")


def _safetensors(file: Path) -> dict[str, Tensor]:
    """Each has a mapping of its own, or the pages read so far would stay in memory beside their copies."""
    tensors = {}
    for name in safetensors.safe_open(file, "pt").keys():  # noqa: SIM118
        with safetensors.safe_open(file, "pt") as opened:
            tensors[name] = opened.get_tensor(name).clone()
    return tensors
