"""What `transformers` asks of any model: a configuration, loading, saving and a few handles."""

from __future__ import annotations

import os
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from ..nn import RWKV7, Ranks, _checkpoint, _config, _epsilons, _files, _hub, _saving

_GENERATION = "generation_config.json"
# Options that other libraries pass to every model, and that cannot change this one.
_IDLE_IN_LOADING = {
    *("attn_implementation", "low_cpu_mem_usage", "max_memory", "offload_folder", "trust_remote_code"),
    *("use_safetensors", "weights_only", "name_or_path", "_commit_hash", "_from_auto", "_from_pipeline"),
}
_IDLE_IN_SAVING = {"max_shard_size", "safe_serialization", "save_function", "token"}


class RWKV7Config(PreTrainedConfig):
    """The names and defaults are the RWKV organisation's. A size that is None is RWKV-LM's for the width."""

    model_type = "rwkv7"
    keys_to_ignore_at_inference = ["cache", "past_key_values"]  # noqa: RUF012
    auto_map = MappingProxyType[str, str]({})  # a repository's own code, which TRL expects every configuration to name

    vocab_size: int = 65536
    hidden_size: int = 768
    num_hidden_layers: int = 12
    head_dim: int = 64
    intermediate_size: int | None = None
    decay_low_rank_dim: int | None = None
    a_low_rank_dim: int | None = None
    v_low_rank_dim: int | None = None
    gate_low_rank_dim: int | None = None
    norm_eps: float | None = 1e-5
    tie_word_embeddings: bool = False
    use_cache: bool = True
    bos_token_id: int | None = 0
    eos_token_id: int | list[int] | None = 0
    pad_token_id: int | None = 0


class Pretrained(PreTrainedModel):
    config_class = RWKV7Config
    base_model_prefix = "rwkv7"
    supports_gradient_checkpointing = True
    _no_split_modules = ["Block"]  # noqa: RUF012
    _tied_weights_keys = {"rwkv7.head.weight": "rwkv7.emb.weight"}  # noqa: RUF012

    def __init__(self, config: RWKV7Config | None = None, rwkv7: RWKV7 | None = None) -> None:
        """Wrap `rwkv7`, or else a new model of the configuration's sizes."""
        super().__init__(config := config or RWKV7Config())
        self.rwkv7 = _new(config) if rwkv7 is None else rwkv7
        config.update(_config.described(self.rwkv7) | {"layer_norm_epsilon": None})
        self.register_load_state_dict_pre_hook(_from_folder_names)
        self.post_init()

    @classmethod
    def from_pretrained(cls, path: str | os.PathLike[str], *, config: Any = None, **options: Any) -> Any:
        """Open whatever `RWKV7.load` does, on one device. Other options set attributes of the configuration."""
        given = {key: value for key, value in options.items() if value is not None and key not in _IDLE_IN_LOADING}
        hub = {key: given.pop(key) for key in _hub.OPTIONS if key in given}
        subfolder, adapter = given.pop("subfolder", ""), dict(given.pop("adapter_kwargs", {}))
        generation, device = given.pop("generation_config", None), _one_device(given.pop("device_map", "cpu"))
        dtype = given.pop("dtype", given.pop("torch_dtype", "auto"))
        dtype = None if dtype == "auto" else getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
        _refuse("from_pretrained", {key: value for key, value in given.items() if not hasattr(RWKV7Config, key)})
        _checkpoint.check_request(device, dtype)

        local = _hub.locate(f"{path}/{subfolder}" if subfolder else path, [_GENERATION], **hub)
        rwkv7, folder = RWKV7.load(local, device, dtype), _files.find(local)[1]
        has_config = folder and (folder / "config.json").exists()
        stored = RWKV7Config.from_json_file(folder / "config.json") if folder and has_config else RWKV7Config()
        asked = (stored if config is None else config).to_dict() | given
        for key, value in _config.described(rwkv7).items():
            if asked.get(key) not in (None, value, getattr(stored, key, None)):
                raise ValueError(f"{key} is {asked[key]!r}, but {path} has {value!r}, which loading cannot change")
        model = cls(RWKV7Config(**asked | {"_name_or_path": str(path), "dtype": rwkv7.ln_out.weight.dtype}), rwkv7)
        if generation or (folder and (folder / _GENERATION).exists()):
            model.generation_config = generation or GenerationConfig.from_pretrained(folder)
        if adapter_path := adapter.pop("_adapter_model_path", None):  # which the `Auto` classes found at the path
            model.load_adapter(adapter_path, adapter_kwargs=adapter)
        return model.eval()

    def save_pretrained(
        self, save_directory: Any, is_main_process: bool = True, state_dict: Any = None, **options: Any
    ) -> None:
        """Write a folder as `RWKV7.save` does. After `add_adapter` or `load_adapter`, write only the adapter."""
        if getattr(self, "_hf_peft_config_loaded", False):
            return super().save_pretrained(save_directory, is_main_process, state_dict, **options)
        _refuse("save_pretrained", {key: value for key, value in options.items() if key not in _IDLE_IN_SAVING})
        if self.should_save_on_this_rank(is_main_process):
            settings = {key: value for key, value in self.config.to_diff_dict().items() if key != "auto_map"}
            weights = self.state_dict() if state_dict is None else state_dict
            others = {_GENERATION: self.generation_config.to_json_file}
            _saving.save_folder(self.rwkv7, RWKV7, Path(save_directory).expanduser(), weights, settings, others)

    @property
    def gradient_checkpointing(self) -> bool:
        return self.rwkv7.recompute

    @gradient_checkpointing.setter
    def gradient_checkpointing(self, enable: bool) -> None:
        self.rwkv7.recompute = enable

    def get_input_embeddings(self) -> nn.Module:
        return self.rwkv7.emb

    def set_input_embeddings(self, value: Any) -> None:
        self.rwkv7.emb = value

    def get_output_embeddings(self) -> nn.Module:
        return self.rwkv7.head

    def set_output_embeddings(self, value: Any) -> None:
        self.rwkv7.head = value

    def _init_weights(self, module: nn.Module) -> None:
        """`RWKV7` has given them their values."""


