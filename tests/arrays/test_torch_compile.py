"""wkv7cupy under torch.compile and PyTorch's other tracers."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch_cases import assert_equal, differentiate, make_inputs, make_tokens, on_each_device, random

import wkv7cupy
from wkv7cupy._arrays.torch.tensors import TENSORS
from wkv7cupy._core.plan import lay_out
from wkv7cupy._operators.wkv7.plan import kept
from wkv7cupy._operators.wkv7.problem import Problem


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def wkv7(*inputs, **options):
    return wkv7cupy.wkv7(*inputs, decay="loglog", **options)


@on_each_device
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_one_full_graph_trains_at_every_length(device, backend):
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(wkv7, fullgraph=True, dynamic=True, backend=counter)
    for length in (70, 131, 9):
        inputs = make_inputs(device, torch.bfloat16, (2, length, 3, 64))
        assert_equal(differentiate(compiled, inputs), differentiate(wkv7, inputs))
    assert counter.frame_count == 1


@on_each_device
@pytest.mark.parametrize("on_host", [False, True], ids=["tensor", "list"])
def test_options_and_autocast_in_a_full_graph(device, on_host):
    offsets = [0, 9, 70] if on_host else torch.tensor([0, 9, 70], device=device)
    mask = random((1, 70), device) > -1

    def layer(*tokens):
        with torch.autocast(device, torch.bfloat16):
            return wkv7(*tokens, mask=mask, cu_seqlens=offsets, reverse=True, return_state=False)

    tokens = make_tokens(device, shape=(1, 70, 2, 64))
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_equal(differentiate(compiled, tokens), differentiate(layer, tokens))


@on_each_device
def test_lists_of_indices_do_not_compile_for_each_value(device):
    def step(tokens, pool, slots, offsets):
        return wkv7cupy.advance(*tokens, pool, decay="loglog", slots=slots, cu_seqlens=offsets)

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(step, fullgraph=True, backend=counter)
    tokens, (pool, want) = make_tokens(device, shape=(1, 12, 1, 64)), (random((12, 1, 64, 64), device) for _ in "ab")
    for i in range(12):
        indices = [i, -1], [0, 12 - i, 12]
        assert_equal([compiled(tokens, pool, *indices), pool], [step(tokens, want, *indices), want])
    assert counter.frame_count <= 3


def test_a_compiled_call_does_not_depend_on_what_has_been_imported():
    tokens = make_tokens(shape=(1, 2, 1, 4))
    guards = []
    torch._dynamo.optimize("eager", guard_export_fn=guards.extend, nopython=True)(wkv7)(*tokens)
    assert guards
    assert not [guard.name for guard in guards if ".modules" in guard.name]


@on_each_device
def test_states_in_a_full_graph(device):
    def history(*inputs):
        return wkv7cupy.states(*inputs, decay="log", every=16)

    inputs = make_inputs(device)[1:]
    assert_equal([torch.compile(history, fullgraph=True, backend="aot_eager")(*inputs)], [history(*inputs)])


def test_a_compiled_call_refuses_as_an_eager_one_does():
    r, *others = make_inputs()
    with pytest.raises(ValueError, match="they must be equal"):
        torch.compile(wkv7, backend="aot_eager")(r[:, 1:], *others)


def test_the_first_call_of_a_process_can_be_a_compiled_one():
    program = (
        "import torch, wkv7cupy\n"
        "call = lambda x: wkv7cupy.wkv7(x, x, x, x, x, x, decay='log')[0]\n"
        "x = torch.rand(1, 3, 1, 2)\n"
        "assert torch.equal(torch.compile(call, fullgraph=True, backend='eager')(x), call(x))"
    )
    subprocess.run([sys.executable, "-c", program], check=True, cwd=Path(__file__).parents[2])


class Layer(torch.nn.Module):
    def forward(self, r, w, k, v, a, b, state, offsets=None):
        return wkv7(r, w, k, v, a, b, state, cu_seqlens=offsets)


def test_an_exported_batch_may_be_as_large_as_the_number_of_heads():
    def inputs(batch):
        return *make_tokens(shape=(batch, 5, 2, 4)), random((2, 4, 4))

    shapes = [{0: torch.export.Dim("batch")}] * 6 + [None]
    exported = torch.export.export(Layer(), inputs(3), dynamic_shapes=tuple(shapes)).module()
    assert_equal(exported(*inputs(2)), wkv7(*inputs(2)))


@pytest.mark.parametrize("shared", [False, True])
def test_an_exported_call_takes_any_number_of_packed_sequences(shared):
    def inputs(*offsets):
        return *make_inputs(shape=(1, 5, 2, 4), sequences=1 if shared else len(offsets) - 1), torch.tensor(offsets)

    count = torch.export.Dim("count")
    shapes = *[None] * 6, *((None, {0: count}) if shared else ({0: count}, {0: count + 1}))
    exported = torch.export.export(Layer(), inputs(0, 1, 2, 5), dynamic_shapes=shapes).module()
    for offsets in (0, 5), (0, 2, 5), (0, 1, 1, 3, 4):
        assert_equal(exported(*inputs(*offsets)), Layer()(*inputs(*offsets)))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")
@pytest.mark.parametrize(
    "trace",
    [
        lambda *x: torch.export.export(Layer(), x).module(),
        make_fx(lambda *x: Layer()(*x)),
        lambda *x: torch.jit.trace(Layer(), x),
    ],
    ids=["export", "make_fx", "jit.trace"],
)
def test_a_trace_made_without_gradients_records_the_operator(trace):
    traced, inputs = trace(*make_inputs()), make_inputs(seed=5)
    assert_equal(differentiate(traced, inputs), differentiate(wkv7, inputs))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_tracing_for_a_gpu_sizes_what_is_saved_without_fixing_the_length(dtype):
    def saved(x):
        return torch.ops.wkv7cupy.forward(*[x] * 6, None, None, None, "log", "auto", False, True, True)[2]

    with FakeTensorMode(shape_env=(shapes := torch.fx.experimental.symbolic_shapes.ShapeEnv())):
        length = shapes.create_unbacked_symint()
        x = torch.empty((2, length, 3, 64), dtype=getattr(torch, dtype), device="cuda")
        size = saved(x).shape[0]
    for count in (5, 64, 1000):
        want = TENSORS.saved_bytes(
            lay_out("saved", kept(Problem(2, count, 3, 64, dtype, dtype, "log", "auto", 2)))[1], 0
        )
        assert size.node.expr.subs(length.node.expr, count) == want > 0


def test_dynamo_traces_a_call_on_gpu_tensors():
    with FakeTensorMode():
        inputs = tuple(torch.empty(x.shape, dtype=x.dtype, device="cuda:1") for x in make_inputs(dtype=torch.bfloat16))
    graph = torch.export.export(Layer(), inputs, strict=True).graph
    assert graph.find_nodes(op="call_function", target=torch.ops.wkv7cupy.forward.default)
