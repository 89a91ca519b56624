"""A reply, and how tokens become one: its stops, its text and its end."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ._tokenizer import TextStream, Tokenizer

if TYPE_CHECKING:
    from ._state import State


class Reply(list[int]):
    """The new tokens for one prompt. What was not asked for is None."""

    __module__ = "wkv7cupy.nn"

    text: str | None = None  # up to a stop string. The list keeps the token that completed that string
    stopped: bool = False  # whether a stop ended it, and not its length
    logprobs: list[float] | None = None  # under the model's own logits, before any sampling option
    state: State | None = None  # after the prompt and exactly the list's tokens

    @classmethod
    def empty(cls, has_text: bool, has_logprobs: bool) -> Reply:
        reply = cls()
        reply.text, reply.logprobs = "" if has_text else None, [] if has_logprobs else None
        return reply


class Stops:
    def __init__(self, model: Any, stop: Any, tokenizer: Tokenizer | None) -> None:
        if isinstance(stop, (bytes, bytearray, memoryview)):
            raise TypeError(f"stop is {stop!r}, but must be a list of token ids or, with a tokenizer, strings")
        given = [stop] if isinstance(stop, str) else list(stop) if isinstance(stop, Iterable) else None
        self.strings = [each for each in given or () if isinstance(each, str)]
        if self.strings and not tokenizer:
            raise TypeError(f"stop holds {self.strings[0]!r}, but with no tokenizer it must hold integers")
        if "" in self.strings:
            raise ValueError("stop holds an empty string, which would end every reply at once")
        ids = stop if given is None else [each for each in given if not isinstance(each, str)]
        self.ids = set(model._ids("stop", ids).tolist())
        if tokenizer and tokenizer.end is not None:
            self.ids.add(tokenizer.end)
        self.beginnings = tuple({each[:end] for each in self.strings for end in range(1, len(each))})

    def split(self, text: str) -> tuple[str, str | None]:
        """Return what is sure to come before any stop string, and the rest. That is None if one is complete."""
        if found := [(text.find(each) + len(each), -len(each)) for each in self.strings if each in text]:
            return text[: sum(min(found))], None  # the first to end, as if the text came a character at a time
        if not text.endswith(self.beginnings):
            return text, ""
        held = max(filter(text.endswith, self.beginnings), key=len)
        return text.removesuffix(held), held


class Writer:
    """Adds to a reply in progress. Its text grows only by whole characters that can be no part of a stop string."""

    __slots__ = "has_ended", "held", "reply", "room", "stops", "text"

    def __init__(self, reply: Reply, room: int, stops: Stops, tokenizer: Tokenizer | None) -> None:
        self.reply, self.room, self.stops, self.has_ended = reply, room, stops, False
        self.text = TextStream(tokenizer) if tokenizer else None
        self.held: str | None = ""  # None after a stop string

    def take(self, token: int, logprob: float) -> bool:
        """Return whether the token is added."""
        reply = self.reply
        if is_added := self.room > 0 and token not in self.stops.ids:
            self.room -= 1
            reply.append(token)
            if reply.logprobs is not None:
                reply.logprobs.append(logprob)
            if self.text:
                self._write(self.text.add(token))
        else:
            reply.stopped = self.room > 0
        self.has_ended = reply.stopped or not self.room
        if self.has_ended and self.text:
            self._write(self.text.rest(), is_last=True)
        return is_added

    def _write(self, piece: str, is_last: bool = False) -> None:
        if self.held is not None:
            sure, self.held = self.stops.split(self.held + piece)
            self.reply.text = f"{self.reply.text}{sure}{(self.held or '') * is_last}"
            self.reply.stopped |= self.held is None