def _new(config: RWKV7Config) -> RWKV7:
    given = config.decay_low_rank_dim, config.a_low_rank_dim, config.v_low_rank_dim, config.gate_low_rank_dim
    ranks = Ranks(*[rank or usual for rank, usual in zip(given, Ranks.suggested(config.hidden_size))])
    sizes = config.vocab_size, config.hidden_size, config.num_hidden_layers, config.head_dim
    settings, model = _config.parsed(config.to_dict()), RWKV7(*sizes, ranks=ranks, hidden=config.intermediate_size)
    for norm in _epsilons.norms(model).values():
        norm.eps = settings.epsilon(norm)
    if settings.tie_word_embeddings:
        model.head.weight = model.emb.weight
    return model


def _from_folder_names(model: Pretrained, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """`Trainer` resumes by passing a folder's tensors to `load_state_dict`."""
    for name in _checkpoint.UNUSED:
        state_dict.pop(f"{prefix}rwkv7.{name}", None)
    tied = state_dict.get(f"{prefix}rwkv7.emb.weight") if model.config.tie_word_embeddings else None
    if (head := state_dict.pop(f"{prefix}head.weight", tied)) is not None:
        state_dict.setdefault(f"{prefix}rwkv7.head.weight", head)


def _one_device(device_map: Any) -> Any:
    if len(places := set(device_map.values()) if isinstance(device_map, dict) else {device_map}) != 1:
        raise ValueError(f"device_map is {device_map!r}, but the model must be on one device")
    if (device := places.pop()) in ("auto", "balanced", "balanced_low_0", "sequential"):
        return "cuda" if torch.cuda.is_available() else "cpu"
    return device


def _refuse(call: str, options: dict[str, Any]) -> None:
    if names := [name for name, value in options.items() if value]:
        raise TypeError(f"{call} does not support {names[0]} for this model")
