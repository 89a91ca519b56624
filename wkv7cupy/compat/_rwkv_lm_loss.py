"""The two losses of RWKV-LM's trainer, with no extension to build. Targets of -100 do not count."""

from torch import Tensor

from ..nn import _loss
from ..nn._sequences import Sequences

_L2WRAP = 1e-4


def l2wrap_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """The mean loss of `[..., vocab]` logits. Its gradient also pulls each token's largest logit toward zero."""
    return _loss.of_logits(logits, _checked(targets, logits, logits.shape[-1]), "mean", _L2WRAP)


def head_l2wrap_cross_entropy(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """The same for the logits `hidden @ weight.T`, which never all exist at once."""
    return _loss.of_matrix(weight, hidden, _checked(targets, hidden, weight.shape[0]), "mean", _L2WRAP)


def _checked(targets: Tensor, tokens: Tensor, vocab_size: int) -> Tensor:
    if targets.is_floating_point():
        raise TypeError(f"targets has dtype {targets.dtype}, but must hold integers")
    return _loss.counted(targets.long().flatten(), tokens.flatten(0, -2), Sequences(), vocab_size)
