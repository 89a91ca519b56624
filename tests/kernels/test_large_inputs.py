"""Sizes that overflow 16-bit grid dimensions and 32-bit indices. Most are too large to emulate."""

import numpy as np
import pytest
from host import cases, operations
from host.variants import PLACES, SMALL_SCAN, SMALL_TILE, TILE, over

import wkv7cupy


@pytest.mark.parametrize("place", PLACES)
def test_65537_tokens(place):
    x = SMALL_TILE.inputs(1, 65_537, 1, "loglog")
    truths = cases.expected(x, decay="loglog")
    for variant in SMALL_TILE._replace(kernel="scan"), SMALL_TILE:
        results = operations.train(variant.machine(place), x, decay="loglog", kernel=variant.kernel)
        cases.assert_within(variant.bound, results, truths)


@pytest.mark.gpu
@over([SMALL_SCAN, SMALL_TILE])
@pytest.mark.parametrize(("batch", "heads", "packed"), [(66_000, 1, False), (66_000, 1, True), (1100, 60, False)])
def test_the_last_of_very_many_sequences_matches_it_run_alone(variant, batch, heads, packed):
    machine, x = variant.machine("gpu"), variant.inputs(batch, 2, heads, "log")
    last = {name: array[-1:] for name, array in x.items()}
    alone = variant.check(machine, last, decay="log")
    if packed:
        x |= {name: x[name].reshape(1, -1, heads, variant.size) for name in [*"rwkvab", "dy"]}
        x["offsets"] = np.arange(batch + 1) * 2
    results = operations.train(machine, x, decay="log", kernel=variant.kernel)
    results = {name: results[name].ravel()[-array.size :].reshape(array.shape) for name, array in alone.items()}
    cases.assert_within(variant.bound, results, cases.expected(last, decay="log"))
    if variant.kernel == "scan":
        cases.assert_same_bits(results, alone)


@pytest.mark.gpu
@over([TILE, TILE._replace(kernel="scan")])
def test_past_two_to_the_31_elements_the_last_tokens_match_a_continued_call(variant):
    import cupy

    length, heads, period, tail = 524_304, 64, 144, 48  # the period divides the length, but not 2**31
    cupy.get_default_memory_pool().free_all_blocks()
    if cupy.cuda.Device().mem_info[0] < 60 << 30:
        pytest.skip("needs 60 GiB of free GPU memory")
    variant.machine("gpu")  # skips where the kernel does not apply
    x = variant.inputs(1, period, heads, "loglog", state=None)
    x["v"] = x["k"] = x["dy"] = x["r"]

    def repeated(array):
        bits = cupy.tile(cupy.asarray(array.view(np.uint16)), (1, length // period, 1, 1))
        return bits.view(array.dtype)

    r, w, a, b = (repeated(x[name]) for name in "rwab")
    tokens, options = (r, w, r, r, a, b), {"decay": "loglog", "kernel": variant.kernel}
    middle = wkv7cupy.wkv7(*(t[:, :-tail] for t in tokens), **options)[1].get()
    truths = cases.expected({name: x[name][:, -tail:] for name in x} | {"state": middle}, decay="loglog")

    y, final, backward = wkv7cupy.vjp(*tokens, **options)
    results = {"y": y[:, -tail:].get(), "final": final.get()}
    del y
    if variant.kernel == "tile":  # the scan would need another 9 GiB
        results |= {f"d{name}": gradient[:, -tail:].get() for name, gradient in zip("rwkvab", backward(r))}
    del r, w, a, b, tokens, backward
    cupy.get_default_memory_pool().free_all_blocks()
    cases.assert_within(variant.bound, results, truths)
