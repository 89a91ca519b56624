"""One step of the whole model, as launches. The residual stays in float32, and every layer uses the same few buffers.

From sm_90 each kernel starts while those before it still run, and reads its weights and its part of the pool before it
waits for them. So the first launch waits in the ordinary way, and nothing after it writes a weight or an index.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..._core.indices import check_pool_strides
from ..._core.plan import ceil_div
from ..._cuda.arguments import Bound
from ..._cuda.device import Device
from ..._cuda.program import Program, program
from ..._operators.time_mix import plan as time_mix
from ..._operators.time_mix import problem as mix
from ..._operators.time_mix.fused import FUSED_STEPPER
from ..._operators.wkv7.family import Build
from .._kernels import light
from . import products
from .arrays import Array, Layout, Matrix, bind
from .products import Ending, Multiplier, Product
from .weights import LARGEST_HEAD, MOST_WIDTH, OLDEST_GPU, Layer, Reader

# What each low-rank projection gives, the blend that it takes, and what lies between its halves.
_LOW_RANK = (("w", 1, Ending.TANH), ("rate", 4, Ending.PLAIN), ("g", 5, Ending.SIGMOID), ("v_gate", 3, Ending.PLAIN))
_STEPPER = FUSED_STEPPER._replace(name="decode_step", tokens=1)


class Problem(NamedTuple):
    sequences: int
    dtype: torch.dtype
    weights: tuple[Any, ...]  # each one's `Layout`, in the order of `weights.gather`
    epsilons: tuple[float, ...]
    pools: tuple[Layout, ...]  # in the order of `State`
    pool_dtype: torch.dtype
    indices: tuple[tuple[str, torch.dtype], ...]


class Chain(NamedTuple):
    links: list[Bound | Product]  # a product is for cuBLAS
    buffers: dict[str, tuple[tuple[int, ...], torch.dtype]]
    copied: list[str]  # the weights that the kernels cannot read where they lie


@functools.lru_cache(maxsize=256)
def chain(problem: Problem, device: Device) -> Chain:
    planner = _Planner(problem, device)
    take = planner.weights
    layers = [take.layer() for _ in range(problem.pools[0].shape[0])]
    ln0, ln_out, (head,) = take.vectors(2), take.vectors(2), take.matrices(1, transposed=True)
    take.check_path([head], head.outputs)

    planner.begin(ln0, problem.epsilons[-2])
    for i, layer in enumerate(layers):
        ln1_eps, ln_x_eps, ln2_eps = problem.epsilons[3 * i : 3 * i + 3]
        planner.time_mix(i, layer, ln1_eps, ln_x_eps)
        planner.channel_mix(i, layer, ln2_eps)
    planner.end(ln_out, problem.epsilons[-1], head)
    return Chain(planner.links, planner.buffers, take.copied)


def programs(sizes: light.Sizes) -> Iterator[Program]:
    if sizes.dtype != sizes.weight_dtype or sizes.dtype == torch.float32 or sizes.capability < OLDEST_GPU:
        return
    if sizes.width > MOST_WIDTH or sizes.head_size > LARGEST_HEAD:
        return
    yield from products.programs(sizes)
    yield from (_norm(sizes.dtype, sizes.width, not sizes.width % 8, overlaps) for overlaps in (False, True))
    build = Build(sizes.head_size, light.name_of(sizes.dtype), sizes.capability)
    yield from (_step(build, pool, False) for pool in light.ELEMENTS)


def _norm(dtype: torch.dtype, width: int, in_runs: bool, overlaps: bool) -> Program:
    warps, constants = ceil_div(width, 32 * 8), {"ELEMENT": light.ELEMENTS[dtype], "SPAN": 8, "IN_RUNS": in_runs}
    return program("decode_norm", 32 * warps, 2 * 4 * warps, **constants)._replace(overlaps=overlaps)


def _step(build: Build, pool: torch.dtype, transposed: bool) -> Program:
    return _STEPPER.program(build, light.name_of(pool), transposed)._replace(overlaps=True)


class _Planner:
    def __init__(self, problem: Problem, device: Device) -> None:
        self.problem, self.device = problem, device
        _, _, self.heads, self.size, _ = problem.pools[0].shape
        self.width = self.heads * self.size
        self.weights = Reader(problem.weights, self.width)
        self.multiplier = Multiplier(device, problem.dtype, problem.sequences)
        self.links: list[Bound | Product] = []
        self.buffers: dict[str, tuple[tuple[int, ...], torch.dtype]] = {}
        self.batch: dict[str, Any] = {"length": 1, "sequences": problem.sequences, "reverse": 0}
        self.mixed = [self.buffer(f"mixed{m}") for m in range(6)]
        self.residual = self.buffer("residual", dtype=torch.float32)
        self.terms: dict[str, Any] = {}  # of the next norm's input

    def begin(self, ln0: Sequence[Array], eps: float) -> None:
        self.terms = {"update": Array("the x")}
        self.norm(ln0, eps, [update := self.buffer("update")])
        self.terms = {"update": update, "sum": self.residual}

    def time_mix(self, layer: int, W: Layer, ln1_eps: float, ln_x_eps: float) -> None:
        self.norm(W.ln1, ln1_eps, self.mixed, W.blends, self.pool("att_last", layer))
        tokens = {"r": self.buffer("r"), "k": self.buffer("k"), "v": self.buffer("v" if layer else "v_first")}
        down, up = [], []
        for (name, blend, ending), first, second in zip(_LOW_RANK, filter(None, W.down), W.up):
            down.append(Product(self.mixed[blend], first, self.buffer(f"inner {name}", first.outputs), ending))
            up.append(Product(down[-1].y, second, self.buffer(name)))
        large = [Product(self.mixed[m], matrix, y) for m, matrix, y in zip((0, 2, 3), W.linear, tokens.values())]
        self.links += self.multiplier.links(*large, low_rank=down)
        self.links += self.multiplier.links(low_rank=up)
        tokens |= {name: each.y for (name, *_), each in zip(_LOW_RANK, up)}
        tokens |= {"out": self.buffer("out")} | ({"v_first": self.buffer("v_first")} if layer else {})
        self.step(tokens | dict(zip(mix.WEIGHTS, W.vectors)), ln_x_eps, layer)
        self.links += self.multiplier.links(self.into_residual(tokens["out"], W.linear[3]))

    def channel_mix(self, layer: int, W: Layer, eps: float) -> None:
        self.norm(W.ln2, eps, self.mixed[:1], W.ffn_blend, self.pool("ffn_last", layer))
        key, value = W.linear[4:]
        hidden = self.buffer("hidden", key.outputs)
        self.links += self.multiplier.links(Product(self.mixed[0], key, hidden, Ending.SQUARED_RELU))
        self.links += self.multiplier.sparse_links(self.into_residual(hidden, value))

    def end(self, ln_out: Sequence[Array], eps: float, head: Matrix) -> None:
        self.norm(ln_out, eps, self.mixed[:1])
        self.links += self.multiplier.links(Product(self.mixed[0], head, Array("the logits")))

    def buffer(self, name: str, width: int = 0, *leading: int, dtype: torch.dtype | None = None) -> Array:
        shape = *leading, self.problem.sequences, width or self.width
        self.buffers[name := f"{name} {shape}"] = shape, dtype or self.problem.dtype
        return Array(name, shape)

    def pool(self, name: str, layer: int) -> dict[str, Any]:
        """The fields of a `Batch` on one layer's pool."""
        shape, strides, _ = self.problem.pools[("wkv", "att_last", "ffn_last").index(name)]
        fields = {"pool": Array(f"pool {name} {layer}"), "pool_size": shape[1], "pool_stride": strides[1]}
        fields |= {index: Array(f"the {index}") for index, _ in self.problem.indices}
        return fields | {
            f"{index}_wide": kind == torch.int64 for index, kind in self.problem.indices if index != "mask"
        }

    def into_residual(self, x: Array, matrix: Matrix) -> Product:
        self.terms = {"residual": self.residual, "sum": self.residual}
        if not self.multiplier.takes_large_matrices:
            return Product(x, matrix, self.terms.setdefault("update", self.buffer("update")))
        parts = self.buffer("parts", 0, self.multiplier.parts(matrix), dtype=torch.float32)
        self.terms |= {"parts": parts, "parts_count": parts.shape[0]}
        return Product(x, matrix, parts, Ending.PARTS)

    def norm(
        self, ln: Sequence[Array], eps: float, mixed: Sequence[Array], blends: Sequence[Array] = (), pool: Mapping = {}
    ) -> None:
        steps = [step for each in self.problem.pools[1:] for step in (each.skew, *each.strides[:2])]
        in_runs = not any(step % 8 for step in (self.width, *steps)) and not any(steps[::3])
        kernel = _norm(self.problem.dtype, self.width, in_runs, overlaps=bool(self.links))
        fields: dict[str, Any] = {f"mix{m}": x for m, x in enumerate(blends)}
        fields |= {f"mixed{m}": x for m, x in enumerate(mixed)}
        fields |= (
            {"weight": ln[0], "bias": ln[1], "eps": eps, "width": self.width} | self.terms | self.batch | dict(pool)
        )
        self.links.append(bind(kernel, self.problem.sequences, **fields))

    def step(self, arrays: dict[str, Any], eps: float, layer: int) -> None:
        """It takes the constants of the operator's own step."""
        (sequences, dtype, _, _, (wkv, *_), pool_dtype, _), device = self.problem, self.device
        _, transposed = check_pool_strides("pool.wkv", wkv.shape[1:], wkv.strides[1:])
        element, pooled = light.name_of(dtype), light.name_of(pool_dtype)
        sizes = sequences, 1, self.heads, self.size, element, "auto", sequences
        alone = mix.Problem(*sizes, False, False, pooled, element, True, eps, transposed=transposed)
        fields = {**time_mix.advance(alone, device, False).launches[0].constants, **arrays, **self.pool("wkv", layer)}
        kernel = _step(Build(self.size, element, device.capability), pool_dtype, transposed)
        self.links.append(bind(kernel, sequences * self.heads, **fields))
