"""Continues a prompt with an RWKV-7 checkpoint, and prints the text as it comes. It is `wkv7cupy generate`.

python examples/generate.py model.pth "The Eiffel Tower is in"
"""

import sys

from wkv7cupy.__main__ import main as command


def main() -> int:
    return command(["generate", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
