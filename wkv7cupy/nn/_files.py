"""Reads the files of a checkpoint into tensors with RWKV-LM's names and axes."""

from __future__ import annotations

import json
import pickle
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
from torch import Tensor

from .._core.values import type_name

_WRAPPERS = re.compile(r"^((_forward_module|rwkv7|module|_orig_mod)\.)+")
# Parts of flash-linear-attention's names, and RWKV-LM's. They are replaced in this order.
_FLA = [
    (".model.embeddings.", ".emb."),
    (".model.norm.", ".ln_out."),
    (".lm_head.", ".head."),
    (".model.layers.", ".blocks."),
    (".pre_norm.", ".ln0."),
    (".attn_norm.", ".ln1."),
    (".ffn_norm.", ".ln2."),
    (".attn.", ".att."),
    (".att.r_proj.", ".att.receptance."),
    (".att.k_proj.", ".att.key."),
    (".att.v_proj.", ".att.value."),
    (".att.o_proj.", ".att.output."),
    (".g_norm.", ".ln_x."),
    *(
        (f".{letter}_lora.lora.{part}.", f".{letter}{number}.")
        for letter in "wavg"
        for number, part in enumerate(["2.bias", "0.weight", "2.weight"])
    ),
]


class Checkpoint(NamedTuple):
    path: Path
    tensors: dict[str, Tensor]
    is_fla: bool
    norm_eps: float | None  # flash-linear-attention's, if a configuration gives it

    def label(self, name: str) -> str:
        """What the file calls a tensor."""
        return _renamed(name, [pair[::-1] for pair in reversed(_FLA)]) if self.is_fla else name

    def error(self, name: str, fault: str) -> ValueError:
        return ValueError(f"in {self.path}, {self.label(name)} {fault}")


def read(path: Path) -> Checkpoint:
    config = _json(path / "config.json") if (path / "config.json").is_file() else {}
    for key, value in {"model_type": "rwkv7", "hidden_act": "sqrelu"}.items():
        if config.get(key, value) != value:
            raise ValueError(f"in {path / 'config.json'}, {key} is {config[key]!r}, but RWKV-7's is {value!r}")
    tensors, is_fla = {}, False
    for file in _weight_files(path) if path.is_dir() else [path]:
        for stored, tensor in _entries(file).items():
            if not isinstance(stored, str) or not isinstance(tensor, Tensor):
                raise ValueError(f"in {file}, {stored} is a {type_name(tensor)}, but a checkpoint holds only tensors")
            is_fla |= "model.layers." in stored
            for name, x in _translated(stored, tensor):
                if name in tensors:
                    raise ValueError(f"in {file}, {name} is given again, as {stored}")
                tensors[name] = x
    return Checkpoint(path, tensors, is_fla, config.get("norm_eps"))


def _translated(name: str, x: Tensor) -> Iterator[tuple[str, Tensor]]:
    if "_lora." in name and x.dim() == 2:
        x = x.T
    name = _renamed(_WRAPPERS.sub("", name), _FLA)
    if name.endswith(".att.x_x") and x.shape[:1] == (6,):  # older releases of flash-linear-attention stack the blends
        yield from ((name[:-1] + letter, row.clone()) for letter, row in zip("rwkvag", x))
    else:
        yield name, x


def _renamed(name: str, pairs: Sequence[tuple[str, ...]]) -> str:
    name = f".{name}."
    for old, new in pairs:
        name = name.replace(old, new)
    return name[1:-1]


def _weight_files(folder: Path) -> list[Path]:
    for name in "model.safetensors", "pytorch_model.bin":
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            return [folder / shard for shard in sorted(set(_json(index).get("weight_map", {}).values()))]
    raise FileNotFoundError(f"{folder} has no model.safetensors or pytorch_model.bin, nor an index of their shards")


def _json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{file} is truncated, or not a JSON object: {error}") from None


def _entries(file: Path) -> dict[Any, Any]:
    """Nothing stays mapped from the file, so a model can be saved over the file that it came from."""
    with file.open("rb") as opened:
        try:
            if file.suffix in (".safetensors", ".st"):
                return {name: _safetensor(file, name) for name in safetensors.safe_open(file, "pt").keys()}  # noqa: SIM118
            entries = torch.load(opened, "cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise ValueError(
                f"{file} holds more than tensors, or is no checkpoint. None of its code was run"
            ) from error
        except (safetensors.SafetensorError, RuntimeError, OSError, EOFError, LookupError, ValueError) as error:
            raise ValueError(f"{file} is truncated, or is no checkpoint: {error}") from error
    if not isinstance(entries, dict):
        raise ValueError(f"{file} holds a {type_name(entries)}, but a checkpoint is a dictionary of tensors")
    return entries


def _safetensor(file: Path, name: str) -> Tensor:
    """Each has a mapping of its own, or the pages read so far would stay in memory beside their copies."""
    with safetensors.safe_open(file, "pt") as opened:
        return opened.get_tensor(name).clone()
