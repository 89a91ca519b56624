"""`wkv7cupy generate` and `wkv7cupy chat`."""

import io
import sys
import time

import pytest
import torch
from torch_cases import assert_close

from wkv7cupy.__main__ import main
from wkv7cupy._commands import text
from wkv7cupy.nn import RWKV7, State, Tokenizer, _runner


@pytest.fixture
def model(tmp_path, monkeypatch):
    """It is in model.pth, and runs on the CPU."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    torch.manual_seed(0)
    model = RWKV7(256, 8, 2, 8).requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.3 * torch.randn_like(parameter)
    torch.save(model.state_dict(), "model.pth")
    return model


def test_generate_prints_the_prompt_and_its_reply(model, capsys):
    assert main(["generate", "model.pth", "Hé", "--tokens", "9", "--seed", "1", "--top-k", "20"]) == 0
    (reply,) = model.generate(["Hé"], 9, seed=1, top_k=20, top_p=0.7, tokenizer=Tokenizer.load("bytes"))
    printed = capsys.readouterr()
    assert printed.out == f"Hé{reply.text}\n" and printed.err.startswith("9 tokens, ")


def test_both_commands_start_from_a_state(model, monkeypatch, capsys):
    torch.save({f"blocks.{layer}.att.time_state": 9 * torch.randn(1, 8, 8) for layer in range(2)}, "tuned.pth")
    monkeypatch.setattr(sys, "stdin", io.StringIO("A"))
    options = {"temperature": 0, "tokenizer": Tokenizer.load("bytes")}
    flags = ["--state=tuned.pth", "--tokens=9", "--temperature=0", "--presence-penalty=0", "--frequency-penalty=0"]
    for command in ["generate", "model.pth", prompt := "User: A\n\nAssistant:"], ["chat", "model.pth"]:
        assert main(command + flags) == 0
        (reply,) = model.generate([prompt], 9, state=State.load("tuned.pth"), **options)
        assert capsys.readouterr().out.startswith(prompt + reply.text)
        assert [reply] != model.generate([prompt], 9, **options)


def test_a_chat_reads_each_turn_once_however_it_ends(model, monkeypatch, capsys):
    """The model is made to say these. The second reply is cut by its length, and the third by Ctrl-C at `!`."""
    script, sample, stream, calls = (
        ["Yes.\n\nUser:", "0123456789ab\n", "So!", "No.\n\nUser:"],
        _runner.sample,
        RWKV7.stream,
        [],
    )

    def scripted(logits, *rest):
        if (token := next(calls[-1]["says"], 0)) == ord("!"):
            raise KeyboardInterrupt
        return sample(logits.index_fill(1, torch.tensor(token), 1e4), *rest)

    def recorded(self, prompts, **options):
        calls.extend({"prompt": each, "says": iter(script[len(calls)].encode()), **options} for each in prompts)
        return stream(self, prompts, **options)

    monkeypatch.setattr(_runner, "sample", scripted)
    monkeypatch.setattr(RWKV7, "stream", recorded)
    monkeypatch.setattr(sys, "stdin", io.StringIO("\ufeffA\r\n\n B \nC\nD"))
    assert main(["chat", "model.pth", "--tokens", "13"]) == 0
    before = "User: A\n\nAssistant:Yes.\n\nUser: B\n\nAssistant:0123456789ab\n"
    after = "\nUser: C\n\nAssistant:S\n\nUser: D\n\nAssistant:"
    assert capsys.readouterr().out == f"{before}\n{after}No.\n\n"
    prompts = ["User: A\n\nAssistant:", " B\n\nAssistant:", "\nUser: C\n\nAssistant:", after]
    assert [call["prompt"] for call in calls] == prompts
    assert_close(calls[3]["state"], model([list(before.encode())])[1], 1e-4)
    assert [calls[0][name] for name in ("presence_penalty", "frequency_penalty", "penalty_decay")] == [0.2, 0.2, 0.996]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "none.pth", "a"], "none.pth"),
        (["generate", "text.pth", "a"], "text.pth"),
        (["chat", "odd.pth"], "the model has 300 tokens"),
        (["chat", "model.pth", "--tokenizer", "text.pth"], "cannot be read as a tokenizer.json"),
        (["chat", "model.pth", "--top-p", "2"], "top_p is 2"),
        (["chat", "model.pth", "--state", "model.pth"], "holds neither a State nor tuned states"),
        (["chat", "model.pth", "--state", "small.pth"], "state.wkv has shape"),
        (["chat", "model.pth", "--state", "two.pth"], "holds 2 sequences"),
    ],
)
def test_a_wrong_file_or_option_gets_one_line(model, tmp_path, capsys, arguments, message):
    (tmp_path / "text.pth").write_text("Hello\n")
    torch.save(RWKV7(300, 8, 1, 8).state_dict(), "odd.pth")
    torch.save(RWKV7(300, 8, 1, 8).new_pool(1), "small.pth")
    torch.save(model.new_pool(2), "two.pth")
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_slow_load_is_shown_on_a_terminal(monkeypatch):
    monkeypatch.setattr(text, "_TICK_SECONDS", 0.001)
    monkeypatch.setattr(sys, "stderr", terminal := type("Terminal", (io.StringIO,), {"isatty": lambda _: True})())
    with text._showing_the_wait("Loading"):
        while not terminal.getvalue():
            time.sleep(0.001)
    assert terminal.getvalue().startswith("\rLoading: ") and terminal.getvalue().endswith(" s\n")
