"""Each drop-in against the reference, on inputs that tell its state's layout and its decay form from every other."""

import inspect
import io
from functools import partial

import pytest
import torch
from torch_cases import (
    BOUNDS,
    assert_close,
    assert_equal,
    cotangents,
    differentiate,
    error,
    expected,
    make_inputs,
    make_tokens,
    on_each_device,
    random,
)

import wkv7cupy
from wkv7cupy import compat
from wkv7cupy.compat import RWKV7_CLAMPW_CUDA, RWKV7_OP, RUN_CUDA_RWKV7g

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")
BOUND, FLOAT32_BOUND = BOUNDS[torch.bfloat16], BOUNDS[torch.float32]
PACKED = (1, 70, 2, 64)


def flat(tensors):
    return [x.flatten(2) for x in tensors]


def test_these_inputs_expose_a_transposed_state_and_a_wrong_decay_form():
    *tokens, state = make_inputs()
    forms = ("factor", "log", "loglog", "logit")
    ys = [wkv7cupy.wkv7(*tokens, state, decay=form)[0] for form in forms]
    assert all(not error(x, y) < 10 * BOUND for x in ys for y in ys if x is not y)
    for form in ("log", "loglog"):
        y, final = wkv7cupy.wkv7(*tokens, state, decay=form)
        assert error(wkv7cupy.wkv7(*tokens, state.mT, decay=form)[0], y) > 10 * BOUND < error(final.mT, final)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("RUN_CUDA_RWKV7g", "q w k v a b head_size"),
        ("RWKV7_CLAMPW_CUDA", "r w k v a b head_size"),
        ("RWKV7_OP", "state r w k v a b"),
        ("attn_chunked_cuda", "r w k v a b s0"),
        (
            "chunk_rwkv7",
            "r w k v a b scale initial_state output_final_state cu_seqlens cu_seqlens_cpu safe_gate chunk_size "
            "disable_recompute cp_context lower_bound kwargs",
        ),
        (
            "chunk_dplr_delta_rule",
            "q k v a b gk scale initial_state output_final_state cu_seqlens cu_seqlens_cpu safe_gate chunk_size "
            "disable_recompute cp_context lower_bound kwargs",
        ),
        ("fused_recurrent_rwkv7", "r w k v a b scale initial_state output_final_state cu_seqlens kwargs"),
        ("fused_mul_recurrent_rwkv7", "r w k v kk a scale initial_state output_final_state reverse cu_seqlens kwargs"),
    ],
)
def test_parameters_have_the_originals_names_and_order(name, parameters):
    assert list(inspect.signature(getattr(compat, name)).parameters) == parameters.split()


@on_each_device
@pytest.mark.parametrize("prepare", [lambda f: f, torch.jit.script], ids=["eager", "script"])
@pytest.mark.parametrize(("function", "decay"), [(RUN_CUDA_RWKV7g, "loglog"), (RWKV7_CLAMPW_CUDA, "logit")])
def test_rwkv_lm_training(device, prepare, function, decay):
    tokens, function = make_tokens(device, torch.bfloat16), prepare(function)
    want = flat(expected(tokens, return_state=False, decay=decay))
    for _ in range(3):  # TorchScript optimises a function once it has profiled it
        results = differentiate(function, flat(tokens))
        assert_close(results, want, BOUND)
    assert {x.dtype for x in results} == {torch.bfloat16}


def test_rwkv_lm_with_another_head_size():
    tokens = make_tokens(shape=(2, 5, 3, 16))
    want = flat(expected(tokens, return_state=False, decay="loglog"))
    assert_close(differentiate(partial(RUN_CUDA_RWKV7g, head_size=16), flat(tokens)), want, FLOAT32_BOUND)
    with pytest.raises(ValueError, match=r"\(2, 5, 48\).*head size, 64"):
        RUN_CUDA_RWKV7g(*flat(tokens))


