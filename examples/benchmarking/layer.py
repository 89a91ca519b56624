"""The time mix and the token shift from PyTorch, beside the same equations under torch.compile."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import wkv7cupy

from .inputs import Shape
from .measure import Bench, Row, WrongResult, graph_ms

SHAPES = [(8, 4096, 64, 64), (8, 4096, 32, 64), (8, 4096, 12, 64)]
OTHERS = [((8, 4096, 32, 128), torch.bfloat16), ((8, 4096, 128, 32), torch.bfloat16), (SHAPES[0], torch.float32)]
SHIFT_SHAPE, MIXES = (8, 4096, 4096), 6
DEVICE = "cuda"
GIB = 2**30


def plain_time_mix(*tensors: Tensor) -> Tensor:
    r, w, k, v, rate, g, v_first, v_gate, w0, a0, k_k, k_a, r_k, norm_weight, norm_bias, v0 = tensors
    v = v + (v_first - v) * (v0 + v_gate).sigmoid()
    c, kk = (a0 + rate).sigmoid(), F.normalize(k * k_k, dim=-1)
    k = k * (1 + (c - 1) * k_a)
    y, _ = wkv7cupy.wkv7(r, w0 + w, k, v, -kk, kk * c, decay="logit", return_state=False)
    y = F.layer_norm(y, y.shape[-1:], eps=64e-5) * norm_weight + norm_bias
    return (y + (r * k * r_k).sum(-1, keepdim=True) * v) * g


def plain_token_shift(x: Tensor, mix: Tensor) -> list[Tensor]:
    change = F.pad(x, (0, 0, 1, -1)) - x
    return [x + change * row for row in mix]


def our_time_mix(*tensors: Tensor, function: Callable[..., Any] = wkv7cupy.time_mix, **options: Any) -> Tensor:
    weights = wkv7cupy.TimeMixWeights(*tensors[8:])
    return function(*tensors[:6], weights, v_first=tensors[6], v_gate=tensors[7], return_state=False, **options)[0]


def our_token_shift(x: Tensor, mix: Tensor, function: Callable[..., Any] = wkv7cupy.token_shift) -> Sequence[Tensor]:
    return function(x, mix)[0]


def mix_inputs(shape: Shape, dtype: torch.dtype = torch.bfloat16) -> list[Tensor]:
    torch.manual_seed(0)
    tokens = [torch.randn(shape, dtype=dtype, device=DEVICE) for _ in range(8)]
    tokens[0] += tokens[2]  # keeps k·r from zero, where the norm would magnify any rounding at a first token
    spreads = {"w0": (-3, 2), "k_k": (0.8, 0.3), "k_a": (1, 0.3), "r_k": (0, 0.1), "norm_weight": (1, 0.3)}
    weights = (torch.normal(*spreads.get(name, (0, 0.3)), shape[2:]) for name in wkv7cupy.TimeMixWeights._fields)
    return [*tokens, *(weight.to(DEVICE, dtype) for weight in weights)]


def as_list(outputs: Any) -> list[Tensor]:
    return [outputs] if isinstance(outputs, Tensor) else list(outputs)


def trainer(function: Callable[..., Any], inputs: list[Tensor], incoming: list[Tensor]) -> Callable[[], list[Tensor]]:
    def train() -> list[Tensor]:
        leaves = [x.detach().requires_grad_() for x in inputs]
        outputs = as_list(function(*leaves))
        return [*(x.detach() for x in outputs), *torch.autograd.grad(outputs, leaves, incoming)]

    return train


def relative_error(got: Sequence[Tensor], want: Sequence[Tensor]) -> float:
    return float(torch.stack([(x.float() - y).norm() / y.norm() for x, y in zip(got, want, strict=True)]).max())


def clock(function: Callable[..., Any], inputs: list[Tensor], incoming: list[Tensor]) -> Row:
    before = torch.cuda.memory_allocated()
    outputs = as_list(function(*(x.detach().requires_grad_() for x in inputs)))
    kept = torch.cuda.memory_allocated() - before - sum(x.nbytes for x in outputs)
    del outputs
    with torch.no_grad():
        infer = graph_ms(partial(function, *inputs))
    return {"infer ms": infer, "train ms": graph_ms(trainer(function, inputs, incoming)), "kept GiB": kept / GIB}


def compare(
    functions: dict[str, Callable[..., Any]], plain: Callable[..., Any], inputs: list[Tensor], outputs: int
) -> Iterator[Row]:
    """The error is against the plain equations in float32, on the scan."""
    incoming = [torch.randn_like(inputs[0]) for _ in range(outputs)]
    want = trainer(plain, [x.float() for x in inputs], [x.float() for x in incoming])()
    bound = 5e-5 if inputs[0].dtype == torch.float32 else 1e-2 if inputs[0].shape[-1] >= 64 else 2.5e-2
    torch.compiler.reset()
    for name, function in (functions | {"torch.compile": torch.compile(plain, dynamic=False)}).items():
        try:
            error = relative_error(trainer(function, inputs, incoming)(), want)
        except NotImplementedError:
            continue
        case = f"{tuple(inputs[0].shape)} {str(inputs[0].dtype).removeprefix('torch.')}"
        if name == "wkv7cupy" and not error <= bound:
            raise WrongResult(f"the error is {error:.1e}, over {bound:.1e}, for {case}")
        yield {"case": case, "kernel": name} | clock(function, inputs, incoming) | {"error": error}


def with_peers(bench: Bench, operator: str, ours: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    return {"wkv7cupy": ours} | {name: partial(ours, function=f) for name, f in bench.peers_for(operator).items()}


def time_mix(bench: Bench) -> Iterator[Row]:
    cases = [(shape, torch.bfloat16) for shape in bench.shapes or SHAPES] + ([] if bench.shapes else OTHERS)
    for case in cases:
        yield from compare(with_peers(bench, "time_mix", our_time_mix), plain_time_mix, mix_inputs(*case), 1)


def time_mix_sequences(_: Bench) -> Iterator[Row]:
    """The tests check these, so here they are only timed."""
    batch, length, heads, size = SHAPES[0]
    torch.manual_seed(0)
    ends = torch.randint(50, 4001, (batch * length // 50,)).cumsum(0)
    offsets = torch.tensor([0, *ends[ends < batch * length], batch * length], device=DEVICE)
    cases: dict[str, tuple[Shape, dict[str, Any]]] = {
        "dense": (SHAPES[0], {}),
        f"packed: {len(offsets) - 1} sequences": ((1, batch * length, heads, size), {"cu_seqlens": offsets}),
        "masked: 30% of tokens": (SHAPES[0], {"mask": torch.rand(batch, length, device=DEVICE) > 0.3}),
        "reversed": (SHAPES[0], {"reverse": True}),
        "ten times the length": ((batch, 10 * length, heads, size), {}),
    }
    for name, (shape, options) in cases.items():
        inputs = mix_inputs(shape)
        yield {"case": name} | clock(partial(our_time_mix, **options), inputs, inputs[:1])


def token_shift(bench: Bench) -> Iterator[Row]:
    torch.manual_seed(0)
    inputs = torch.randn(SHIFT_SHAPE, device=DEVICE), torch.rand(MIXES, SHIFT_SHAPE[2], device=DEVICE)
    functions = with_peers(bench, "token_shift", our_token_shift)
    return compare(functions, plain_token_shift, [x.bfloat16() for x in inputs], MIXES)
