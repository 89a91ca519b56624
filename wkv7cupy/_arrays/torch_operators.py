"""The operators `torch.ops.wkv7cupy.*`, each with the shapes of its results for tracing, and their derivatives.

An operator returns tensors only, so a result that was not asked for is an empty one. Each validates its own arguments,
since a traced graph can be run on others than it was traced with.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor

from .. import _operations
from . import torch_eager as eager
from . import torch_inductor
from .torch_tensors import DTYPES, TENSORS, Tensors


def run_forward(kind: Tensors, *arguments: Any) -> tuple[Tensor, Tensor | None, Tensor | None]:
    *tokens, state, mask, offsets, decay, kernel, reverse, return_state, save = arguments
    problem = kind.check("forward", tokens, state, decay, mask, offsets, None, kernel, reverse)
    return _operations.forward(kind, problem, tokens, state, mask, offsets, return_state=return_state, save=save)


def run_backward(kind: Tensors, *arguments: Any) -> tuple[Any, ...]:
    *tokens, state, mask, offsets, decay, kernel, reverse, saved, dy, dfinal = arguments
    problem = kind.check("forward", tokens, state, decay, mask, offsets, None, kernel, reverse)
    call = kind, problem, tokens, state, mask, offsets
    if saved is None:
        saved = _operations.forward(*call, return_state=False, save=True)[2]
    return _operations.backward(*call, saved, dy, dfinal)


def run_advance(kind: Tensors, *arguments: Any) -> Tensor:
    *tokens, pool, mask, offsets, slots, decay, kernel = arguments
    return kind.advance(tokens, pool, decay, mask, offsets, slots, kernel)


def _absent(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return like.new_empty(0, dtype=dtype)


def _exportable(length: Any) -> Any:
    """Export would assume that a length like `len(cu_seqlens) - 1` is never 1. It assumes nothing of an unknown one."""
    is_exporting = getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)  # its meaning in PyTorch 2.5
    if isinstance(length, torch.SymInt) and length.node.expr.is_Add and is_exporting():
        return torch.library.get_ctx().new_dynamic_size(min=1)
    return length


@torch.library.custom_op("wkv7cupy::forward", mutates_args=())
def forward(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    state: Tensor | None,
    mask: Tensor | None,
    offsets: Tensor | None,
    decay: str,
    kernel: str,
    reverse: bool,
    return_state: bool,
    save: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `y`, the final state, and the bytes that `backward` needs."""
    arrays = r, w, k, v, a, b, state, mask, offsets
    y, final, saved = run_forward(TENSORS, *arrays, decay, kernel, reverse, return_state, save)
    return y, _absent(r) if final is None else final, _absent(r, torch.uint8) if saved is None else saved


