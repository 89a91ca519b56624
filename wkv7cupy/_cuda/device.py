"""What a plan knows of a GPU."""

from __future__ import annotations

from typing import NamedTuple

# A multiprocessor's shared memory, in KiB. Any other part from sm_80 on has 100, and any before it 64.
_SHARED_KIB = {37: 112, 52: 96, 61: 96, 70: 96, 72: 96, 80: 164, 87: 164, 90: 228, 100: 228, 103: 228, 110: 228}
_BLOCK_RESERVE = 1024  # what the driver keeps of that for each block, from sm_80
DEFAULT_SHARED_BYTES = 48 * 1024  # a block gets more only by asking, and only from sm_70


class Device(NamedTuple):
    capability: int  # 90 for sm_90
    multiprocessors: int


def shared_room(capability: int, resident_blocks: int) -> int:
    """The shared memory that a block can have if so many are to share a multiprocessor."""
    if capability >= 80:
        return 1024 * _SHARED_KIB.get(capability, 100) // resident_blocks - _BLOCK_RESERVE
    share = 1024 * _SHARED_KIB.get(capability, 64) // resident_blocks
    return share if capability >= 70 else min(share, DEFAULT_SHARED_BYTES)
