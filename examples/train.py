"""Trains a small byte-level RWKV-7 language model on a text file, or fine-tunes a checkpoint, then samples from it.

python examples/train.py book.txt --output model.pth
python examples/train.py book.txt --checkpoint model.pth --rate 1e-4
python examples/train.py book.txt --kernel tile scan off    # three runs from one seed, in one plot
"""

from __future__ import annotations

import argparse
import math
import sys
import tempfile
from itertools import cycle
from pathlib import Path
from statistics import fmean

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange
from vocabulary import tokenizer_for

from wkv7cupy.nn import RWKV7

HEAD_SIZE = 64
GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"


def make_model(options: argparse.Namespace, kernel: str) -> RWKV7:
    torch.manual_seed(options.seed)
    if options.checkpoint:
        model = RWKV7.load(options.checkpoint, DEVICE, torch.float32)
    else:
        model = RWKV7(256, options.heads * HEAD_SIZE, options.layers).to(DEVICE)
    for block in model.blocks:
        if kernel == "off":  # WKV7's output counts only through this weight
            block.att.ln_x.weight.requires_grad_(False).zero_()
        else:
            block.att.kernel = kernel
    return model


def train(model: RWKV7, text: Tensor, options: argparse.Namespace) -> list[float]:
    """Return each step's loss, in bits a token."""
    steps, windows, losses = options.steps, text.unfold(0, options.length + 1, 1), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.rate, betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 20, 1 - step / steps))
    for _ in (progress := trange(steps)):
        tokens = windows[torch.randint(len(windows), (options.batch,), device=DEVICE)].long()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=GPU):
            logits, _ = model(tokens[:, :-1], return_state=False)
            loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        losses.append(loss.item() / math.log(2))
        progress.set_postfix(bits_per_token=losses[-1], refresh=False)
    return losses


def save(model: RWKV7, path: Path) -> None:
    """Whatever happens, `path` holds all of the new weights or what it held before."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        torch.save({name: x.cpu() for name, x in model.state_dict().items()}, whole := Path(folder, "model.pth"))
        whole.replace(path)


def running_mean(values: list[float], count: int) -> list[float]:
    return [fmean(values[max(end - count, 0) : end]) for end in range(1, len(values) + 1)]


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="any text file")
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
    parser.add_argument("--output", type=Path, help="write the trained model to this .pth file")
    return parser


def check(options: argparse.Namespace) -> None:
    if min(options.steps, options.batch, options.length, options.heads, options.layers) < 1:
        raise ValueError("--steps, --batch, --length, --heads and --layers must be at least 1")
    if not 0 <= options.rate < math.inf:
        raise ValueError(f"--rate is {options.rate}, but must not be negative")
    if not options.text.is_file() or options.text.stat().st_size <= options.length:
        raise ValueError(f"{options.text} must be a file of more than {options.length} bytes")
    for path in filter(None, (options.plot, options.output)):
        if not path.parent.is_dir():
            raise ValueError(f"cannot write {path}: there is no folder {path.parent}")
    if options.plot.is_dir() or options.plot.suffix[1:].lower() not in plt.gcf().canvas.get_supported_filetypes():
        raise ValueError(f"--plot must name an image file, such as loss.png, but is {options.plot}")
    if options.output and (options.output.is_dir() or options.output.suffix != ".pth"):
        raise ValueError(f"--output must name a .pth file, but is {options.output}")
    if options.output and len(options.kernel) > 1:
        raise ValueError("--output holds one model, so takes one --kernel")


def main() -> None:
    options = (parser := make_parser()).parse_args()
    options.rate = options.rate if options.rate is not None else 2e-5 if options.checkpoint else 2e-3
    try:
        check(options)
        model = make_model(options, options.kernel[0])
        tokenizer, data = tokenizer_for(model.vocab_size), options.text.read_bytes()
        text = torch.from_numpy(tokenizer.encode(data)).to(DEVICE)
        if len(text) <= options.length:
            raise ValueError(f"{options.text} has {len(text)} tokens, but must have more than {options.length}")
    except (OSError, ValueError) as fault:
        parser.error(str(fault))

    for run, (kernel, style) in enumerate(zip(options.kernel, cycle(["-", "--", "-."]))):
        model = make_model(options, kernel) if run else model
        losses = [loss * len(text) / len(data) for loss in train(model, text, options)]
        if options.output:
            save(model, options.output)
            print(f"wrote {options.output}")
        prompt, last = text[:32].tolist(), losses[-math.ceil(len(losses) / 10) :]
        with torch.autocast(DEVICE, torch.bfloat16, enabled=GPU):
            (reply,) = model.generate([prompt], 200, temperature=0.7)
        result, sample = f"{kernel}: {fmean(last):.4f} bits per byte", tokenizer.decode(prompt + reply)
        print(f"{result} over the last {len(last)} steps\n{sample.decode(errors='replace')}\n")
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
