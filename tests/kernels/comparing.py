"""How the random test judges a result, and tells cancellation from a fault. It works on any device."""

import torch

import wkv7cupy

TRIALS = 16
MARGIN = 2  # over the worst trial, since the kernels' own rounding is one more draw


def error(got, want):
    """As `host.cases.error`."""
    assert got.shape == want.shape
    if not want.numel():
        return 0.0
    got, want = got.detach(), want.detach()
    difference, scale = (got.float() - want).abs(), want.abs().clamp(min=1e-5)
    return float(torch.maximum(difference.norm() / scale.norm(), difference.max() / scale.max() / 4))


def compare(bound, got, want, moved_by_rounding=None):
    """A tensor may exceed the bound only if rounding alone moves the reference's past it too, and about as far."""
    moved = None
    for i, (x, truth) in enumerate(zip(got, want, strict=True)):
        found = error(x, truth)
        if found <= bound or found <= 1.2 * error(truth.to(x.dtype), truth):
            continue
        assert moved_by_rounding, f"{i}: {found:.1e}"
        moved = moved or moved_by_rounding()
        assert moved[i] > bound and found <= MARGIN * moved[i], f"{i}: {found:.1e}, and by rounding {moved[i]:.1e}"


def widened(tensors):
    return [None if x is None else x.detach().float() for x in tensors]


def differentiate(function, inputs, cotangents):
    inputs = [None if x is None else x.detach().requires_grad_() for x in inputs]
    outputs = [x for x in function(*inputs) if x is not None]
    given = [x.to(output.dtype) for x, output in zip(cotangents, outputs)]
    return [*outputs, *torch.autograd.grad(outputs, [x for x in inputs if x is not None], given)]


def rounding_errors(reference, dtype, inputs, cotangents):
    """How far each of `differentiate`'s results moves at worst, if `reference(rounded, *inputs)` rounds to `dtype`."""
    generator = torch.Generator(inputs[0].device).manual_seed(0)  # its own, so that a seed's draws stay as they are

    def noise(x):
        """Up to half of the last place either way, as rounding adds. But each trial draws it afresh."""
        share = torch.rand(x.shape, generator=generator, device=x.device) - 0.5
        return x.sign() * torch.ldexp(share * torch.finfo(dtype).eps, torch.frexp(x).exponent - 1)

    def rounded(x):
        """Its gradient is rounded too."""
        x = x + noise(x.detach())
        x.register_hook(lambda gradient: gradient + noise(gradient))
        return x

    def run(rounded):
        return differentiate(lambda *x: reference(rounded, *x), widened(inputs), cotangents)

    exact = run(lambda x: x)
    trials = [list(map(error, run(rounded), exact)) for _ in range(TRIALS)]
    return [max(each) for each in zip(*trials)]


def rounding_wkv7(rounded, r, w, k, v, a, b, state, **options):
    """WKV7 in float32, which rounds what the kernels do: its operands but for the decay, and y."""
    state = None if state is None else rounded(state)
    y, final = wkv7cupy.wkv7(rounded(r), w, *map(rounded, (k, v, a, b)), state, **options)
    return rounded(y), final


def rounding_time_mix(rounded, *x, **options):
    """The time mix around that, from eight tokens, eight weights and the state. Tokens that do not count are NaN."""
    live, W = ~x[0].isnan(), wkv7cupy.TimeMixWeights(*x[8:16])
    r, w, k, v, rate, g, v_first, v_gate = (None if each is None else each.where(live, 0) for each in x[:8])
    if v_first is not None:
        v = v + (v_first - v) * (W.v0 + v_gate).sigmoid()
    c, kk = (W.a0 + rate).sigmoid(), torch.nn.functional.normalize(k * W.k_k, dim=-1)
    k = k * (1 + (c - 1) * W.k_a)
    y, final = rounding_wkv7(rounded, r, W.w0 + w, k, v, -kk, kk * c, x[16], decay="logit", **options)
    normalized = torch.nn.functional.layer_norm(y, y.shape[-1:], eps=64e-5)
    out = (normalized * W.norm_weight + W.norm_bias + (r * k * W.r_k).sum(-1, keepdim=True) * v) * g
    return out.where(live, 0), final
