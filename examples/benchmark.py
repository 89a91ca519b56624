"""Check wkv7cupy on this GPU, then measure its time and memory beside the bandwidth floor.

    python examples/benchmark.py                                  # every section
    python examples/benchmark.py bfloat16 --peer my_kernels:wkv7 --json results.json --plot speed.png
    python examples/benchmark.py bfloat16 float32 --shape 2,8192,24,64
    python examples/benchmark.py cpu                              # needs no GPU

A peer is a function `f(r, w, k, v, a, b, *, train) -> (y, backward)` on CuPy arrays, with an attribute `f.decay` that
names its decay form. With `train`, `backward(dy)` returns the six gradients. It launches on CuPy's current stream,
allocates from CuPy's pool, and raises NotImplementedError for a shape or dtype that it does not take.

A peer whose attribute `f.operator` is "time_mix", "token_shift", "advance" or "time_mix_advance" instead has the
signature of that call, on PyTorch tensors. It must launch on PyTorch's current stream, or its kernels escape the clock.

One whose `f.operator` is "training_step" is called as `f(state_dict, width, layers)`, with bfloat16 weights. It returns
`step(tokens, targets) -> loss`, which runs the forward and backward passes and then drops the gradients.

One whose `f.operator` is "model" is called as `f(state_dict)`, and returns `prepare(tokens)`. That returns a function
of no arguments, which reads those `[B, T]` tokens and can be captured in a CUDA graph.
"""

from __future__ import annotations

import argparse
import json
import pkgutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarking import report

import wkv7cupy

# Each is a function in benchmarking/.
SECTIONS = {
    "bfloat16": "calls:bfloat16",
    "float32": "calls:float32",
    "sustained": "calls:sustained",
    "sequences": "calls:sequences",
    "decay": "calls:decay",
    "length": "calls:length",
    "advance": "calls:advance",
    "time_mix": "layer:time_mix",
    "time_mix_sequences": "layer:time_mix_sequences",
    "token_shift": "layer:token_shift",
    "decoding": "serving:decoding",
    "steps": "serving:steps",
    "pool_accuracy": "serving:pool_accuracy",
    "block": "models:block",
    "model": "models:model",
    "generate": "generating:generate",
    "training": "training:training",
    "scoring": "training:scoring",
    "import": "calls:import_time",
    "host": "frameworks:host",
    "torch": "frameworks:from_torch",
    "jax": "frameworks:from_jax",
    "distributed": "frameworks:distributed",
    "cpu": "cpu:cpu",
}


def rows_of(section: str, bench: Any) -> Iterator[dict]:
    function = pkgutil.resolve_name(f"benchmarking.{SECTIONS[section]}")
    if SECTIONS[section].startswith(("calls:", "frameworks:")):
        yield from function(bench)
        return
    import torch

    try:
        yield from function(bench)
    except torch.OutOfMemoryError as fault:
        raise MemoryError(str(fault)) from None
    finally:
        torch.cuda.empty_cache()


def shape(text: str) -> tuple[int, int, int, int]:
    batch, tokens, heads, size = map(int, text.split(","))
    if min(batch, tokens, heads, size) < 1 or size > 256:
        raise argparse.ArgumentTypeError(f"{text} must be four positive numbers, the last at most 256")
    return batch, tokens, heads, size


