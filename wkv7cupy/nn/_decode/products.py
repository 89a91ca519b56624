"""The launch of kernels/decode/products.cu, and cuBLAS in its place for many sequences."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch

from ..._core.plan import ceil_div
from ..._cuda.arguments import Bound
from ..._cuda.device import Device, shared_room
from ..._cuda.program import Program, program
from .._kernels import light, squared_relu
from .arrays import NO_MATRIX, Array, Matrix, bind

UNIT, UNIT_BYTES = 64, 8192
MOST_PARTS = 4
MOST_SEQUENCES = 32  # for a large matrix; with more, cuBLAS is faster
MOST_LOW_RANK_SEQUENCES = 512
MOST_SPARSE_SEQUENCES = 4  # with more, too few inputs are zero for all

_WARPS, _JOBS, _MOST_STAGES = 4, 7, 3
_STAGE_INPUTS, _STAGE_BYTES = _WARPS * UNIT, _WARPS * UNIT_BYTES
_LONGEST_SPARSE_SPAN = 4096
_SMALLEST_SPARSE = 2**23  # elements, where kernels overlap: a smaller one is fetched whole in time that is idle
_FAST_MEMORY = (90, 100, 103)


class Ending(IntEnum):
    PLAIN = 0
    TANH = 1
    SIGMOID = 2
    SQUARED_RELU = 3
    PARTS = 4  # float32 sums over spans of the inputs, which the next norm adds


class Product(NamedTuple):
    x: Array  # [sequences, inputs]
    matrix: Matrix
    y: Array  # [sequences, outputs], or [parts, sequences, outputs]
    ending: Ending = Ending.PLAIN


class Multiplier(NamedTuple):
    device: Device
    dtype: torch.dtype
    sequences: int

    @property
    def takes_large_matrices(self) -> bool:
        return self.sequences <= MOST_SEQUENCES

    def links(self, *large: Product, low_rank: Sequence[Product] = ()) -> Iterator[Bound | Product]:
        """For products that do not depend on each other. One that is left as it is goes to cuBLAS."""
        own = [*low_rank] if self.sequences <= MOST_LOW_RANK_SEQUENCES else []
        own += large if self.takes_large_matrices else ()
        if own:
            yield self._launch(own)
        for product in (*low_rank, *large)[len(own) :]:
            yield product
            if product.ending is Ending.SQUARED_RELU:
                count = math.prod(product.y.shape)
                yield bind(*squared_relu.grid(self.dtype, count), x=product.y, out=product.y, count=count)

    def sparse_links(self, product: Product) -> Iterator[Bound | Product]:
        """The same, where most inputs are zero."""
        matrix, parts = product.matrix, product.y.shape[0]
        is_large = self.device.capability not in _FAST_MEMORY or matrix.inputs * matrix.outputs >= _SMALLEST_SPARSE
        is_few = self.sequences <= MOST_SPARSE_SEQUENCES and _span(matrix, parts) <= _LONGEST_SPARSE_SPAN
        if matrix.by_input and is_large and is_few:
            yield self._launch([product], sparse=1 if self.sequences == 1 else MOST_SPARSE_SEQUENCES)
        else:
            yield from self.links(product)

    def parts(self, matrix: Matrix) -> int:
        """As many as give each multiprocessor a block."""
        wanted = self.device.multiprocessors // ceil_div(matrix.outputs, UNIT)
        wanted = max(wanted, ceil_div(matrix.inputs, _LONGEST_SPARSE_SPAN))
        return ceil_div(matrix.inputs, _span(matrix, min(wanted, MOST_PARTS)))

    def _launch(self, products: Sequence[Product], sparse: int = 0) -> Bound:
        tiles = 1 if self.sequences <= 8 else 2 if self.sequences <= 16 else 4
        jobs: list[dict[str, Any]] = []
        blocks = 0
        for x, matrix, y, ending in products:
            parts = y.shape[0] if ending is Ending.PARTS else 1
            blocks += parts * ceil_div(matrix.outputs, UNIT) * ceil_div(self.sequences, 8 * tiles)
            span = _span(matrix, parts)
            jobs.append({"x": x, "matrix": matrix, "y": y, "ending": ending, "span": span, "end_block": blocks})
        units = _MOST_STAGES if sparse else min(max(job["span"] for job in jobs) // _STAGE_INPUTS, _MOST_STAGES)
        in_runs = all(each.matrix.is_in_runs for each in products)
        jobs += [{"matrix": NO_MATRIX, "ending": 0, "span": 0, "end_block": blocks}] * (_JOBS - len(jobs))
        fields = {f"jobs{i}_{name}": x for i, job in enumerate(jobs) for name, x in job.items()}
        kernel = _program(self.dtype, self.device.capability, tiles, units, in_runs, sparse)
        return bind(kernel, blocks, sequences=self.sequences, **fields)


def programs(sizes: light.Sizes) -> Iterator[Program]:
    in_runs = not any(size % 8 for size in (sizes.vocab_size, sizes.width, sizes.hidden, *sizes.ranks))
    for each in {in_runs, True}:
        for tiles in 1, 2, 4:
            for units in range(1, _MOST_STAGES + 1):
                yield _program(sizes.dtype, sizes.capability, tiles, units, each, 0)
        for sequences in 1, MOST_SPARSE_SEQUENCES:
            yield _program(sizes.dtype, sizes.capability, 1, _MOST_STAGES, each, sequences)


def _span(matrix: Matrix, parts: int) -> int:
    return ceil_div(matrix.inputs, parts * _STAGE_INPUTS) * _STAGE_INPUTS


@functools.cache
def _program(dtype: torch.dtype, capability: int, tiles: int, units: int, in_runs: bool, sparse: int) -> Program:
    """Two blocks share a multiprocessor if they can, so that one kernel fetches while another runs."""
    listed = 2 * _LONGEST_SPARSE_SPAN * bool(sparse)
    resident = 2 if 2 * _STAGE_BYTES + listed <= shared_room(capability, 2) and in_runs else 1
    stages = min(units, (shared_room(capability, resident) - listed) // _STAGE_BYTES)
    constants = {"TILES": tiles, "STAGES": stages, "IN_RUNS": in_runs, "SPARSE": sparse, "SPAN": 8}
    launch = 32 * _WARPS, stages * _STAGE_BYTES + listed, 1, 3 if stages == 1 else resident
    return program("decode_products", *launch, ELEMENT=light.ELEMENTS[dtype], **constants)._replace(overlaps=True)
