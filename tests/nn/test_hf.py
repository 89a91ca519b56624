"""`wkv7cupy.hf` under `transformers` and PEFT."""

from pathlib import Path
from unittest import mock

import hub
import pytest
import torch
import torch.nn.functional as F
from checkpoints import as_fla, write_folder
from models import VOCABULARY, gradients, random_model, random_tokens
from torch_cases import assert_close, assert_equal, on_each_device

from wkv7cupy.nn import RWKV7

transformers, peft, hf = map(pytest.importorskip, ["transformers", "peft", "wkv7cupy.hf"])

TEXTS = [random_tokens(length, seed=length).tolist() for length in (3, 9, 5, 4, 8, 6, 2, 7)]


def wrapped(**options):
    return hf.RWKV7ForCausalLM(hf.RWKV7Config(eos_token_id=None), random_model(**options)).eval()


def lora(**options):
    return peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["key", "value", "head"], r=2, **options)


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return wrapped()


def padded(texts, side="right"):
    def pad(rows, value):
        length = max(map(len, rows))
        gaps = [[value] * (length - len(row)) for row in rows]
        return torch.tensor([row + gap if side == "right" else gap + row for row, gap in zip(rows, gaps)])

    return {"input_ids": pad(texts, 0), "attention_mask": pad([[1] * len(text) for text in texts], 0)}, pad(texts, -100)


def mean_loss(rwkv7, texts):
    logits = torch.cat([rwkv7([text])[0][0, :-1] for text in texts])
    return F.cross_entropy(logits, torch.tensor([token for text in texts for token in text[1:]]))


def train(model, steps, batch=2, resume=None, **options):
    def collate(rows):
        inputs, labels = padded([row["input_ids"] for row in rows])
        return inputs | {"labels": labels}

    options |= {"use_cpu": True, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "disable_tqdm": True}
    arguments = transformers.TrainingArguments("run", per_device_train_batch_size=batch, max_steps=steps, **options)
    data = [{"input_ids": text} for text in TEXTS]
    trainer = transformers.Trainer(model, arguments, data_collator=collate, train_dataset=data, eval_dataset=data)
    trainer.train(resume)
    return trainer


@pytest.mark.parametrize(
    "marks",
    [
        {"attention_mask": [[1, 1, 1, 2, 2, 0], [0, 1, 1, 0, 1, 2]]},
        {
            "attention_mask": [[1, 1, 1, 1, 1, 0], [0, 1, 1, 0, 1, 1]],
            "position_ids": [[0, 1, 2, 0, 1, 0], [0, 0, 1, 0, 3, 0]],
        },
    ],
)
def test_packed_and_padded_documents_are_each_as_alone(model, marks):
    tokens, marks = random_tokens(2, 6), {name: torch.tensor(x) for name, x in marks.items()}
    places = [(0, [0, 1, 2]), (0, [3, 4]), (1, [1, 2, 4]), (1, [5])]
    labels = tokens.where(marks["attention_mask"] > 0, -100)
    out = model(tokens, labels=labels, use_cache=True, **marks)
    alone = [model.rwkv7(tokens[place][None]) for place in places]
    assert_close([out.logits[place] for place in places], [logits[0] for logits, _ in alone], 1e-5)
    assert_close(out[2].state, [torch.cat(parts, 1) for parts in zip(alone[1][1], alone[3][1])], 1e-5)
    assert_equal([model.rwkv7.head(model.base_model(tokens, **marks).last_hidden_state)], [out.logits])

    trained = model.train()(tokens, labels=labels, **marks)
    want = mean_loss(model.rwkv7, [tokens[0, :3].tolist(), tokens[0, 3:5].tolist(), tokens[1, 1:3].tolist()])
    assert list(trained) == ["loss"]
    assert_close([out.loss, trained.loss, *gradients(model, trained.loss)], [want, want, *gradients(model, want)], 1e-4)


