"""A mask of document numbers is refused wherever indices are checked, since its documents would mix."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from any_operator import OPERATORS, inputs, outputs
from calls import each
from host import pools
from test_torch_fake_gpu import gpu  # noqa: F401 (a fixture)
from torch_cases import assert_equal, tensors

NUMBERS, REFUSAL = np.array([[1, 1, 2, 2, 0]]), "mask holds both 1 and 2.*cu_seqlens"
each_operator = pytest.mark.parametrize("operator", OPERATORS)


def with_mask(operator, mask, size=4):
    return inputs(operator, (1, 5, 1, size)) | {"mask": mask}


@each_operator
@pytest.mark.parametrize("how", ["numpy", "torch", "compiled", "jax", "jit"])
def test_on_the_host(operator, how):
    convert = {"numpy": np.asarray, "jax": jnp.asarray, "jit": jnp.asarray}.get(how, torch.from_numpy)
    wrap = {"jit": jax.jit, "compiled": torch.compile(backend="aot_eager")}.get(how, lambda function: function)
    function, x = wrap(outputs), each(convert, with_mask(operator, NUMBERS))
    with pytest.raises(Exception, match=REFUSAL):  # XLA wraps the ValueError
        each(np.asarray, function(x))
    marked, plain = (function(x | {"mask": convert(mask)}) for mask in (7 * (NUMBERS > 0), NUMBERS > 0))
    assert all(np.array_equal(marked[name], plain[name]) for name in plain)


@each_operator
@pytest.mark.parametrize("dtype", ["int64", "uint8", "float32"])
def test_on_a_gpu_when_checking_and_after_calls_that_were_not(cupy, monkeypatch, operator, dtype):
    x = with_mask(operator, NUMBERS.astype(dtype), size=64)
    pool = x.get("state", x.get("last"))
    x = each(cupy.asarray, x | {"pool": pool})
    for _ in range(2):
        outputs(x)
    monkeypatch.setenv("WKV7CUPY_CHECK", "1")
    for function in outputs, lambda x: pools.call(x, view=lambda pool: pool):
        with pytest.raises(ValueError, match=REFUSAL):
            function(x)
    assert np.array_equal(x["pool"].get(), pool)
    with pytest.raises(ValueError, match=r"mask holds 0\.5"):
        outputs(x | {"mask": cupy.asarray(np.full((1, 5), 0.5, np.float32))})


def test_a_graph_being_captured_reads_no_mask(fake, monkeypatch):
    fake.machine.executes = False
    monkeypatch.setenv("WKV7CUPY_CHECK", "1")
    x = each(fake.asarray, with_mask("shift", NUMBERS))
    with fake.cuda.Stream() as stream:
        stream.begin_capture()
        outputs(x)
    assert fake.machine.launched


def test_pytorchs_gpu_tensors(gpu, monkeypatch):  # noqa: F811
    x = tensors(with_mask("shift", NUMBERS, size=64))
    assert_equal(outputs(x).values(), outputs(x | {"mask": x["mask"] > 0}).values())
    monkeypatch.setenv("WKV7CUPY_CHECK", "1")
    with pytest.raises(ValueError, match=REFUSAL):
        outputs(x)