def saved_results(path: str) -> dict:
    try:
        results = json.loads(Path(path).read_text())
        return {key: results[key] for key in ("device", "sections", "wrong")}
    except (OSError, ValueError, KeyError, TypeError) as fault:
        raise argparse.ArgumentTypeError(f"{path} must be a file that --json wrote ({fault})") from None


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="section", help=f"any of {', '.join(SECTIONS)} (default: all)")
    parser.add_argument("--peer", action="append", default=[], metavar="MODULE:FUNCTION", help="may be repeated")
    parser.add_argument(
        "--shape",
        action="append",
        type=shape,
        metavar="B,T,H,N",
        help="for bfloat16, float32, sustained and time_mix; may be repeated",
    )
    parser.add_argument("--json", type=Path, help="save the results here")
    parser.add_argument("--plot", type=Path, help="draw the bfloat16 section here")
    parser.add_argument("--load", type=saved_results, metavar="JSON", help="show saved results instead of measuring")
    args = parser.parse_args()
    if unknown := [name for name in args.sections if name not in SECTIONS]:
        parser.error(f"no section is named {unknown[0]!r}: choose from {', '.join(SECTIONS)}")
    args.sections = args.sections or list(SECTIONS)
    if args.plot and "bfloat16" not in (args.load["sections"] if args.load else args.sections):
        parser.error("--plot draws the bfloat16 section, so that must be among those measured or loaded")
    for path in filter(None, (args.json, args.plot)):
        if not path.parent.is_dir():
            parser.error(f"cannot write {path}: there is no folder {path.parent}")
        if path.is_dir():
            parser.error(f"cannot write {path}: it is a folder")
    functions = [name.rpartition(":")[2] for name in args.peer]
    labels = functions if len(set(functions)) == len(functions) else args.peer
    try:
        args.peers = {label: pkgutil.resolve_name(name) for label, name in zip(labels, args.peer)}
    except (ImportError, AttributeError, ValueError) as fault:
        parser.error(f"--peer: {fault}")
    for name, peer in args.peers.items():
        if not hasattr(peer, "decay") and not hasattr(peer, "operator"):
            parser.error(f'--peer: {name} must name its decay form, as in {name}.decay = "loglog"')
    return args


def record(results: dict, name: str, rows: Iterator[dict], path: Path | None) -> None:
    start = time.perf_counter()
    try:
        results["sections"][name] = report.table(name, rows)
    except (ModuleNotFoundError, MemoryError) as fault:
        print(f"\nSkipped {name}: {fault}")
    except report.WrongResult as fault:
        print(f"\nWRONG: {fault}")
        results["wrong"].append(str(fault))
    print(f"\n({time.perf_counter() - start:.1f} s)")
    if path:
        path.write_text(json.dumps(results, indent=1))


def measure_gpu(results: dict, sections: list[str], args: argparse.Namespace) -> None:
    info = wkv7cupy.info()
    if not info.gpu_available:
        sys.exit(f"The benchmark needs a GPU: {info.problem}\nThe section named cpu runs with none.")
    # Only now, since these need CuPy, and --help and the CPU do not.
    import cupy as cp
    from benchmarking.measure import Bench, copy_bandwidth

    with cp.cuda.Stream(non_blocking=True):  # the default stream cannot be captured
        bench = Bench(copy_bandwidth(), args.peers, args.shape)
        results["device"] = f"{info.device_name}, CuPy {info.cupy_version}, copy at {bench.bandwidth / 1e12:.2f} TB/s"
        print(results["device"])
        for name in sections:
            record(results, name, rows_of(name, bench), args.json)
            cp.get_default_memory_pool().free_all_blocks()


def measure(args: argparse.Namespace) -> dict:
    results: dict = {"device": "CPU", "sections": {}, "wrong": []}
    if on_gpu := [name for name in args.sections if name != "cpu"]:
        measure_gpu(results, on_gpu, args)
    if "cpu" in args.sections:  # last, since the rwkv package turns on TF32 for the whole process
        record(results, "cpu", pkgutil.resolve_name(f"benchmarking.{SECTIONS['cpu']}")(), args.json)
    return results


def main() -> int:
    args = parse()
    results = args.load or measure(args)
    if args.load:
        print(results["device"])
        for name, rows in results["sections"].items():
            report.table(name, rows)
    if args.plot and "bfloat16" in results["sections"]:
        report.plot(results["sections"]["bfloat16"], results["device"], args.plot)
    return 1 if results["wrong"] else 0


if __name__ == "__main__":
    sys.exit(main())