def test_embeddings_hidden_states_and_kept_logits(model):
    tokens = random_tokens(2, 5)
    embedded, logits = model.get_input_embeddings()(tokens), model.rwkv7(tokens)[0]
    out = model(inputs_embeds=embedded, logits_to_keep=2, output_hidden_states=True)
    want = [embedded, model.rwkv7.blocks[0](embedded)[0], model.rwkv7(tokens, hidden=True)[0], logits[:, -2:]]
    assert len(out.hidden_states) == 4
    assert_close([*out.hidden_states[:2], out.hidden_states[3], out.logits], want, 1e-5)
    assert_close([model(tokens, logits_to_keep=torch.tensor([1]), return_dict=False)[0]], [logits[:, 1:2]], 1e-5)


@on_each_device
@torch.no_grad()
def test_a_step_takes_the_fast_path_and_leaves_its_cache_as_it_was(device):
    model, tokens = wrapped(device=device), random_tokens(2, 5, device=device)
    logits, cache = model(tokens).logits, model(tokens[:, :3])[1]
    with mock.patch.object(RWKV7, "advance", autospec=True, side_effect=RWKV7.advance) as advance:
        first, again = (model(tokens[:, 3:4], past_key_values=cache) for _ in range(2))
    assert advance.call_count == 2 and (cache.length, first[1].length) == (3, 4)
    got = first.logits, again.logits, model(tokens[:, 4:], cache=first[1]).logits, model(tokens[:, 3:], cache=cache)[0]
    assert_close(got, [logits[:, 3:4], logits[:, 3:4], logits[:, 4:], logits[:, 3:]], 1e-5)


