"""What the chain reads of a model, if it computes just what that model's modules would."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._arrays.torch.private import constant_to_dynamo, is_plain
from ..._arrays.torch.tensors import is_unobserved
from ..._cuda import launch
from .._kernels import light
from .._layers import Block, ChannelMix, TimeMix, working_dtype
from .._state import State
from .arrays import Array, Layout, Matrix

MOST_WIDTH, LARGEST_HEAD, OLDEST_GPU = 8192, 64, 80


class Weights(NamedTuple):
    """As an operator takes them: each layer's in the order of `Layer`, then those of ln0, ln_out and the head."""

    tensors: list[Tensor | None]
    epsilons: list[float]  # ln1's, ln_x's and ln2's for each layer, then ln0's and ln_out's


def gather(model: Any, x: Tensor, pool: State) -> Weights | None:
    """Return None unless the chain applies to these `[B, T, C]` tokens. It is asked anew at each call."""
    dtype = x.dtype
    if x.shape[1] != 1 or dtype not in (torch.bfloat16, torch.float16) or not light.applies(x, *pool):
        return None
    if not (working_dtype(x) == pool.att_last.dtype == pool.ffn_last.dtype == dtype):
        return None
    if model.width > MOST_WIDTH or model.head_size > LARGEST_HEAD or not _has_tensor_cores(x.get_device()):
        return None
    if not (torch.compiler.is_compiling() or is_unobserved([x])):
        return None
    tensors, epsilons = [], []
    for layer, block in enumerate(model.blocks):
        if not _is_plain_block(block, layer):
            return None
        att, ffn = block.att, block.ffn
        v0, v1, v2 = (att.v0, att.v1, att.v2) if layer else (None, None, None)
        tensors += [block.ln1.weight, block.ln1.bias, att.x_r, att.x_w, att.x_k, att.x_v, att.x_a, att.x_g]
        tensors += [att.w1, att.a1, att.g1, v1, att.w2, att.a2, att.g2, v2]
        tensors += [att.w0, att.a0, att.k_k, att.k_a, att.r_k, att.ln_x.weight, att.ln_x.bias, v0]
        tensors += [block.ln2.weight, block.ln2.bias, ffn.x_k]
        tensors += [each.weight for each in (att.receptance, att.key, att.value, att.output, ffn.key, ffn.value)]
        epsilons += [block.ln1.eps, att.ln_x.eps, block.ln2.eps]
    ln0, ln_out = model.blocks[0].ln0, model.ln_out
    if not (_is_plain_norm(ln_out) and _is_plain_linear(model.head)):
        return None
    tensors += [ln0.weight, ln0.bias, ln_out.weight, ln_out.bias, model.head.weight]
    if not light.applies(x, tensors) or any(each is not None and each.dtype != dtype for each in tensors):
        return None
    return Weights(tensors, [*epsilons, ln0.eps, ln_out.eps])


class Layer(NamedTuple):
    """Layer 0 has no v0, v1 or v2."""

    ln1: Sequence[Any]
    blends: Sequence[Any]  # x_r, x_w, x_k, x_v, x_a and x_g
    down: Sequence[Any]  # w1, a1, g1 and v1
    up: Sequence[Any]
    vectors: Sequence[Any]  # as in `TimeMixWeights`
    ln2: Sequence[Any]
    ffn_blend: Sequence[Any]
    linear: Sequence[Any]  # the time mix's receptance, key, value and output, and the channel mix's key and value


class Reader:
    """Takes the weights in order. The kernels trust their shapes, so those are checked here."""

    def __init__(self, layouts: Sequence[Any], width: int) -> None:
        self.remaining = ((f"weight {i}", each and Layout(*each)) for i, each in enumerate(layouts))
        self.width = width
        self.copied: list[str] = []

    def layer(self) -> Layer:
        time_mix = self.vectors(2), self.vectors(6), self.matrices(4), self.matrices(4), self.vectors(8)
        layer = Layer(*time_mix, self.vectors(2), self.vectors(1), self.matrices(6, transposed=True))
        for path in *zip(layer.down, layer.up), *zip(layer.linear[:4]), layer.linear[4:]:
            self.check_path(path, self.width)
        return layer

    def vectors(self, count: int) -> list[Any]:
        return [self._vector(*next(self.remaining)) for _ in range(count)]

    def matrices(self, count: int, transposed: bool = False) -> list[Any]:
        return [self._matrix(*next(self.remaining), transposed) for _ in range(count)]

    def check_path(self, matrices: Sequence[Matrix | None], outputs: int) -> None:
        inner = [size for each in matrices if each for size in (each.inputs, each.outputs)]
        if [self.width, *inner[1::2]] != [*inner[::2], outputs] or 0 in inner:
            raise ValueError(f"matrices of sizes {inner} do not lead from {self.width} channels to {outputs}")

    def _vector(self, name: str, layout: Layout | None) -> Array | None:
        if layout and math.prod(layout.shape) != self.width:
            raise ValueError(f"a parameter has shape {tuple(layout.shape)}, but must hold {self.width} channels")
        if layout and (layout.skew or not layout.is_dense()):
            self.copied.append(name)
        return layout and Array(name)

    def _matrix(self, name: str, layout: Layout | None, transposed: bool) -> Matrix | None:
        if not layout:
            return None
        by_row, is_copied = not layout.is_dense((1, 0)), not (layout.is_dense() or layout.is_dense((1, 0)))
        self.copied += [name] * is_copied
        inputs, outputs = layout.shape[::-1] if transposed else layout.shape
        return Matrix(name, inputs, outputs, by_row != transposed, transposed, is_copied or not layout.skew)


@constant_to_dynamo
def _has_tensor_cores(device: int) -> bool:
    return launch.properties(device).capability >= OLDEST_GPU


def _is_plain_block(block: Any, layer: int) -> bool:
    if not (is_plain(block, Block) and is_plain(att := block.att, TimeMix) and is_plain(ffn := block.ffn, ChannelMix)):
        return False
    linear = att.receptance, att.key, att.value, att.output, ffn.key, ffn.value
    return (
        att.kernel == "auto"
        and att.is_first == (layer == 0)
        and (is_plain(block.ln0, nn.Identity) if layer else _is_plain_norm(block.ln0))
        and _is_plain_norm(block.ln1)
        and _is_plain_norm(block.ln2)
        and all(_is_plain_linear(each) for each in linear)
    )


def _is_plain_norm(module: Any) -> bool:
    return is_plain(module, nn.LayerNorm) and module.weight is not None and module.bias is not None


def _is_plain_linear(module: Any) -> bool:
    return is_plain(module, nn.Linear) and module.bias is None
