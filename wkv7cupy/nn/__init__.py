"""RWKV-7 as PyTorch modules, with RWKV-LM's parameter names: a thin layer over `token_shift` and `time_mix`."""

from ._layers import Block, ChannelMix, Ranks, TimeMix
from ._model import RWKV7
from ._replies import Reply
from ._state import State
from ._tokenizer import Tokenizer

__all__ = ["RWKV7", "Block", "ChannelMix", "Ranks", "Reply", "State", "TimeMix", "Tokenizer"]
