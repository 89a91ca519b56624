"""The emulated instructions follow the PTX manual, and the emulator catches the mistakes that it is there to catch."""

import re
import struct

import ml_dtypes
import numpy as np
import pytest
from host import build
from host.emulator import Emulator, KernelFault

from wkv7cupy._cuda.device import Device

SOURCE = (build.HERE / "probes.cu").read_text()
PROBES = sorted(set(re.findall(r"(?:probe ==|case) (\w+)", SOURCE)))
POISON = 0xFFFFFFFF

LANE = np.arange(32)[:, None]
GROUP, MEMBER = LANE >> 2, LANE % 4  # the manual's groupID and threadID_in_group


class Probes:
    name, threads, shared_bytes = "probes", 64, 2048
    defines = tuple((name, i) for i, name in enumerate(PROBES))

    @staticmethod
    def source(instructions):
        return instructions.read_text() + SOURCE


def probe(name, *registers, machine=None):
    """Gives each lane a row of `registers`, and returns the four words that each thread writes."""
    machine = machine or Emulator(Device(90, 1))
    words = np.zeros((64, 10), np.uint32)
    if registers:
        given = np.hstack([np.ascontiguousarray(part).view(np.uint32) for part in registers])
        words[:32, : given.shape[1]] = given
    memory = machine.memory
    given, written = memory.copy("in", words), memory.empty("out", (64, 4), np.uint32)
    machine.launch(Probes, 1, struct.pack("qPP", PROBES.index(name), given.ctypes.data, written.ctypes.data))
    return memory.read(written)


def fragments(matrices):
    """Four 8x8 matrices as registers: each group of four lanes holds a row, two neighbouring columns to a lane."""
    i = np.arange(8)
    return matrices[i // 2, GROUP, 2 * MEMBER + i % 2]


def test_matrix_moves():
    matrices = np.arange(256, dtype=np.uint16).reshape(4, 8, 8)
    transposes = matrices.transpose(0, 2, 1)
    for name, given, wanted in [
        ("LDMATRIX", matrices.reshape(32, 8), fragments(matrices)),
        ("LDMATRIX_TRANS", matrices.reshape(32, 8), fragments(transposes)),
        ("STMATRIX", fragments(matrices), matrices.reshape(32, 8)),
        ("STMATRIX_TRANS", fragments(matrices), transposes.reshape(32, 8)),
        ("MOVMATRIX", fragments(matrices), fragments(transposes)),
    ]:
        np.testing.assert_array_equal(probe(name, given)[:32].view(np.uint16), wanted, name)


@pytest.mark.parametrize(("name", "dtype"), [("MMA_BF16", ml_dtypes.bfloat16), ("MMA_F16", np.float16)])
def test_mma(name, dtype):
    rng = np.random.default_rng(0)
    a, b, c = (rng.integers(-9, 9, shape) for shape in [(16, 16), (16, 8), (16, 8)])
    i, j = np.arange(8), np.arange(4)
    in_a = GROUP + 8 * np.isin(i, [2, 3, 6, 7]), 2 * MEMBER + (i & 1) + 8 * (i >= 4)
    in_b = 2 * MEMBER + (j & 1) + 8 * (j >= 2), GROUP
    in_c = GROUP + 8 * (j >= 2), 2 * MEMBER + (j & 1)
    d = probe(name, a[in_a].astype(dtype), b[in_b].astype(dtype), c[in_c].astype(np.float32))
    np.testing.assert_array_equal(d[:32].view(np.float32), (a @ b + c)[in_c])


def test_exchanges():
    x = np.random.default_rng(0).standard_normal(32, np.float32)
    out = probe("EXCHANGE", np.zeros((32, 6), np.uint32), x[:, None])[:32]
    np.testing.assert_array_equal(out[:, :2].view(np.float32), np.hstack([x[(LANE + 3) % 32], x[LANE ^ 5]]))
    assert set(out[:, 2]) == {sum(1 << lane for lane in range(32) if x[lane] > 0)}
    assert list(out[:, 3]) == [32 - lane.bit_length() for lane in range(32)]


def test_conversions_round_to_even_and_products_flush_to_zero():
    x = (np.random.default_rng(0).standard_normal((32, 2)) * 2.0 ** np.arange(-27, 5)[:, None]).astype(np.float32)
    x[:4] = [[1 + 2**-8, 1 + 3 * 2**-8], [1 + 2**-11, 1 + 3 * 2**-11], [65519, 65520], [-np.inf, 2**-25]]
    out = probe("CONVERT", np.zeros((32, 6), np.uint32), x, np.full((32, 2), 1e-20, np.float32))[:32]
    with np.errstate(over="ignore"):
        rounded = [x.astype(ml_dtypes.bfloat16), x.astype(np.float16), x[:, :1].astype(np.float16).astype(np.float32)]
    np.testing.assert_array_equal(out[:, :3], np.hstack([part.view(np.uint32) for part in rounded]))
    assert not out[:, 3].any()
    assert np.float32(1e-20) * np.float32(1e-20) > 0, "the host's own rounding mode was not restored"


def test_a_copy_lands_only_when_awaited():
    assert (probe("COPY", np.full((32, 1), 7, np.uint32)) == [POISON, 7, POISON, 0]).all()


def test_a_barrier_does_not_wait_for_threads_that_returned():
    assert list(probe("EARLY_RETURN")[:20, 0]) == list(range(63, 43, -1))


def test_a_warp_that_only_arrives_at_a_barrier_goes_on():
    assert set(probe("ARRIVAL")[32:, 0]) == {2}


def test_a_missing_barrier_shows_in_both_directions():
    machine = Emulator(Device(90, 1))
    assert list(probe("NO_BARRIER", machine=machine)[:, 0] == POISON) == [True] * 32 + [False] * 32
    assert list(probe("NO_BARRIER", machine=machine)[:, 0] == POISON) == [False] * 32 + [True] * 32


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("DIVERGENCE", "deadlock: it waits at sync_warp .* but thread 0 at a barrier"),
        ("NEVER_POSTED", "deadlock: every warp waits"),
        ("POSTED_TWICE", "twice before that opens"),
        ("NEVER_AWAITED", "ends with barrier 1 half full"),
        ("PARTIAL_WARP", "needs all 32 lanes"),
        ("ENDLESS_POLL", "deadlock: it polls"),
        ("MISALIGNED_VECTOR", "misaligned access at byte 4 of in"),
        ("MISALIGNED_ROW", "ldmatrix needs 16-byte alignment"),
        ("WGMMA_NOT_COMMITTED", "awaits a wgmma that was never committed"),
        ("WGMMA_OPERAND_CHANGED", "awaits a wgmma whose operand has changed"),
        ("READ_PAST_END", r"byte 2560 of in, which has 2560(?s:.*)\.cpp:\d+"),
        ("WRITE_BEFORE_START", "byte -4 of out"),
        ("SHARED_PAST_END", "byte 2048 of shared memory"),
    ],
)
def test_a_fault_is_reported_and_the_next_launch_works(name, message):
    with pytest.raises(KernelFault, match=message):
        probe(name)
    assert probe("EARLY_RETURN")[0, 0] == 63
