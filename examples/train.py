"""Trains a small byte-level RWKV-7 language model on a text file, then samples from it token by token.

python examples/train.py book.txt
python examples/train.py book.txt --kernel tile scan off    # three runs from one seed, in one plot
"""

from __future__ import annotations

import argparse
import math
import sys
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from statistics import fmean

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange

import wkv7cupy

HEAD_SIZE = 64
GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"


@dataclass
class Cache:
    """All that a layer remembers while sampling. It does not grow with the text."""

    state: Tensor
    last_input: dict[nn.Module, Tensor]


class Shift(nn.Module):
    """Makes several blends of each token with the one before it."""

    def __init__(self, blends: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.rand(blends, 1, 1, width))

    def forward(self, x: Tensor, cache: Cache | None) -> Tensor:
        previous = F.pad(x, (0, 0, 1, -1))
        if cache:
            previous[:, 0] = cache.last_input.get(self, 0)
            cache.last_input[self] = x[:, -1]
        return x + (previous - x) * self.weight


def low_rank(width: int, activation: nn.Module) -> nn.Module:
    return nn.Sequential(nn.Linear(width, 32, bias=False), activation, nn.Linear(32, width))


class TimeMix(nn.Module):
    def __init__(self, width: int, kernel: str) -> None:
        super().__init__()
        self.kernel = kernel
        self.shift = Shift(6, width)
        self.receptance, self.key, self.value, self.output = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.decay, self.gate = low_rank(width, nn.Tanh()), low_rank(width, nn.Sigmoid())
        self.rate, self.value_mix = low_rank(width, nn.Identity()), low_rank(width, nn.Identity())
        self.base_decay = nn.Parameter(torch.linspace(-6, 1, HEAD_SIZE).repeat(width // HEAD_SIZE))
        self.removal, self.replacement, self.bonus = (nn.Parameter(torch.full((width,), x)) for x in (0.85, 1.0, 0.0))
        self.norm = nn.GroupNorm(width // HEAD_SIZE, width, eps=64e-5)
        nn.init.zeros_(self.output.weight)

    def forward(self, x: Tensor, first_v: Tensor | None, cache: Cache | None) -> tuple[Tensor, Tensor]:
        def heads(t: Tensor) -> Tensor:
            return t.unflatten(-1, (-1, HEAD_SIZE))

        xr, xw, xk, xv, xa, xg = self.shift(x, cache)
        r, k, v = self.receptance(xr), self.key(xk), self.value(xv)
        first_v = v if first_v is None else first_v
        v = v + (first_v - v) * self.value_mix(xv).sigmoid()
        w = heads(self.base_decay + self.decay(xw))  # stays float32 under autocast
        rate = self.rate(xa).sigmoid()
        unit_key = F.normalize(heads(k * self.removal), dim=-1)
        k = k * (1 + (rate - 1) * self.replacement)
        r, k, v, a, b = (t.to(r.dtype) for t in (heads(r), heads(k), heads(v), -unit_key, unit_key * heads(rate)))

        if self.kernel == "off":
            y = torch.zeros_like(v)
        elif cache:
            y = wkv7cupy.advance(r, w, k, v, a, b, cache.state, decay="logit", kernel=self.kernel)
        else:
            y, _ = wkv7cupy.wkv7(r, w, k, v, a, b, decay="logit", kernel=self.kernel, return_state=False)

        y = self.norm(y.flatten(2).flatten(0, 1)).view_as(x)
        y = y + ((r * k * heads(self.bonus)).sum(-1, keepdim=True) * v).flatten(2)
        return self.output(y * self.gate(xg)), first_v


class Layer(nn.Module):
    def __init__(self, width: int, kernel: str) -> None:
        super().__init__()
        self.time_norm, self.time_mix = nn.LayerNorm(width), TimeMix(width, kernel)
        self.channel_norm, self.shift = nn.LayerNorm(width), Shift(1, width)
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)
        nn.init.zeros_(self.down.weight)

    def forward(self, x: Tensor, first_v: Tensor | None, cache: Cache | None) -> tuple[Tensor, Tensor | None]:
        mixed, first_v = self.time_mix(self.time_norm(x), first_v, cache)
        x = x + mixed
        return x + self.down(self.up(self.shift(self.channel_norm(x), cache)[0]).relu().square()), first_v


class Model(nn.Module):
    def __init__(self, width: int, depth: int, kernel: str) -> None:
        super().__init__()
        self.heads = width // HEAD_SIZE
        self.embed = nn.Sequential(nn.Embedding(256, width), nn.LayerNorm(width))
        self.layers = nn.ModuleList(Layer(width, kernel) for _ in range(depth))
        self.predict = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256, bias=False))

    def new_caches(self) -> list[Cache]:
        return [Cache(torch.zeros(1, self.heads, HEAD_SIZE, HEAD_SIZE, device=DEVICE), {}) for _ in self.layers]

    def forward(self, tokens: Tensor, caches: list[Cache] | None = None) -> Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=GPU):
            x, first_v = self.embed(tokens), None
            for i, layer in enumerate(self.layers):
                x, first_v = layer(x, first_v, caches[i] if caches else None)
            return self.predict(x).float()


