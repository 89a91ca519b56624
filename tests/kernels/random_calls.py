"""What test_random.py draws and compares. PyTorch makes the inputs and the errors, so all stays on the GPU.

The oracle is float32 with `kernel="scan"`, which never runs as segments, and so shares no mistake with those.
"""

import contextlib
import inspect
import math
import os
from functools import partial
from unittest import mock

import numpy as np
import torch
from comparing import compare, differentiate, rounding_errors, rounding_time_mix, rounding_wkv7, widened
from host.variants import FEWEST_FOR_TILES
from random_decoding import decoding
from random_sampling import sampling
from random_training import loss_training, norm_serving, norm_training

import wkv7cupy
from wkv7cupy._arrays.torch.tensors import Tensors
from wkv7cupy._core.kind import EagerKind
from wkv7cupy._operators.wkv7.problem import DECAY_FORMS

# Head sizes and dtypes, few enough to compile in a minute.
BUILDS = [
    *[(64, torch.bfloat16)] * 6,
    (64, torch.float16),
    *[(64, torch.float32)] * 2,
    (16, torch.bfloat16),
    (32, torch.float16),
    (48, torch.bfloat16),
    (128, torch.bfloat16),
    (256, torch.bfloat16),
]
MOST_ELEMENTS = 2**25
SAVES = 4
STORING = {torch.float32: 0, torch.float16: 5e-4, torch.bfloat16: 4e-3}  # what rounding a state adds to its error
# A sanitizer sees only whole allocations, so under one there are no bands, and no caching allocator either.
BAND = 0 if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") else 4096


