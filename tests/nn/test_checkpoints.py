"""`RWKV7.load`: each form of checkpoint, and each way for one to be wrong."""

import re
from pathlib import Path

import pytest
import torch
from calls import output_of, start_python
from checkpoints import as_fla, as_web_rwkv, write, write_folder
from models import random_model
from torch_cases import assert_equal, on_each_device

from wkv7cupy.nn import RWKV7, Ranks


@pytest.fixture
def weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return dict(random_model(dtype=torch.bfloat16).state_dict())


def prefixed(prefix, weights):
    unused = {f"blocks.0.att.v{i}": weights[f"blocks.1.att.v{i}"].clone() for i in range(3)}
    return {prefix + name: x for name, x in (weights | unused).items()}


def wrapped(wrapper, weights):
    """Each block is wrapped, and so is the head."""
    return {re.sub(r"^(blocks\.\d+|head)\.", rf"\1.{wrapper}.", name): x for name, x in weights.items()}


def lightning(weights):
    return {"epoch": 3, "state_dict": prefixed("model.", weights), "optimizer_states": [{"state": {0: torch.ones(1)}}]}


FORMS = {
    "pth": lambda weights: str(write(weights, "модель 1.pth")),
    "safetensors": lambda weights: write(weights, "model.safetensors"),
    "DeepSpeed's prefix": lambda weights: write(prefixed("_forward_module.", weights), "model.pth"),
    "another prefix": lambda weights: write(prefixed("rwkv7.", weights), "model.safetensors"),
    "compiled blocks": lambda weights: write(wrapped("_orig_mod", weights), "model.pth"),
    "checkpointed blocks": lambda weights: write(wrapped("_checkpoint_wrapped_module._orig_mod", weights), "model.pth"),
    "sharded blocks": lambda weights: write(wrapped("_fsdp_wrapped_module", weights), "model.pth"),
    "Lightning": lambda weights: write(lightning(weights), "last.ckpt"),
    "Lightning around a folder's names": lambda weights: write(
        {"state_dict": {f"model.{name}": x for name, x in as_fla(weights).items()}}, "last.ckpt"
    ),
    "DeepSpeed's dictionary": lambda weights: write({"module": weights, "global_steps": 7}, "states.pt"),
    "upper case": lambda weights: write(weights, "MODEL.SAFETENSORS"),
    "web-rwkv": lambda weights: write(as_web_rwkv(prefixed("", weights)), "model.ST"),
    "st, not transposed": lambda weights: write(weights, "model.st"),
    "one shard": lambda weights: write_folder(as_fla(weights), shards=3) / "1-model.safetensors",
    "folder": lambda weights: write_folder(as_fla(weights)),
    "sharded folder": lambda weights: write_folder(as_fla(weights), shards=3),
    "folder of pickles": lambda weights: write_folder(as_fla(weights), "pytorch_model.bin", 2),
    "folder with stacked blends": lambda weights: write_folder(as_fla(weights, stacked=True)),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_trainable_model(weights, form):
    model = RWKV7.load(FORMS[form](weights))
    assert (model.vocab_size, model.width, model.layers, model.head_size) == (50, 24, 3, 8)
    assert list(model.state_dict()) == list(weights)
    assert_equal(model.state_dict().values(), weights.values())
    assert all(x.requires_grad and x.is_contiguous() for x in model.parameters())


@on_each_device
def test_one_layer_in_another_dtype(tmp_path, device):
    want = random_model(layers=1)
    model = RWKV7.load(write(want.state_dict(), tmp_path / "model.pth"), device, torch.float16)
    assert_equal(model.parameters(), want.to(device, torch.float16).parameters())


def test_tensors_that_share_memory_become_separate_parameters(weights):
    flat = torch.cat([x.flatten() for x in weights.values()]).split([x.numel() for x in weights.values()])
    shared = {name: piece.view(x.shape) for (name, x), piece in zip(weights.items(), flat)}
    shared["blocks.2.att.key.weight"] = shared["blocks.1.att.key.weight"]
    shared["head.weight"] = shared["emb.weight"]
    model = RWKV7.load(write(shared, "model.pth"))
    assert_equal(model.parameters(), shared.values())
    assert all(x.untyped_storage().nbytes() == x.nbytes for x in model.parameters())
    model.load_state_dict(weights)
    assert_equal(model.parameters(), weights.values())


def test_loading_does_not_import_the_compiler(weights):
    """That takes seconds."""
    code = "import sys, wkv7cupy.nn as nn; nn.RWKV7.load(sys.argv[1]); print('torch._dynamo' in sys.modules)"
    assert output_of(start_python("-c", code, write(weights, "model.pth"), WKV7CUPY_LAZY="1")).endswith("False\n")


def test_square_low_ranks_follow_the_others_or_are_ambiguous(weights):
    def square(ranks):
        return {name: torch.randn_like(x).half() for name, x in RWKV7(5, 8, 2, 8, ranks=ranks).state_dict().items()}

    some, every = square(Ranks(8, 8, 8, 3)), square(Ranks(8, 8, 8, 8))
    assert_equal(RWKV7.load(write(as_web_rwkv(some), "some.st")).parameters(), some.values())
    assert_equal(RWKV7.load(write(every, "every.safetensors")).parameters(), every.values())
    with pytest.raises(ValueError, match="nothing shows whether web-rwkv transposed them"):
        RWKV7.load(write(every, "every.st"))


@pytest.mark.parametrize("name", ["model.pth", "model.safetensors"])
def test_a_model_does_not_depend_on_its_file(weights, name):
    model = RWKV7.load(path := write(weights, name))
    path.write_bytes(bytes(path.stat().st_size))
    assert_equal(model.parameters(), weights.values())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"emb.weight": None}, "emb.weight is missing"),
        ({"blocks.2.att.k_a": None}, "blocks.2.att.k_a is missing"),
        ({"blocks.1.ffn.s1": torch.ones(2)}, "blocks.1.ffn.s1 is no part of this RWKV-7 model"),
        ({"blocks.9.ln1.bias": torch.ones(24)}, "blocks.3.ln1.weight is missing, and blocks.9.ln1.bias is no part"),
        ({"blocks.0.att.time_maa_x": torch.ones(2)}, "blocks.0.att.time_maa_x belongs to RWKV-6"),
        ({"blocks.2.att.w2": torch.ones(24, 4)}, r"blocks.2.att.w2 has shape \(24, 4\), but must be \(4, 24\)"),
        ({"blocks.0.att.a1": torch.ones(24, 9)}, r"must be \(9, 24\) to fit blocks.0.att.a1"),
        ({"blocks.0.att.r_k": torch.ones(24)}, r"blocks.0.att.r_k has shape \(24,\), but must be a matrix"),
        ({"blocks.0.att.r_k": torch.ones(3, 7)}, "blocks.0.att.r_k has heads of 7"),
        ({"head.weight": torch.ones(50, 24, dtype=torch.int8)}, "head.weight has dtype torch.int8"),
        ({"rwkv7.head.weight": torch.ones(50, 24)}, "head.weight is given again, as rwkv7.head.weight"),
        ({"epoch": 3}, "epoch is a int, but a checkpoint holds only tensors"),
    ],
)
def test_a_wrong_tensor_is_named(weights, changes, message):
    with pytest.raises(ValueError, match=f"model.pth, .*{message}"):
        RWKV7.load(write({name: x for name, x in (weights | changes).items() if x is not None}, "model.pth"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.pop("model.layers.1.attn.w_lora.lora.2.bias"), "model.layers.1.attn.w_lora.lora.2.bias.* missing"),
        (lambda x: x.pop("model.layers.2.ffn.key.weight"), "model.layers.2.ffn.key.weight.* missing"),
        (lambda x: x.pop("lm_head.weight"), "lm_head.weight.* missing"),
        (lambda x: x.update({"model.layers.1.attn.q_proj.weight": torch.ones(1)}), "model.layers.1.attn.q_proj.weight"),
        (lambda x: x.update({"model.layers.1.attn.o_proj.weight": torch.ones(1)}), "attn.o_proj.weight.* has shape"),
    ],
)
def test_a_folders_wrong_tensor_has_the_folders_name(weights, change, message):
    change(named := as_fla(weights))
    with pytest.raises(ValueError, match=message):
        RWKV7.load(write_folder(named))


