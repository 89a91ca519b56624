"""CuPy arrays and DLPack on a GPU: copies, streams, graphs, threads and memory. Each test also runs on the fake."""

import contextlib
import itertools
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from calls import TOKENS, Exporter, Foreign, assert_right, each, fetch, tokens, train
from host import cases

import wkv7cupy
from wkv7cupy._cuda import launch as _launch

SHAPE = (2, 20, 2, 64)
KINDS = pytest.mark.parametrize("wrap", [pytest.param(lambda x: x, id="cupy"), pytest.param(Foreign, id="dlpack")])


@pytest.fixture
def launches(monkeypatch):
    """The name and the arguments of each kernel launched."""
    seen, enqueue = [], _launch.enqueue

    def record(batch, arguments, *where):
        enqueue(batch, arguments, *where)
        seen.extend((launch.program.name, arguments) for launch in batch)

    monkeypatch.setattr(_launch, "enqueue", record)
    return seen


def inputs(shape=SHAPE, dtype="float32", **options):
    return cases.inputs(shape, dtype, "logit", **options)


@contextlib.contextmanager
def side_stream(cupy):
    cupy.cuda.get_current_stream().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        yield stream
        stream.synchronize()


@KINDS
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_contiguous_inputs_are_read_in_place(cupy, launches, wrap, dtype):
    x = inputs((1, 40, 2, 64), dtype, masked=True, offsets=np.int32([0, 15, 40]))
    given = each(cupy.asarray, x)
    results = train(each(wrap, given))
    assert {type(array) for array in results.values()} == {cupy.ndarray}
    assert_right(fetch(results), x, "tile" if dtype == "bfloat16" else "scan")
    assert "common_copy" not in dict(launches)
    addresses = each(lambda array: array.data.ptr, given)
    assert addresses.items() <= launches[-1][1].items()


def test_any_strides_and_alignment_give_the_same_bits(cupy):
    x = inputs(dtype="bfloat16", masked=True)

    def one_element_on(array):
        return cupy.asarray(np.concatenate([array.ravel()[:1], array.ravel()]))[1:].reshape(array.shape)

    def transposed(array):
        return cupy.asarray(np.ascontiguousarray(array.T)).transpose()

    def backwards(array):
        return cupy.asarray(np.repeat(array[:, ::-1], 2, axis=1))[:, ::-2]

    for kernel in wkv7cupy.info().kernels:
        plain = fetch(train(each(cupy.asarray, x), kernel=kernel))
        for layout in one_element_on, transposed, backwards:
            cases.assert_same_bits(fetch(train(each(layout, x), kernel=kernel)), plain)


@pytest.mark.parametrize("length", [1, 20])
def test_a_pool_may_start_anywhere_and_have_any_stride_between_slots(cupy, length):
    x = inputs((2, length, 2, 64), "bfloat16")
    padded = np.pad(x["state"][::-1].reshape(2, -1), ((0, 0), (1, 0)))
    for kernel in wkv7cupy.info().kernels:
        memory = cupy.asarray(padded)
        pool = memory[::-1, 1:].reshape(x["state"].shape)
        y = wkv7cupy.advance(*map(cupy.asarray, tokens(x)), pool, decay="logit", kernel=kernel)
        assert_right({"y": y.get(), "final": memory.get()[::-1, 1:].reshape(pool.shape)}, x, kernel)


@pytest.mark.parametrize(
    ("state", "mask", "offsets"), [("float16", "int64", "int16"), ("float64", "float32", "uint64")]
)
@pytest.mark.parametrize("leading", [(), (1,), (3,)], ids=str)
def test_other_dtypes_of_the_state_mask_and_offsets(cupy, leading, state, mask, offsets):
    x = inputs((1, 20, 2, 64), masked=True, offsets=np.array([0, 3, 9, 20], offsets))
    x["state"] = x["state"][: leading[0] if leading else 1].reshape(*leading, 2, 64, 64).astype(state)
    x["mask"], x["dy"] = x["mask"].astype(mask), x["dy"].astype(np.float64)
    results = fetch(train(each(cupy.asarray, x)))
    assert (results["final"].dtype, results["dstate"].dtype) == (np.float32, state)
    assert_right(results, x)


@pytest.mark.parametrize("form", [list, tuple, np.int16, lambda values: Foreign(np.array(values))])
def test_offsets_and_slots_from_the_host(cupy, form):
    x = inputs((1, 20, 2, 64), offsets=[0, 7, 20])
    pool = cupy.asarray(x["state"][::-1].copy())
    indices = {"cu_seqlens": form([0, 7, 20]), "slots": form([1, 0])}
    y = wkv7cupy.advance(*map(cupy.asarray, tokens(x)), pool, decay="logit", **indices)
    assert_right({"y": y.get(), "final": pool.get()[::-1]}, x)