def train(model: Model, text: Tensor, steps: int, batch: int, length: int) -> list[float]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 20, 1 - step / steps))
    windows = text.unfold(0, length + 1, 1)
    losses = []
    for _ in (progress := trange(steps)):
        tokens = windows[torch.randint(len(windows), (batch,), device=DEVICE)].long()
        loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        losses.append(loss.item() / math.log(2))
        progress.set_postfix(bits_per_byte=losses[-1], refresh=False)
    return losses


@torch.inference_mode()
def sample(model: Model, prompt: Tensor, count: int) -> str:
    caches, tokens = model.new_caches(), [prompt.long()[None]]
    for _ in range(count):  # the first call takes the whole prompt, and each later one a single byte
        logits = model(tokens[-1], caches)[:, -1]
        tokens.append(torch.multinomial((logits / 0.7).softmax(-1), 1))
    return bytes(torch.cat(tokens, 1)[0].tolist()).decode(errors="replace")


def running_mean(values: list[float], count: int) -> list[float]:
    return [fmean(values[max(end - count, 0) : end]) for end in range(1, len(values) + 1)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="any text file")
    kernels = ["auto", "tile", "scan", "off"] if GPU else ["auto", "off"]
    parser.add_argument("--kernel", nargs="+", choices=kernels, default=["auto"], help="off zeroes WKV7's output")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=500 if GPU else 150)
    parser.add_argument("--batch", type=int, default=32 if GPU else 8)
    parser.add_argument("--length", type=int, default=256 if GPU else 64, help="bytes in a training sequence")
    parser.add_argument("--heads", type=int, default=4 if GPU else 1, help=f"each adds {HEAD_SIZE} channels")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--plot", type=Path, default=Path("loss.png"))
    options = parser.parse_args()
    if min(options.steps, options.batch, options.length, options.heads, options.layers) < 1:
        parser.error("--steps, --batch, --length, --heads and --layers must be at least 1")
    if not options.text.is_file() or options.text.stat().st_size <= options.length:
        parser.error(f"{options.text} must be a file of more than {options.length} bytes")
    if not options.plot.parent.is_dir():
        parser.error(f"cannot write {options.plot}: there is no folder {options.plot.parent}")
    if options.plot.is_dir() or options.plot.suffix[1:].lower() not in plt.gcf().canvas.get_supported_filetypes():
        parser.error(f"--plot must name an image file, such as loss.png, but is {options.plot}")
    text = torch.frombuffer(bytearray(options.text.read_bytes()), dtype=torch.uint8).to(DEVICE)

    for kernel, style in zip(options.kernel, cycle(["-", "--", "-."])):
        torch.manual_seed(options.seed)
        model = Model(options.heads * HEAD_SIZE, options.layers, kernel).to(DEVICE)
        losses = train(model, text, options.steps, options.batch, options.length)
        last = losses[-math.ceil(len(losses) / 10) :]
        result = f"{kernel}: {fmean(last):.4f} bits per byte"
        print(f"{result} over the last {len(last)} steps\n{sample(model, text[:32], 200)}\n")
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
