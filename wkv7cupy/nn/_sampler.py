"""Each prompt's sampling options: checked, and put in the form that the sampling kernel reads."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import torch

from ._kernels.sample import Cursor, Setting

_LEAST, _MOST = 1e-30, 1e30  # well inside float32. A temperature below the least counts as 0


class _Rule(NamedTuple):
    kind: type
    allows: Callable[[Any], bool]
    wanted: str


_COUNT = _Rule(Integral, lambda x: x >= 0, "an integer from 0")
_FRACTION = _Rule(Real, lambda x: 0 <= x <= 1, "from 0 to 1")
_PENALTY = _Rule(Real, lambda x: abs(x) <= _MOST, "a finite number")
_RULES = {
    "max_new_tokens": _COUNT,
    "temperature": _Rule(Real, lambda x: 0 <= x < np.inf, "0 or a positive number"),
    "top_p": _FRACTION,
    "top_k": _COUNT,
    "presence_penalty": _PENALTY,
    "frequency_penalty": _PENALTY,
    "penalty_decay": _FRACTION,
}


def for_each(name: str, given: Any, prompts: int) -> list:
    """An option's value for each prompt, from one for all or a sequence."""
    rule, given = _RULES[name], given.tolist() if isinstance(given, (np.ndarray, torch.Tensor)) else given

    def checked(label: str, x: Any) -> Any:
        if not isinstance(x, rule.kind) or not rule.allows(x):
            raise (ValueError if isinstance(x, Real) else TypeError)(f"{label} is {x!r}, but must be {rule.wanted}")
        return int(x) if rule is _COUNT else float(x)  # type: ignore[call-overload, arg-type]

    if isinstance(given, (str, bytes)) or not isinstance(given, Sequence):
        return [checked(name, given)] * prompts
    if len(given) != prompts:
        raise ValueError(f"{name} has {len(given)} values, but must be one value, or one for each of {prompts} prompts")
    return [checked(f"{name}[{number}]", x) for number, x in enumerate(given)]


class Sampler:
    def __init__(self, prompts: int, seed: int | None, top_k: Any, setting: Setting) -> None:
        self.top_k = for_each("top_k", top_k, prompts)
        columns = [for_each(name, given, prompts) for name, given in setting._asdict().items()]
        temperature, top_p, *_ = settings = np.array(columns).clip(max=_MOST)
        temperature[(temperature < _LEAST) | (top_p == 0) | np.array([k == 1 for k in self.top_k], bool)] = 0
        self.settings = settings.astype(np.float32)  # [Setting's fields, prompts]
        if seed is not None and not (isinstance(seed, Integral) and -(2**63) <= int(seed) < 2**64):
            raise ValueError(f"seed is {seed!r}, but must be None or an integer of 64 bits")
        if seed is None:
            seed = int(torch.randint(2**62, (), device="cpu")) if temperature.any() else 0
        self.seed = int(seed) % 2**64

    def cursor(self, number: int, token: int, slot: int) -> Cursor:
        """For the start of prompt `number`'s reply. `token` is the prompt's last."""
        keys = hashlib.blake2b(struct.pack("<QQ", self.seed, number), digest_size=8).digest()
        return Cursor(token, slot, 0, min(self.top_k[number], 2**31 - 1), *struct.unpack("<II", keys))
