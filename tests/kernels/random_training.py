"""The kernels of a model's training step at random sizes, against PyTorch in float32."""

import functools

import torch
import torch.nn.functional as F
from comparing import compare, differentiate, widened

import wkv7cupy
from wkv7cupy._cuda import launch
from wkv7cupy.nn import _loss
from wkv7cupy.nn._kernels import cross_entropy, norm_shift

EPS, MOST_ELEMENTS = 1e-5, 2**26
# The width, and whether the residual and the weights are float32.
NORMS = [(768, False), (768, True), (2048, False), (2048, True), (200, False), (4096, False)]


def dtypes(width, is_wide):
    dtype = torch.float16 if width == 200 else torch.bfloat16
    return dtype, torch.float32 if is_wide else dtype


@functools.cache
def compile_in_parallel():
    capability, builds = launch.properties(0).capability, []
    for width, is_wide in NORMS:
        dtype, wide = dtypes(width, is_wide)
        builds += [norm_shift._Build(width, mixes, capability, dtype, wide, wide) for mixes in (1, 6)]
    launch.load([each for x in builds for each in (x.forward, x.save, x.backward)], 0)


def norm_inputs(draw):
    """x, added, last and the vectors, and the mask and offsets."""
    compile_in_parallel()
    tokens = draw.batch * draw.length
    width, is_wide = draw.note("norm", *(norm for norm in NORMS if norm[0] <= max(MOST_ELEMENTS // tokens, 200)))
    shape, (dtype, wide) = (draw.batch, draw.length, width), dtypes(width, is_wide)
    vectors = [draw.uniform(width).to(wide) for _ in range(2 + draw.note("mixes", 1, 6))]
    added = draw.normal(*shape).to(dtype) if draw.note("added", True, True, False) else None
    inputs = [draw.normal(*shape).to(wide), added, draw.normal(draw.sequences, width).to(dtype), *vectors]
    offsets = draw.offsets and torch.tensor(draw.offsets, dtype=draw.pick(torch.int32, torch.int64), device="cuda")
    return inputs, {"mask": draw.mask, "cu_seqlens": offsets}


def normed(x, added, weight, bias):
    total = x + (0 if added is None else added)
    return total, F.layer_norm(total, weight.shape, weight, bias, EPS)


def bound(dtype):
    return 8e-3 if dtype == torch.bfloat16 else 1e-3


def norm_training(draw):
    (x, added, last, *vectors), sequences = norm_inputs(draw)
    inputs, dtype = [x, added, draw.pick(None, last), *vectors], last.dtype
    cotangents = [draw.normal(*each.shape).to(dtype) for each in (*[x] * (len(vectors) - 1), last)]

    def ours(x, added, last, *vectors):
        total, mixed, final, _ = norm_shift.norm_shift(
            x, added, [*vectors], last, *sequences.values(), EPS, dtype, True
        )
        return total, *mixed, final

    def plain(x, added, last, weight, bias, *mixes):
        total, y = normed(x, added, weight, bias)
        mixed, final = wkv7cupy.token_shift(y, torch.stack(mixes), last, **sequences)
        return total, *mixed, final

    got = differentiate(ours, inputs, cotangents)
    compare(bound(dtype), got, differentiate(plain, widened(inputs), cotangents))
    assert all(map(torch.equal, differentiate(ours, inputs, cotangents), got)), "the same call gives other bits"


def norm_serving(draw):
    (x, added, last, *vectors), sequences = norm_inputs(draw)
    whole = draw.normal(draw.sequences + 4, 2, x.shape[2]).to(last.dtype)
    order, save_to = torch.tensor(draw.rng.permutation(len(whole)), device="cuda"), None
    slots = order[4:].where(draw.uniform(draw.sequences) > 0.1, -1)
    if draw.note("saves", False, True):
        save_to, tokens = torch.full(x.shape[:2], -1, device="cuda"), draw.rng.permutation(x[..., 0].numel())[:4]
        save_to.view(-1)[tokens] = order[: len(tokens)]
    want, (weight, bias, *mixes) = whole.float(), widened(vectors)
    _, got = norm_shift.norm_shift_advance(x, added, vectors, whole[:, 1], *sequences.values(), slots, save_to, EPS)
    _, y = normed(*widened([x, added]), weight, bias)
    mixed = wkv7cupy.token_shift_advance(y, torch.stack(mixes), want[:, 1], slots=slots, save_to=save_to, **sequences)
    compare(bound(last.dtype), [*got, whole], [*mixed, want])
    assert torch.equal(whole[:, 0].float(), want[:, 0]), "another layer changed"


def loss_training(draw):
    size = draw.note("vocab", 256, 50304, 65536, draw.between(2, 70_000))
    rows, l2wrap = draw.note("rows", draw.between(1, 9000)), draw.note("l2wrap", 0, 1e-4)
    targets = torch.randint(size, (rows,), generator=draw.generator, device="cuda")
    targets[draw.uniform(rows) < draw.note("ignored", 0, 0.01, 0.5)] = cross_entropy.IGNORED
    hidden, weight = draw.normal(rows, 64).to(draw.dtype), (draw.normal(size, 64) / 8).to(draw.dtype)
    logits, dlosses = hidden @ weight.T, draw.normal(rows)
    got = differentiate(lambda x: [cross_entropy.cross_entropy(x, targets, l2wrap)], [logits], [dlosses])
    compare(2e-5, got, differentiate(lambda x: [cross_entropy.plain(x, targets, l2wrap)], [logits.float()], [dlosses]))
    del got, logits

    def ours(hidden, weight):
        return [_loss.of_matrix(weight, hidden, targets, draw.notes["reduction"], 0)]

    def plain(hidden, weight):
        return [F.cross_entropy(hidden @ weight.T, targets, reduction=draw.notes["reduction"])]

    incoming = [dlosses if draw.note("reduction", "sum", "none") == "none" else dlosses[0].sign()]
    got = differentiate(ours, [hidden, weight], incoming)
    compare(
        2e-5 if draw.dtype == torch.float32 else 1e-2, got, differentiate(plain, widened([hidden, weight]), incoming)
    )
