"""kernels/copy.cu against NumPy: built for the host, and on the GPU if there is one."""

import numpy as np
import pytest

from wkv7cupy._arrays import kind_of
from wkv7cupy._core.checks import FLOAT_TYPES, INTEGER_TYPES
from wkv7cupy._cuda import copy as _copy


def dense(x, dtype):
    return kind_of("x", x).dense(x, dtype).get()


def assert_same(result, wanted):
    assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
    np.testing.assert_array_equal(result.astype(np.float64), wanted.astype(np.float64))


@pytest.mark.parametrize("source", FLOAT_TYPES)
def test_floats_round_to_nearest(cupy, source):
    values = np.random.default_rng(0).standard_normal(600, np.float32) * 100
    values[:6] = 0, np.inf, -np.inf, np.nan, 1 + 2**-8, 1 + 3 * 2**-8  # the last two are ties in bfloat16
    values = values.astype(source)
    for target in (*FLOAT_TYPES, "bool"):
        assert_same(dense(cupy.asarray(values)[::-1], target), values[::-1].astype(target))


@pytest.mark.parametrize("source", INTEGER_TYPES)
def test_integers_keep_their_value_and_sign(cupy, source):
    limits = np.iinfo(source)
    values = np.array([0, 1, limits.min, limits.max // 2 + 1, limits.max], source)
    for target in "int64", "int32", "bool":
        result = dense(cupy.asarray(values)[::-1], target)
        assert (result.dtype, result.tolist()) == (target, values[::-1].astype(target).tolist())


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.transpose(3, 1, 0, 2),
        lambda x: x[::-1, 1::2, ::-3, 2:],
        lambda x: x[1, :, 3],
        lambda x: x[:, 2:2],
    ],
)
def test_a_strided_view_is_gathered(cupy, view):
    values = np.arange(3 * 5 * 7 * 11, dtype=np.float32).reshape(3, 5, 7, 11)
    assert_same(dense(view(cupy.asarray(values)), "float32"), view(values))


def test_more_elements_than_threads(cupy, monkeypatch):
    monkeypatch.setattr(_copy, "_MOST_BLOCKS", 2)
    values = np.arange(1500, dtype=np.int16)
    assert_same(dense(cupy.asarray(values), "int32"), values.astype(np.int32))


@pytest.mark.parametrize("terms", [0, 1, 300])
def test_a_sum_is_rounded_once(cupy, terms):
    values = np.random.default_rng(0).standard_normal((terms, 2, 3, 5), np.float32)
    x = cupy.asarray(values)
    assert_same(kind_of("x", x).total(x, "float32").get(), values.sum(0, np.float64).astype(np.float32))