class Draw:
    """One call's shape, options and inputs."""

    def __init__(self, rng):
        self.rng, self.generator = rng, torch.Generator("cuda").manual_seed(int(rng.integers(2**62)))
        self.size, self.dtype = self.pick(*BUILDS)
        self.heads = max(self.pick(1, 2, 3, 12, 12, 16, 16, 32, 40, 64) * 64 // max(self.size, 64), 1)
        packed, room = self.chance(0.5), MOST_ELEMENTS // (self.heads * self.size)
        length = self.pick(1, self.between(2, 9), self.between(9, 999), self.between(999, 40_000), 2048, 4096, 8192)
        self.length, most_states = min(length, room), min(2 * room // self.size, 300)
        self.batch = 1 if packed else min(self.between(1, 300), room // self.length, most_states)
        self.offsets = None
        if packed:
            ends = rng.integers(0, self.length + 1, self.between(1, self.pick(2, 5, most_states)))
            if self.chance(0.3):  # single tokens among longer sequences
                ends[1:] = np.minimum(ends[0] + np.arange(1, len(ends)), self.length)
            ends[0] = self.pick(ends[0], self.length, self.length)
            self.offsets = [0, *sorted(ends.tolist())]
        self.sequences = len(self.offsets) - 1 if packed else self.batch
        self.shape = self.batch, self.length, self.heads, self.size
        self.mask = self.uniform(self.batch, self.length) > 0.3 if self.chance(0.3) else None
        tiles = self.dtype != torch.float32 and self.size != 48 and "tile" in wkv7cupy.info().kernels
        self.kernel = self.pick("auto", "auto", "auto", "tile" if tiles else "auto", "scan")
        if self.heads * self.live_tokens() < FEWEST_FOR_TILES:
            self.kernel = "scan"
        self.tiled = tiles and self.kernel != "scan"
        self.notes = {}

    def __str__(self):
        offsets = self.offsets and self.offsets[:8]
        return f"{self.shape} {self.dtype} {self.kernel} offsets {offsets} mask {self.mask is not None} {self.notes}"

    def live_tokens(self):
        end = self.offsets[-1] if self.offsets else self.length
        return self.batch * end if self.mask is None else int(self.mask[:, :end].sum())

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def note(self, name, *choices):
        return self.notes.setdefault(name, self.pick(*choices))

    def chance(self, probability):
        return bool(self.rng.random() < probability)

    def between(self, least, most):
        return int(math.exp(self.rng.uniform(math.log(least), math.log(most))))

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator, device="cuda")

    def uniform(self, *shape):
        return torch.rand(shape, generator=self.generator, device="cuda")

    def indices(self, values):
        dtype = self.pick(torch.int32, torch.int64, None)
        return values if values is None or dtype is None else torch.tensor(values, dtype=dtype, device="cuda")

    def options(self):
        return {"mask": self.mask, "cu_seqlens": self.indices(self.offsets)}

    def spoil(self, x, dtype=None):
        """Tokens that must not count hold NaN."""
        x = x.to(dtype or self.dtype)
        if self.mask is not None:
            x[~self.mask] = math.nan
        if self.offsets:
            x[:, self.offsets[-1] :] = math.nan
        return x

    def tokens(self):
        r, logit, k, v, key = (self.normal(*self.shape) for _ in range(5))
        key, strength = torch.nn.functional.normalize(key, dim=-1), self.note("strength", 1, 1, 0.002)
        logit = 2 * logit - 1 + math.log(strength)
        log, decay = -math.exp(-0.5) * logit.sigmoid(), self.note("decay", *DECAY_FORMS)
        if share := self.note("strong", *[0] * 6, 1e-4, 0.05):
            log[self.uniform(*self.shape) < share] = -20
        w = {"factor": log.exp(), "log": log, "loglog": (-log).log(), "logit": logit}[decay]
        b = key * self.uniform(*self.shape) * min(20 * strength, 1)
        w = self.spoil(w, self.note("w", self.dtype, self.dtype, torch.float32))
        return [self.spoil(r), w, *map(self.spoil, (k, v, -key, b))]

    def state(self, *leading):
        return self.normal(*leading, self.heads, self.size, self.size)

    @property
    def bound(self):
        return 8e-3 if self.tiled else 2e-5 if self.dtype == torch.float32 else 2.5e-3


@contextlib.contextmanager
def dirty_memory():
    """Every array that a call allocates starts as NaN, between bands that must stay so."""
    blocks = []

    def empty(kind, shape, dtype, like):
        dtype = getattr(torch, dtype)
        size = math.prod(shape) * dtype.itemsize
        blocks.append(torch.full((BAND + size + BAND,), 0xFF, dtype=torch.uint8, device=like.device))
        start = BAND // dtype.itemsize
        return like.new_empty(0, dtype=dtype).set_(blocks[-1].untyped_storage(), start, shape)

    with mock.patch.multiple(Tensors, empty=empty, empty_like=EagerKind.empty_like):
        yield
    bands = [band for block in blocks for band in (block[:BAND], block[len(block) - BAND :])]
    assert not bands or (torch.cat(bands) == 0xFF).all(), "a kernel wrote outside its arrays"


# Dirty arrays are kept to the end of a case, and the trials of rounding make too many for that.
clean_memory = mock.patch.multiple(Tensors, **{n: inspect.getattr_static(Tensors, n) for n in ("empty", "empty_like")})


def training(draw):
    leading = draw.note("state", None, (), (draw.sequences,), (draw.sequences,))
    inputs = [*draw.tokens(), None if leading is None else draw.state(*leading)]
    cotangents = draw.spoil(draw.normal(*draw.shape)), draw.state(draw.sequences)
    options = draw.options() | {name: draw.note(name, False, True) for name in ("reverse", "return_state")}

    def on(kernel):
        return lambda *x: wkv7cupy.wkv7(*x, decay=draw.notes["decay"], kernel=kernel, **options)

    got = differentiate(on(draw.kernel), inputs, cotangents)
    rounding = partial(rounding_wkv7, decay=draw.notes["decay"], **options)
    moved = partial(clean_memory(rounding_errors), rounding, torch.bfloat16, inputs, cotangents) if draw.tiled else None
    compare(draw.bound, got, differentiate(on("scan"), widened(inputs), cotangents), moved)
    inferred = [x for x in on(draw.kernel)(*inputs) if x is not None]
    assert all(map(torch.equal, inferred, got)), "inference gives other bits than training"


def mix_inputs(draw):
    """Eight tokens and eight weights."""
    residual, slow = draw.note("residual", True, True, False), draw.note("slow", False, True)
    tokens = [draw.normal(*draw.shape) for _ in range(8)]
    tokens[0] += tokens[2]  # keeps k·r from zero, where the norm would magnify any rounding at a first token
    spreads = [
        (-8 if slow else -3, 2),
        (-3 * slow, 0.3),
        (0.8, 0.3),
        (0.5, 0.1),
        (0, 0.1),
        (1, 0.3),
        (0, 0.3),
        (0, 0.3),
    ]
    dtype = draw.note("weights", draw.dtype, torch.float32)
    weights = [(centre + spread * draw.normal(*draw.shape[2:])).to(dtype) for centre, spread in spreads]
    inputs = [*map(draw.spoil, tokens), *weights]
    return [x if residual or i not in (6, 7, 15) else None for i, x in enumerate(inputs)]


def call_mix(function, *x, **options):
    return function(*x[:6], wkv7cupy.TimeMixWeights(*x[8:16]), x[16], v_first=x[6], v_gate=x[7], **options)


def mix_bound(draw):
    return 5e-5 if draw.dtype == torch.float32 else 1e-2 if draw.size >= 64 else 2.5e-2


def mix_training(draw):
    leading = draw.note("state", None, (), (draw.sequences,), (draw.sequences,))
    if leading is None and draw.length < 9 * (draw.sequences if draw.offsets else 1):
        leading = ()  # at a first token from zeros the norm undoes k·r, so some gradients are nothing but rounding
    inputs = [*mix_inputs(draw), None if leading is None else draw.state(*leading)]
    cotangents = draw.spoil(draw.normal(*draw.shape)), draw.state(draw.sequences)
    options = draw.options() | {name: draw.note(name, False, True) for name in ("reverse", "return_state")}
    function = partial(call_mix, wkv7cupy.time_mix, **options)
    got = differentiate(partial(function, kernel=draw.kernel), inputs, cotangents)
    operands = torch.bfloat16 if draw.tiled else draw.dtype
    moved = partial(clean_memory(rounding_errors), partial(rounding_time_mix, **options), operands, inputs, cotangents)
    compare(mix_bound(draw), got, differentiate(partial(function, kernel="scan"), widened(inputs), cotangents), moved)
    again = differentiate(partial(function, kernel=draw.kernel), inputs, cotangents)
    assert all(map(torch.equal, again, got)), "the same call gives other bits"


def plain_shift(draw, x, mix, last, reverse=False):
    """Gathers each token's predecessor from among the tokens and `last`."""
    tokens = draw.batch * draw.length
    offsets = np.array(draw.offsets or np.arange(draw.batch + 1) * draw.length)
    live = np.arange(tokens) < offsets[-1]
    if draw.mask is not None:
        live &= draw.mask.flatten().cpu().numpy()
    previous, ends = np.zeros(tokens, int), []
    for i in range(draw.sequences):
        own = offsets[i] + np.flatnonzero(live[offsets[i] : offsets[i + 1]])[:: -1 if reverse else 1]
        chain = np.r_[tokens + i, own]
        previous[own] = chain[:-1]
        ends.append(chain[-1])
    live = torch.tensor(live, device="cuda")[:, None]
    rows = torch.cat(
        [x.flatten(0, 1).where(live, 0), x.new_zeros(draw.sequences, x.shape[2]) if last is None else last]
    )
    change = (rows[previous] - rows[:tokens]).where(live, 0)
    return [*((rows[:tokens] + change * row).view_as(x) for row in mix), rows[ends]]


def shift_training(draw):
    shape = draw.batch, draw.length, draw.note("width", *[draw.heads * draw.size] * 3, draw.heads * draw.size - 3)
    mix = draw.uniform(draw.note("mixes", *range(1, 9)), shape[2]).to(draw.note("mix", draw.dtype, torch.float32))
    last, dlast = draw.normal(2, draw.sequences, shape[2]).to(draw.dtype)
    inputs = draw.spoil(draw.normal(*shape)), mix, draw.pick(None, last)
    cotangents, reverse = [*(draw.spoil(draw.normal(*shape)) for _ in mix), dlast], draw.note("reverse", False, True)

    def ours(*x):
        mixed, final = wkv7cupy.token_shift(*x, reverse=reverse, **draw.options())
        return *mixed, final

    exact = [x.nan_to_num() for x in cotangents]
    want = differentiate(partial(plain_shift, draw, reverse=reverse), widened(inputs), exact)
    compare(2e-5, differentiate(ours, inputs, cotangents), want)


def served(draw, call):
    """Returns the call on a pool, the same from states in float32, the shape of one state, and the bound."""
    if call == "shift":
        width = draw.heads * draw.size
        x, mix = draw.spoil(draw.normal(draw.batch, draw.length, width)), draw.uniform(draw.pick(1, 6, 8), width)

        def exact(last, **options):
            mixed, last = wkv7cupy.token_shift(x.float(), mix, last, **options)
            return torch.stack(mixed), last

        return lambda *pool, **o: torch.stack(wkv7cupy.token_shift_advance(x, mix, *pool, **o)), exact, (width,), 2e-5
    entry = draw.heads, draw.size, draw.size
    if call == "mix":
        x = mix_inputs(draw)
        ours = partial(call_mix, wkv7cupy.time_mix_advance, *x, kernel=draw.kernel)
        return ours, partial(call_mix, wkv7cupy.time_mix, *widened(x), kernel="scan"), entry, mix_bound(draw)
    x = draw.tokens()
    ours = partial(wkv7cupy.advance, *x, decay=draw.notes["decay"], kernel=draw.kernel)
    return ours, partial(wkv7cupy.wkv7, *widened(x), decay=draw.notes["decay"], kernel="scan"), entry, draw.bound


def serving(draw):
    ours, exact, entry, bound = served(draw, call := draw.note("call", "wkv7", "wkv7", "mix", "mix", "shift"))
    dtype = draw.dtype if call == "shift" else draw.note("pool", *STORING)
    whole = draw.normal(draw.sequences + SAVES, 2, *entry).to(dtype)
    pool = whole[:, 1].mT if call != "shift" and draw.note("transposed", False, True) else whole[:, 1]
    before, starts, options, tokens = whole.clone(), pool.float().clone(), draw.options(), draw.batch * draw.length
    if draw.chance(0.1):
        draw.notes["nonsense"] = True
        sizes = {"slots": draw.sequences, "save_to": draw.shape[:2], "cu_seqlens": draw.offsets and len(draw.offsets)}
        for name, size in sizes.items():
            reach = draw.pick(len(pool) + 3, draw.length + 3, 2**62)
            options[name] = torch.tensor(draw.rng.integers(-reach // 4, reach, size), device="cuda") if size else None
        ours(pool, **options)
        assert torch.equal(whole[:, 0], before[:, 0]), "another layer changed"
        return

    order = draw.rng.permutation(len(pool))
    slots, free = np.where(draw.rng.random(draw.sequences) < 0.1, -1, order[: draw.sequences]), order[draw.sequences :]
    offsets = np.array(draw.offsets or np.arange(draw.batch + 1) * draw.length)
    owners = np.searchsorted(offsets[1:], np.arange(tokens), "right")
    live = torch.tensor(np.append(slots, -1)[owners] >= 0, device="cuda").view(draw.shape[:2])
    live = live if draw.mask is None else live & draw.mask
    want, final = exact(starts[slots], **options | {"mask": live})
    written, save_to = {slot: state for slot, state in zip(slots, final) if slot >= 0}, None
    if draw.note("saves", False, True):
        written, save_to, position = {}, np.full(tokens, -1), torch.arange(tokens, device="cuda").view_as(live)
        for i, token in enumerate(draw.rng.permutation(tokens)[:SAVES]):
            own = np.append(slots, -1)[owners[token]]
            save_to[token] = own if i == 0 else free[i]
            if own >= 0:
                until = exact(starts[slots], **options | {"mask": live & (position <= token)})[1]
                written[save_to[token]] = until[owners[token]]
        save_to = save_to.reshape(draw.shape[:2])

    got = ours(pool, slots=draw.indices(slots), save_to=draw.indices(save_to), **options)
    compare(bound, [got], [want])
    if written:
        compare(bound + STORING[dtype], [pool[list(written)]], [torch.stack(list(written.values()))])
        before[list(written), 1] = whole[list(written), 1]
    assert torch.equal(whole, before), "another slot or layer changed"


CALLS = [training, training, serving, serving, serving, mix_training, mix_training, shift_training]


MODEL_CALLS = [decoding, decoding, norm_training, norm_serving, loss_training, sampling]


def run(rng, calls=CALLS):
    """Returns what went wrong, if anything."""
    draw = Draw(rng)
    call = draw.pick(*calls)
    try:
        with dirty_memory():
            call(draw)
    except AssertionError as failure:
        return f"{call.__name__} {draw}: {failure}"
    return None
