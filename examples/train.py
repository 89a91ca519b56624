"""Trains a small RWKV-7 language model, or fine-tunes a checkpoint, then samples from it.

python examples/train.py book.txt --output model.pth
python examples/train.py documents.jsonl --checkpoint model.pth --rate 1e-4
python examples/train.py book.txt --kernel tile scan off    # three runs from one seed, in one plot
"""

from __future__ import annotations

import argparse
import math
import sys
import time
from itertools import cycle
from pathlib import Path
from statistics import fmean

import corpus
import matplotlib.pyplot as plt
import numpy as np
import torch
from torch import Tensor, nn
from tqdm import trange
from vocabulary import tokenizer_for

from wkv7cupy.nn import RWKV7

HEAD_SIZE = 64
WEIGHT_DECAY, L2WRAP = 0.01, 1e-4
MOST_HELD_OUT = 100_000  # tokens
GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"


def make_model(options: argparse.Namespace, kernel: str, vocab_size: int) -> RWKV7:
    torch.manual_seed(options.seed)
    if options.checkpoint:
        model = RWKV7.load(options.checkpoint, DEVICE, torch.float32)
    else:
        model = RWKV7(vocab_size, options.heads * HEAD_SIZE, options.layers).to(DEVICE)
    for block in model.blocks:
        if kernel == "off":  # WKV7's output counts only through this weight
            block.att.ln_x.weight.requires_grad_(False).zero_()
        else:
            block.att.kernel = kernel
    return model


def loss_of(model: RWKV7, tokens: Tensor) -> Tensor:
    with torch.autocast(DEVICE, torch.bfloat16, enabled=GPU):
        return model(tokens[:, :-1], targets=tokens[:, 1:], l2wrap=L2WRAP, return_state=False)[0]


def hold_out(text: np.ndarray, options: argparse.Namespace) -> tuple[np.ndarray, np.ndarray]:
    """Split the end off the text, but leave enough for one training sequence."""
    kept = max(len(text) - min(int(options.held_out * len(text)), MOST_HELD_OUT), options.length + 1)
    return text[:kept], text[kept:]


@torch.no_grad()
def total_bits(model: RWKV7, text: np.ndarray, options: argparse.Namespace) -> float:
    """Of all tokens but the first, in sequences and batches of the training's sizes."""
    tokens = torch.from_numpy(text.astype(np.int64)).to(DEVICE)
    inputs = nn.utils.rnn.pad_sequence(list(tokens[:-1].split(options.length)), batch_first=True)
    targets = nn.utils.rnn.pad_sequence(list(tokens[1:].split(options.length)), batch_first=True, padding_value=-100)
    with torch.autocast(DEVICE, torch.bfloat16, enabled=GPU):
        batches = zip(inputs.split(options.batch), targets.split(options.batch))
        return sum(model(x, targets=y, reduction="sum", return_state=False)[0].item() for x, y in batches) / math.log(2)


def train(model: RWKV7, text: np.ndarray, options: argparse.Namespace) -> tuple[list[float], float]:
    """Return each step's loss in bits a token, and the tokens a second. Raise `FloatingPointError` on divergence."""
    steps, windows, losses = options.steps, np.lib.stride_tricks.sliding_window_view(text, options.length + 1), []
    optimizer = torch.optim.AdamW(model.parameter_groups(options.rate, WEIGHT_DECAY), betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 20, 1 - step / steps))
    times = [time.perf_counter()]
    for step in (progress := trange(steps)):
        starts = torch.randint(len(windows), (options.batch,)).numpy()
        loss = loss_of(model, tokens := torch.from_numpy(windows[starts].astype(np.int64)).to(DEVICE))
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        losses.append(loss.item() / math.log(2))
        times.append(time.perf_counter())
        if not math.isfinite(losses[-1]):
            raise FloatingPointError(f"the loss is {losses[-1]} at step {step + 1}")
        progress.set_postfix(bits_per_token=losses[-1], refresh=False)
    with torch.no_grad():  # no loss has yet seen the last update
        if not all(x.isfinite().all() for x in (*model.parameters(), loss_of(model, tokens))):
            raise FloatingPointError("the weights or their loss are not finite after the last step")
    return losses, options.batch * options.length / float(np.median(np.diff(times)))  # the first step also compiles


