"""`advance` for one token a sequence, as a chain of seven or eight small kernels a layer (kernels/decode/)."""

from .chain import step
from .weights import gather

__all__ = ["gather", "step"]