@KINDS
def test_a_call_waits_on_its_stream_behind_a_slow_producer_and_the_host_does_not(cupy, wrap):
    x = inputs()
    source, given = each(cupy.asarray, x), each(cupy.asarray, each(np.zeros_like, x))
    released, in_time = threading.Event(), []
    default = cupy.cuda.get_current_stream()
    with side_stream(cupy) as stream:
        train(given)  # fills this stream's share of the memory pool
        stream.synchronize()
        stream.launch_host_func(lambda _: in_time.append(released.wait(10)), None)
        for name, array in given.items():
            array.data.copy_from_device_async(source[name].data, array.nbytes)
        results = train(each(wrap, given))
        default.synchronize()  # by which work on the wrong stream has read zeros
        released.set()
        assert_right(fetch(results), x)
    assert in_time == [True]


def test_dlpack_orders_the_call_after_a_producer_on_another_stream(cupy):
    x = inputs()
    source, given = each(cupy.asarray, x), each(cupy.asarray, each(np.zeros_like, x))
    producer = cupy.cuda.Stream(non_blocking=True)

    class Produced(Foreign):
        def __init__(self, array):
            super().__init__(array)
            self.__dlpack__ = lambda **options: export(array, options)

    def export(array, options):
        with producer:
            return array.__dlpack__(**options)

    train(given)
    with side_stream(cupy):
        with producer:
            producer.launch_host_func(threading.Event().wait, 0.3)
            for name, array in given.items():
                array.data.copy_from_device_async(source[name].data, array.nbytes)
        assert_right(fetch(train(each(Produced, given))), x)


@KINDS
def test_a_captured_training_step_replays_on_new_values(cupy, wrap):
    given = each(cupy.asarray, inputs(dtype="bfloat16", masked=True, state="shared"))
    with side_stream(cupy) as stream:
        train(given)
        stream.begin_capture()
        results = train(each(wrap, given))
        graph = stream.end_capture()
        for seed in (1, 2):
            x = inputs(dtype="bfloat16", masked=True, state="shared", seed=seed)
            for name, array in given.items():
                array.set(x[name])
            graph.launch(stream)
            assert_right(fetch(results), x, "tile")


def test_a_captured_packed_advance_replays_with_new_slots_offsets_and_a_strong_decay(cupy):
    shape, layer = (1, 300, 1, 64), 1
    first = cases.inputs(shape, "bfloat16", "log", offsets=np.int32([0, 1, 2, 3, 300]))
    given = each(cupy.asarray, first | {"slots": np.int32([-1] * 4)})
    before = np.random.default_rng(0).standard_normal((6, 3, 1, 64, 64), np.float32)
    pool = cupy.asarray(before)

    def step():
        indices = {"slots": given["slots"], "cu_seqlens": given["offsets"]}
        return wkv7cupy.advance(*tokens(given), pool[:, layer], decay="log", **indices)

    with side_stream(cupy) as stream:
        step()
        stream.begin_capture()
        y = step()
        graph = stream.end_capture()
        for seed, (offsets, slots) in enumerate(
            [([0, 1, 200, 201, 290], [5, 0, 2, -1]), ([0, 90, 90, 91, 300], [2, 4, 0, -1])]
        ):
            x = cases.inputs(shape, "bfloat16", "log", offsets=np.int32(offsets), seed=seed)
            x["w"][0, 20:60], x["w"][0, 70, 0, 3] = -30, -np.inf
            x |= {"slots": np.int32(slots), "state": before[slots, layer]}
            for name in [*TOKENS, "offsets", "slots"]:
                given[name].set(x[name])
            graph.launch(stream)

            after, served, truths = pool.get(), slots[:3], cases.expected(x, decay="log")
            truths["y"][:, offsets[3] :], truths["final"] = 0, truths["final"][:3]
            cases.assert_within(8e-3, {"y": y.get(), "final": after[served, layer]}, truths)
            before[served, layer] = after[served, layer]
            np.testing.assert_array_equal(after, before)


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_dlpack_pool_is_updated_in_place_or_refused(cupy, on_gpu):
    x = inputs()
    place = cupy.asarray if on_gpu else np.copy
    given, copy = each(place, x), place(x["state"])
    for flags, message in [(1, "state is read-only"), (2, "state is exported as a copy")]:
        with pytest.raises(ValueError, match=message):
            wkv7cupy.advance(*tokens(given), Exporter(given["state"], copy, flags), decay="logit")
    y = wkv7cupy.advance(*tokens(given), Exporter(given["state"], copy, 0), decay="logit")
    assert_right(fetch({"y": y, "final": given["state"]}), x)