def running_mean(values: list[float], count: int) -> list[float]:
    return [fmean(values[max(end - count, 0) : end]) for end in range(1, len(values) + 1)]


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a text file, a .jsonl of documents, or a binidx .bin of token ids")
    kernels = ["auto", "tile", "scan", "off"] if GPU else ["auto", "off"]
    parser.add_argument("--kernel", nargs="+", choices=kernels, default=["auto"], help="off zeroes WKV7's output")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=500 if GPU else 150)
    parser.add_argument("--batch", type=int, default=32 if GPU else 8)
    parser.add_argument("--length", type=int, default=256 if GPU else 64, help="tokens in a training sequence")
    parser.add_argument("--heads", type=int, default=4 if GPU else 1, help=f"each adds {HEAD_SIZE} channels")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--plot", type=Path, default=Path("loss.png"))
    parser.add_argument("--checkpoint", help="start from this model, whose sizes replace --heads and --layers")
    parser.add_argument("--rate", type=float, help="the highest learning rate: 2e-3, or from a checkpoint 2e-5")
    parser.add_argument("--held-out", type=float, default=0.05, help="the share of the text, at its end, to test on")
    parser.add_argument("--output", type=Path, help="write the trained model to this .pth file")
    return parser


def check(options: argparse.Namespace) -> None:
    if min(options.steps, options.batch, options.length, options.heads, options.layers) < 1:
        raise ValueError("--steps, --batch, --length, --heads and --layers must be at least 1")
    if not 0 <= options.rate < math.inf:
        raise ValueError(f"--rate is {options.rate}, but must not be negative")
    if not 0 <= options.held_out < 1:
        raise ValueError(f"--held-out is {options.held_out}, but must be at least 0 and less than 1")
    if not options.text.is_file():
        raise ValueError(f"{options.text} must be a file")
    for path in filter(None, (options.plot, options.output)):
        folder = path.resolve().parent if path.is_symlink() else path.parent
        if not folder.is_dir():
            raise ValueError(f"cannot write {path}: there is no folder {folder}")
    if options.plot.is_dir() or options.plot.suffix[1:].lower() not in plt.gcf().canvas.get_supported_filetypes():
        raise ValueError(f"--plot must name an image file, such as loss.png, but is {options.plot}")
    if options.output and (options.output.is_dir() or options.output.suffix.lower() != ".pth"):
        raise ValueError(f"--output must name a .pth file, but is {options.output}")
    if options.output and len(options.kernel) > 1:
        raise ValueError("--output holds one model, so takes one --kernel")


def main() -> None:
    options = (parser := make_parser()).parse_args()
    options.rate = options.rate if options.rate is not None else 2e-5 if options.checkpoint else 2e-3
    try:
        check(options)
        model = make_model(options, options.kernel[0], corpus.new_vocab_size(options.text))
        tokenizer = tokenizer_for(model.vocab_size)
        text = corpus.read(options.text, tokenizer)
        if len(text) <= options.length:
            raise ValueError(f"{options.text} has {len(text)} tokens, but must have more than {options.length}")
    except (OSError, ValueError) as fault:
        parser.error(str(fault))

    text, held_out = hold_out(text, options)
    tokens_per_byte = len(text) / corpus.count_bytes(text, tokenizer)
    for run, (kernel, style) in enumerate(zip(options.kernel, cycle(["-", "--", "-."]))):
        model = make_model(options, kernel, model.vocab_size) if run else model
        try:
            losses, speed = train(model, text, options)
        except FloatingPointError as fault:
            sys.exit(f"{fault}, so nothing was written. Try a --rate below {options.rate:g}")
        if options.output:
            model.save(options.output)
            print(f"wrote {options.output}")
        losses = [loss * tokens_per_byte for loss in losses]
        prompt, last = text[:32].tolist(), losses[-math.ceil(len(losses) / 10) :]
        with torch.autocast(DEVICE, torch.bfloat16, enabled=GPU):
            (reply,) = model.generate([prompt], 200, temperature=0.7)
        result, sample = f"{kernel}: {fmean(last):.4f} bits per byte", tokenizer.decode(prompt + reply)
        print(f"{result} over the last {len(last)} steps, at {speed:,.0f} tokens a second")
        if len(held_out) > 1:
            bits = total_bits(model, held_out, options) / corpus.count_bytes(held_out[1:], tokenizer)
            print(f"{kernel}: {bits:.4f} bits per byte on {len(held_out):,} held-out tokens")
        print(f"{sample.decode(errors='replace')}\n")
        plt.plot(running_mean(losses, 10), style, label=result)
    plt.gca().set(xlabel="step", ylabel="training loss, bits per byte", yscale="log")
    plt.title(options.text.name, parse_math=False)
    plt.gca().yaxis.set(major_formatter="{x:g}", minor_formatter="{x:g}")
    plt.legend()
    plt.savefig(options.plot, dpi=120, bbox_inches="tight")
    print(f"wrote {options.plot}")


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")  # a sample may hold any character
    main()