@on_each_device
def test_a_script_module_under_autocast_and_after_saving(device):
    class Mix(torch.jit.ScriptModule):
        @torch.jit.script_method
        def forward(self, r, w, k, v, a, b):
            return RUN_CUDA_RWKV7g(r, w, k, v, a, b)

    file = io.BytesIO()
    torch.jit.save(Mix(), file)
    r, *others = flat(make_tokens(device))
    mixed = r.bfloat16(), *others  # F.normalize and softplus return float32 under autocast, and a matmul 16 bits
    for module in Mix(), torch.jit.load(io.BytesIO(file.getvalue())):
        with torch.autocast(device, torch.bfloat16):
            for _ in range(3):
                assert_equal(differentiate(module, mixed), differentiate(RUN_CUDA_RWKV7g, mixed))


@on_each_device
@pytest.mark.parametrize(
    "prepare",
    [lambda f: f, torch.jit.script, partial(torch.compile, fullgraph=True, backend="aot_eager")],
    ids=["eager", "script", "compile"],
)
def test_rwkv_lm_inference_updates_the_state(device, prepare):
    *tokens, state = inputs = make_inputs(device, torch.bfloat16, PACKED)
    y, final = expected(inputs, decay="loglog")[:2]
    tokens, function = [x[0].requires_grad_() for x in flat(tokens)], prepare(RWKV7_OP)
    pieces = [function(state[0], *(x[piece].detach() for x in tokens)) for piece in (slice(60), slice(60, 69))]
    pieces.append(RWKV7_OP(state[0], *(x[69:] for x in tokens)))
    assert_close([torch.cat(pieces), state], [y[0].flatten(1), final], BOUND)
    assert not pieces[-1].requires_grad


@on_each_device
@pytest.mark.parametrize("state_dtype", [None, torch.bfloat16, torch.float32], ids=str)
def test_wind_rwkv(device, state_dtype):
    *inputs, state = make_inputs(device, torch.bfloat16)
    inputs += [state.to(state_dtype)] if state_dtype else []
    results = differentiate(compat.attn_chunked_cuda, inputs)
    assert_close(results, expected(inputs, decay="loglog"), BOUND)
    assert results[1].dtype == (state_dtype or torch.bfloat16)


def dplr_in_rwkv_order(r, w, k, v, a, b, *others, **options):
    return compat.chunk_dplr_delta_rule(r, k, v, a, b, w, *others, **options)


def test_rwkv_lm_has_per_sample_gradients():
    rows = torch.stack(flat(make_tokens(shape=(3, 5, 1, 64))), 1)

    def loss(row):
        return RWKV7_CLAMPW_CUDA(*row[:, None]).square().sum()

    want = [torch.autograd.grad(loss(row), row)[0] for row in rows.clone().requires_grad_().unbind()]
    assert_close(torch.func.vmap(torch.func.grad(loss))(rows), want, 1e-6)


@pytest.mark.parametrize(
    ("function", "factor", "has_state"),
    [(compat.chunk_rwkv7, 1, False), (dplr_in_rwkv_order, 1 / 4, False), (compat.fused_recurrent_rwkv7, 1 / 4, True)],
)
def test_fla_defaults(function, factor, has_state):
    tokens = make_tokens(shape=(2, 5, 2, 16))
    y, final = function(*tokens)
    assert_close([y], [expected(tokens, decay="log")[0] * factor], FLOAT32_BOUND)
    assert (final is not None) == has_state


@on_each_device
@pytest.mark.parametrize("function", [compat.chunk_rwkv7, dplr_in_rwkv_order, compat.fused_recurrent_rwkv7])
@pytest.mark.parametrize(("scale", "factor"), [(1.0, 1), (0.3, 0.3), (None, 1 / 8)])
def test_fla_packed_with_a_scale(device, function, scale, factor):
    inputs, offsets = make_inputs(device, shape=PACKED, sequences=2), torch.tensor([0, 9, 70], device=device)
    hints = {"safe_gate": True, "lower_bound": -5, "chunk_size": 64, "disable_recompute": True}

    def ours(r, w, k, v, a, b, state):
        y, final = wkv7cupy.wkv7(r, w, k, v, a, b, state.mT, decay="log", cu_seqlens=offsets)
        return y * factor, final.mT

    def theirs(*x):
        return function(*x[:6], scale, x[6], True, offsets, cu_seqlens_cpu=offsets.cpu(), **hints)

    results = differentiate(theirs, inputs)
    assert_close(results, differentiate(ours, inputs), FLOAT32_BOUND)
    assert results[1].is_contiguous()