def test_a_capture_keeps_every_array_that_it_allocated(fake, monkeypatch):
    fake.machine.executes = False
    given = each(fake.asarray, inputs((1, 2048, 1, 64), "bfloat16", state="shared"))
    given["v"] = given["v"][:, ::-1]
    made, make = [], fake.ndarray.__init__
    monkeypatch.setattr(fake.ndarray, "__init__", lambda x, *details: made.append(weakref.ref(x)) or make(x, *details))
    with side_stream(fake) as stream:
        stream.begin_capture()
        train(given)
        stream.end_capture()
    assert len(made) > 10
    assert all(array() is not None for array in made)


@pytest.mark.gpu
def test_a_replay_leaves_later_arrays_alone_and_its_memory_goes_with_the_graph():
    import cupy

    given, pool = each(cupy.asarray, inputs((1, 8192, 2, 64), "bfloat16")), cupy.cuda.MemoryPool()
    given["v"] = given["v"][:, ::-1]
    with side_stream(cupy) as stream, cupy.cuda.using_allocator(pool.malloc):
        wanted = wkv7cupy.wkv7(*tokens(given), decay="logit")[0].get()
        stream.begin_capture()
        y = wkv7cupy.wkv7(*tokens(given), decay="logit")[0]
        graph = stream.end_capture()
        others = [cupy.zeros(4096, np.uint8) for _ in range(2000)]
        graph.launch(stream)
        assert not any(array.get().any() for array in others)
        assert y.get().tobytes() == wanted.tobytes()
    del y, others, graph
    deadline = time.monotonic() + 30
    while pool.used_bytes() and time.monotonic() < deadline:
        cupy.cuda.runtime.deviceSynchronize()
        time.sleep(0.01)
    assert pool.used_bytes() == 0


@pytest.mark.parametrize("name", ["cu_seqlens", "slots"])
def test_host_indices_are_refused_during_capture_which_survives(cupy, name):
    x = inputs((1, 20, 2, 64))
    given = each(cupy.asarray, x)
    with side_stream(cupy) as stream:
        train(given)
        stream.begin_capture()
        with pytest.raises(ValueError, match=f"{name} is on the host.*pass it as a GPU array"):
            wkv7cupy.advance(*tokens(given), given["state"], decay="logit", **{name: {"slots": [0]}.get(name, [0, 20])})
        y = wkv7cupy.advance(*tokens(given), given["state"], decay="logit")
        graph = stream.end_capture()
        graph.launch(stream)
        assert_right({"y": y.get(), "final": given["state"].get()}, x)


@pytest.mark.parametrize(
    ("offsets", "slots", "message"),
    [
        ([0, 9, 5], [0, 1], "falls"),
        ([0, 5, 21], [0, 1], "ends at 21"),
        ([0, 5, 9], [1, 1], "more than once"),
        ([0, 5, 9], [0, 2], "pool's size"),
    ],
)
def test_the_check_variable_validates_indices_on_the_gpu(cupy, monkeypatch, offsets, slots, message):
    x = inputs((1, 20, 2, 64), offsets=np.int32(offsets)) | {"slots": np.int64(slots)}
    given = each(cupy.asarray, x)
    call = {"decay": "logit", "slots": given["slots"], "cu_seqlens": given["offsets"]}
    monkeypatch.setenv("WKV7CUPY_CHECK", "1")
    with pytest.raises(ValueError, match=message):
        wkv7cupy.advance(*tokens(given), given["state"], **call)
    np.testing.assert_array_equal(given["state"].get(), x["state"])
    monkeypatch.delenv("WKV7CUPY_CHECK")
    assert wkv7cupy.advance(*tokens(given), given["state"], **call).get().shape == x["r"].shape


def test_the_check_variable_leaves_capture_possible(cupy, monkeypatch):
    monkeypatch.setenv("WKV7CUPY_CHECK", "1")
    x = inputs((1, 20, 2, 64), offsets=np.int32([0, 5, 20]))
    given = each(cupy.asarray, x)
    with side_stream(cupy) as stream:
        train(given)
        stream.begin_capture()
        results = train(given)
        graph = stream.end_capture()
        graph.launch(stream)
        assert_right(fetch(results), x)


def test_two_threads_on_two_streams(cupy):
    together = threading.Barrier(2, timeout=60)

    def work(seed):
        x = inputs((1, 20 + seed, 1, 64), "bfloat16", seed=seed)
        with cupy.cuda.Stream(non_blocking=True):
            given = each(cupy.asarray, x)
            together.wait()
            first, *others = map(fetch, [train(given) for _ in range(10)])
        assert_right(first, x, "tile")
        for results in others:
            cases.assert_same_bits(results, first)

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(work, [0, 1]))