@forward.register_fake
def _forward_shapes(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    *tokens, state, mask, offsets, decay, kernel, reverse, return_state, save = arguments
    problem, r = TENSORS.check("forward", tokens, state, decay, mask, offsets, None, kernel, reverse), tokens[0]
    problem = problem._replace(size=int(problem.size))  # it selects the kernels, so cannot stay symbolic
    shape, dtype = _operations.state_shape(problem), DTYPES[_operations.state_dtype(problem)]
    final = r.new_empty([_exportable(length) for length in shape] if return_state else 0, dtype=dtype)
    saved = r.new_empty(TENSORS.saved_bytes(problem, r) if save else 0, dtype=torch.uint8)
    return r.new_empty(r.shape), final if return_state else _absent(r), saved


@torch.library.custom_op("wkv7cupy::backward", mutates_args=())
def backward(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    state: Tensor | None,
    mask: Tensor | None,
    offsets: Tensor | None,
    decay: str,
    kernel: str,
    reverse: bool,
    saved: Tensor | None,
    dy: Tensor,
    dfinal: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return the seven gradients. Without `saved`, first run the forward pass again."""
    arrays = r, w, k, v, a, b, state, mask, offsets
    dr, dw, dk, dv, da, db, dstate = run_backward(TENSORS, *arrays, decay, kernel, reverse, saved, dy, dfinal)
    return dr, dw, dk, dv, da, db, _absent(r) if dstate is None else dstate


@backward.register_fake
def _backward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(_absent(arguments[0]) if x is None else x.new_empty(x.shape) for x in arguments[:7])


def _keep(ctx: Any, inputs: tuple, output: tuple) -> None:
    *arrays, decay, kernel, reverse, return_state, save = inputs
    ctx.options = decay, kernel, reverse
    ctx.save_for_backward(*arrays, output[2] if save else None)  # a graph traced for inference can still be trained
    ctx.set_materialize_grads(False)
    if not return_state and output[1] is not None:
        ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, dy: Tensor | None, dfinal: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    *arrays, saved = ctx.saved_tensors
    if dy is None:
        dy = arrays[0].new_zeros(arrays[0].shape)
    arguments = *arrays, *ctx.options, saved, dy, dfinal
    direct = eager.is_unobserved((dy, dfinal, *arrays)) and not torch.is_grad_enabled() and not _is_batched(dy, dfinal)
    gradients = run_backward(TENSORS, *arguments) if direct else backward(*arguments)
    return *gradients[:6], None if arrays[6] is None else gradients[6], *[None] * 7


def _is_batched(*gradients: Tensor | None) -> bool:
    """`is_grads_batched` uses an older vmap, whose tensors look ordinary but have no memory of their own."""
    return any(x is not None and torch._C._functorch.is_legacy_batchedtensor(x) for x in gradients)


def refuse_second_derivative(*_: Any) -> NoReturn:
    raise RuntimeError("wkv7 has no second derivative: its gradients cannot be differentiated again")


forward.register_autograd(_differentiate, setup_context=_keep)
backward.register_autograd(refuse_second_derivative)


class WKV7(torch.autograd.Function):
    """`forward` and its derivative without the dispatcher, for calls that nothing observes."""

    @staticmethod
    def forward(ctx: Any, options: tuple, *arrays: Tensor | None) -> tuple[Tensor, Tensor | None]:
        out = eager.run(run_forward, arrays, (*options, True))
        _keep(ctx, (*arrays, *options, True), (out["y"], out.get("final"), out["saved"]))
        return out["y"], out.get("final")

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dfinal: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *_differentiate(ctx, dy, dfinal)[:9]


@torch.library.custom_op("wkv7cupy::advance", mutates_args=("pool",))
def advance(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    pool: Tensor,
    mask: Tensor | None,
    offsets: Tensor | None,
    slots: Tensor | None,
    decay: str,
    kernel: str,
) -> Tensor:
    return run_advance(TENSORS, r, w, k, v, a, b, pool, mask, offsets, slots, decay, kernel)


@advance.register_fake
def _advance_shape(*arguments: Any) -> Tensor:
    *tokens, pool, mask, offsets, slots, decay, kernel = arguments
    TENSORS.check("advance", tokens, pool, decay, mask, offsets, slots, kernel)
    if type(pool) is not Tensor:
        torch_inductor.repair()
    return tokens[0].new_empty(tokens[0].shape)


@torch.library.custom_op("wkv7cupy::states", mutates_args=())
def states(
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    state: Tensor | None,
    decay: str,
    mask: Tensor | None,
    every: int,
) -> Tensor:
    return TENSORS.states((w, k, v, a, b), state, decay, mask, every)


@states.register_fake
def _states_shape(*arguments: Any) -> Tensor:
    *tokens, state, decay, mask, every = arguments
    problem = TENSORS.check("states", tokens, state, decay, mask, every=every)
    batch, length, heads, size = problem[:4]
    dtype = DTYPES[_operations.state_dtype(problem)]
    return tokens[0].new_empty((batch, length // every, heads, size, size), dtype=dtype)
