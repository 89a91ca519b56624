"""WKV7's arrays, and the checked description of a call."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from ..._core import checks
from ..._core.checks import CPU, Argument
from ..._core.operator import Array, Role
from ..._cuda.program import ELEMENT_TYPES

DECAY_FORMS = ("factor", "log", "loglog", "logit")
KERNELS = ("auto", "scan", "tile")
MAX_HEAD_SIZE = 256
TILE_HEAD_SIZES = (16, 32, 64, 128, 256)

TOKEN_AXES, _STATE_AXES = ("batch", "length", "heads", "size"), ("sequences", "heads", "size", "size")
R, K, V, A, B = (Array(name, TOKEN_AXES) for name in "rkvab")
W = Array("w", TOKEN_AXES, "w_dtype", Role.PRECISE)  # in 16 bits, a decay close to 1 becomes 1
STATE = Array("state", _STATE_AXES, "state_dtype", Role.STATE, optional=True, aligned=False)
POOL = Array("pool", _STATE_AXES, "state_dtype", Role.POOL, label="state", aligned=False)
FINAL = STATE._replace(name="final", label="state", when=lambda problem, given: given["return_state"])
TOKENS = ("r", "w", "k", "v", "a", "b")


class Problem(NamedTuple):
    batch: int
    length: int
    heads: int
    size: int
    dtype: str
    w_dtype: str
    decay: str
    kernel: str
    sequences: int  # `batch`, unless packed
    packed: bool = False
    reverse: bool = False
    every: int = 1  # tokens between the states that `states` returns
    state_dtype: str = "float32"  # a pool's, if there is one
    saving: bool = False  # whether there is a `save_to`
    transposed: bool = False  # whether a pool lies in memory as [key, value]

    @property
    def entries(self) -> int:
        return self.length // self.every

    @property
    def twice_size(self) -> int:
        return 2 * self.size

    @property
    def elements(self) -> int:
        return self.batch * self.length * self.heads * self.size

    def counts(self) -> dict[str, int]:
        return {"T": self.length, "sequences × H": self.sequences * self.heads, "every": self.every}


def pose(
    given: Mapping[str, Argument],
    decay: str,
    kernel: str = "auto",
    reverse: bool = False,
    every: int = 1,
) -> Problem:
    checks.check_choice("decay", decay, DECAY_FORMS)
    checks.check_choice("kernel", kernel, KERNELS)
    if every < 1:
        raise ValueError(f"every is {every}, but must be at least 1")
    first, w = given["r"] if "r" in given else given["k"], given["w"]
    check_tokens([given[name] for name in TOKENS if name in given], first, wide_w=True)
    _check_kernel(kernel, first)
    sequences, packed = checks.count_sequences(given, first), "offsets" in given
    state_dtype = "float64" if first.dtype == "float64" else "float32"
    if "pool" in given:
        if given["pool"].dtype not in (*ELEMENT_TYPES, state_dtype):
            raise TypeError(f"state has dtype {given['pool'].dtype}, but a pool must be float32, float16 or bfloat16")
        state_dtype = given["pool"].dtype
    batch, length, heads, size = first.shape
    states = sequences, packed, reverse, every, state_dtype, "save_to" in given
    return Problem(batch, length, heads, size, first.dtype, w.dtype, decay, kernel, *states)


class Sizes(NamedTuple):
    """A call whose keys and values may differ in size. The reference takes one as it is, and the kernels padded."""

    batch: int
    length: int
    heads: int
    K: int
    V: int
    sequences: int
    packed: bool
    reverse: bool

    def counts(self) -> dict[str, int]:
        return {}


def with_sizes(x: Array) -> Array:
    """The same array, with its axes named as in `Sizes`."""
    sizes = ("V", "K") if x.axes.count("size") == 2 else ("V",) if x.name in ("v", "y", "dv", "dy") else ("K",)
    return x._replace(axes=x.axes[: -len(sizes)] + sizes) if "size" in x.axes else x


def measure(given: Mapping[str, Argument], decay: str, reverse: bool = False) -> Sizes:
    """`pose`, for arrays `with_sizes`."""
    k, v = given["k"], given["v"]
    keys = pose({**given, "v": Argument(v.name, k.shape, v.dtype, v.device)}, decay)
    if len(v.shape) != 4 or v.shape[:3] != k.shape[:3]:
        raise ValueError(f"v has shape {v.shape} and k {k.shape}, but they must be [B, T, H, V] and [B, T, H, K]")
    _check_head_size(v)
    return Sizes(keys.batch, keys.length, keys.heads, keys.size, v.shape[3], keys.sequences, keys.packed, reverse)


def check_tokens(tokens: list[Argument], first: Argument, wide_w: bool) -> None:
    for x in tokens:
        if len(x.shape) != 4:
            advice = ": split the channels into heads of size N with .reshape(B, T, C // N, N)" * (len(x.shape) == 3)
            raise ValueError(f"{x.name} has shape {x.shape}, but must be [B, T, H, N]{advice}")
        if x.shape != first.shape:
            advice = ": only wkv7cupy.wkv7, vjp and states take values of another size than the keys"
            raise ValueError(
                f"{x.name} has shape {x.shape} and {first.name} {first.shape}, but they must be equal"
                + advice * (x.name == "v" and x.shape[:3] == first.shape[:3])
            )
        checks.check_device(x, first)
        checks.check_element_type(x)
    for x in tokens:
        is_wide_w = wide_w and x.name == "w" and x.dtype == "float32" and first.dtype != "float64"
        if x.dtype != first.dtype and not is_wide_w:
            exception = " (only w may be float32 beside 16-bit inputs)" * wide_w
            raise TypeError(
                f"{x.name} has dtype {x.dtype} and {first.name} {first.dtype}, but they must be equal{exception}"
            )
    _check_head_size(first)


def _check_head_size(x: Argument) -> None:
    if not 1 <= x.shape[3] <= MAX_HEAD_SIZE:
        raise ValueError(f"{x.name} has shape {x.shape}, but the head size N must be from 1 to {MAX_HEAD_SIZE}")


def _check_kernel(kernel: str, first: Argument) -> None:
    if kernel != "auto" and first.device <= CPU:
        raise ValueError(f"kernel is {kernel!r}, which needs a GPU, but CPU arrays accept only 'auto'")
    if kernel == "tile" and first.dtype == "float32":
        raise ValueError("kernel is 'tile', which needs bfloat16 or float16, but the inputs are float32: use 'auto'")
    if kernel == "tile" and first.shape[3] not in TILE_HEAD_SIZES:
        raise ValueError(
            f"kernel is 'tile', which needs a head size in {TILE_HEAD_SIZES}, but N is {first.shape[3]}: use 'auto'"
        )
