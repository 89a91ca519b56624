import importlib
import os

import pytest

# Tests run side by side on small arrays, where a pool of threads would only spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# JAX reads these once. The tests share a GPU with CuPy and PyTorch, and shard over several CPU devices.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")

# `pytest -m quick` runs these files: the front ends, the plans and the stored formats, with few kernels to build.
QUICK = {
    "arrays": ("cpu", "declarations", "errors", "layer_errors", "layer_jax", "masks", "replay", "torch", "torch_func"),
    "kernels": ("arguments", "plan", "reference"),
    "nn": ("config", "failures", "light", "stored_weights"),
    "project": ("layers", "stored"),
}


def pytest_addoption(parser):
    parser.addoption("--random-cases", type=int, default=120, help="how many calls the random test makes on a GPU")
    parser.addoption("--random-seed", type=int, default=0, help="the seed of the first")


def pytest_xdist_auto_num_workers(config):
    """The whole suite takes several processes. Tests that are named run in this one, where they can be debugged."""
    return 0 if config.args_source == pytest.Config.ArgsSource.ARGS else min(os.cpu_count(), 4)


def pytest_itemcollected(item):
    if item.path.stem.removeprefix("test_") in QUICK.get(item.path.parent.name, ()):
        item.add_marker("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import wkv7cupy

        # Only a missing device skips: kernels that do not compile on one must fail.
        if (found := wkv7cupy.info()).device_name is None:
            pytest.skip(f"needs a GPU: {found.problem}")


@pytest.fixture
def fake(monkeypatch):
    """A fake CuPy with several GPUs, in the real one's place."""
    import fake_cupy

    yield fake_cupy.install(monkeypatch)
    fake_cupy.forget_the_runtime()


@pytest.fixture(params=["fake", pytest.param("gpu", marks=pytest.mark.gpu)])
def cupy(request):
    """CuPy on a GPU, and its fake everywhere."""
    return request.getfixturevalue("fake") if request.param == "fake" else importlib.import_module("cupy")
