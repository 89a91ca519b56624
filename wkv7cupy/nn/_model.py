"""The whole language model."""

from __future__ import annotations

import os
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .. import _precompile, token_shift
from .._arrays.torch.private import is_plain
from .._arrays.torch.tensors import is_unobserved
from .._core.checks import INTEGER_TYPES
from .._core.values import host_integers
from . import _checkpoint, _decode, _epsilons, _generate, _hub, _initial, _loss, _saving, _tuned
from ._kernels import head_loss, light
from ._layers import Block, Ranks, check_options, working_dtype
from ._rollback import guarded
from ._runner import forget
from ._sequences import Sequences
from ._shift import Residual
from ._state import InPlace, State, check_pool, check_state, check_uncast


class RWKV7(nn.Module):
    """A new model starts from the RWKV-7 paper's initial values. `ranks` and `hidden` are those of its layers."""

    recompute = False  # whether training keeps only each block's inputs, and runs it again in the backward pass

    def __init__(
        self,
        vocab_size: int,
        width: int,
        layers: int,
        head_size: int = 64,
        *,
        ranks: Ranks | None = None,
        hidden: int | None = None,
    ):
        super().__init__()
        if min(vocab_size, layers) < 1:
            raise ValueError(f"vocab_size is {vocab_size} and layers is {layers}, but both must be at least 1")
        self.vocab_size, self.width, self.layers, self.head_size = vocab_size, width, layers, head_size
        blocks = [Block(width, layer, layers, head_size, ranks, hidden) for layer in range(layers)]
        self.emb = _initial.embedding(vocab_size, width)
        self.blocks = nn.ModuleList(blocks)
        self.ln_out = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocab_size, bias=False)
        _initial.whole_model(self)
        _epsilons.keep_in_state_dict(self)
        self.register_load_state_dict_pre_hook(_tuned.make_room)

    @property
    def vocab_size(self) -> int:
        """The rows of `emb`, which may have grown."""
        weight = getattr(self.emb, "weight", None)
        return weight.shape[0] if isinstance(weight, Tensor) and weight.dim() == 2 else self._vocab_size

    @vocab_size.setter
    def vocab_size(self, size: int) -> None:
        """For an `emb` that has been replaced by something with no such matrix."""
        self._vocab_size = size

    def reset_parameters(self) -> None:
        """Give every parameter its initial value, as a model from the meta device needs after `to_empty`."""
        for part in *self.blocks, self.ln_out:
            part.reset_parameters()
        for x in _tuned.of(self):
            nn.init.zeros_(x)
        _initial.whole_model(self)

    def parameter_groups(self, rate: float, weight_decay: float) -> list[dict[str, Any]]:
        """For an optimiser, as in RWKV-LM: only matrices named `.weight` decay, and `att.w0` has twice the rate."""
        groups: dict[tuple[float, float], list[Tensor]] = {}
        for name, x in self.named_parameters():
            if x.requires_grad:
                is_matrix = name.endswith(".weight") and x.dim() >= 2
                groups.setdefault((rate * (1 + name.endswith(".w0")), weight_decay * is_matrix), []).append(x)
        return [{"params": params, "lr": lr, "weight_decay": decay} for (lr, decay), params in groups.items()]

    def gradient_checkpointing_enable(self) -> None:
        """Set `recompute`. A wrapper such as PEFT's passes a call on, but keeps an assignment to itself."""
        self.recompute = True

    def gradient_checkpointing_disable(self) -> None:
        self.recompute = False

    def precompile(self) -> None:
        """Compile every kernel that this model can launch on its GPU, in its dtype or under the current autocast."""
        weight = self.ln_out.weight
        if not weight.is_cuda:
            raise ValueError(f"the model is on {weight.device}, but only a GPU has kernels to compile")
        dtype, capability = working_dtype(weight), light.gpu(weight).capability
        att, ffn = (self.get_submodule(f"blocks.{self.layers - 1}.{name}") for name in ("att", "ffn"))
        ranks = tuple(getattr(att, f"{name}1").shape[1] for name in Ranks._fields if hasattr(att, f"{name}1"))
        hidden: int = ffn.key.out_features  # type: ignore[assignment, union-attr]
        sizes = light.Sizes(self.vocab_size, self.width, self.head_size, hidden, ranks, dtype, weight.dtype, capability)
        operators = _precompile.programs(self.head_size, str(dtype).removeprefix("torch."), capability)
        _precompile.load([*operators, *light.programs(sizes)], weight.get_device())

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], device: Any = "cpu", dtype: torch.dtype | None = None, **hub: Any
    ) -> RWKV7:
        """Open a `.pth` or safetensors file, a Hugging Face folder, "org/name" or "org/name/file.pth".

        Its tensors give every size. With no `dtype`, the model has that of the file's embeddings. `hub` is
        `revision`, `token`, `cache_dir`, `local_files_only` and `force_download`, as in `huggingface_hub`.
        """
        _checkpoint.check_request(device, dtype)
        return _checkpoint.load(cls, _hub.locate(path, **hub), device, dtype)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.pth`, a `.safetensors`, or else a Hugging Face folder. If that fails, `path` is as it was."""
        _saving.save(self, RWKV7, path)

    def forward(
        self,
        tokens: Any,
        state: State | None = None,
        *,
        targets: Any = None,
        reduction: str = "mean",
        l2wrap: float = 0.0,
        hidden: bool = False,
        mask: Tensor | None = None,
        cu_seqlens: Any = None,
        return_state: bool = True,
    ) -> tuple[Tensor, State | None]:
        """Return the `[B, T, vocab]` logits of `[B, T]` tokens, or their loss, and each sequence's final state.

        Args:
            tokens: ids, or `[B, T, width]` floats in place of their embeddings.
            state: one for each sequence, or one for all. It is left as it is, and has a gradient. None is zeros, or
                the model's tuned states.
            targets: `[B, T]`, what should follow each token. The result is then the cross-entropy, in float32. A target
                of -100, a masked token and one past the last offset do not count.
            reduction: "mean" over the tokens that count, "sum", or "none" for `[B, T]` losses.
            l2wrap: each token's gradient gains that of `l2wrap / 2` times its largest logit squared. RWKV-LM has 1e-4.
            hidden: whether the result is `ln_out`'s `[B, T, width]`, for another head.
            mask, cu_seqlens, return_state: as for `wkv7`. A masked token's logits mean nothing.
        """
        _loss.check_request(targets is not None, reduction, l2wrap, hidden)
        are_embeddings = isinstance(tokens, Tensor) and tokens.is_floating_point() and tokens.dim() == 3
        x = self._as_embedded(tokens) if are_embeddings else self._embed(tokens)
        sequences = Sequences(mask, cu_seqlens).placed(x)
        if targets is not None:
            vocab_size = getattr(self.head, "out_features", 0)
            targets = _loss.counted(_integers("targets", targets, "BT"), x, sequences, vocab_size)
            count = head_loss.start_count(targets, vocab_size := vocab_size or self.vocab_size)
        if state is None and (tuned := _tuned.of(self)):
            state = State(*_tuned.as_state(tuned))
        states = [None] * self.layers if state is None else self._split(state, sequences.count_in(x))
        x, states = self._through_blocks(x, states, return_state, sequences)
        if targets is not None:
            x = _loss.of_head(self.head, x, targets, reduction, l2wrap, vocab_size, count)
        elif not hidden:
            x = self.head(x)
        return x, State(*[torch.stack(parts) for parts in zip(*states)]) if return_state else None

    def lay_out_for_decoding(self) -> RWKV7:
        """Transpose each `ffn.value.weight` in memory, so that a step can skip the rows whose input is zero.

        Like `memory_format`, it changes only strides, in place. Return the model.
        """
        for name, x in self.named_parameters():
            if name.endswith("ffn.value.weight") and type(x) is nn.Parameter:
                with torch.inference_mode(x.is_inference()), torch.no_grad():
                    x.data = x.T.contiguous().T
                    x.grad = None if x.grad is None else x.grad.T.contiguous().T
        return self

    def new_pool(self, slots: int, dtype: torch.dtype = torch.float32) -> State:
        """Return so many states of zeros, or tuned ones. `dtype` is `wkv`'s. The last tokens have the layers' own."""
        if dtype not in (torch.float32, torch.float16, torch.bfloat16, self.ln_out.weight.dtype):
            raise TypeError(f"dtype is {dtype!r}, but must be torch.float32, torch.float16 or torch.bfloat16")
        like, size = self.ln_out.weight, self.head_size
        zeros = partial(torch.zeros, self.layers, slots, device=like.device)
        lasts = [zeros(self.width, dtype=working_dtype(like)) for _ in range(2)]
        wkv = zeros(self.width // size, size, size, dtype=dtype)
        if slots and (tuned := _tuned.of(self)):
            wkv.copy_(torch.stack(tuned)[:, None].detach())
        return State(wkv, *lasts)

    @torch.no_grad()
    def advance(
        self,
        tokens: Any,
        pool: State,
        *,
        slots: Any = None,
        save_to: Any = None,
        mask: Tensor | None = None,
        cu_seqlens: Any = None,
        every_token: bool = False,
    ) -> Tensor:
        """Read `[B, T]` tokens, update the pool in place, and return the logits after each sequence's last token.

        They are `[sequences, vocab]`, or with `every_token` `[B, T, vocab]`. The other arguments are those of
        `wkv7cupy.advance`. If the call fails, the pool is as it was, or the error says that its slots now hold NaN.
        """
        check_pool(pool, self.new_pool(0))
        check_uncast(self)
        pool = State(*pool)
        x = self._embed(tokens)
        sequences = Sequences(mask, cu_seqlens, slots, save_to).placed(x, pool.wkv.shape[1])
        for block in self.blocks:
            check_options(block.att, x)
        return guarded(partial(self._advance, x, pool, sequences, every_token), pool, sequences.count_in(x), sequences)

    stream, generate = _generate.stream, _generate.generate

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        forget(self)  # a model that moves leaves no graphs behind
        return super()._apply(*arguments, **options)

    def _advance(self, x: Tensor, pool: State, sequences: Sequences, every_token: bool) -> Tensor:
        if weights := _decode.gather(self, x, pool) if sequences.cu_seqlens is None else None:
            logits = _decode.step(x[:, 0], *weights, *pool, sequences.mask, sequences.slots, sequences.save_to)
            return logits[:, None] if every_token else logits
        pools = [[InPlace(part[layer]) for part in pool] for layer in range(self.layers)]
        x, _ = self._through_blocks(x, pools, False, sequences)
        if every_token:
            return self.head(x)
        if sequences.mask is None and sequences.cu_seqlens is None and x.shape[1]:
            return self.head(x[:, -1])
        unmixed = x.new_zeros(1, self.width, dtype=torch.float32)
        return self.head(token_shift(x, unmixed, mask=sequences.mask, cu_seqlens=sequences.cu_seqlens)[1])

    def _through_blocks(self, x: Tensor, states: list, return_state: bool, sequences: Sequences) -> tuple[Tensor, Any]:
        v_first, finals, recompute = None, [], self.recompute and torch.is_grad_enabled()
        residual, given = Residual(x, return_state), sequences.given()
        for block, state in zip(self.blocks, states):
            if not recompute and light.applies(x) and is_plain(block, Block):
                v_first, final = Block._add_to(block, residual, v_first, state, given)  # type: ignore[arg-type]
            else:
                run: Any = partial(checkpoint, block, use_reentrant=False) if recompute else block
                residual.x, v_first, final = run(residual.total(), v_first, state, return_state=return_state, **given)
            finals.append(final)
        return self.ln_out(residual.total()), finals

    def _as_embedded(self, tokens: Tensor) -> Tensor:
        if tokens.shape[2] != self.width:
            raise ValueError(f"tokens has shape {tuple(tokens.shape)}, but embeddings must be [B, T, {self.width}]")
        return tokens.to(self.ln_out.weight.device, self.ln_out.weight.dtype)

    def _embed(self, tokens: Any) -> Tensor:
        return self.emb(self._ids("tokens", tokens, "BT").to(self.ln_out.weight.device))

    def _ids(self, name: str, tokens: Any, axes: str = "T") -> Tensor:
        """Token ids as a tensor. Their values are checked if they are on the host."""
        tokens = _integers(name, tokens, axes)
        is_readable = tokens.is_cpu and is_unobserved([tokens])
        if is_readable and len(wrong := tokens[(tokens < 0) | (tokens >= self.vocab_size)]):
            raise ValueError(f"{name} holds {wrong[0]}, but this model's tokens are 0 to {self.vocab_size - 1}")
        return tokens

    def _check_start(self, state: State, sequences: int) -> None:
        check_state("state", state, self.new_pool(0))
        if (count := state[0].shape[1]) != 1 and count != sequences:
            raise ValueError(f"state holds {count} sequences, but must hold {sequences}, or one for all")

    def _split(self, state: State, sequences: int) -> list:
        self._check_start(state, sequences)
        wkv, *lasts = state
        return list(zip(wkv.unbind(), *[last.expand(-1, sequences, -1).unbind() for last in lasts]))


def _integers(name: str, tokens: Any, axes: str) -> Tensor:
    is_tensor = isinstance(tokens, Tensor)
    tokens = tokens if is_tensor else host_integers(name, tokens)
    if tokens.ndim != len(axes):
        raise ValueError(f"{name} has shape {tuple(tokens.shape)}, but must be [{', '.join(axes)}] token ids")
    if str(tokens.dtype).removeprefix("torch.") not in INTEGER_TYPES:
        raise TypeError(f"{name} has dtype {tokens.dtype}, but must hold integers")
    return tokens.long() if is_tensor else torch.from_numpy(tokens.astype("int64"))
