"""From bytes to a model's tokens and back."""

from __future__ import annotations

from collections.abc import Iterable
from importlib.resources import files

import numpy as np


class Bytes:
    size, stop = 256, ()

    def encode(self, text: bytes) -> np.ndarray:
        return np.frombuffer(bytearray(text), np.uint8)

    def decode(self, tokens: Iterable[int]) -> bytes:
        return bytes(tokens)


class World:
    """The tokenizer of the released RWKV-7 World and G1 models."""

    size, stop = 65536, (0,)

    def __init__(self) -> None:
        from rwkv.rwkv_tokenizer import TRIE_TOKENIZER  # here, since bytes need no such package

        self.trie = TRIE_TOKENIZER(files("rwkv") / "rwkv_vocab_v20230424.txt")

    def encode(self, text: bytes) -> np.ndarray:
        return np.array(self.trie.encodeBytes(text), np.int32)

    def decode(self, tokens: Iterable[int]) -> bytes:
        return b"".join(self.trie.idx2token.get(token, b"") for token in tokens)  # 0 and the last few have no text


def tokenizer_for(vocab_size: int) -> Bytes | World:
    if vocab_size not in (Bytes.size, World.size):
        raise ValueError(f"the model has {vocab_size} tokens, but this script knows only 256 bytes and World's 65536")
    return Bytes() if vocab_size == Bytes.size else World()
