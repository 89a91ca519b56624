"""A random model's decoding step, on the chain of kernels and on the plain path, against that model in float32."""

import copy
import warnings
from unittest import mock

import numpy as np
import torch
from comparing import error

from wkv7cupy.nn import RWKV7, Ranks, State, _decode

# The width, the head size and the ranks, few enough to compile in a minute.
SIZES = [
    (768, 64, (64, 64, 32, 128)),
    (2048, 64, (96, 96, 64, 256)),
    (2048, 64, (96, 96, 64, 256)),
    (4096, 64, (128, 128, 96, 480)),
    (21, 7, (4, 5, 6, 7)),
]


def make_model(draw):
    width, size, ranks = draw.note("sizes", *SIZES)
    hidden = draw.note("hidden", 4 * width, 4 * width, 8 * draw.between(1, 2500), draw.between(1, 3000))
    with torch.device("meta"):
        model = RWKV7(draw.note("vocab", 256, 4096, 1001), width, 2, size, ranks=Ranks(*ranks), hidden=hidden)
    model.to(draw.note("dtype", torch.bfloat16, torch.bfloat16, torch.float16)).to_empty(device="cuda")
    for name, x in model.named_parameters():
        is_matrix = x.dim() == 2 and not name.endswith("r_k")
        inputs = x.shape[-1 if name.endswith("weight") else 0]
        x.copy_(draw.normal(*x.shape) * inputs**-0.5 if is_matrix else 0.2 * draw.normal(*x.shape) + 0.5)
        if is_matrix and draw.chance(0.2):
            x.data = x.T.contiguous().T
    for block in model.blocks:
        block.ffn.key.weight -= draw.note("inactive", 0, 2.5) / width
    return model.lay_out_for_decoding() if draw.note("laid out", False, True) else model


@torch.no_grad()
def decoding(draw):
    model, count = (
        make_model(draw),
        draw.note("count", 1, 1, draw.between(2, 5), draw.between(2, 40), draw.between(9, 600)),
    )
    tokens = torch.tensor(draw.rng.integers(model.vocab_size, size=(count, 1)), device="cuda")
    like = model.new_pool(2 * count, draw.note("pool", torch.float32, torch.float16, torch.bfloat16))
    start = State(*(draw.normal(*x.shape).to(x.dtype) for x in like))
    order, counts = draw.rng.permutation(2 * count), np.ones(count, bool)
    options = {}
    if draw.note("slots", False, True):
        counts &= draw.rng.random(count) > 0.1
        options["slots"] = draw.indices(np.where(counts, order[:count], -1))
        if draw.note("saves", False, True):
            options["save_to"] = draw.indices(np.where(draw.rng.random(count) > 0.2, order[count:], -1)[:, None])
    if draw.note("masked", False, False, True):
        options["mask"] = torch.tensor(live := draw.rng.random((count, 1)) > 0.3, device="cuda")
        counts &= live[:, 0]

    def step(model, dtype=None):
        pool = State(*(x.to(dtype or x.dtype, copy=True) for x in start))
        return [model.advance(tokens, pool, **options)[torch.from_numpy(counts)], *pool]

    want = step(copy.deepcopy(model).float(), torch.float32)
    with mock.patch.object(_decode, "gather", lambda *_: None):
        plain = step(model)
    with warnings.catch_warnings():  # that cuBLAS may not repeat its bits
        warnings.simplefilter("ignore")
        torch.use_deterministic_algorithms(True, warn_only=True)  # so that new tensors start as NaN
        try:
            got = step(model)
        finally:
            torch.use_deterministic_algorithms(False)
    for i, (x, other, truth) in enumerate(zip(got, plain, want)):
        bound = 2 * max(error(other, truth), torch.finfo(got[0].dtype).eps)
        assert error(x, truth) <= bound, f"{i}: {error(x, truth):.1e}, and {error(other, truth):.1e} on the plain path"
    for before, after, wanted in zip(start, got[1:], want[1:]):
        untouched = (before == wanted).flatten(2).all(2)
        assert torch.equal(after[untouched], before[untouched]), "another slot changed"
    assert all(map(torch.equal, step(model), got)), "the same call gives other bits"
