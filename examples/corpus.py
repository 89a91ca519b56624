"""Reads training data as one row of token ids: from text, from documents in a `.jsonl`, or from a binidx `.bin`."""

from __future__ import annotations

import json
import struct
from pathlib import Path

import numpy as np
from vocabulary import Bytes, World

END_OF_DOCUMENT = 0
# A binidx index starts with its magic and version, the ids' type, and two counts. Each sequence's length follows.
INDEX_HEADER, INDEX_MAGIC = struct.Struct("<17sBQQ"), b"MMIDIDX\0\0" + (1).to_bytes(8, "little")
ID_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


def read(path: Path, tokenizer: Bytes | World) -> np.ndarray:
    if path.suffix.lower() == ".jsonl":
        return read_documents(path, tokenizer)
    if not is_binidx(path):
        return tokenizer.encode(path.read_bytes())
    ids = read_binidx(path)
    for extreme in int(ids.min()), int(ids.max()):
        if not 0 <= extreme < tokenizer.size:
            raise ValueError(f"{path} holds token {extreme}, but the model's tokens are 0 to {tokenizer.size - 1}")
    return ids


def new_vocab_size(path: Path) -> int:
    """A new model reads bytes, unless the file holds larger ids."""
    return World.size if is_binidx(path) and int(read_binidx(path).max()) >= Bytes.size else Bytes.size


def count_bytes(ids: np.ndarray, tokenizer: Bytes | World) -> int:
    """The length of their text, in which the end of a document is one byte."""
    lengths = np.array([len(tokenizer.decode([token])) or 1 for token in range(tokenizer.size)])
    return sum(int(lengths[piece].sum()) for piece in np.array_split(ids, len(ids) // 2**22 + 1))


def read_documents(path: Path, tokenizer: Bytes | World) -> np.ndarray:
    documents = []
    with path.open("rb") as lines:
        for number, encoded in enumerate(lines, 1):
            try:
                if line := encoded.decode("utf-8-sig").strip():
                    ids = tokenizer.encode(text_of(json.loads(line)))
                    documents.append(np.append(ids, ids.dtype.type(END_OF_DOCUMENT)))
            except ValueError as fault:
                cause = f"it is not JSON: {fault.msg}" if isinstance(fault, json.JSONDecodeError) else fault
                raise ValueError(f"cannot read line {number} of {path}: {cause}") from None
    if not documents:
        raise ValueError(f"{path} holds no documents")
    return np.concatenate(documents)


def text_of(document: object) -> bytes:
    if not isinstance(document, dict) or not isinstance(document.get("text"), str):
        raise ValueError('it must be an object whose "text" is a string')
    return document["text"].encode()


def is_binidx(path: Path) -> bool:
    return path.suffix.lower() in (".bin", ".idx")


def read_binidx(path: Path) -> np.ndarray:
    """The ids stay on the disk. Either file of the pair names both."""
    data, index = (path.with_suffix(end.upper() if path.suffix.isupper() else end) for end in (".bin", ".idx"))
    if not index.is_file():
        raise ValueError(f"{path} is taken for binidx, but there is no {index}. If it is text, give it another suffix")
    with index.open("rb") as opened:
        magic, code, count, _ = INDEX_HEADER.unpack(opened.read(INDEX_HEADER.size).ljust(INDEX_HEADER.size, b"\xff"))
        if magic != INDEX_MAGIC or code not in ID_TYPES or INDEX_HEADER.size + 4 * count > index.stat().st_size:
            raise ValueError(f"{index} is truncated, or is no binidx index of integer ids")
        size = int(np.fromfile(opened, "<i4", count).sum(dtype=np.int64)) * np.dtype(ID_TYPES[code]).itemsize
    if data.stat().st_size != size:
        raise ValueError(f"{data} has {data.stat().st_size} bytes, but {index} describes {size}")
    if not size:
        raise ValueError(f"{data} holds no tokens")
    return np.memmap(data, ID_TYPES[code], "r")
