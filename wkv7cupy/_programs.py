"""How each kernel is built: its constants, block size and shared memory.

A program depends on the head size, the element type and the GPU, never on a call's shape or options. Each kernel
asserts at compile time that its shared memory has the size computed here.
"""

from __future__ import annotations

from ._problem import ELEMENT_TYPES, TILE_CAPABILITY, TILE_HEAD_SIZES
from ._source import Program

LARGEST_FUSED_HEAD = 64  # above it the tile backward pass is two kernels

_CHAIN_ROWS = 4
_SCAN_CHUNK = 8
_MATRICES_BYTES = 4 * 16 * 16 * 2
_CREW = 128
_BLOCK_RESERVE = 1024  # shared memory that the driver keeps for each block, from sm_80
# A multiprocessor's shared memory, in KiB. Any other part from sm_80 on has 100, and any before it 64.
_SHARED_KIB = {37: 112, 52: 96, 61: 96, 70: 96, 72: 96, 80: 164, 87: 164, 90: 228, 100: 228, 103: 228, 110: 228}


def _program(
    name: str,
    size: int,
    dtype: str,
    threads: int,
    shared_bytes: int,
    slices: int,
    resident_blocks: int,
    **constants: int,
) -> Program:
    common = {
        "HEAD_SIZE": size,
        "ELEMENT": ELEMENT_TYPES.index(dtype),
        "THREADS": threads,
        "SHARED_BYTES": shared_bytes,
        "RESIDENT_BLOCKS": resident_blocks,
    }
    defines = tuple((key, int(value)) for key, value in (common | constants).items())
    return Program(name, defines, threads, shared_bytes, slices, resident_blocks)


def _room(capability: int, resident_blocks: int) -> int:
    """The shared memory that a block can have if so many are to share a multiprocessor."""
    if capability >= TILE_CAPABILITY:
        return 1024 * _SHARED_KIB.get(capability, 100) // resident_blocks - _BLOCK_RESERVE
    share = 1024 * _SHARED_KIB.get(capability, 64) // resident_blocks
    return share if capability >= 70 else min(share, 48 * 1024)


