"""Continues a prompt with an RWKV-7 checkpoint, and prints the text as it comes.

    python examples/generate.py model.pth "The Eiffel Tower is in"

A vocabulary of 256 is taken for bytes, and one of 65,536 for the World tokenizer.
"""

from __future__ import annotations

import argparse
import codecs
import os
import sys
import time

import torch
from vocabulary import tokenizer_for

from wkv7cupy.nn import RWKV7

GPU = torch.cuda.is_available()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", help="a .pth or safetensors file, or a Hugging Face folder")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=200, help="the most to generate")
    parser.add_argument("--temperature", type=float, default=1.0, help="0 takes the likeliest token")
    parser.add_argument("--top-p", type=float, default=0.7)
    parser.add_argument("--seed", type=int)
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        default=None if GPU else "float32",
        help="by default the file's on a GPU, and float32 on the CPU",
    )
    options = parser.parse_args()
    try:
        model = RWKV7.load(
            options.checkpoint, "cuda" if GPU else "cpu", options.dtype and getattr(torch, options.dtype)
        )
        tokenizer = tokenizer_for(model.vocab_size)
        prompt = tokenizer.encode(os.fsencode(options.prompt)).tolist() or [0]
        sampling = {"temperature": options.temperature, "top_p": options.top_p, "seed": options.seed}
        tokens = model.stream([prompt], options.tokens, stop=tokenizer.stop, **sampling)
    except (OSError, ValueError) as fault:
        parser.error(str(fault))

    text, times = codecs.getincrementaldecoder("utf-8")("replace"), []  # a character may span several tokens
    print(options.prompt, end="", flush=True)
    for _, token in tokens:
        print(text.decode(tokenizer.decode([token])), end="", flush=True)
        times.append(time.perf_counter())
    print(text.decode(b"", final=True))
    speed = f", {(len(times) - 1) / (times[-1] - times[0]):.1f} tokens a second after the first" if times[1:] else ""
    print(f"{len(times)} tokens{speed}", file=sys.stderr)


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")  # a reply may hold any character
    main()
