"""`advance` for one token a sequence, as a chain of eight small kernels a layer (kernels/decode/)."""

from __future__ import annotations

import torch
from torch import Tensor

from .._kernels import light
from . import plan
from .arrays import Layout
from .products import Ending, Product
from .weights import gather

__all__ = ["gather", "step"]


def _step(
    x: Tensor,
    weights: list[Tensor | None],
    epsilons: list[float],
    wkv: Tensor,
    att_last: Tensor,
    ffn_last: Tensor,
    mask: Tensor | None,
    slots: Tensor | None,
    save_to: Tensor | None,
) -> Tensor:
    """From `[B, C]` embeddings to `[B, vocab]` logits. All is allocated and copied before the first launch."""
    logits = x.new_empty(x.shape[0], weights[-1].shape[0])  # type: ignore[union-attr]
    if light.is_fake(x) or not len(x):
        return logits
    indices = {
        name: each for name, each in [("mask", mask), ("slots", slots), ("save_to", save_to)] if each is not None
    }
    pools = {"wkv": wkv, "att_last": att_last, "ffn_last": ffn_last}
    layouts = tuple([None if each is None else (each.shape, each.stride(), each.data_ptr() % 16) for each in weights])
    kinds = tuple((name, each.dtype) for name, each in indices.items())
    described = tuple(Layout(each.shape, each.stride(), each.data_ptr() % 16) for each in pools.values())
    chain = plan.chain(
        plan.Problem(len(x), x.dtype, layouts, tuple(epsilons), described, wkv.dtype, kinds), light.gpu(x)
    )

    given = {f"the {name}": light.dense(each) for name, each in {"x": x, "logits": logits, **indices}.items()}
    given |= {f"weight {i}": each for i, each in enumerate(weights) if each is not None}
    given |= {name: light.dense(given[name]) for name in chain.copied}
    given |= {f"pool {name} {layer}": each for name, pool in pools.items() for layer, each in enumerate(pool.unbind())}
    given |= {name: x.new_empty(shape, dtype=dtype) for name, (shape, dtype) in chain.buffers.items()}
    for link in chain.links:
        if isinstance(link, Product):
            _multiply(link, given)
        else:
            light.enqueue(link, {name: given[name] for _, name, _ in link.pointers})
    return logits


def _multiply(product: Product, given: dict[str, Tensor]) -> None:
    x, matrix, y = (given[each.name] for each in product[:3])
    torch.mm(x, matrix.T if product.matrix.is_transposed else matrix, out=y)
    if product.ending is Ending.TANH:
        y.tanh_()
    elif product.ending is Ending.SIGMOID:
        y.sigmoid_()


step = light.Kernel(_step, updates=["wkv", "att_last", "ffn_last"])
light.ahead(plan.programs)