def test_generate_with_left_padding_beams_and_a_cache(model):
    inputs, _ = padded(TEXTS[:3], "left")
    assert model.generate(**inputs, max_new_tokens=5)[:, -5:].tolist() == model.rwkv7.generate(
        TEXTS[:3], 5, temperature=0
    )
    beams = {"max_new_tokens": 5, "num_beams": 3, "num_return_sequences": 2}
    alone = [model.generate(torch.tensor([text]), use_cache=False, **beams)[:, -5:] for text in TEXTS[:3]]
    assert_equal([model.generate(**inputs, **beams)[:, -5:]], [torch.cat(alone)])

    whole, _ = padded(TEXTS[1:2])
    cache, want = model(whole["input_ids"][:, :4])[1], model.generate(**whole, **beams)
    assert_equal([model.generate(**whole, past_key_values=cache, **beams) for _ in range(2)], [want] * 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attention_mask": torch.ones(1, 1, 4, 4)}, "attention_mask has shape"),
        ({"attention_mask": torch.tensor([[-torch.inf, 0, 0, 0]])}, "negative"),
        ({"position_ids": torch.arange(3)[None]}, "position_ids has shape"),
        ({"cu_seq_lens_q": torch.tensor([0, 2, 4])}, "finds them by position_ids"),
        ({"inputs_embeds": torch.ones(1, 4, 24)}, "either input_ids or inputs_embeds"),
        ({"past_key_values": transformers.DynamicCache()}, "must be an RWKV7Cache"),
        ({"state": 1}, "state is no argument"),
        ({"labels": torch.full((1, 4), VOCABULARY)}, "the head has 50 tokens"),
    ],
)
def test_wrong_inputs_are_refused(model, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        model(random_tokens(1, 4), **options)


@pytest.mark.parametrize(
    ("batch", "options"), [(2, {"gradient_accumulation_steps": 4}), (8, {"label_smoothing_factor": 1e-9})]
)
def test_the_trainers_step_is_that_of_the_mean_over_all_tokens(model, batch, options):
    plain = random_model()
    want = [x - 0.1 * gradient for x, gradient in zip(plain.parameters(), gradients(plain, mean_loss(plain, TEXTS)))]
    trainer = train(model, 1, batch, save_strategy="no", **options)
    assert_close(model.parameters(), want, 1e-5)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(mean_loss(model.rwkv7, TEXTS).item(), 1e-5)


@pytest.mark.parametrize("kind", ["whole", "tied", "lora"])
def test_a_resumed_run_ends_where_an_unbroken_one_does(model, kind):
    def fresh():
        rwkv7 = random_model()
        rwkv7.head.weight = (rwkv7.emb if kind == "tied" else rwkv7.head).weight
        model = hf.RWKV7ForCausalLM(rwkv7=rwkv7)
        return peft.get_peft_model(model, lora()) if kind == "lora" else model

    train(unbroken := fresh(), 3, save_steps=2, gradient_checkpointing=True)
    train(resumed := fresh(), 3, resume="run/checkpoint-2", gradient_checkpointing=True)
    assert resumed.rwkv7.recompute and not torch.equal(resumed(x := random_tokens(1, 3))[0], fresh()(x)[0])
    assert_equal(resumed.parameters(), unbroken.parameters())


def test_an_adapter_is_saved_found_and_merged(model):
    model.save_pretrained("base")
    tuned = peft.get_peft_model(hf.RWKV7ForCausalLM.from_pretrained("base"), lora(init_lora_weights=False))
    tuned.save_pretrained("adapter")
    want = tuned.generate(tokens := random_tokens(1, 3), max_new_tokens=6)
    found = transformers.AutoModelForCausalLM.from_pretrained("adapter")
    with pytest.raises(ValueError, match="merge_and_unload"):
        tuned.rwkv7.save("merged")
    tuned.merge_and_unload().save_pretrained("merged")
    for each in found, hf.RWKV7ForCausalLM.from_pretrained("merged"):
        assert_equal([each.generate(tokens, max_new_tokens=6)], [want])
    assert not torch.equal(model.generate(tokens, max_new_tokens=6), want)


def test_from_pretrained_opens_what_load_does(model, monkeypatch):
    model.generation_config.eos_token_id = 7
    model.resize_token_embeddings(VOCABULARY + 2, mean_resizing=False)
    model.save_pretrained("hub/org/name/main"), model.rwkv7.save("model.pth")
    fla = write_folder(as_fla(model.rwkv7.state_dict()), auto_map={"AutoModelForCausalLM": "absent.Model"})
    own, auto = hf.RWKV7ForCausalLM.from_pretrained, transformers.AutoModelForCausalLM.from_pretrained
    with hub.serve(Path("hub").resolve(), monkeypatch):
        loaded = [own("org/name"), auto("hub/org/name/main", device_map="cpu"), auto(fla), own("model.pth")]
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        loaded.append(auto("org/name", cache_dir="hub/cache"))
    for each in loaded:
        assert type(each) is hf.RWKV7ForCausalLM and not each.training and each.config.vocab_size == VOCABULARY + 2
        assert_equal(each.state_dict().values(), model.state_dict().values())
    assert [each.generation_config.eos_token_id for each in loaded] == [7, 7, 0, 0, 7]
    assert auto(fla, dtype="bfloat16").dtype == torch.bfloat16 and own(fla, pad_token_id=3).config.pad_token_id == 3
    for load, options, message in [
        (auto, {"norm_eps": 0.1}, "loading cannot change"),
        (own, {"hidden_size": 8}, "loading cannot change"),
        (own, {"quantization_config": {"bits": 4}}, "does not support quantization_config"),
        (own, {"device_map": {"rwkv7.emb": "cpu", "rwkv7.head": "disk"}}, "on one device"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            load(fla, **options)


def test_a_new_model_has_the_papers_initial_values():
    torch.manual_seed(0)
    want = RWKV7(VOCABULARY, 64, 2)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("rwkv7", vocab_size=VOCABULARY, hidden_size=64, num_hidden_layers=2)
    got = transformers.AutoModelForCausalLM.from_config(config).rwkv7
    assert_equal(got.state_dict().values(), want.state_dict().values())


def test_a_pipeline_opens_a_saved_folder(model):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{token}": token for token in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    (
        model.save_pretrained("saved"),
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("saved"),
    )
    (got,) = transformers.pipeline("text-generation", "saved", device="cpu")("w3 w4", max_new_tokens=3, do_sample=False)
    (reply,) = model.rwkv7.generate([[3, 4]], 3, temperature=0)
    assert got["generated_text"].replace(" ", "") == "".join(f"w{token}" for token in (3, 4, *reply))
