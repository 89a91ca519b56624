"""Which builds of the kernels are tested, and where. Each build costs seconds, so tests share these few."""

from typing import NamedTuple

import pytest

from wkv7cupy._cuda.device import Device

from . import cases, operations
from .emulator import Emulator

TILE_CAPABILITY = 80
# Tokens times heads. With fewer, a whole tensor rests on a few dot products of bf16 operands, and those may cancel.
FEWEST_FOR_TILES = 16
PLACES = ["host", pytest.param("gpu", marks=pytest.mark.gpu)]


class Variant(NamedTuple):
    kernel: str
    size: int
    dtype: str
    capability: int

    def __str__(self):
        return "{}-{}-{}-sm{}".format(*self)

    @property
    def bound(self):
        return cases.bound(self.kernel, self.dtype)

    def machine(self, place, multiprocessors=132):
        device = Device(self.capability, multiprocessors)
        if place == "host":
            return Emulator(device)
        from .gpu import Gpu

        machine = Gpu(device)
        if self.kernel == "tile" and machine.device.capability < TILE_CAPABILITY:
            pytest.skip(f"the tile kernels need sm_{TILE_CAPABILITY}")
        return machine

    def inputs(self, batch, length, heads, decay, **options):
        return cases.inputs((batch, length, heads, self.size), self.dtype, decay, **options)

    def check(self, machine, x, **options):
        """Runs forward and backward, asserts that every result is within the bound, and returns them."""
        results, truths = operations.train(machine, x, kernel=self.kernel, **options), cases.expected(x, **options)
        assert results.keys() == truths.keys()
        cases.assert_within(self.bound, results, truths)
        return results


SCAN = Variant("scan", 64, "float32", 37)
ROOMY_SCAN = Variant("scan", 64, "bfloat16", 90)  # its backward pass is one kernel
TILE = Variant("tile", 64, "bfloat16", 90)
WIDE_TILE = Variant("tile", 128, "bfloat16", 90)  # its backward pass is a different pair of kernels
SMALL_SCAN = Variant("scan", 3, "bfloat16", 37)
SMALL_TILE = Variant("tile", 16, "bfloat16", 90)

SCANS = [
    Variant("scan", 1, "float32", 37),
    SMALL_SCAN,
    Variant("scan", 48, "float16", 37),
    SCAN,
    Variant("scan", 35, "float32", 90),
    ROOMY_SCAN,
    Variant("scan", 100, "bfloat16", 37),
    Variant("scan", 256, "float32", 37),
]
TILES = [
    SMALL_TILE,
    Variant("tile", 32, "float16", 80),
    TILE,
    Variant("tile", 64, "float16", 80),
    WIDE_TILE,
    Variant("tile", 128, "float16", 80),
    Variant("tile", 256, "bfloat16", 90),
]
FAMILIES = [SCAN, ROOMY_SCAN, TILE, WIDE_TILE]


def over(variants):
    return pytest.mark.parametrize("variant", variants, ids=str)
