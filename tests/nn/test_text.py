"""`Tokenizer`, and a reply's text."""

import json
import random
import sys
from unittest import mock

import pytest
from models import random_model

from wkv7cupy.nn import RWKV7, Reply, Tokenizer
from wkv7cupy.nn._replies import Stops, Writer

TEXT = "Hello, wörld: 你好 🦜\r\n\x00"


@pytest.fixture
def folder(tmp_path):
    """It holds a byte-level BPE as the Pile models have, with settings that would spoil a prompt."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    symbols = [*map(chr, printable), *map(chr, range(256, 256 + 256 - len(printable))), "He"]
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    vocabulary = {symbol: token for token, symbol in enumerate(["<|endoftext|>", *symbols])}
    described = {
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0},
        "added_tokens": [{"id": 0, "content": "<|endoftext|>", "special": True, **flags}],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": ["H e"]},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(described))
    return tmp_path


@pytest.fixture(params=["bytes", "world", "file"])
def tokenizer(request, folder):
    return Tokenizer.load(folder if request.param == "file" else request.param)


def written(tokenizer, tokens, stop=()):
    """The reply to these draws, and its text after each."""
    stops = Stops(RWKV7(tokenizer.size, 1, 1, 1), stop, tokenizer)
    writer, texts = Writer(Reply.empty(True, False), len(tokens), stops, tokenizer), []
    for token in tokens:
        if not writer.has_ended:
            writer.take(token, 0.0)
            texts.append(writer.reply.text)
    return writer.reply, texts


def test_text_comes_back_whole_and_is_streamed_in_whole_characters(tokenizer):
    ids = tokenizer.encode(TEXT)
    assert tokenizer.decode(ids) == TEXT == tokenizer.decode([*ids, tokenizer.size + 3])
    reply, texts = written(tokenizer, ids)
    assert reply.text == TEXT and all(map(TEXT.startswith, texts)) and len(set(texts)) > 8


def test_odd_bytes_are_streamed_as_they_are_decoded(tokenizer):
    ids = random.Random(0).choices(range(1, 256), k=500)
    assert written(tokenizer, ids)[0].text == tokenizer.decode(ids) and "\ufffd" in tokenizer.decode(ids)


def test_the_world_vocabulary():
    world = Tokenizer.load("world")
    assert (world.encode("Hello world\udcff"), world.end) == ([33155, 40213, 256], 0)


@pytest.mark.parametrize(
    "pieces", [["Hi.\n\nUser: x"], ["Hi.", "\n", "\n", "User", ":"], ["Hi.\n", "\nUs", "er", ':"', "x"]]
)
def test_a_stop_string_is_found_however_it_is_tokenised_and_never_shown(tokenizer, pieces):
    reply, texts = written(tokenizer, [token for piece in pieces for token in tokenizer.encode(piece)], "\n\nUser:")
    assert reply.stopped and reply.text == "Hi." and all(map("Hi.".startswith, texts))
    assert "\n\nUser:" in tokenizer.decode(reply) and "\n\nUser:" not in tokenizer.decode(reply[:-1])


def test_what_only_begins_like_a_stop_string_is_kept(tokenizer):
    reply, _ = written(tokenizer, tokenizer.encode(text := "a\n\nUse it\n\nUser"), ["\n\nUser:"])
    assert (reply.text, reply.stopped) == (text, False)


def test_a_string_is_encoded_and_the_tokenizers_end_stops(folder):
    model, tokenizer = RWKV7(264, 8, 1, 8), Tokenizer.load(str(folder / "tokenizer.json"))
    want = model.generate([[257, 76, 76, 79]], 4, seed=0, stop=[0])
    assert model.generate(["Hello"], 4, seed=0, tokenizer=tokenizer) == want
    model.ln_out.weight.data.zero_(), model.ln_out.bias.data.fill_(1), model.head.weight.data[0].fill_(100)
    (reply,) = model.generate(["Hello"], 4, tokenizer=tokenizer)
    assert (reply, reply.text, reply.stopped) == ([], "", True)


def test_a_hub_id_is_fetched(folder, monkeypatch):
    download = mock.Mock(side_effect=[str(folder / "tokenizer.json"), LookupError("no such model")])
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert Tokenizer.load("some/model").size == 258
    download.assert_called_once_with("some/model", "tokenizer.json")
    with pytest.raises(FileNotFoundError, match=r"some/other is no file.*no such model"):
        Tokenizer.load("some/other")


def test_errors_name_their_cause(folder, monkeypatch):
    (folder / "other.json").write_text("{}")
    with pytest.raises(ValueError, match=r"other\.json cannot be read as a tokenizer\.json"):
        Tokenizer.load(folder / "other.json")
    with pytest.raises(FileNotFoundError, match='there is no World: give "world"'):
        Tokenizer.load("World")
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    monkeypatch.setitem(sys.modules, "tqdm.auto", None)
    for call in lambda: Tokenizer.load(folder), lambda: random_model().generate([[1]], 1, progress=True):
        with pytest.raises(ModuleNotFoundError, match=r'pip install "wkv7cupy\[text\]"'):
            call()