@pytest.mark.parametrize("name", ["model.pth", "model.safetensors"])
@pytest.mark.parametrize("kept", [0, 3, 2000, -1000, -1])
def test_a_truncated_file_is_named(weights, name, kept):
    path = write(weights, name)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match=f"{name} .*is no checkpoint"):
        RWKV7.load(path)


class Code:
    def __reduce__(self):
        return open, ("ran", "w")


def test_no_code_in_a_file_is_run(weights):
    with pytest.raises(ValueError, match="None of its code was run"):
        RWKV7.load(write(weights | {"head.weight": Code()}, "model.pth"))
    assert not Path("ran").exists()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_torchscript_archive_is_not_opened(weights, monkeypatch):
    torch.jit.trace(torch.nn.Linear(1, 1), torch.ones(1)).save("model.pth")
    monkeypatch.delattr(torch, "load")
    with pytest.raises(ValueError, match=r"model\.pth is a TorchScript archive"):
        RWKV7.load("model.pth")


def test_before_pytorch_2_6_only_safetensors_are_opened(weights, monkeypatch):
    pickled, safe = write(weights, "model.pth"), write(weights, "model.safetensors")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.5.1+cu124"))
    monkeypatch.delattr(torch, "load")
    with pytest.raises(ValueError, match=r"Upgrade to PyTorch 2\.6 or later, or convert .* to safetensors"):
        RWKV7.load(pickled)
    assert_equal(RWKV7.load(safe).parameters(), weights.values())


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["base_model.model.blocks.0.att.key.lora_A.weight"], "holds an adapter"),
        (["emb.weight", "blocks.0.att.key.base_layer.weight", "blocks.0.att.key.lora_B.default.weight"], "an adapter"),
        (["blocks.0.att.key.lora.0"], "holds an adapter"),
        (["blocks.0.att.time_state", "blocks.1.att.time_state"], "holds tuned states"),
        (["transformer.wte.weight"], "holds no RWKV-7 model, but tensors such as transformer.wte.weight"),
        ([], "holds no tensors"),
    ],
)
def test_a_file_of_other_tensors_is_called_what_it_is(weights, names, message):
    with pytest.raises(ValueError, match=message):
        RWKV7.load(write(dict.fromkeys(names, torch.ones(2, 2)), "model.pth"))


