"""RWKV-LM's two layers, with no extension to build."""

from numbers import Integral
from typing import Any

from torch import Tensor

from ..nn import ChannelMix, Ranks, TimeMix

_RANK_NAMES = ("D_DECAY_LORA", "D_AAA_LORA", "D_MV_LORA", "D_GATE_LORA")  # RWKV-LM's, in the order of `Ranks`


class RWKV_Tmix_x070(TimeMix):
    """The original's ranks are constants that its users edit. Here they are optional attributes of `args`."""

    def __init__(self, args: Any, layer_id: int) -> None:
        ranks = Ranks._make(_rank(args, name, rank) for name, rank in zip(_RANK_NAMES, Ranks.suggested(args.n_embd)))
        super().__init__(args.n_embd, layer_id, args.n_layer, args.head_size, ranks)
        if getattr(args, "dim_att", args.n_embd) != args.n_embd:
            raise ValueError(f"args.dim_att is {args.dim_att}, but must be args.n_embd, {args.n_embd}")
        self.args, self.layer_id, self.n_head = args, layer_id, args.n_embd // args.head_size
        if layer_id == 0:  # unused, but RWKV-LM's checkpoints have them
            self._add_value_residual(args.n_embd, ranks.v)

    def forward(self, x: Tensor, v_first: Tensor | None, **sequences: Any) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return super().forward(x, v_first, return_state=False, **sequences)[:2]


class RWKV_CMix_x070(ChannelMix):
    def __init__(self, args: Any, layer_id: int) -> None:
        super().__init__(args.n_embd, layer_id, args.n_layer)
        self.args, self.layer_id = args, layer_id

    def forward(self, x: Tensor, **sequences: Any) -> Tensor:  # type: ignore[override]
        return super().forward(x, **sequences)[0]


def _rank(args: Any, name: str, default: int) -> int:
    rank = getattr(args, name, None) or default  # 0 means the default, as in RWKV-LM's other sizes
    if not isinstance(rank, Integral) or rank < 1:
        raise ValueError(f"args.{name} is {rank!r}, but must be a positive integer")
    return int(rank)
