"""Generation beside everything else in a process, and when a graph may be replayed."""

import contextlib
import copy
import ctypes
import gc
import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from models import random_model, random_tokens
from torch import nn
from torch_cases import assert_equal, on_each_device

from wkv7cupy.nn import _runner
from wkv7cupy.nn._snapshot import Snapshot

PROMPTS = random_tokens(16, 3).tolist()


class Scaled(nn.Module):
    """As an adapter, whose Python decides what it does."""

    def __init__(self, base):
        super().__init__()
        self.base, self.scaling = base, {"default": 2.0}

    def forward(self, x):
        return self.base(x) * self.scaling["default"]


CHANGES = {
    "module": lambda model: setattr(model.blocks[1].att, "output", copy.deepcopy(model.blocks[0].att.output)),
    "wrapper": lambda model: setattr(model.blocks[1].ffn, "key", Scaled(model.blocks[1].ffn.key)),
    "hook": lambda model: model.blocks[0].ffn.register_forward_hook(lambda _, x, y: (-y[0], y[1])),
    "address": lambda model: setattr(model.head.weight, "data", -model.head.weight.data),
    "parameter": lambda model: setattr(model.head, "weight", nn.Parameter(-model.head.weight.data)),
    "epsilon": lambda model: setattr(model.blocks[0].ln1, "eps", 50.0),
    "forward": lambda model: setattr(model.ln_out, "forward", torch.neg),
}


def wide_model(dtype=torch.bfloat16):
    """cuBLAS splits its long sums, in a workspace."""
    return random_model("cuda", dtype, width=2048, layers=2, head_size=64)


class StandIn:
    """For a graph on the CPU. Like a graph, it does nothing until it is replayed, and overwrites its last output."""

    def __init__(self, function, _, beside):
        self.function, self.site, self.output = function, beside.site if beside else object(), torch.empty(0)

    def replay(self):
        return self.output.resize_as_(result := self.function()).copy_(result)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def with_graphs(request, monkeypatch):
    """A device on which the runner takes the GPU's paths."""
    if request.param == "cpu":
        monkeypatch.setattr(_runner, "_QUEUED_ON", "cpu")
        monkeypatch.setattr(_runner, "try_to_capture", StandIn)
        monkeypatch.setattr(torch.cuda, "Event", mock.Mock)
        monkeypatch.setattr(torch.cuda, "current_stream", mock.Mock())
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
    return request.param


@pytest.fixture
def captures(monkeypatch):
    made, capture = [], _runner.try_to_capture

    def counted(*arguments):
        made.append((graph := capture(*arguments)) is not None)
        return graph

    monkeypatch.setattr(_runner, "try_to_capture", counted)
    return made


@contextlib.contextmanager
def meanwhile(work):
    """Repeats `work` on another thread. Yields a list that then holds how often."""
    done, counts = threading.Event(), []

    def repeat():
        return next(count for count in itertools.count(1) if work() is NotImplemented or done.is_set())

    with ThreadPoolExecutor(1) as other:
        future = other.submit(repeat)
        try:
            yield counts
        finally:
            done.set()
        counts.append(future.result())


@pytest.mark.parametrize("change", CHANGES)
def test_a_snapshot_sees_what_a_graph_would_miss(change):
    before = Snapshot(model := random_model())
    model.head.weight.data.neg_()
    assert before.is_current() and Snapshot(model).key == before.key is not None
    CHANGES[change](model)
    assert not before.is_current() and Snapshot(model).key != before.key


def test_an_adapters_graph_lasts_only_while_its_settings_do():
    CHANGES["wrapper"](model := random_model())
    before = Snapshot(model)
    model.blocks[1].ffn.key.scaling["default"] = 3.0
    assert before.may_capture and before.key is None and not before.is_current()


