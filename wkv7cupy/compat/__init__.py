"""Drop-ins for other RWKV-7 kernels' PyTorch functions, each with its original's arguments and conventions."""

from ._fla import chunk_dplr_delta_rule, chunk_rwkv7, fused_mul_recurrent_rwkv7, fused_recurrent_rwkv7
from ._rwkv_block import register_ops
from ._rwkv_lm import RWKV7_CLAMPW_CUDA, RWKV7_OP, RUN_CUDA_RWKV7g
from ._rwkv_lm_layers import RWKV_CMix_x070, RWKV_Tmix_x070
from ._rwkv_lm_loss import head_l2wrap_cross_entropy, l2wrap_cross_entropy
from ._wind import attn_chunked_cuda

__all__ = [
    "RWKV7_CLAMPW_CUDA",
    "RWKV7_OP",
    "RUN_CUDA_RWKV7g",
    "RWKV_CMix_x070",
    "RWKV_Tmix_x070",
    "attn_chunked_cuda",
    "chunk_dplr_delta_rule",
    "chunk_rwkv7",
    "fused_mul_recurrent_rwkv7",
    "fused_recurrent_rwkv7",
    "head_l2wrap_cross_entropy",
    "l2wrap_cross_entropy",
    "register_ops",
]