def test_other_things_that_are_no_checkpoint(weights):
    with pytest.raises(FileNotFoundError, match=r"absent\.pth"):
        RWKV7.load("absent.pth")
    with pytest.raises(FileNotFoundError, match=r"has no model\.safetensors"):
        RWKV7.load(".")
    with pytest.raises(ValueError, match="holds a list"):
        RWKV7.load(write([], "list.pth"))
    with pytest.raises(ValueError, match=r"holds a wkv7cupy\.State"):
        RWKV7.load(write(random_model().new_pool(1), "state.pth"))
    with pytest.raises(ValueError, match="holds both state_dict and model"):
        RWKV7.load(write({"state_dict": weights, "model": weights}, "two.pth"))
    Path("adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match="holds an adapter"):
        RWKV7.load(".")
    with pytest.raises(TypeError, match="dtype is 'bf16'"):
        RWKV7.load("list.pth", dtype="bf16")
    folder = write_folder(as_fla(weights), shards=2)
    (folder / "1-model.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"1-model\.safetensors"):
        RWKV7.load(folder)
    for index in '{"weight_map": [1]}', '{"weight_map": {"a": 1}}', "{}":
        (folder / "model.safetensors.index.json").write_text(index)
        with pytest.raises(ValueError, match="weight_map must give"):
            RWKV7.load(folder)
