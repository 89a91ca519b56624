"""From text to a model's tokens and back, through the `rwkv` and `tokenizers` packages."""

from __future__ import annotations

import functools
import importlib
import os
import re
from collections.abc import Callable, Iterable
from importlib.resources import files
from pathlib import Path
from typing import Any

from .._core.values import type_name

_ENDS = ("<|endoftext|>", "<|rwkv_tokenizer_end_of_text|>", "<|end_of_text|>", "</s>", "<eos>")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


def needed(module: str) -> Any:
    """Import a library of the `text` extra."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f'{error}: run pip install "wkv7cupy[text]"', name=error.name) from None


class Tokenizer:
    """Make one with `load`. Its ids are below `size`, and `end` is the one that ends a text, if it has one."""

    __module__ = "wkv7cupy.nn"

    def __init__(
        self, encode: Callable[[str], list[int]], decode: Callable[[list[int]], str], size: int, end: int | None
    ) -> None:
        self._encode, self._decode, self.size, self.end = encode, decode, size, end

    @classmethod
    def load(cls, name: str | os.PathLike[str]) -> Tokenizer:
        """Open "world", "bytes", a `tokenizer.json`, or a folder or Hub id that has one."""
        if name == "bytes":
            return _of_bytes(list, {byte: bytes([byte]) for byte in range(256)}, None)
        return _world() if name == "world" else _of_file(_find(name))

    def encode(self, text: str) -> list[int]:
        """No special token is added."""
        if not isinstance(text, str):
            raise TypeError(f"text is a {type_name(text)}, but must be a str")
        return self._encode(text)

    def decode(self, ids: Iterable[int]) -> str:
        """Bytes that are no UTF-8 give U+FFFD. An id with no text, as in a vocabulary's padding, gives nothing."""
        ids = list(map(int, ids))
        if ids and min(ids) < 0:
            raise ValueError(f"ids holds {min(ids)}, but a token cannot be negative")
        return self._decode(ids)


class TextStream:
    """Decodes a token at a time, and holds back a character until it is whole."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.decode = tokenizer._decode
        self.before: list[int] = []  # kept because a token's text may depend on whether it is the first
        self.ids: list[int] = []
        self.given = 0  # characters of those two lists' text

    def add(self, token: int) -> str:
        self.ids.append(token)
        text = self.decode(self.before + self.ids)
        new = text.rstrip(_UNFINISHED)[self.given :]
        self.given += len(new)
        if new and self.given == len(text):
            self.before, self.ids, self.given = self.ids, [], len(self.decode(self.ids))
        return new

    def rest(self) -> str:
        return self.decode(self.before + self.ids)[self.given :]


def _of_bytes(encode: Callable[[bytes], list[int]], pieces: dict[int, bytes], end: int | None) -> Tokenizer:
    return Tokenizer(
        lambda text: encode(text.encode(errors="surrogateescape")),
        lambda ids: b"".join([pieces.get(token, b"") for token in ids]).decode(errors="replace"),
        max(pieces) + 1,
        end,
    )


@functools.cache
def _world() -> Tokenizer:
    trie = needed("rwkv.rwkv_tokenizer").TRIE_TOKENIZER(files("rwkv") / "rwkv_vocab_v20230424.txt")
    return _of_bytes(trie.encodeBytes, trie.idx2token, 0)


def _find(name: str | os.PathLike[str]) -> Path:
    path = Path(name).expanduser()
    if not path.exists() and isinstance(name, str) and _HUB_ID.fullmatch(name) and path.suffix != ".json":
        download = needed("huggingface_hub").hf_hub_download
        try:
            return Path(download(name, "tokenizer.json"))
        except Exception as error:
            raise FileNotFoundError(f"{name} is no file, and the Hub gave no tokenizer.json for it: {error}") from error
    path = path / "tokenizer.json" if path.is_dir() else path
    if not path.is_file():
        raise FileNotFoundError(f'there is no {path}: give "world", "bytes", a tokenizer.json, a folder or a Hub id')
    return path


def _of_file(path: Path) -> Tokenizer:
    library = needed("tokenizers")
    try:
        inner = library.Tokenizer.from_str(path.read_text("utf-8-sig"))
        if hasattr(inner, "compile"):  # from version 1. A file's padding or truncation would change a prompt.
            inner.padding = inner.truncation = None
            inner = inner.compile()
        else:
            inner.no_padding(), inner.no_truncation()
    except Exception as error:  # the library raises nothing narrower
        raise ValueError(f"{path} cannot be read as a tokenizer.json: {error}") from None
    ids = inner.get_vocab()
    return Tokenizer(
        lambda text: list(inner.encode(text, add_special_tokens=False).ids),
        functools.partial(inner.decode, skip_special_tokens=False),
        max(ids.values()) + 1,
        next((ids[name] for name in _ENDS if name in ids), None),
    )