def test_running_out_of_memory_at_any_allocation_leaves_the_pool_as_it_was(cupy):
    x = inputs((1, 300, 1, 64), "bfloat16", offsets=[0, 1, 300])
    given, pool = each(cupy.asarray, x), cupy.asarray(x["state"])
    given["v"] = cupy.asarray(np.repeat(x["v"], 2, axis=3))[..., ::2]
    default = cupy.get_default_memory_pool().malloc

    def advance_with(allocations):
        count = itertools.count()
        with cupy.cuda.using_allocator(lambda size: default(size if next(count) < allocations else 2**50)):
            return wkv7cupy.advance(*tokens(given), pool, decay="logit", slots=[0, 1], cu_seqlens=[0, 1, 300])

    for allocations in itertools.count():
        try:
            y = advance_with(allocations)
            break
        except cupy.cuda.memory.OutOfMemoryError:
            np.testing.assert_array_equal(pool.get(), x["state"])
    assert allocations >= 4  # slots, offsets, v and y
    assert_right({"y": y.get(), "final": pool.get()}, x, "tile")


def test_nothing_compiles_after_precompile(cupy, monkeypatch):
    def refuse(*_, **__):
        raise AssertionError("something was compiled")

    monkeypatch.setattr(_launch, "_kernels", {})
    wkv7cupy.precompile(64, "bfloat16")
    monkeypatch.setattr(_launch, "_compile", refuse)
    if hasattr(cupy, "machine"):
        cupy.machine.executes = False
    else:
        monkeypatch.setattr(cupy.cuda.compiler, "_compile_module_with_cache", refuse)  # CuPy's own kernels

    rng = np.random.default_rng(0)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def zeros(*shape, dtype="bfloat16"):
        return cupy.asarray(np.zeros(shape, dtype))

    for _ in range(50):
        packed, length, heads = pick(False, True), pick(0, 1, 2, 15, 64, 197, 1000, 4000), pick(1, 2, 3)
        batch = 1 if packed else pick(1, 2, 3)
        r = zeros(batch, length, heads, 128)[..., ::2] if pick(0, 1) else zeros(batch, length, heads, 64)
        w = zeros(*r.shape, dtype=pick("bfloat16", "float32"))
        sequences = 3 if packed else batch
        state = pick(None, zeros(heads, 64, 64), zeros(sequences, heads, 64, 64, dtype=pick("float16", "float64")))
        options = {"decay": pick("factor", "log", "loglog", "logit")}
        options["mask"] = pick(None, zeros(batch, length, dtype=pick("bool", "int64")))
        if not packed:
            history = wkv7cupy.states(w, r, r, r, r, state, every=pick(64, 500), **options)
            assert history.shape[2:] == (heads, 64, 64)
        options["kernel"] = pick("auto", *wkv7cupy.info().kernels)
        if packed:
            offsets = np.array([0, 0, length // 8, length], pick("int16", "int32", "int64"))
            options["cu_seqlens"] = pick(offsets, cupy.asarray(offsets))
        y, final, backward = wkv7cupy.vjp(r, w, r, r, r, r, state, reverse=pick(False, True), **options)
        assert backward(y, pick(None, final)).w.dtype == w.dtype
        wkv7cupy.advance(r, w, r, r, r, r, final, slots=pick(None, range(sequences)), **options)
    cupy.cuda.get_current_stream().synchronize()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda cupy, x: {"k": x["k"]}, TypeError, "k is a numpy.ndarray, but must be a CuPy array"),
        (lambda cupy, x: {"mask": np.ones(SHAPE[:2], bool)}, TypeError, "mask is a numpy.ndarray"),
        (lambda cupy, x: {"v": Foreign(x["v"])}, TypeError, "v is a .*Foreign, but must be a CuPy array"),
        (lambda cupy, x: {n: cupy.asarray(np.zeros(SHAPE)) for n in TOKENS}, TypeError, "float64 on GPU.*CPU only"),
        (lambda cupy, x: {"kernel": "tile"}, ValueError, "'tile'.*bfloat16 or float16.*float32"),
        (
            lambda cupy, x: (
                dict.fromkeys(TOKENS, cupy.asarray(np.zeros((1, 1, 1, 48), np.float16))) | {"kernel": "tile"}
            ),
            ValueError,
            r"'tile'.*\(16, 32, 64, 128, 256\).*48",
        ),
        (
            lambda cupy, x: dict.fromkeys(TOKENS, cupy.ndarray((0, 2**31, 1, 1), np.float32)),
            ValueError,
            "T is 2147483648, but on a GPU must be at most",
        ),
    ],
)
def test_refusals_launch_nothing(cupy, launches, change, error, message):
    x = inputs(state=None)
    with pytest.raises(error, match=message):
        wkv7cupy.wkv7(**{name: cupy.asarray(x[name]) for name in TOKENS} | change(cupy, x), decay="logit")
    assert launches == []
