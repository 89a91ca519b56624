"""What the chain reads of a model, if it computes just what that model's modules would."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._arrays.torch import private
from ..._arrays.torch.tensors import is_unobserved
from ..._cuda import launch
from .._kernels import light
from .._layers import Block, ChannelMix, TimeMix, working_dtype
from .._state import State

MOST_WIDTH, LARGEST_HEAD, OLDEST_GPU = 8192, 64, 80

_LAYER_TENSORS, _OUTER_TENSORS = 33, 5
_FORWARDS = {kind: kind.forward for kind in (Block, TimeMix, ChannelMix, nn.Linear, nn.LayerNorm, nn.Identity)}


class Weights(NamedTuple):
    """As an operator takes them: each layer's in the order of `Layer`, then those of ln0, ln_out and the head."""

    tensors: list[Tensor | None]
    epsilons: list[float]  # ln1's, ln_x's and ln2's for each layer, then ln0's and ln_out's


class Layer(NamedTuple):
    """Every matrix is `[inputs, outputs]`, with either axis contiguous. Layer 0 has no v0, v1 or v2."""

    ln1: Sequence[Any]
    blends: Sequence[Any]  # x_r, x_w, x_k, x_v, x_a and x_g
    down: Sequence[Any]  # w1, a1, g1 and v1
    up: Sequence[Any]
    vectors: Sequence[Any]  # as in `TimeMixWeights`
    ln2: Sequence[Any]
    ffn_blend: Sequence[Any]
    linear: Sequence[Any]  # the time mix's receptance, key, value and output, and the channel mix's key and value


def gather(model: Any, x: Tensor, pool: State) -> Weights | None:
    """Return None unless the chain applies to these `[B, T, C]` tokens. It is asked anew at each call."""
    dtype = x.dtype
    if x.shape[1] != 1 or dtype not in (torch.bfloat16, torch.float16) or not light.applies(x, *pool):
        return None
    if not (working_dtype(x) == pool.att_last.dtype == pool.ffn_last.dtype == dtype):
        return None
    if model.width > MOST_WIDTH or model.head_size > LARGEST_HEAD or not _has_tensor_cores(x.get_device()):
        return None
    if private.has_global_hooks() or not (torch.compiler.is_compiling() or is_unobserved([x])):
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


def unpack(tensors: Sequence[Any], heads: int, size: int) -> tuple[list[Layer], list[Any], list[Any], Tensor]:
    """Return the layers, ln0, ln_out and the head. The kernels trust these shapes, so they are checked here."""
    remaining, width = iter(tensors), heads * size

    def vectors(count: int) -> list[Any]:
        taken = [light.dense(x) for x in islice(remaining, count)]
        if wrong := [x.shape for x in taken if x is not None and x.numel() != width]:
            raise ValueError(
                f"a parameter has shape {tuple(wrong[0])}, but must have an element for each of {width} channels"
            )
        return taken

    def matrices(count: int, transposed: bool = False) -> list[Any]:
        taken = [
            x if x is None or x.is_contiguous() or x.T.is_contiguous() else x.contiguous()
            for x in islice(remaining, count)
        ]
        return [x.T for x in taken] if transposed else taken

    layers = []
    for _ in range((len(tensors) - _OUTER_TENSORS) // _LAYER_TENSORS):
        time_mix = vectors(2), vectors(6), matrices(4), matrices(4), vectors(8)
        layers.append(W := Layer(*time_mix, vectors(2), vectors(1), matrices(6, transposed=True)))
        for path in *zip(W.down, W.up), *zip(W.linear[:4]), W.linear[4:]:
            _check_path(width, path, width)
    ln0, ln_out, (head,) = vectors(2), vectors(2), matrices(1, transposed=True)
    _check_path(width, [head], head.shape[1])
    return layers, ln0, ln_out, head


def _check_path(inputs: int, matrices: Sequence[Any], outputs: int) -> None:
    sizes = [inputs, *(size for x in matrices if x is not None for size in x.shape), outputs]
    if sizes[::2] != sizes[1::2] or 0 in sizes:
        raise ValueError(
            f"a projection's matrices, of sizes {sizes[1:-1]}, do not lead from {inputs} channels to {outputs}"
        )


@private.constant_to_dynamo
def _has_tensor_cores(device: int) -> bool:
    return launch.properties(device).capability >= OLDEST_GPU


def _is_plain_block(block: Any, layer: int) -> bool:
    if not (
        _is_plain(block, Block) and _is_plain(att := block.att, TimeMix) and _is_plain(ffn := block.ffn, ChannelMix)
    ):
        return False
    linear = att.receptance, att.key, att.value, att.output, ffn.key, ffn.value
    return (
        att.kernel == "auto"
        and att.is_first == (layer == 0)
        and (_is_plain(block.ln0, nn.Identity) if layer else _is_plain_norm(block.ln0))
        and _is_plain_norm(block.ln1)
        and _is_plain_norm(block.ln2)
        and all(_is_plain_linear(each) for each in linear)
    )


def _is_plain_norm(module: Any) -> bool:
    return _is_plain(module, nn.LayerNorm) and module.weight is not None and module.bias is not None


def _is_plain_linear(module: Any) -> bool:
    return _is_plain(module, nn.Linear) and module.bias is None


def _is_plain(module: Any, kind: type) -> bool:
    is_patched = "forward" in module.__dict__ or kind.forward is not _FORWARDS[kind]  # type: ignore[attr-defined]
    return type(module) is kind and not is_patched and not private.has_hooks(module)