@on_each_device
@pytest.mark.parametrize("reverse", [False, True])
def test_fla_recurrent(device, reverse):
    r, w, k, v, kk, _, state = make_inputs(device)
    gate = random(r.shape, device, seed=7).sigmoid()
    y, final = expected([r / 2, w, k, v, -kk, kk * gate, state.mT], decay="log", reverse=reverse)[:2]
    results = compat.fused_mul_recurrent_rwkv7(r, w, k, v, kk, gate, 0.5, state, True, reverse)
    assert_close(results, [y, final.mT], FLOAT32_BOUND)


@on_each_device
@pytest.mark.parametrize("function", [compat.chunk_rwkv7, compat.fused_mul_recurrent_rwkv7])
def test_fla_takes_each_input_in_its_own_dtype(device, function):
    r, w, k, v, a, b = make_tokens(device, torch.bfloat16)
    y, final = function(r, w.float(), k, v, a.float(), b.float())
    assert (y.dtype, final) == (torch.bfloat16, None)
    assert_close([y], function(r, w, k, v, a, b)[:1], BOUND)


@on_each_device
@pytest.mark.parametrize(("K", "V"), [(64, 24), (24, 64)])
def test_fla_with_unequal_sizes(device, K, V):
    r, w, k, v, a, b, state = make_inputs(device, shape=(2, 9, 2, 64))
    inputs = [*(x[..., :K] for x in (r, w, k)), v[..., :V], a[..., :K], b[..., :K], state[..., :K, :V]]

    def ours(r, w, k, v, a, b, state):
        y, final = wkv7cupy.wkv7(r, w, k, v, a, b, state.mT, decay="log")
        return y * K**-0.5, final.mT

    def theirs(*x):
        return compat.chunk_rwkv7(*x[:6], None, x[6], True)

    compiled = torch.compile(theirs, fullgraph=True, backend="aot_eager")
    assert_close(differentiate(compiled, inputs), differentiate(ours, inputs), FLOAT32_BOUND)
    with pytest.raises(ValueError, match=rf"initial_state has shape \(2, 2, {V}, {K}\).*\(2, 2, {K}, {V}\)"):
        theirs(*inputs[:6], inputs[6].mT)


def test_fla_refusals():
    r, w, k, v, a, b = make_tokens()
    chunked = compat.chunk_rwkv7, compat.chunk_dplr_delta_rule
    for function in chunked:
        with pytest.raises(ValueError, match="cp_context"):
            function(r, w, k, v, a, b, cp_context=object())
    for function in *chunked, compat.fused_recurrent_rwkv7, compat.fused_mul_recurrent_rwkv7:
        with pytest.raises(ValueError, match="head_first"):
            function(r, w, k, v, a, b, head_first=True)


@pytest.mark.parametrize(
    "function", [RUN_CUDA_RWKV7g, compat.attn_chunked_cuda, compat.chunk_rwkv7, dplr_in_rwkv_order]
)
def test_drop_ins_compile_to_one_graph(function):
    tokens = flat(make_tokens()) if function is RUN_CUDA_RWKV7g else make_tokens()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert_equal(differentiate(compiled, tokens), differentiate(function, tokens))


@pytest.fixture
def block():
    compat.register_ops()
    compat.register_ops()
    assert "state_wind_backstepping" in torch.ops  # what RWKV-block asks before it builds its own
    return torch.ops.state_wind_backstepping