@on_each_device
def test_a_stream_may_be_read_under_other_modes(device):
    model = random_model(device)
    with torch.autocast(device, torch.bfloat16):
        want = list(model.stream(PROMPTS[:2], 6, seed=0))
        with torch.inference_mode():
            got = [next(tokens := model.stream(PROMPTS[:2], 6, seed=0)), next(tokens), next(tokens)]
    assert [*got, *tokens] == want
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled(device)


def test_a_batch_shrinks_through_a_few_graphs_that_share_a_site(with_graphs, captures, monkeypatch):
    model, counts = random_model(with_graphs), [14, 11, 8, 8, *[5] * 2, *[2] * 7]

    def replies():
        found = model.generate(PROMPTS[:13], counts, seed=0, top_p=0.9, frequency_penalty=1, return_state=True)
        return found, [x for reply in found for x in reply.state]

    (first, states), (second, _) = replies(), replies()
    (buffers,) = _runner._kept.pop(model)
    assert list(buffers.graphs) == [13, 8, 4, 2, 1] and captures == [True] * 5
    assert len({graph.site for graph in buffers.graphs.values()}) == 1
    monkeypatch.setattr(_runner, "try_to_capture", lambda *_: None)
    want, want_states = replies()
    assert first == second == want
    assert_equal(states, want_states)


@pytest.mark.parametrize("change", CHANGES)
def test_a_graph_is_kept_until_the_model_changes(with_graphs, change, captures, monkeypatch):
    model, fresh = random_model(with_graphs), random_model(with_graphs)
    before = model.generate(PROMPTS, 6, temperature=0)
    assert model.generate(PROMPTS, 6, temperature=0) == before and captures == [True]

    def changed_midway(model):
        tokens = model.stream(PROMPTS, 9, temperature=0)
        first = list(itertools.islice(tokens, 3 * len(PROMPTS)))
        CHANGES[change](model)
        return [*first, *tokens], model.generate(PROMPTS, 6, temperature=0)

    got = changed_midway(model)
    monkeypatch.setattr(_runner, "try_to_capture", lambda *_: None)
    assert got == changed_midway(fresh) and got[1] != before


@pytest.mark.gpu
def test_a_model_that_is_gone_leaves_only_workspaces():
    def use():
        wide_model().generate(PROMPTS * 8, 4)
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    assert use() >= use() >= use()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_two_streams_read_in_turn(dtype, captures):
    model, prompts = wide_model(dtype), (PROMPTS * 2, random_tokens(32, 4, seed=1).tolist())
    want = [list(model.stream(each, count, temperature=0)) for each, count in zip(prompts, (20, 40))]
    readers = [model.stream(each, count, temperature=0) for each, count in zip(prompts, (20, 40))]
    got, streams = [[], []], [torch.cuda.Stream(), torch.cuda.Stream()]
    for _, i in itertools.product(range(41), range(2)):
        with torch.cuda.stream(streams[i]):
            got[i] += itertools.islice(readers[i], 32)
        torch._C._cuda_clearCublasWorkspaces()  # as the end of another graph does, and `torch.compile`
        torch.cuda.empty_cache() if len(got[i]) == 32 * 25 else None
    assert got == want and captures == [True, True]


@pytest.mark.gpu
@pytest.mark.parametrize("captured_by", ["generate", "the user"])
def test_another_threads_work_is_left_alone(captured_by, captures):
    model, counters = wide_model(), torch.zeros(32, device="cuda")
    tokens, pool = random_tokens(32, 1, device="cuda"), model.new_pool(32)
    model.advance(tokens, pool)
    own = torch.cuda.Stream(priority=-1)  # from other streams than the default ones
    torch.cuda.synchronize()

    def work():
        for counter in counters:
            with torch.cuda.stream(torch.cuda.Stream()):
                counter += 1
                if captured_by == "generate":
                    nn.functional.dropout(counter)

    with meanwhile(work) as counts:
        for size in range(1, 9):
            if captured_by == "generate":
                model.generate(PROMPTS[:size], 8)
                continue
            with torch.cuda.stream(own):
                (graph := torch.cuda.CUDAGraph()).capture_begin(capture_error_mode="thread_local")
                model.advance(tokens, pool)
                graph.capture_end()
                graph.replay()
    torch.cuda.synchronize()
    assert counters.tolist() == counts * 32 and all(captures)


