"""The launch of kernels/decode/products.cu, and cuBLAS in its place for many sequences."""

from __future__ import annotations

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

MOST_PARTS = 4
MOST_SEQUENCES = 64  # for a large matrix; with more, cuBLAS is faster
MOST_LOW_RANK_SEQUENCES = 512
MOST_SPARSE_SEQUENCES = 4  # with more, too few inputs are zero in all of them

_UNIT, _UNIT_BYTES, _JOBS = 64, 8192, 7
_SHORTEST_SPAN = 4 * _UNIT
_SPARSE_SPANS = (2048, 4096)
_SMALLEST_SPARSE = 2**23  # elements, on a GPU with fast memory: a smaller matrix is fetched whole while others run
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
        matrix, span = product.matrix, _span(product.matrix, product.y.shape[0])
        is_large = self.device.capability not in _FAST_MEMORY or matrix.inputs * matrix.outputs >= _SMALLEST_SPARSE
        pays = matrix.by_input and is_large and self.sequences <= MOST_SPARSE_SEQUENCES and span <= _SPARSE_SPANS[-1]
        if pays and (shape := _Shape.skipping(self.sequences, span)).fits(self.device.capability):
            yield self._launch([product], shape)
        else:
            yield from self.links(product)

    def parts(self, matrix: Matrix) -> int:
        """As many as give each multiprocessor a block."""
        wanted = self.device.multiprocessors // ceil_div(matrix.outputs, _UNIT)
        wanted = max(wanted, ceil_div(matrix.inputs, _SPARSE_SPANS[-1]))
        return ceil_div(matrix.inputs, _span(matrix, min(wanted, MOST_PARTS)))

    def _launch(self, products: Sequence[Product], shape: _Shape | None = None) -> Bound:
        parts = [each.y.shape[0] if each.ending is Ending.PARTS else 1 for each in products]
        spans = [_span(each.matrix, count) for each, count in zip(products, parts)]
        shape = shape or _Shape.dense(self.sequences, max(spans))
        jobs: list[dict[str, Any]] = []
        blocks = 0
        for (x, matrix, y, ending), count, span in zip(products, parts, spans):
            blocks += count * ceil_div(matrix.outputs, _UNIT) * ceil_div(self.sequences, 8 * shape.tiles)
            jobs.append({"x": x, "matrix": matrix, "y": y, "ending": ending, "span": span, "end_block": blocks})
        jobs += [{"matrix": NO_MATRIX, "ending": 0, "span": 0, "end_block": blocks}] * (_JOBS - len(jobs))
        fields = {f"jobs{i}_{name}": x for i, job in enumerate(jobs) for name, x in job.items()}
        in_runs = all(each.matrix.is_in_runs for each in products)
        return bind(
            shape.program(self.dtype, self.device.capability, in_runs), blocks, sequences=self.sequences, **fields
        )


class _Shape(NamedTuple):
    """Of a block."""

    tiles: int  # of eight sequences
    warps: int
    stages: int
    sparse: int = 0  # the most sequences for which it skips inputs,
    longest_span: int = 0  # and the most inputs that it lists

    @classmethod
    def dense(cls, sequences: int, span: int) -> _Shape:
        """A short span's time is that of one warp's instructions, so each unit gets a warp if registers allow."""
        tiles, units = 1 if sequences <= 8 else 2 if sequences <= 16 else 4, span // _UNIT
        return cls(tiles, units, 1) if units <= (12 if tiles == 1 else 4) else cls(tiles, 4, 2)

    @classmethod
    def skipping(cls, sequences: int, span: int) -> _Shape:
        longest = min(each for each in _SPARSE_SPANS if span <= each)
        return cls(1, 8, 1, 1 << (sequences - 1).bit_length(), longest)

    @property
    def shared_bytes(self) -> int:
        ring, sums = self.stages * _UNIT_BYTES, 8 * self.tiles * (_UNIT + 4) * 4  # of a warp, in the same place
        lists = 2 * (1 + self.sparse) * self.longest_span
        return self.warps * max(ring, sums) + lists

    def fits(self, capability: int, blocks: int = 1) -> bool:
        return self.shared_bytes <= shared_room(capability, blocks)

    def program(self, dtype: torch.dtype, capability: int, in_runs: bool) -> Program:
        most_resident = 1 if not in_runs else 2 if self.tiles * self.stages > 4 else 3  # as registers allow
        resident = max(n for n in range(1, most_resident + 1) if self.fits(capability, n))
        constants = {"TILES": self.tiles, "STAGES": self.stages, "SPARSE": self.sparse, "IN_RUNS": in_runs}
        constants |= {"LONGEST_SPAN": self.longest_span, "SPAN": 2 if self.tiles == 1 else 4}
        kernel = program(
            "decode_products",
            32 * self.warps,
            self.shared_bytes,
            1,
            resident,
            ELEMENT=light.ELEMENTS[dtype],
            **constants,
        )
        return kernel._replace(overlaps=True)


def programs(sizes: light.Sizes) -> Iterator[Program]:
    shapes = {_Shape.dense(sequences, n * _SHORTEST_SPAN) for sequences in (8, 16, 32) for n in range(1, 5)}
    spans = {min(_SPARSE_SPANS[-1], ceil_div(sizes.hidden, parts)) for parts in range(1, MOST_PARTS + 1)}
    shapes |= {_Shape.skipping(n, span) for n in range(1, MOST_SPARSE_SEQUENCES + 1) for span in spans}
    is_odd = any(size % 8 for size in (sizes.vocab_size, sizes.width, sizes.hidden, *sizes.ranks))
    for shape in shapes:
        if shape.fits(sizes.capability):
            yield from (shape.program(sizes.dtype, sizes.capability, in_runs) for in_runs in {not is_odd, True})


def _span(matrix: Matrix, parts: int) -> int:
    return ceil_div(matrix.inputs, parts * _SHORTEST_SPAN) * _SHORTEST_SPAN