def _ring_bytes(buffer: int, count: int, alignment: int = 128) -> int:
    """Each buffer comes with two barriers."""
    return count * buffer + -(-16 * count // alignment) * alignment


def _fitting(buffer: int, room: int, most: int, alignment: int = 128) -> int:
    """How many buffers a ring can have."""
    return max(count for count in range(most + 1) if _ring_bytes(buffer, count, alignment) <= room)


def schedule() -> Program:
    return _program("schedule", 1, "float32", 256, 2 * 128 * 4, 1, 1)


def relay() -> Program:
    return _program("relay", 1, "float32", 256, 0, 1, 1)


def chain(size: int, *, adjoint: bool) -> Program:
    return _program(
        "chain", size, "float32", max(size, 32), size * _CHAIN_ROWS * 4, size // _CHAIN_ROWS, 1, ADJOINT=adjoint
    )


def _scan_layout(size: int) -> tuple[int, int, int]:
    """The padded head size, the lines of the state that a thread has a share of, and those that a block owns."""
    padded = max(32, 1 << (size - 1).bit_length())
    lines = min(padded // 16, 256 // padded)
    return padded, lines, 16 * lines


def _staged_scan(
    name: str, size: int, dtype: str, capability: int, stage_floats: int, resident: int, **constants: int
) -> Program:
    padded, lines, owned = _scan_layout(size)
    stage = 4 * stage_floats
    if _ring_bytes(stage, 1, 16) > _room(capability, resident):
        resident = 1
    stages = _fitting(stage, _room(capability, resident), 4 // resident, 16)
    constants |= {"PADDED": padded, "LINES": lines, "MEMBER_STRIDE": 4, "STAGES": stages}
    return _program(
        name, size, dtype, 2 * _CREW, _ring_bytes(stage, stages, 16), -(-size // owned), resident, **constants
    )


def scan_sweep(size: int, dtype: str, capability: int, *, adjoint: bool = False, history: bool = False) -> Program:
    padded, _, owned = _scan_layout(size)
    floats = _SCAN_CHUNK * (5 * padded + 2 * owned) + 8 * (_SCAN_CHUNK * owned + 16)
    resident = 2 if padded <= 64 else 1
    return _staged_scan("scan_sweep", size, dtype, capability, floats, resident, ADJOINT=adjoint, HISTORY=history)


def scan_keys(size: int, dtype: str, capability: int, *, alone: bool) -> Program:
    """`alone` is for blocks that have a multiprocessor each, and so may take all its registers."""
    padded, lines, owned = _scan_layout(size)
    floats = _SCAN_CHUNK * (4 * padded + 12 * owned + 16 * lines + 4 * (_SCAN_CHUNK + 1)) + 2 * owned
    return _staged_scan("scan_keys", size, dtype, capability, floats, 1 if alone or padded > 64 else 2)


def scan_step(size: int, dtype: str) -> Program:
    padded, lines, owned = _scan_layout(size)
    constants = {"PADDED": padded, "LINES": lines, "MEMBER_STRIDE": 1}
    return _program("scan_step", size, dtype, _CREW, 0, -(-size // owned), 7 if padded <= 64 else 2, **constants)


def _tile_bytes(width: int) -> int:
    return 16 * width * 2


def _key_tiles_bytes(width: int) -> int:
    factors_and_flag = (4 * width + 128) // 128 * 128
    return 4 * _tile_bytes(width) + factors_and_flag


def tile_sweep(size: int, dtype: str, capability: int, *, adjoint: bool = False, summary: bool = False) -> Program:
    all_rows = 2 * size if summary else size
    rows = min(all_rows, 128)
    keeps_solved = size > LARGEST_FUSED_HEAD and not summary
    values = _tile_bytes(min(rows, size))
    slot = _key_tiles_bytes(size) + values + max(_tile_bytes(size), _MATRICES_BYTES + keeps_solved * values)
    resident = 2 if rows <= 64 and _ring_bytes(slot, 4) <= _room(capability, 2) else 1
    fitting = _fitting(slot, _room(capability, resident), 8)
    # Registers allow a multiprocessor 16 warps, or 12 where each carries 256 keys.
    suppliers = min(fitting, (12 if size == 256 else 16) // resident - rows // 16)
    slots = suppliers * min(fitting // suppliers, 2)
    constants = {"ADJOINT": adjoint, "SUMMARY": summary, "KEEPS_SOLVED": keeps_solved}
    ring = {"SUPPLIERS": suppliers, "SLOTS": slots}
    threads, slices = 2 * rows + 32 * suppliers, all_rows // rows
    return _program("tile_sweep", size, dtype, threads, _ring_bytes(slot, slots), slices, resident, **constants, **ring)


def tile_backward(size: int, dtype: str, capability: int) -> Program:
    window = 4 * (_key_tiles_bytes(size) + 4 * _tile_bytes(size) + _MATRICES_BYTES)
    handover = (2 * size // 16 + 2) * _tile_bytes(size) + _MATRICES_BYTES
    resident = 2 if size < 64 and _ring_bytes(window, 1) + _ring_bytes(handover, 1) <= _room(capability, 2) else 1
    room = _room(capability, resident)
    handovers = _fitting(handover, room - _ring_bytes(window, 1), 2)
    windows = _fitting(window, room - _ring_bytes(handover, handovers), 2)
    shared = _ring_bytes(window, windows) + _ring_bytes(handover, handovers)
    return _program(
        "tile_backward", size, dtype, 128 + 4 * size, shared, 1, resident, WINDOWS=windows, HANDOVERS=handovers
    )


def tile_keys(size: int, dtype: str, capability: int) -> Program:
    stage = _key_tiles_bytes(64) + _tile_bytes(64) + 4 * _tile_bytes(size)
    shared = 2 * stage + _MATRICES_BYTES
    return _program("tile_keys", size, dtype, 128, shared, size // 64, 2 if shared <= _room(capability, 2) else 1)


def tile_gradients(size: int, dtype: str, capability: int) -> tuple[Program, ...]:
    if size <= LARGEST_FUSED_HEAD:
        return (tile_backward(size, dtype, capability),)
    return tile_sweep(size, dtype, capability, adjoint=True), tile_keys(size, dtype, capability)


def has_tiles(size: int, dtype: str) -> bool:
    return dtype in ("bfloat16", "float16") and size in TILE_HEAD_SIZES


def programs(size: int, dtype: str, capability: int) -> tuple[Program, ...]:
    """Every program that a call with this head size and element type can launch, the slowest to compile first."""
    build = (size, dtype, capability)
    scan = (
        *dict.fromkeys(scan_keys(*build, alone=alone) for alone in (False, True)),
        scan_sweep(*build),
        scan_sweep(*build, adjoint=True),
        scan_sweep(*build, history=True),
        scan_step(size, dtype),
        schedule(),
        relay(),
    )
    if capability < TILE_CAPABILITY or not has_tiles(size, dtype):
        return scan
    summaries = (tile_sweep(*build, adjoint=adjoint, summary=True) for adjoint in (False, True))
    chains = (chain(size, adjoint=adjoint) for adjoint in (False, True))
    return (*tile_gradients(*build), tile_sweep(*build), *summaries, *scan, *chains)
