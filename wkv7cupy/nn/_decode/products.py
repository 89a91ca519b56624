"""The launch of kernels/decode/products.cu, and cuBLAS in its place for many sequences."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core.plan import ceil_div
from ..._cuda.device import Device, shared_room
from ..._cuda.program import Program, program
from .._kernels import light

UNIT_OUTPUTS, UNIT_INPUTS, UNIT_BYTES = 64, 32, 4096
MOST_PARTS = 4
MOST_SEQUENCES = 32  # for a large matrix; with more, cuBLAS is faster
MOST_LOW_RANK_SEQUENCES = 512
MOST_SPARSE_SEQUENCES = 4  # with more, too few inputs are zero for all

_WARPS, _JOBS, _MOST_STAGES = 8, 7, 3
_STAGE_INPUTS, _STAGE_BYTES = _WARPS * UNIT_INPUTS, _WARPS * UNIT_BYTES
_LONGEST_SPARSE_SPAN = 4096
_SMALLEST_SPARSE_MATRIX = 2**23  # elements, where kernels overlap: a smaller one is fetched whole in time that is idle
_FAST_MEMORY = (90, 100, 103)


class Ending(IntEnum):
    PLAIN = 0
    TANH = 1
    SIGMOID = 2
    SQUARED_RELU = 3
    PARTS = 4  # float32 sums over spans of the inputs, which the next norm adds


class Product(NamedTuple):
    x: Tensor  # [sequences, inputs]
    matrix: Tensor  # [inputs, outputs]
    y: Tensor  # [sequences, outputs], or [parts, sequences, outputs]
    ending: Ending = Ending.PLAIN


_NO_JOB = {
    "matrix_inputs": 0,
    "matrix_outputs": 0,
    "matrix_by_input": False,
    "ending": 0,
    "span": 0,
    "end_block": 2**31 - 1,
}
_IDLE = [{f"jobs{i}_{name}": x for i in range(used, _JOBS) for name, x in _NO_JOB.items()} for used in range(_JOBS + 1)]
_ACTIVATIONS: dict[Ending, Any] = {Ending.TANH: Tensor.tanh_, Ending.SIGMOID: Tensor.sigmoid_}


def multiply(device: Device, *products: Product, low_rank: Sequence[Product] = (), may_skip: bool = False) -> None:
    """Launch products that do not depend on each other. `may_skip` says that most inputs of the only one are zero."""
    sequences = len((*products, *low_rank)[0].x)
    own = [*low_rank] if sequences <= MOST_LOW_RANK_SEQUENCES else []
    own += products if sequences <= MOST_SEQUENCES else ()
    if own:
        _launch(device, own, sequences, may_skip and _skipping_pays(device, own[0], sequences))
    for x, matrix, y, ending in (*low_rank, *products)[len(own) :]:
        torch.mm(x, matrix, out=y)
        if ending in _ACTIVATIONS:
            _ACTIVATIONS[ending](y)


def parts_for(device: Device, matrix: Tensor) -> int:
    """As many as give each multiprocessor a block."""
    inputs, outputs = matrix.shape
    wanted = max(device.multiprocessors // ceil_div(outputs, UNIT_OUTPUTS), ceil_div(inputs, _LONGEST_SPARSE_SPAN))
    return ceil_div(inputs, _span(inputs, min(wanted, MOST_PARTS)))


def describe(matrix: Tensor, name: str) -> dict[str, Any]:
    """The fields of a `Matrix`."""
    inputs, outputs = matrix.shape
    by_input = matrix.is_contiguous()
    return {
        f"{name}_weight": matrix,
        f"{name}_inputs": inputs,
        f"{name}_outputs": outputs,
        f"{name}_by_input": by_input,
    }


def is_aligned(matrix: Tensor) -> bool:
    inputs, outputs = matrix.shape
    return not (inputs % 8 or outputs % 8 or matrix.data_ptr() % 16)


def programs(sizes: light.Sizes) -> Iterator[Program]:
    aligned = not any(size % 8 for size in (sizes.vocab_size, sizes.width, sizes.hidden, *sizes.ranks))
    for each in {aligned, True}:
        for tiles in 1, 2, 4:
            for units in range(1, _MOST_STAGES + 1):
                yield _program(sizes.dtype, sizes.capability, tiles, units, each, 0)
        for sequences in 1, MOST_SPARSE_SEQUENCES:
            yield _program(sizes.dtype, sizes.capability, 1, _MOST_STAGES, each, sequences)


def _span(inputs: int, parts: int) -> int:
    return ceil_div(inputs, parts * _STAGE_INPUTS) * _STAGE_INPUTS


def _skipping_pays(device: Device, product: Product, sequences: int) -> bool:
    matrix = product.matrix
    is_large = device.capability not in _FAST_MEMORY or matrix.numel() >= _SMALLEST_SPARSE_MATRIX
    fits = _span(len(matrix), len(product.y)) <= _LONGEST_SPARSE_SPAN
    return sequences <= MOST_SPARSE_SEQUENCES and matrix.is_contiguous() and is_large and fits


def _launch(device: Device, products: Sequence[Product], sequences: int, skips: bool) -> None:
    tiles = 1 if sequences <= 8 else 2 if sequences <= 16 else 4
    fields, blocks, longest = dict(_IDLE[len(products)]), 0, 0
    for i, (x, matrix, y, ending) in enumerate(products):
        parts, (inputs, outputs) = len(y) if ending is Ending.PARTS else 1, matrix.shape
        blocks += parts * ceil_div(outputs, UNIT_OUTPUTS) * ceil_div(sequences, 8 * tiles)
        longest = max(longest, span := _span(inputs, parts))
        job = f"jobs{i}_"
        fields |= {job + "x": x, job + "y": y, job + "ending": ending, job + "span": span, job + "end_block": blocks}
        fields |= describe(matrix, job + "matrix")
    units = _MOST_STAGES if skips else min(longest // _STAGE_INPUTS, _MOST_STAGES)
    sparse = skips * (1 if sequences == 1 else MOST_SPARSE_SEQUENCES)
    aligned = all(is_aligned(each.matrix) for each in products)
    kernel = _program(products[0].x.dtype, device.capability, tiles, units, aligned, sparse)
    light.run(kernel, blocks, sequences=sequences, **fields)


@functools.cache
def _program(dtype: torch.dtype, capability: int, tiles: int, units: int, aligned: bool, sparse: int) -> Program:
    """Two blocks share a multiprocessor if they can, so that one kernel fetches while another runs."""
    listed = 2 * _LONGEST_SPARSE_SPAN * bool(sparse)
    resident = 2 if 2 * _STAGE_BYTES + listed <= shared_room(capability, 2) and aligned else 1
    stages = min(units, (shared_room(capability, resident) - listed) // _STAGE_BYTES)
    stages = max(stages, tiles // 2)  # the warps' sums lie over their rings
    constants = {"TILES": tiles, "STAGES": stages, "IN_RUNS": aligned, "SPARSE": sparse, "SPAN": 8}
    launch = 32 * _WARPS, stages * _STAGE_BYTES + listed, 1, resident
    return program("decode_products", *launch, ELEMENT=light.ELEMENTS[dtype], **constants)._replace(overlaps=True)
