"""Which GPU gets the work and which get a context, on the fake runtime's four."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from calls import Foreign, assert_right, each, fetch, tokens, train
from host import cases

import wkv7cupy
from wkv7cupy._cuda import launch as _launch
from wkv7cupy._operators import wkv7
from wkv7cupy._precompile import precompile_at_import, programs


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    monkeypatch.delenv("WKV7CUPY_LAZY", raising=False)


def inputs(**options):
    return cases.inputs((1, 9, 1, 64), "float32", "logit", **options)


def placed_on(fake, device, x):
    """On another thread, so that this one's current device stays."""

    def place():
        fake.cuda.runtime.setDevice(device)
        return each(fake.asarray, x)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(place).result()


@pytest.mark.parametrize(("capability", "dtype"), [(75, "float32"), (80, "bfloat16")])
def test_import_precompiles_head_size_64_on_plain_states(fake, capability, dtype):
    fake.machine.capability = capability
    precompile_at_import()
    wanted = {*programs(64, dtype, capability), *wkv7.programs(64, "float32", capability)}
    at_first_use = {("SAVING", 1), ("POOL_TYPE", 1), ("POOL_TYPE", 2), ("TRANSPOSED", 1)}
    names = ["common_copy", *(program.name for program in wanted if at_first_use.isdisjoint(program.defines))]
    assert sorted(fake.machine.compiled) == sorted((name, 0) for name in names)


@pytest.mark.parametrize(("rank", "device"), [("2", 2), ("4", 1), ("-1", 1), ("", 1), ("two", 1)])
def test_import_compiles_on_the_local_rank_where_it_exists_and_leaves_the_current_device(
    fake, monkeypatch, rank, device
):
    monkeypatch.setenv("LOCAL_RANK", rank)
    fake.cuda.runtime.setDevice(1)
    precompile_at_import()
    assert {place for _, place in fake.machine.compiled} == {device}
    assert fake.cuda.runtime.getDevice() == 1


def test_a_lazy_import_touches_nothing_and_the_first_call_compiles(fake, monkeypatch):
    monkeypatch.setenv("WKV7CUPY_LAZY", "1")
    precompile_at_import()
    assert (fake.machine.compiled, fake.machine.touched) == ([], set())
    x = inputs()
    assert_right(fetch(train(each(fake.asarray, x))), x)


@pytest.mark.parametrize("wrap", [lambda x: x, Foreign], ids=["cupy", "dlpack"])
def test_a_rank_touches_no_device_but_its_own_even_if_it_never_makes_that_current(fake, monkeypatch, wrap):
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setenv("WKV7CUPY_CHECK", "1")
    precompile_at_import()
    x = inputs(state="shared", offsets=np.int16([0, 4, 9]))
    given = each(wrap, placed_on(fake, 3, x))
    assert_right(fetch(train(given)), x)
    assert_right(fetch(train(given, cu_seqlens=[0, 4, 9])), x)
    assert wkv7cupy.info().gpu_available
    assert fake.machine.touched == {3}
    assert fake.cuda.driver.ctxGetCurrent() == 0


def test_a_call_on_a_device_that_is_not_current_uses_that_device_and_its_stream(fake):
    x = inputs()
    with fake.cuda.Device(2):
        given, stream = each(fake.asarray, x), fake.cuda.Stream()
    fake.cuda.runtime.setDevice(1)
    with stream, fake.cuda.Stream():
        results = train(given)
        assert_right(fetch(results), x)
    assert {array.data.device_id for array in results.values()} == {2}
    assert {launch[1:] for launch in fake.machine.launched} == {(2, stream.ptr)}
    assert fake.cuda.runtime.getDevice() == 1


def test_each_device_loads_each_kernel_once(fake):
    fake.machine.executes = False
    for device in 0, 1, 0, 1:
        train(placed_on(fake, device, inputs()))
    names = [[name for name, place in fake.machine.compiled if place == device] for device in (0, 1)]
    assert sorted(names[0]) == sorted(names[1])
    assert len(fake.machine.compiled) == len(fake.machine.launched) / 2


@pytest.mark.parametrize("dtype", ["float16", np.float16, np.dtype("float16")])
def test_precompile_is_for_the_current_device(fake, dtype):
    fake.cuda.runtime.setDevice(2)
    wkv7cupy.precompile(32, dtype)
    assert {(program, 2) for program in programs(32, "float16", 90)} <= _launch._kernels.keys()
    assert fake.machine.touched == {2}


@pytest.mark.parametrize("name", ["k", "state", "mask", "offsets", "dy"])
def test_devices_do_not_mix(fake, name):
    x = inputs(masked=True, offsets=[0, 9])
    with pytest.raises(ValueError, match=f"{name.replace('offsets', 'cu_seqlens')} is on GPU 1.* on GPU 0"):
        train(placed_on(fake, 0, x) | placed_on(fake, 1, {name: x[name]}))


def test_the_tile_kernels_are_refused_before_sm_80(fake):
    fake.machine.capability = 75
    x = each(fake.asarray, cases.inputs((1, 9, 1, 64), "float16", "logit"))
    with pytest.raises(ValueError, match=r"'tile' needs sm_80.*sm_75"):
        wkv7cupy.wkv7(*tokens(x), decay="logit", kernel="tile")
    assert fake.machine.launched == []


def test_a_slow_compile_at_first_use_says_so_once(fake, monkeypatch, caplog):
    fake.machine.executes = False
    explained, explain, compile_now = threading.Event(), _launch._explain_the_wait, _launch._compile
    explain.cache_clear()

    def compile_once_explained(*arguments):
        assert explained.wait(30)
        return compile_now(*arguments)

    monkeypatch.setattr(_launch, "_PATIENCE_SECONDS", 0)
    monkeypatch.setattr(_launch, "_explain_the_wait", lambda: (explain(), explained.set()))
    monkeypatch.setattr(_launch, "_compile", compile_once_explained)
    for device in 0, 1:
        wkv7cupy.wkv7(*tokens(placed_on(fake, device, inputs())), decay="logit")
        explained.clear()
    ((logger, level, message),) = caplog.record_tuples
    assert (logger, level) == ("wkv7cupy", logging.WARNING)
    assert "precompile(head_size, dtype)" in message
