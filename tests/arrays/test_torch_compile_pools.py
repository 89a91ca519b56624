"""A compiled call writes the part of a pool that an eager one does, in place, and other programs compile as before."""

from typing import Sequence  # noqa: UP035 (PyTorch 2.5 knows no other)

import numpy as np
import pytest
import torch
from calls import output_of, start_python
from torch._inductor.utils import run_and_get_code
from torch_cases import assert_equal, make_tokens, on_each_device, random

import wkv7cupy
from wkv7cupy._arrays.torch import inductor, operators


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def written(monkeypatch):
    """The address of each storage that a call updates."""
    seen, run = [], operators.run
    monkeypatch.setattr(
        operators, "run", lambda call: seen.append(call.by_name()["pool"].untyped_storage().data_ptr()) or run(call)
    )
    return seen


def advance(tokens, pool, **options):
    return wkv7cupy.advance(*tokens, pool, decay="loglog", **options)


def compare(compiled, eager, outside, device, batch=3):
    """On `pool[outside]`, of a pool with four layers. Return the compiled call's pool."""
    tokens = make_tokens(device, shape=(batch, 1, 2, 4))
    pool, want = (random((4, batch + 1, batch + 3, 2, 4, 4), device) for _ in range(2))
    results, truths = compiled(tokens, pool[outside]), eager(tokens, want[outside])
    assert_equal([*results, pool], [*truths, want])
    kept = [x.clone() for x in results]
    pool.zero_()
    assert_equal(results, kept)
    return pool


@on_each_device
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_advance_mutates_a_view_in_a_full_graph(device, backend, mode):
    def step(tokens, pool):
        return [advance(tokens, pool[:, 1], slots=slots)]

    slots, compiled = torch.tensor([2, 0, -1], device=device), torch.compile(step, fullgraph=True, backend=backend)
    with mode():
        for layer in 1, 0:
            compare(compiled, step, layer, device)


@on_each_device
@pytest.mark.parametrize(
    ("outsides", "inside", "dynamic"),
    [
        ([0, 2], np.s_[:, 1], True),
        ([0, 3], np.s_[1], None),
        ([np.s_[1, 1:], np.s_[0, :-1], np.s_[3, 1:]], np.s_[:, 1], None),
        ([np.s_[1, :, 1], np.s_[0, :, 2]], np.s_[:], True),
        ([np.s_[2, 1], np.s_[0, 0], np.s_[3, 2]], np.s_[2:], False),
    ],
    ids=["dynamic", "made dynamic by a second size", "a view of a view", "a strided input", "some slots"],
)
def test_one_function_writes_in_place_what_was_named_at_every_offset(device, written, outsides, inside, dynamic):
    def step(tokens, pool):
        return [advance(tokens, pool[inside])]

    compiled = torch.compile(step, fullgraph=True, dynamic=dynamic)
    for batch in 3, 5:
        for outside in outsides:
            written.clear()
            pool = compare(compiled, step, outside, device, batch)
            assert written == [pool.untyped_storage().data_ptr()]


@on_each_device
def test_the_disk_cache_tells_two_layers_apart_that_lay_at_one_offset(device):
    for outside, layer in (np.s_[0, 0:2], 1), (np.s_[0, 1:3], 0):

        def step(tokens, pool, layer=layer):
            return [advance(tokens, pool[layer])]

        torch.compiler.reset()
        compare(torch.compile(step, fullgraph=True), step, outside, device)


@on_each_device
@pytest.mark.parametrize(
    ("backend", "mode", "writes_both"),
    [("aot_eager", torch.no_grad, False), ("inductor", torch.no_grad, True), ("inductor", torch.inference_mode, False)],
)
def test_arguments_that_interleave_are_found_anew_in_each_call(device, backend, mode, writes_both):
    def step(tokens, first, second):
        return [advance(tokens, first), advance(tokens, second) if writes_both else second * 2]

    compiled, tokens = torch.compile(step, fullgraph=True, backend=backend), make_tokens(device, shape=(3, 1, 2, 4))
    pools, want = ([random((3, 4, 2, 4, 4), device) * scale for scale in (1, 2)] for _ in range(2))
    for _ in "compiled", "from the disk cache":
        torch.compiler.reset()
        for first, owner, second in (0, 0, 1), (2, 0, 3), (1, 0, 0), (0, 1, 1), (0, 0, 1):
            with mode():
                results = compiled(tokens, pools[0][:, first], pools[owner][:, second])
                truths = step(tokens, want[0][:, first], want[owner][:, second])
            assert_equal([*results, *pools], [*truths, *want])


def test_arguments_that_lie_apart_share_one_graph():
    def step(tokens, first, second):
        return [advance(tokens, first), advance(tokens, second)]

    compiled, tokens = torch.compile(step, fullgraph=True), make_tokens(shape=(3, 1, 2, 4))
    pool, want = (random((4, 3, 2, 4, 4)) for _ in range(2))
    with torch._dynamo.config.patch(error_on_recompile=True):
        for i, j in (0, 1), (2, 3), (3, 0):
            assert_equal([*compiled(tokens, pool[i], pool[j]), pool], [*step(tokens, want[i], want[j]), want])


