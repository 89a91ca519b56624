"""`RWKV7` as a model of `transformers`. Importing this registers it with the `Auto` classes."""

try:
    from transformers import AutoConfig, AutoModelForCausalLM
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f'{error}: run pip install "wkv7cupy[hf]"', name=error.name) from None
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ._model import RWKV7Cache, RWKV7ForCausalLM
from ._pretrained import RWKV7Config

__all__ = ["RWKV7Cache", "RWKV7Config", "RWKV7ForCausalLM"]

if "rwkv7" not in CONFIG_MAPPING_NAMES:
    AutoConfig.register("rwkv7", RWKV7Config, exist_ok=True)
    AutoModelForCausalLM.register(RWKV7Config, RWKV7ForCausalLM, exist_ok=True)
# With label smoothing, `Trainer` shifts the labels only for a class that is named here.
MODEL_FOR_CAUSAL_LM_MAPPING_NAMES["wkv7cupy"] = RWKV7ForCausalLM.__name__
