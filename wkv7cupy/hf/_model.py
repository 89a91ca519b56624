"""The calls of a causal language model, in terms of `RWKV7`'s."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin
from transformers.generation.utils import ALL_CACHE_NAMES
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast

from .._core.values import type_name
from ..nn import RWKV7, State, _loss
from ..nn._kernels import head_loss
from ..nn._sequences import Sequences
from ._pretrained import Pretrained
from ._rows import Rows

_CACHE = ALL_CACHE_NAMES[0]  # "past_key_values", or in later releases "cache"
# What a collator adds for attention kernels, and options that change nothing here.
_IDLE = {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx", "cache_position"}
_IDLE |= {"token_type_ids", "output_attentions", "return_dict"}


@dataclass(eq=False)
class RWKV7Cache:
    """A call never changes its cache, but returns a new one. `length` counts the tokens read, with their padding."""

    state: State
    length: int = 0

    is_compileable = False

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length


class RWKV7ForCausalLM(Pretrained, GenerationMixin):
    """`rwkv7` is the `RWKV7` inside."""

    _is_stateful = True  # so assisted generation, which rolls a cache back, is refused

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: RWKV7Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor | None = None,
        output_hidden_states: bool | None = None,
        cache: RWKV7Cache | None = None,
        **options: Any,
    ) -> Any:
        """In training, a call with `labels` makes no logits, unless `logits_to_keep` asks for them (0 is all)."""
        total, targets = options.pop("num_items_in_batch", None), options.pop("shift_labels", None)
        has_loss = labels is not None or targets is not None
        cache = past_key_values if cache is None else cache
        call = _Call(self.rwkv7, input_ids, attention_mask, position_ids, cache, inputs_embeds, options)
        use_cache = self.config.use_cache and not has_loss if use_cache is None else use_cache
        output_hidden_states = (
            self.config.output_hidden_states if output_hidden_states is None else output_hidden_states
        )
        loss = logits = hidden_states = None
        if call.is_step() and not has_loss and not output_hidden_states:
            logits, cache = call.step()
        else:
            loss_of = call.start_loss(labels, targets, total) if has_loss else None
            hidden, cache, hidden_states = call.read(use_cache, output_hidden_states)
            if logits_to_keep is not None or not (has_loss and self.training):
                kept = logits_to_keep if isinstance(logits_to_keep, Tensor) else slice(-(logits_to_keep or 0), None)
                logits = self.rwkv7.head(hidden[:, kept])
            if loss_of:
                loss = loss_of(hidden, logits if logits_to_keep is None else None)
        fields: dict[str, Any] = {
            "logits": logits,
            "hidden_states": hidden_states,
            _CACHE: cache if use_cache else None,
        }
        output = CausalLMOutputWithPast(loss, **fields)
        return output.to_tuple() if options.get("return_dict") is False else output

    @property
    def base_model(self) -> nn.Module:
        return _Headless(self.rwkv7)

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def _reorder_cache(self, cache: RWKV7Cache, beams: Tensor) -> RWKV7Cache:
        return RWKV7Cache(cache.state.select(beams), cache.length)


class _Headless(nn.Module):
    """The model up to `ln_out`, for a library such as TRL that applies the head itself."""

    def __init__(self, rwkv7: RWKV7) -> None:
        super().__init__()
        self.rwkv7 = rwkv7

    def forward(self, input_ids: Any = None, attention_mask: Any = None, **options: Any) -> BaseModelOutputWithPast:
        wanted = options.pop("use_cache", False), options.pop("output_hidden_states", False)
        cache = options.pop("past_key_values", options.pop("cache", None))
        positions, embeddings = options.pop("position_ids", None), options.pop("inputs_embeds", None)
        call = _Call(self.rwkv7, input_ids, attention_mask, positions, cache, embeddings, options)
        return BaseModelOutputWithPast(*call.read(*wanted))


class _Call:
    """One call's inputs, checked."""

    def __init__(
        self, model: RWKV7, ids: Any, mask: Any, positions: Any, cache: Any, embeddings: Any, options: dict[str, Any]
    ) -> None:
        if unknown := [name for name, value in options.items() if name not in _IDLE and value is not None]:
            raise TypeError(f"{unknown[0]} is no argument of this model")
        if (ids is None) == (embeddings is None):
            raise ValueError("pass either input_ids or inputs_embeds")
        if cache is not None and not isinstance(cache, RWKV7Cache):
            raise TypeError(f"the cache is a {type_name(cache)}, but must be an RWKV7Cache, as the model returns")
        self.model, self.tokens = model, embeddings if ids is None else ids
        if self.tokens.dim() != 2 + (ids is None):
            raise ValueError(f"the input has shape {tuple(self.tokens.shape)}, but must be [B, T] or [B, T, width]")
        self.state: State | None = cache.state if cache else None
        seen = cache.length if cache else 0
        self.length = seen + self.tokens.shape[1]
        if positions is None and any(options.get(name) is not None for name in ("seq_idx", "cu_seq_lens_q")):
            raise ValueError("seq_idx and cu_seq_lens_q pack documents, but this model finds them by position_ids")
        self.rows = Rows.of(self.tokens, seen, mask, positions)
        if cache and self.rows.starts is not None:
            raise ValueError("a row holds several documents, but the cache has one state for each row")

    def is_step(self) -> bool:
        return self.state is not None and self.tokens.shape[1:] == (1,) and not torch.is_grad_enabled()

    def step(self) -> tuple[Tensor, RWKV7Cache]:
        assert self.state is not None
        self.model._check_start(self.state, batch := len(self.tokens))
        pool = State(
            *[x.expand(-1, batch, *x.shape[2:]).clone(memory_format=torch.contiguous_format) for x in self.state]
        )
        return self.model.advance(self.tokens, pool, mask=self.rows.mask)[:, None], RWKV7Cache(pool, self.length)

    def read(self, use_cache: bool, output_hidden_states: bool) -> tuple[Any, Any, Any]:
        """Return `ln_out`'s output, the new cache, and each block's input with that output after them."""
        tokens, (mask, starts), offsets, inputs = self.tokens, self.rows, None, []
        if starts is not None:
            tokens, offsets = tokens.flatten(0, 1)[None], self.rows.offsets()
            mask = None if mask is None else mask.reshape(1, -1)
        with ExitStack() as hooks:
            for block in self.model.blocks if output_hidden_states else ():
                hooks.enter_context(block.register_forward_pre_hook(lambda _, given: inputs.append(given[0])))
            hidden, state = self.model(
                tokens, self.state, hidden=True, mask=mask, cu_seqlens=offsets, return_state=bool(use_cache)
            )
        layers = tuple(x.reshape(*self.tokens.shape[:2], x.shape[2]) for x in (*inputs, hidden))
        if state and starts is not None:
            state = state.select(starts.sum(1).cumsum(0) - 1)  # each row's last document
        return layers[-1], state and RWKV7Cache(state, self.length), layers if output_hidden_states else None

    def start_loss(self, labels: Any, targets: Any, total: Any) -> Callable[[Tensor, Tensor | None], Tensor]:
        """Return a function of `ln_out`'s output and any logits. `total` counts the labels of all the summed batches.

        The targets are counted before the layers are queued, so the loss does not wait for those.
        """
        like, size = self.model.ln_out.weight.new_empty(*self.tokens.shape[:2], 0), self.model.vocab_size
        targets = self.rows.targets(labels.to(like.device)) if targets is None else targets
        targets = _loss.counted(targets.long(), like, Sequences(self.rows.mask), size)
        count, reduction = head_loss.start_count(targets, size), "mean" if total is None else "sum"

        def loss(hidden: Tensor, logits: Tensor | None) -> Tensor:
            if logits is None:
                x = _loss.of_head(self.model.head, hidden, targets, reduction, 0.0, size, count)
            else:
                x = _loss.of_logits(logits, targets, reduction, 0.0)
            return x if total is None else x / torch.as_tensor(total).to(x.device).clamp(min=1)

        return loss
