"""Small random models, and the `rwkv` package as their oracle."""

import os
from unittest import mock

import torch

from wkv7cupy.nn import RWKV7, Ranks, Tokenizer

VOCABULARY = 50
_PIECES = [first + second for first in "abcd" for second in ("", *"abcd")]  # so a text has many tokenisations
LETTERS = Tokenizer(None, lambda ids: "".join(_PIECES[token % len(_PIECES)] for token in ids), VOCABULARY, None)


def random_model(device="cpu", dtype=torch.float32, width=24, layers=3, head_size=8):
    """No two sizes are equal, and no parameter is left at zero or one, where it would hide a mistake."""
    torch.manual_seed(0)
    model = RWKV7(VOCABULARY, width, layers, head_size, ranks=Ranks(4, 5, 6, 7), hidden=40)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * (width**-0.5 if parameter.dim() == 2 else 0.2)
    return model.to(device, dtype)


def random_tokens(*shape, device="cpu", seed=0):
    return torch.randint(VOCABULARY, shape, generator=torch.Generator().manual_seed(seed)).to(device)


def gradients(model, loss):
    return torch.autograd.grad(loss, list(model.parameters()))


def oracle(path):
    """A function from a list of tokens to the logits after each, and the state in `State`'s order."""
    backends = torch.backends
    settings = backends.cudnn.benchmark, backends.cudnn.allow_tf32, backends.cuda.matmul.allow_tf32
    with mock.patch.dict(os.environ, RWKV_V7_ON="1", RWKV_JIT_ON="0", RWKV_CUDA_ON="0"):
        from rwkv.model import RWKV  # which changes those settings
    backends.cudnn.benchmark, backends.cudnn.allow_tf32, backends.cuda.matmul.allow_tf32 = settings
    model = RWKV(str(path.with_suffix("")), "cpu fp32")

    def run(tokens):
        logits, state = model.forward_seq(tokens, model.generate_zero_state(), full_output=True)
        return logits, [torch.stack(state[part::3]) for part in (1, 0, 2)]

    return run
