"""`wkv7cupy.nn` on random weights in bfloat16: one block in training, and a whole model in serving."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

import torch
from torch import Tensor, nn

from wkv7cupy.nn import RWKV7, Block

from . import layer, weights
from .measure import Bench, Row, WrongResult, graph_ms

BLOCK_TOKENS, BLOCK_WIDTHS = (8, 4096), (768, 2048)
# Released models' widths and layers. A case is whether the model is laid out, the sequences, and the tokens in each.
MODELS = {
    "1.5B": ((2048, 24), [(1, 1, 1), *((0, n, 1) for n in (1, 8, 16, 32, 256)), (0, 1, 1024), (0, 32, 1024)]),
    "0.1B": ((768, 12), [(0, 1, 1)]),
    "7.2B": ((4096, 32), [(0, 1, 1), (1, 1, 1)]),
}
BOUND = 5e-2  # of many layers in bfloat16 against the same in float32


def at_random(build: Callable[[], nn.Module]) -> nn.Module:
    """A new model's output projections are zero, which would hide its layers from a check, and draw less power."""
    torch.manual_seed(0)
    with torch.device(layer.DEVICE):
        module = build()
    with torch.no_grad():
        for parameter in module.parameters():
            if not parameter.any():
                parameter.normal_(std=0.1 * max(parameter.shape) ** -0.5)
    return module.bfloat16()


def random_model(width: int, layers: int, dtype: torch.dtype = torch.bfloat16, vocab_size: int = 65536) -> RWKV7:
    return weights.random_model(width, layers, dtype, vocab_size, layer.DEVICE)


def checked(case: str, got: list[Tensor], want: list[Tensor]) -> float:
    if not (error := layer.relative_error(got, want)) <= BOUND:
        raise WrongResult(f"the error is {error:.1e}, over {BOUND:.1e}, for {case}")
    return error


def train(block: nn.Module, x: Tensor, v_first: Tensor, incoming: Tensor) -> list[Tensor]:
    leaves = [x.detach().requires_grad_(), v_first.detach().requires_grad_()]
    out, _, _ = block(*leaves, return_state=False)
    return [out.detach(), *torch.autograd.grad(out, [*leaves, *block.parameters()], incoming)]


def block(_: Bench) -> Iterator[Row]:
    for width in BLOCK_WIDTHS:
        module = at_random(partial(Block, width, 1, 2))
        tensors = torch.randn(3, *BLOCK_TOKENS, width, device=layer.DEVICE, dtype=torch.bfloat16)
        want = train(copy.deepcopy(module).float(), *tensors.float())
        torch.compiler.reset()
        for name, run in {"eager": module, "compiled": torch.compile(module, fullgraph=True, dynamic=False)}.items():
            case, step = f"width {width}, {name}", partial(train, run, *tensors)
            yield {"one block": case, "error": checked(case, step(), want), "train ms": graph_ms(step)}


def model(bench: Bench) -> Iterator[Row]:
    """`advance` on a float16 pool, by graph replay. The host's time is that of an eager call."""
    for name, (sizes, cases) in MODELS.items():
        module = random_model(*sizes)
        exact = copy.deepcopy(module).float()
        peers = {label: peer(module.state_dict()) for label, peer in bench.peers_for("model").items() if name == "1.5B"}
        for laid_out, sequences, length in sorted(cases):
            case = f"{name}, {sequences} × {length:,} tokens" + ", laid out" * laid_out
            module = module.lay_out_for_decoding() if laid_out else module
            tokens = torch.randint(module.vocab_size, (sequences, 8 + length), device=layer.DEVICE)
            module.advance(tokens[:, :8], pool := module.new_pool(sequences, torch.float16))
            step = partial(module.advance, given := tokens[:, 8:].contiguous(), pool)
            error = checked(case, [step()], [exact.advance(tokens, exact.new_pool(sequences))])
            row: Row = {"model": case, "error": error, "host ms": host_ms(step) if length == 1 else ""}
            for label, run in {
                "tokens a second": step,
                **{label: peer(given) for label, peer in peers.items()},
            }.items():
                row[label] = f"{1e3 * sequences * length / graph_ms(run):,.0f}"
            yield row


def host_ms(call: Callable[[], object]) -> float:
    times = []
    for _ in range(21):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        times.append(1e3 * (time.perf_counter() - start))
    return median(times)
