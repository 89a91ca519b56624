"""Generate text or chat with an RWKV-7 model.

With no command, say what this machine has, check each kernel that it can run against the reference, and time it.
The exit status is then 1 if a check fails or a GPU is present but cannot be used, and otherwise 0.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from typing import Any

# Each option's type, its defaults in `generate` and in `chat`, and its meaning. A chat samples as the `rwkv` package.
_SAMPLING = {
    "--tokens": (int, 200, 1000, "the most in a reply"),
    "--temperature": (float, 1.0, 1.0, "0 takes the likeliest token"),
    "--top-p": (float, 0.7, 0.85, "keep the fewest likeliest tokens whose chances reach this"),
    "--top-k": (int, 0, 0, "keep this many likeliest tokens, or with 0 all"),
    "--presence-penalty": (float, 0.0, 0.2, "what a token loses once it has been drawn"),
    "--frequency-penalty": (float, 0.0, 0.2, "what it loses for each time"),
    "--penalty-decay": (float, 1.0, 0.996, "multiplies those counts after each draw"),
}


def _add_command(commands: Any, name: str, purpose: str) -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=purpose, description=purpose)
    parser.add_argument("model", help="a checkpoint's file or folder, or on the Hub org/name or org/name/file.pth")
    parser.add_argument("--state", help="start from this saved State or these tuned states: a file, or one on the Hub")
    parser.add_argument(
        "--tokenizer",
        help='"world", "bytes", a tokenizer.json, or a folder or Hub id that has one. By default the model folder\'s '
        'own, or else "bytes" for 256 tokens, "world" for 65,536, or the tokenizer.json beside the model',
    )
    for flag, (kind, in_generate, in_chat, meaning) in _SAMPLING.items():
        default = in_chat if name == "chat" else in_generate
        parser.add_argument(flag, type=kind, default=default, metavar="N", help=f"{meaning} (default: {default})")
    parser.add_argument("--seed", type=int, metavar="N", help="makes a run repeat")
    dtypes = ["float32", "bfloat16", "float16"]
    parser.add_argument("--dtype", choices=dtypes, help="by default the file's on a GPU, and float32 on the CPU")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="wkv7cupy", description=__doc__)
    commands = parser.add_subparsers(dest="command")
    _add_command(commands, "generate", "Continue a prompt, and print the text as it comes.").add_argument("prompt")
    _add_command(commands, "chat", "Answer each line of input. Ctrl-C ends a reply, and Ctrl-D the conversation.")
    options = parser.parse_args(arguments)
    if not options.command:
        from ._commands import check

        return check.main()
    try:
        from ._commands import text  # which imports PyTorch

        getattr(text, options.command)(options)
    except KeyboardInterrupt:
        print()
        return 130
    except BrokenPipeError:  # as after `| head`. Python would try to flush again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (OSError, ValueError, ModuleNotFoundError, FloatingPointError) as fault:
        advice = ": run pip install torch" * (getattr(fault, "name", None) == "torch")
        parser.exit(2, f"wkv7cupy {options.command}: error: {' '.join(str(fault).split())}{advice}\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
