"""What users stored still opens and runs. Commit 7b6b053 wrote the files in stored/, and e748d2c those in stored/v2."""

import numpy as np
import pytest
import torch
from calls import ROOT
from torch_cases import assert_close, assert_equal, random

import wkv7cupy
from wkv7cupy import compat
from wkv7cupy.nn import RWKV7, Ranks

STORED = ROOT / "tests" / "project" / "stored"
SCHEMAS = {
    f"{line.partition('(')[0]}, v{version}": line
    for version, folder in ((1, STORED), (2, STORED / "v2"))
    for line in (folder / "schemas.txt").read_text().splitlines()
}
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")
written_by_pytorch_2_13 = pytest.mark.skipif(torch.__version__ < "2.13", reason="PyTorch 2.13 wrote it")


def test_a_state_continues_its_sequence():
    tokens = (np.arange(6 * 6 * 2 * 4).reshape(6, 1, 6, 2, 4) % 7 / 8 - 0.4).astype(np.float32)
    state, (whole, _) = np.load(STORED / "state.npy"), wkv7cupy.wkv7(*tokens, decay="logit")
    np.testing.assert_allclose(wkv7cupy.wkv7(*tokens[:, :, 4:], state, decay="logit")[0], whole[:, 4:], atol=1e-6)
    np.testing.assert_allclose(wkv7cupy.advance(*tokens[:, :, 4:], state, decay="logit"), whole[:, 4:], atol=1e-6)


def test_a_models_state_continues_its_text():
    """The file is `RWKV7`'s state after the first four tokens, and is newer than the others."""
    model, state = stored_model(), torch.load(STORED / "model_state.pt", weights_only=True)
    want = model([[3, 1, 4, 1, 5, 2]])[0][:, 4:]
    assert_close([model([[5, 2]], state)[0], model.advance([[5, 2]], state, every_token=True)], [want, want], 1e-5)


def stored_model():
    model = RWKV7(6, 4, 2, 2, ranks=Ranks(1, 1, 1, 1))
    for name, x in model.state_dict().items():
        x.copy_((torch.arange(x.numel()) * 1.7 + sum(name.encode())).sin().view(x.shape))
    return model


@pytest.mark.parametrize("line", SCHEMAS.values(), ids=SCHEMAS)
def test_an_operator_accepts_its_old_arguments(line):
    old = torch._C.parse_schema(line)
    assert getattr(torch.ops.wkv7cupy, old.name.partition("::")[2]).default._schema.is_backward_compatible_with(old)


def load(path):
    return torch.jit.load(path) if path.suffix == ".pt" else torch.export.load(path).module()


@written_by_pytorch_2_13
@pytest.mark.parametrize("name", ["exported.pt2", "traced.pt"])
def test_an_exported_or_traced_program(name):
    program = load(STORED / name)
    x, state, slots = random((6, 2, 4, 1, 4)) / 2, random((2, 1, 4, 4)), torch.tensor([1, 2])
    pool, want_pool = random((3, 1, 4, 4)), random((3, 1, 4, 4))
    want = [
        *wkv7cupy.wkv7(*x, state, decay="logit", reverse=True),
        wkv7cupy.states(*x[1:], state, decay="logit", every=2),
        wkv7cupy.advance(*x, want_pool, decay="logit", slots=slots),
    ]
    assert_equal([*program(x, state, pool, slots), pool], [*want, want_pool])


def layer(x, weights, pools, lasts, slots, save_to):
    weights = wkv7cupy.TimeMixWeights(*weights)
    flat, mix, sequences = x[0].flatten(2), weights.k_k, {"slots": slots, "save_to": save_to}
    residual = {"v_first": x[6], "v_gate": x[7], "eps": 1e-3}
    mixed, last = wkv7cupy.token_shift(flat, mix, lasts[0, :2], reverse=True)
    return [
        *mixed,
        last,
        *wkv7cupy.time_mix(*x[:6], weights, pools[0, :2], **residual),
        *wkv7cupy.token_shift_advance(flat, mix, lasts[1], **sequences),
        wkv7cupy.time_mix_advance(*x[:6], weights, pools[1], **residual, **sequences),
        wkv7cupy.advance(*x[:6], pools[2], decay="logit", **sequences),
    ]


@written_by_pytorch_2_13
@pytest.mark.parametrize("name", ["exported.pt2", "traced.pt"])
def test_an_exported_or_traced_layer(name):
    def run(program):
        x, weights, pools = random((8, 2, 4, 1, 4)) / 2, random((8, 1, 4)), (random((3, 4, 1, 4, 4)), random((2, 4, 4)))
        save_to = torch.tensor([[0, -1, -1, 2], [-1, 3, -1, -1]])
        return [*program(x, weights, *pools, torch.tensor([2, 1]), save_to), *pools]

    assert_equal(run(load(STORED / "v2" / name)), run(layer))


@pytest.mark.parametrize("name", ["scripted.pt", "v2/scripted.pt"])
def test_a_scripted_program(name):
    x, state, want_state = random((6, 2, 4, 1, 4)) / 2, random((1, 4, 4)), random((1, 4, 4))
    flat = x.flatten(3)
    want = compat.RWKV7_CLAMPW_CUDA(*flat, 4), compat.RWKV7_OP(want_state, *flat[:, 0])
    assert_equal([*load(STORED / name)(x, state), state], [*want, want_state])
