"""Markdown tables and the plot."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

Row = dict[str, Any]


class WrongResult(Exception):
    """A result missed its bound, so its time would mean nothing."""


def cell(column: str, value: str | float) -> str:
    if isinstance(value, str):
        return value
    if column == "error":
        return f"{value:.1e}"
    return f"{value:.2f}" if column.endswith(("GiB", "ratio")) else f"{value:.3g}"


def table(title: str, rows: Iterable[Row]) -> list[Row]:
    """Print each row as it arrives. The first one names the columns."""
    print(f"\n## {title}\n", flush=True)
    done: list[Row] = []
    for row in rows:
        if not done:
            print("|", " | ".join(row), "|\n|" + "---|" * len(row))
        done.append(row)
        print("|", " | ".join(cell(column, row.get(column, "")) for column in done[0]), "|", flush=True)
    return done


def plot(rows: list[Row], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    shapes = list(dict.fromkeys(row["shape"] for row in rows))
    kernels = list(dict.fromkeys(row["kernel"] for row in rows if row["kernel"] != "floor"))
    height = 0.8 / len(kernels)
    figure = Figure(figsize=(11, 1.5 + 0.2 * len(shapes) * (len(kernels) + 0.5)), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, mode, heading in zip(panels, ("infer", "train"), ("Inference", "Forward and backward"), strict=True):
        times = {(row["kernel"], shapes.index(row["shape"])): row[f"{mode} ms"] for row in rows}
        for order, kernel in enumerate(kernels):
            places = [place for name, place in times if name == kernel]
            # Speed as a share of the floor's puts shapes whose times differ a thousandfold on one linear axis.
            shares = [100 * times["floor", place] / times[kernel, place] for place in places]
            bars = axes.barh([place - 0.4 + (order + 0.5) * height for place in places], shares, height, label=kernel)
            axes.bar_label(bars, [f"{times[kernel, place]:.3g} ms" for place in places], padding=3, fontsize=8)
        axes.set(title=heading, xlabel="Speed, % of the memory-bandwidth limit", xlim=(0, 100))
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(shapes)), shapes)
    panels[0].set_ylabel("(B, T, H, N), bfloat16")
    panels[0].invert_yaxis()
    panels[1].legend(loc="lower right", frameon=False)
    figure.suptitle(title)
    figure.savefig(path, dpi=110)
