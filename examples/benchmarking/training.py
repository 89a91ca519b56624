"""A whole model's training step and its scoring of a long text, by the wall clock, with no `torch.compile`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from wkv7cupy.nn import RWKV7

from . import layer
from .measure import Bench, Row, synchronize, wall_ms
from .models import checked, random_model

# The width, the layers, the sequences in a step, the tokens in each, and the steps that take over a second.
STEPS = {"0.1B": (768, 12, 8, 4096, 20), "1.5B": (2048, 24, 4, 4096, 5)}
SCORED_MODEL, SCORED_LENGTHS = (2048, 24), (65_536, 655_360)
VOCAB_SIZE, L2WRAP, CHECKED_TOKENS = 65536, 1e-4, 512


def step(model: RWKV7, tokens: Tensor, targets: Tensor, autocast: bool = False) -> Tensor:
    """The gradients are dropped again, as after an optimiser's step, so they count toward each step's memory."""
    with torch.autocast(layer.DEVICE, torch.bfloat16, autocast):
        loss, _ = model(tokens, targets=targets, l2wrap=L2WRAP, return_state=False)
    loss.backward()
    model.zero_grad()
    return loss.detach()


@torch.no_grad()
def score(model: RWKV7, tokens: Tensor, targets: Tensor) -> Tensor:
    return model(tokens, targets=targets, reduction="none", return_state=False)[0]


@torch.no_grad()
def exact_losses(model: RWKV7, tokens: Tensor, targets: Tensor) -> Tensor:
    """From the whole logits of the model in float32, a sequence at a time."""
    exact = copy.deepcopy(model).float()
    each = [F.cross_entropy(exact(x[None])[0][0], y, reduction="none") for x, y in zip(tokens, targets, strict=True)]
    return torch.stack(each)


def clock(call: Callable[[], object], count: int) -> Row:
    """The memory is the peak beyond what is held before the call."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    milliseconds = wall_ms(call, synchronize, count)
    return {"ms": milliseconds, "peak GiB": (torch.cuda.max_memory_allocated() - before) / layer.GIB}


def training(bench: Bench) -> Iterator[Row]:
    for name, sizes in STEPS.items():
        yield from steps_of(bench, name, *sizes)


def steps_of(bench: Bench, name: str, width: int, layers: int, batch: int, length: int, count: int) -> Iterator[Row]:
    model = random_model(width, layers, vocab_size=VOCAB_SIZE)
    tokens, targets = torch.randint(VOCAB_SIZE, (2, batch, length), device=layer.DEVICE)
    case, want = f"{name}, {batch} × {length:,}", exact_losses(model, tokens, targets).mean()

    def row(kernel: str, weights: str, call: Callable[[], Tensor]) -> Row:
        error = checked(f"{kernel}, {case}, {weights}", [call().detach()], [want])
        return {"step": case, "kernel": kernel, "weights": weights, "error": error} | clock(call, count)

    yield row("wkv7cupy", "bfloat16", partial(step, model, tokens, targets))
    for kernel, peer in bench.peers_for("training_step").items():
        with suppress(NotImplementedError):
            yield row(kernel, "bfloat16", partial(peer(model.state_dict(), width, layers), tokens, targets))
    yield row("wkv7cupy", "float32, under autocast", partial(step, model.float(), tokens, targets, autocast=True))


def scoring(_: Bench) -> Iterator[Row]:
    model = random_model(*SCORED_MODEL, vocab_size=VOCAB_SIZE)
    for length in SCORED_LENGTHS:
        text, case = torch.randint(VOCAB_SIZE, (2, 1, length), device=layer.DEVICE), f"{length:,} tokens"
        want = exact_losses(model, *text[..., :CHECKED_TOKENS])
        error = checked(case, [score(model, *text)[:, :CHECKED_TOKENS]], [want])
        yield {"scoring": case, "error": error} | clock(partial(score, model, *text), count=1)