def each_layer(tokens, pool):
    return [advance(tokens, pool[layer].mT) for layer in (2, 0, 1, 0)]


def between_other_writes(tokens, pool):
    pool[:, [0, 2]] = 0
    y = advance(tokens, pool[1])
    pool[:, [1]] = 1
    return [y, advance(tokens, pool[0])]


def after_a_write_to_a_view(tokens, pool):
    pool[1, 1:].mul_(2)
    return [advance(tokens, pool[1])]


def with_a_copy_from_before(tokens, pool):
    before = pool.clone()
    return [advance(tokens, pool[1]), before * 2]


def with_a_copy_from_between(tokens, pool):
    advance(tokens, pool[1])
    between = pool.clone()
    return [advance(tokens, pool[2]), between]


def with_a_copy_from_after(tokens, pool):
    return [advance(tokens, pool[1]), pool.clone()]


def on_a_copy(tokens, pool):
    pool[:, [0, 2]] = 0
    return [advance(tokens, pool.clone()[1])]


def on_a_detached_view(tokens, pool):
    return [advance(tokens, pool[1:].detach()[1])]


@on_each_device
@pytest.mark.parametrize(
    "step",
    [
        each_layer,
        between_other_writes,
        after_a_write_to_a_view,
        with_a_copy_from_before,
        with_a_copy_from_between,
        with_a_copy_from_after,
        on_a_copy,
        on_a_detached_view,
    ],
)
def test_other_uses_of_the_pool_keep_their_meaning(device, written, step):
    compiled = torch.compile(step, fullgraph=True)
    for layer in 2, 0, 3:
        written.clear()
        pool = compare(compiled, step, layer, device)
        if step in (each_layer, between_other_writes):
            assert set(written) == {pool.untyped_storage().data_ptr()}


def test_no_kernel_copies_the_pool():
    compiled = torch.compile(each_layer, fullgraph=True)
    _, (code,) = run_and_get_code(compiled, make_tokens(shape=(2, 1, 1, 4)), random((4, 2, 1, 4, 4))[1:])
    assert code.count("= torch.ops.wkv7cupy.advance.default(") == 4
    assert "cpp_fused" not in code


@torch.library.custom_op("wkv7cupy::toy_pools", mutates_args=("first", "second", "third"))
def toy_pools(
    x: torch.Tensor, first: torch.Tensor, second: Sequence[torch.Tensor], third: torch.Tensor | None, *, count: int = 2
) -> None:
    for pool in first, *second, third:
        if pool is not None:
            pool.mul_(count).add_(x)


inductor.protect("toy_pools")


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_an_operator_may_mutate_several_pools(backend):
    def step(x, pool, other):
        toy_pools(x, pool[2], [pool[0], other[:, 0]], None)
        toy_pools(x, other[:, 1], [pool[1]], pool[0], count=3)

    compiled = torch.compile(step, fullgraph=True, backend=backend, dynamic=True)
    x, pools, want = random((5,)), *([random((6, 4, 5)), random((3, 4, 2, 5))] for _ in range(2))
    for start in 2, 0, 1:
        for function, (pool, other) in (compiled, pools), (step, want):
            function(x, pool[start : start + 3], other[start])
        assert_equal(pools, want)


class Step(torch.nn.Module):
    def forward(self, tokens, pool):
        return [advance(tokens, pool[1])]


def test_a_functional_export_runs_at_another_offset():
    example = make_tokens(shape=(3, 1, 2, 4)), random((4, 4, 6, 2, 4, 4))[1]
    compare(torch.export.export(Step(), example).run_decompositions().module(), Step(), 2, "cpu")


def test_other_programs_compile_as_if_we_were_not_there():
    program = """
import torch, wkv7cupy
from torch._inductor import config, lowering

def settings():
    tag = getattr(getattr(torch.compiler, "config", None), "cache_key_tag", None)
    return {op: rule for op, rule in lowering.lowerings.items() if "wkv7cupy" not in str(op)}, config.save_config(), tag

def step(x, pool):
    return wkv7cupy.advance(x, x, x, x, x, x, pool[1], decay="log")

def unrelated(x):
    return torch.cond(x.sum() > 0, lambda x: x.as_strided((2,), (1,), 1) + 1, lambda x: x[:2] - 1, (x,))

torch.compile(lambda x: x.view(-1))(torch.ones(2, 2))
before = settings()
torch.compile(step, fullgraph=True)(torch.rand(1, 1, 1, 2), torch.rand(2, 1, 1, 2, 2))
assert settings() == before
assert torch.compile(unrelated, fullgraph=True)(torch.arange(4.0)).tolist() == [2, 3]
"""
    output_of(start_python("-c", program))
