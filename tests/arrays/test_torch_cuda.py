"""Streams, graphs and memory, which only a real GPU shows."""

import gc
import re
from functools import partial

import pytest
import torch
from torch.profiler import ProfilerActivity, profile, record_function
from torch_cases import assert_equal, cotangents, differentiate, leaves, make_inputs, make_tokens, random

import wkv7cupy

pytestmark = pytest.mark.gpu

wkv7 = partial(wkv7cupy.wkv7, decay="loglog")
advance = partial(wkv7cupy.advance, decay="loglog")
LONG = (1, 4096, 2, 64)  # split into segments, so it takes several launches and a workspace


def train(inputs, given):
    outputs = wkv7(*inputs)
    return [*(x.detach() for x in outputs), *torch.autograd.grad(outputs, inputs, given)]


def training_case(seed=0):
    inputs = make_inputs("cuda", torch.bfloat16, LONG, seed)
    return leaves(inputs), cotangents([inputs[0], inputs[6]])


@torch.no_grad()
def fill(targets, sources):
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def test_a_side_stream_behind_a_slow_producer():
    values, given = training_case()
    pool = values[6].detach().clone()
    want = train(values, given)
    inputs, late_given = leaves(map(torch.zeros_like, values)), [torch.zeros_like(x) for x in given]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        train(leaves(inputs), late_given)  # fills this stream's cache of memory, since cudaMalloc can wait for the GPU
        torch.cuda._sleep(200_000_000)
        fill([*inputs, *late_given], [*values, *given])
        results = train(inputs, late_given)
        with torch.no_grad():
            y = advance(*inputs[:6], pool, slots=[0])
    torch.cuda.synchronize()
    assert_equal([*results, y, pool], [*want, *want[:2]])


def test_a_graph_of_training_replays_on_new_values():
    train(*training_case())
    (inputs, given), graph = training_case(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = train(inputs, given)
    for seed in (1, 2):
        values, _ = training_case(seed)
        fill(inputs, values)
        graph.replay()
        assert_equal(results, train(values, given))


def test_a_graph_of_advance_replays_on_new_slots_and_offsets():
    shape = (1, 80, 2, 64)
    tokens, pool = make_tokens("cuda", torch.bfloat16, shape), random((4, 2, 64, 64), "cuda")
    slots, offsets = torch.tensor([-1, -1, -1], device="cuda"), torch.tensor([0, 0, 0, 0], device="cuda")
    want_pool, graph = pool.clone(), torch.cuda.CUDAGraph()
    advance(*tokens, pool, slots=slots, cu_seqlens=offsets)
    with torch.cuda.graph(graph):
        y = advance(*tokens, pool, slots=slots, cu_seqlens=offsets)
    for seed, new_slots, new_offsets in [(1, [3, 0, 1], [0, 1, 2, 80]), (2, [1, -1, 3], [0, 70, 71, 72])]:
        values = make_tokens("cuda", torch.bfloat16, shape, seed)
        fill([*tokens, slots, offsets], [*values, torch.tensor(new_slots), torch.tensor(new_offsets)])
        graph.replay()
        assert_equal([y, pool], [advance(*values, want_pool, slots=new_slots, cu_seqlens=new_offsets), want_pool])


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_host_indices_are_refused_during_capture():
    inputs = make_inputs("cuda", torch.bfloat16)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(ValueError, match="slots is on the host"):
        advance(*inputs, slots=[1, 0])


def test_torch_compile_with_cuda_graphs():
    def layer(*inputs):
        return wkv7cupy.wkv7(*inputs, decay="loglog")

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    for seed in range(4):  # warm-up, capture and replays
        inputs = make_inputs("cuda", torch.bfloat16, seed=seed)
        torch.compiler.cudagraph_mark_step_begin()
        assert_equal([x.detach().clone() for x in differentiate(compiled, inputs)], differentiate(layer, inputs))


def test_a_profile_shows_no_copy_or_synchronisation():
    inputs, given = training_case()
    pool, slots = inputs[6].detach().clone(), torch.zeros(1, dtype=torch.int32, device="cuda")

    def work():
        train(inputs, given)
        with torch.no_grad():
            advance(*inputs[:6], pool, slots=slots)

    work()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as recording, record_function("work"):
        work()
    events = recording.events()
    on_host = [event for event in events if event.device_type == torch.autograd.DeviceType.CPU]
    end = next(event.time_range.end for event in on_host if event.name == "work")  # the profiler synchronises later
    calls = {event.name for event in on_host if event.time_range.start < end}
    kernels = {event.name for event in events if event.device_type == torch.autograd.DeviceType.CUDA}
    assert {"wkv7cupy_forward", "wkv7cupy_forwardBackward"} <= calls
    assert any(name.startswith("tile_") for name in kernels), kernels
    assert not [name for name in calls | kernels if re.search("(?i)copy|memcpy|memset|fill|synchroniz|at::", name)]


def test_memory_comes_from_pytorch_and_returns_to_it():
    import cupy

    def refuse(size):
        raise AssertionError(f"CuPy was asked for {size} bytes")

    (inputs, given), allocator = training_case(), cupy.cuda.get_allocator()
    gc.collect()
    cupy.cuda.set_allocator(refuse)  # for every thread, as the backward pass has its own
    try:
        before = torch.cuda.memory_allocated()
        with torch.no_grad():
            outputs = wkv7(*inputs)
        size = sum(x.nbytes for x in outputs)
        assert torch.cuda.memory_allocated() - before == size
        outputs = wkv7(*inputs)
        assert torch.cuda.memory_allocated() - before > size
        torch.autograd.grad(outputs, inputs, given)
        assert torch.cuda.memory_allocated() - before == size
    finally:
        cupy.cuda.set_allocator(allocator)


def test_tensors_on_two_devices_are_refused():
    *tokens, state = make_inputs("cuda")
    with pytest.raises(ValueError, match="state is on the CPU and r on GPU"):
        wkv7(*tokens, state.cpu())
