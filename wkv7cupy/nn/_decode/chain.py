"""One step of the whole model. The residual stays in float32, and every layer uses the same few buffers.

From sm_90 each kernel starts while those before it still run, and reads its weights and its part of the pool before it
waits for them. So the first launch waits in the ordinary way, and nothing after it writes a weight or an index.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._cuda.device import Device
from ..._cuda.program import Program
from .._kernels import light
from .._kernels.squared_relu import squared_relu
from . import norm, products, time_mix
from .products import Ending, Product, multiply
from .weights import LARGEST_HEAD, MOST_WIDTH, OLDEST_GPU, Layer, unpack

_LOW_RANK = (("w", 1, Ending.TANH), ("rate", 4, Ending.PLAIN), ("g", 5, Ending.SIGMOID), ("v_gate", 3, Ending.PLAIN))


class _Chain:
    def __init__(self, x: Tensor, indices: dict[str, Tensor | None]) -> None:
        self.x, self.device = x, light.gpu(x)
        self.buffers: dict[tuple, Tensor] = {}
        self.batch: dict[str, Any] = {"length": 1, "sequences": len(x), "reverse": 0}
        wide = {f"{name}_wide": each.dtype == torch.int64 for name, each in indices.items() if each is not None}
        wide.pop("mask_wide", None)
        self.indices = self.batch | indices | wide
        self.mixed = [self.buffer(f"mixed{m}") for m in range(6)]
        self.residual = self.buffer("residual", dtype=torch.float32)
        self.terms: dict[str, Any] = {}  # of the next norm's input

    def buffer(self, name: str, width: int = 0, *leading: int, dtype: torch.dtype | None = None) -> Tensor:
        if (key := (name, width, leading)) not in self.buffers:
            self.buffers[key] = self.x.new_empty((*leading, len(self.x), width or self.x.shape[1]), dtype=dtype)
        return self.buffers[key]

    def on(self, pool: Tensor) -> dict[str, Any]:
        return self.indices | {"pool": pool, "pool_size": len(pool), "pool_stride": pool.stride(0)}

    def begin(self, ln0: Sequence[Tensor], eps: float) -> None:
        norm.normalize(
            {"update": self.x}, ln0, eps, [update := self.buffer("update")], batch=self.batch, overlaps=False
        )
        self.terms = {"update": update, "sum": self.residual}

    def time_mix(self, W: Layer, epsilons: Sequence[float], wkv: Tensor, last: Tensor, units: int) -> None:
        norm.normalize(self.terms, W.ln1, epsilons[0], self.mixed, W.blends, batch=self.on(last))
        is_first = W.down[-1] is None
        tokens = {"r": self.buffer("r"), "k": self.buffer("k"), "v": self.buffer("v_first" if is_first else "v")}
        down, up = [], []
        for (name, blend, ending), first, second in zip(_LOW_RANK, W.down[: 4 - is_first], W.up):
            down.append(Product(self.mixed[blend], first, self.buffer(f"inner {name}", first.shape[1]), ending))
            up.append(Product(down[-1].y, second, self.buffer(name)))
        large = [Product(self.mixed[m], matrix, y) for m, matrix, y in zip((0, 2, 3), W.linear, tokens.values())]
        multiply(self.device, *large, low_rank=down)
        if not units:
            multiply(self.device, low_rank=up)
            tokens |= {name: each.y for (name, *_), each in zip(_LOW_RANK, up)}
        tokens |= {"out": self.buffer("out")} | ({} if is_first else {"v_first": self.buffer("v_first")})
        ups = [(each.x, each.matrix) for each in up] if units else []
        time_mix.step(self.device, tokens, W.vectors, epsilons[1], self.on(wkv), units, ups)
        self.add_to_residual(tokens["out"], W.linear[3])

    def channel_mix(self, W: Layer, eps: float, last: Tensor) -> None:
        norm.normalize(self.terms, W.ln2, eps, self.mixed[:1], W.ffn_blend, batch=self.on(last))
        key, value = W.linear[4:]
        hidden = self.buffer("hidden", key.shape[1])
        is_own = len(hidden) <= products.MOST_SEQUENCES
        multiply(self.device, Product(self.mixed[0], key, hidden, Ending.SQUARED_RELU if is_own else Ending.PLAIN))
        self.add_to_residual(hidden if is_own else squared_relu(hidden), value, may_skip=True)

    def add_to_residual(self, x: Tensor, matrix: Tensor, may_skip: bool = False) -> None:
        self.terms = {"residual": self.residual, "sum": self.residual}
        if len(x) > products.MOST_SEQUENCES:
            self.terms["update"] = self.buffer("update")
            return multiply(self.device, Product(x, matrix, self.terms["update"]))
        parts = self.buffer("parts", 0, products.parts_for(self.device, matrix), dtype=torch.float32)
        self.terms |= {"parts": parts, "parts_count": len(parts)}
        multiply(self.device, Product(x, matrix, parts, Ending.PARTS), may_skip=may_skip)

    def end(self, ln_out: Sequence[Tensor], eps: float, head: Tensor, logits: Tensor) -> None:
        norm.normalize(self.terms, ln_out, eps, self.mixed[:1], batch=self.batch)
        multiply(self.device, Product(self.mixed[0], head, logits))


def _decode(
    x: Tensor,
    tensors: list[Tensor | None],
    epsilons: list[float],
    wkv: Tensor,
    att_last: Tensor,
    ffn_last: Tensor,
    mask: Tensor | None,
    slots: Tensor | None,
    save_to: Tensor | None,
) -> Tensor:
    """From `[B, C]` embeddings to `[B, vocab]` logits."""
    logits = x.new_empty(x.shape[0], tensors[-1].shape[0])  # type: ignore[union-attr]
    if light.is_fake(x) or not len(x):
        return logits
    layers, ln0, ln_out, head = unpack(tensors, *wkv.shape[2:4])
    indices = {"mask": mask, "slots": slots, "save_to": save_to}
    chain = _Chain(
        light.dense(x), {name: each if each is None else each.contiguous() for name, each in indices.items()}
    )
    ranks = [max(0 if each is None else len(each) for each in same) for same in zip(*(layer.up for layer in layers))]
    units = time_mix.units_for(chain.device, len(x) * wkv.shape[2], ranks)
    chain.begin(ln0, epsilons[-2])
    for i, (layer, state, first, second) in enumerate(zip(layers, wkv, att_last, ffn_last)):
        chain.time_mix(layer, epsilons[3 * i : 3 * i + 2], state, first, units)
        chain.channel_mix(layer, epsilons[3 * i + 2], second)
    chain.end(ln_out, epsilons[-1], head, logits)
    return logits


def _programs(sizes: light.Sizes) -> Iterator[Program]:
    if sizes.dtype != sizes.weight_dtype or sizes.dtype == torch.float32 or sizes.capability < OLDEST_GPU:
        return
    if sizes.width > MOST_WIDTH or sizes.head_size > LARGEST_HEAD:
        return
    yield from products.programs(sizes)
    yield from (norm.build(sizes.dtype, sizes.width, not sizes.width % 8, overlaps) for overlaps in (False, True))
    aligned = not any(size % 8 for size in (sizes.head_size, *sizes.ranks))
    for units in {0, time_mix.units_for(Device(sizes.capability, 1), 1, sizes.ranks)}:
        for pool in light.ELEMENTS:
            yield time_mix.build(
                sizes.head_size, sizes.dtype, sizes.capability, pool, False, units, aligned or not units
            )


step = light.Kernel(_decode, updates=["wkv", "att_last", "ffn_last"])
light.ahead(_programs)
