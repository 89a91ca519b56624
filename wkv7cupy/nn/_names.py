"""Gives a checkpoint's tensors RWKV-LM's names and axes, whichever program wrote them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._files import tensors_in

# Parts that a wrapper adds to a name, at any depth: from Hugging Face, PEFT, Lightning, DDP, FSDP and PyTorch itself.
_WRAPPERS = {
    "model",
    "rwkv7",
    "base_model",
    "_forward_module",
    "module",
    "_fsdp_wrapped_module",
    "_checkpoint_wrapped_module",
    "_orig_mod",
}
# Parts of flash-linear-attention's names, and RWKV-LM's. They are replaced in this order.
_FLA = [
    (".embeddings.", ".emb."),
    (".norm.", ".ln_out."),
    (".lm_head.", ".head."),
    (".layers.", ".blocks."),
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

    def label(self, name: str) -> str:
        """What the file calls a tensor."""
        if not self.is_fla:
            return name
        return ("" if name.startswith("head.") else "model.") + _renamed(name, [pair[::-1] for pair in reversed(_FLA)])

    def error(self, name: str, fault: str) -> ValueError:
        return ValueError(f"in {self.path}, {self.label(name)} {fault}")


def read(path: Path, contents: Iterable[tuple[Path, Any]]) -> Checkpoint:
    """`contents` has each file with what it holds."""
    tensors, is_fla = {}, False
    for file, entries in contents:
        for stored, tensor in tensors_in(file, entries).items():
            bare = unwrapped(stored)
            is_fla |= bare.startswith("layers.")
            for name, x in _translated(bare, tensor):
                if name in tensors:
                    raise ValueError(f"in {file}, {name} is given again, as {stored}")
                tensors[name] = x
    if not is_fla:
        _undo_web_rwkv(path, tensors)
    return Checkpoint(path, tensors, is_fla)


def unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _translated(name: str, x: Tensor) -> Iterator[tuple[str, Tensor]]:
    if "_lora." in name and x.dim() == 2:
        x = x.T
    name = _renamed(name, _FLA)
    if name.endswith(".att.x_x") and x.shape[:1] == (6,):  # older releases of flash-linear-attention stack the blends
        yield from ((name[:-1] + letter, row) for letter, row in zip("rwkvag", x))
    else:
        yield name, x


def _renamed(name: str, pairs: Sequence[tuple[str, ...]]) -> str:
    name = f".{name}."
    for old, new in pairs:
        name = name.replace(old, new)
    return name[1:-1]


def _undo_web_rwkv(path: Path, tensors: dict[str, Tensor]) -> None:
    """web-rwkv writes float16 `.st` files with the low-rank matrices and tuned states transposed.

    Only the matrices' shapes show that. For states alone, which are square, the suffix and the dtype must do.
    """
    states = {name: x.mT for name, x in tensors.items() if name.endswith(".time_state") and x.dim() == 3}
    if len(states) == len(tensors) and path.suffix.lower() == ".st":
        if any(x.dtype != torch.float16 for x in states.values()):
            raise ValueError(
                f"{path} is named as web-rwkv's, whose states are transposed, but is not float16 as those are. "
                "If its states are [H, value, key], rename it to .safetensors"
            )
        tensors.update(states)
    matrices = {name: x for name, x in tensors.items() if re.search(r"\.att\.[wavg][12]$", name) and x.dim() == 2}
    width = tensors["emb.weight"].shape[1:] if "emb.weight" in tensors else None
    if not matrices or any((x.shape[1:] if name[-1] == "1" else x.shape[:1]) != width for name, x in matrices.items()):
        return
    if any(len(x) != len(x.T) for x in matrices.values()):
        tensors.update({name: x.T for name, x in matrices.items()} | states)
    elif path.suffix.lower() == ".st" and all(x.dtype == torch.float16 for x in matrices.values()):
        raise ValueError(
            f"in {path}, every low-rank matrix is square, so nothing shows whether web-rwkv transposed them. "
            "If it did, load the file that it converted. If not, rename this one to .safetensors"
        )