def scratch(x):
    batch, length, heads, size = x.shape
    shapes = (batch, heads, length // 16, size, size), x.shape
    return [x.new_empty(shape, dtype=torch.float32) for shape in shapes]


@on_each_device
@pytest.mark.parametrize(("shape", "strided"), [((2, 80, 2, 64), False), ((5, 15, 1, 64), True)])
def test_rwkv_block(device, block, shape, strided):
    r, w, k, v, a, b, state = inputs = make_inputs(device, torch.bfloat16, shape)
    y, dr, dw, dk, dv, da, db = (r.new_empty(*shape, 1 + strided)[..., 0] for _ in range(7))
    final, kept = state.clone(), scratch(r)
    block.forward(final, w, r, k, v, a, b, y, *kept)
    block.backward(state, w, r, k, v, a, b, *cotangents([y]), *kept, dw, dr, dk, dv, da, db)
    assert_close([y, dr, dw, dk, dv, da, db], expected(inputs, return_state=False, decay="loglog")[:7], BOUND)
    assert_close([final], expected(inputs, decay="loglog")[1:2], BOUND)


def test_rwkv_block_declares_what_it_mutates(block):
    def written(operator):
        return [x.name for x in operator.default._schema.arguments if x.alias_info and x.alias_info.is_write]

    assert written(block.forward) == ["_state", "y", "s", "sa"]
    assert written(block.backward) == ["dw", "dq", "dk", "dv", "dz", "da"]
    r, w, k, v, a, b, state = make_inputs(dtype=torch.bfloat16, shape=(1, 16, 1, 4))
    outputs, kept = [torch.zeros_like(r) for _ in range(6)], [x.zero_() for x in scratch(r)]
    torch.library.opcheck(block.forward.default, (state, w, r, k, v, a, b, outputs[0], *kept))
    torch.library.opcheck(block.backward.default, (state, w, r, k, v, a, b, v.clone(), *kept, *outputs))


def test_rwkv_block_refuses_before_it_writes(block):
    r, w, k, v, a, b, state = make_inputs(dtype=torch.bfloat16)
    y, before = torch.zeros_like(v), state.clone()
    with pytest.raises(ValueError, match=r"y is torch.bfloat16 \(1, 70, 2, 64\)"):
        block.forward(state, w, r, k, v, a, b, y[:1], *scratch(r))
    with pytest.raises(ValueError, match="_state has shape"):
        block.forward(state[0], w, r, k, v, a, b, y, *scratch(r))
    with pytest.raises(TypeError, match=r"_state is torch\.bfloat16"):
        block.forward(state.bfloat16(), w, r, k, v, a, b, y, *scratch(r))
    assert_equal([state, y], [before, torch.zeros_like(v)])


DROP_INS = {
    "chunk_rwkv7": lambda *x: compat.chunk_rwkv7(*x)[0],
    "fused_mul_recurrent_rwkv7": lambda *x: compat.fused_mul_recurrent_rwkv7(*x)[0],
    "attn_chunked_cuda": lambda *x: compat.attn_chunked_cuda(*x)[0],
    "RUN_CUDA_RWKV7g": lambda *x: RUN_CUDA_RWKV7g(*flat(x)),
    "RWKV7_CLAMPW_CUDA": lambda *x: RWKV7_CLAMPW_CUDA(*flat(x)),
    "RWKV7_OP": lambda *x: RWKV7_OP(x[0].new_zeros(2, 64, 64, dtype=torch.float32), *(t[0] for t in flat(x))),
}


@on_each_device
@pytest.mark.parametrize("name", DROP_INS)
def test_autocast_changes_only_what_would_be_refused_without_it(device, name):
    function, tokens = DROP_INS[name], make_tokens(device, shape=(1, 9, 2, 64))
    under_autocast = torch.autocast(device, torch.bfloat16)(function)
    for dtype in torch.float32, torch.float16:
        given = [x.to(dtype) for x in tokens]
        assert_equal([under_autocast(*given)], [function(*given)])
    assert_equal([torch.compile(under_autocast, fullgraph=True, backend="aot_eager")(*tokens)], [function(*tokens)])
    mixed = [x.bfloat16() for x in tokens[:4]] + tokens[4:]
    assert_close([under_autocast(*mixed)], [function(*tokens)], 2 * BOUND)