@pytest.mark.gpu
def test_two_of_a_users_graphs_run_at_once():
    model, tokens = wide_model(), random_tokens(2, 32, 1, device="cuda")
    pools, want = ([model.new_pool(32) for _ in range(2)] for _ in range(2))
    for _, i in itertools.product(range(30), range(2)):
        model.advance(tokens[i], want[i])
    streams, graphs = [torch.cuda.Stream() for _ in range(2)], [torch.cuda.CUDAGraph() for _ in range(2)]
    for i in range(2):
        with torch.cuda.graph(graphs[i], stream=streams[i]):
            model.advance(tokens[i], pools[i])
    for _, i in itertools.product(range(30), range(2)):
        with torch.cuda.stream(streams[i]):
            graphs[i].replay()
    torch.cuda.synchronize()
    assert_equal([*pools[0], *pools[1]], [*want[0], *want[1]])


@pytest.mark.gpu
@pytest.mark.parametrize("mishap", ["an error", "randomness", "another thread waits", "Ctrl-C"])
def test_a_capture_that_goes_wrong_leaves_no_trace(mishap, captures):
    caller = threading.get_ident()

    class Troubled(nn.Identity):
        def forward(self, x):
            if not torch.cuda.is_current_stream_capturing():
                return x
            if mishap == "Ctrl-C":
                interrupt(caller)
            elif mishap == "another thread waits":
                ThreadPoolExecutor(1).submit(torch.cuda.synchronize).exception()
            elif mishap == "randomness":
                torch.rand_like(x)
            else:
                raise LookupError
            return x

    model = random_model("cuda")
    want, model.blocks[1].ln0 = model.generate(PROMPTS, 8, seed=0), Troubled()
    with pytest.raises(KeyboardInterrupt) if mishap == "Ctrl-C" else contextlib.nullcontext():
        assert model.generate(PROMPTS, 8, seed=0) == want and captures == [True, False]
    assert torch.cuda.current_stream() == torch.cuda.default_stream() and torch.randn(9, device="cuda").any()
    model.blocks[1].ln0 = nn.Identity()
    assert model.generate(PROMPTS, 8, seed=0) == want and captures[-1]


def interrupt(thread):
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(KeyboardInterrupt))


@pytest.mark.gpu
def test_mixed_calls_from_four_threads_give_the_serial_runs_tokens(captures):
    models, rng = [wide_model(), random_model("cuda")], random.Random(0)
    kinds = list(itertools.product(models, (1, 3, 16, 24), (0, 1)))

    def call(model, count, temperature):
        return model.generate((PROMPTS * 2)[:count], 12, temperature=temperature, top_p=0.9, seed=count)

    def check(kind, delay):
        """Returns whether the call was interrupted. If so it is made again."""
        thread, lock, is_inside, stream = threading.get_ident(), threading.Lock(), [True], torch.cuda.Stream()

        def interrupt_soon():
            time.sleep(delay)
            with lock:
                is_inside and interrupt(thread)

        with torch.cuda.stream(stream):
            try:
                try:
                    delay and threading.Thread(target=interrupt_soon).start()
                    assert call(*kinds[kind]) == want[kind]
                finally:
                    is_inside.clear()
                    with lock:
                        time.sleep(1e-4)  # by when an interrupt that was sent has arrived
            except KeyboardInterrupt:
                assert call(*kinds[kind]) == want[kind]
                return True
        return False

    want = [call(*kind) for kind in kinds]
    cases = [(rng.randrange(len(kinds)), rng.uniform(0.002, 0.04) * (rng.random() < 0.3)) for _ in range(500)]
    with ThreadPoolExecutor(4) as threads:
        assert sum(threads.map(check, *zip(*cases))) > 10
    assert all(captures) and len(captures) < 250
