"""Draws docs/plots/, or the directory that is named, from the tables in the docs."""

import math
import re
import sys
from html import escape
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"
COLOURS = ["#0072b2", "#e69f00", "#009e73"]
WIDTH, LEFT, RIGHT, TOP, BAR, GAP = 760, 290, 50, 72, 14, 12

# Each group of bars has a label, and a ratio for each series.
Groups = dict[str, list[float]]


def row(page: str, start: str) -> list[list[float]]:
    """The numbers in each cell after the first that begins with `start`."""
    found = re.search(rf"\| {re.escape(start)}[^|\n]*\|(.*)\|$", (DOCS / page).read_text(), re.MULTILINE)
    if not found:
        sys.exit(f"error: docs/{page} has no row {start!r}")
    return [[float(number) for number in re.findall(r"\d+\.?\d*", cell)] for cell in found[1].split("|")]


def launcher() -> str:
    rows = {
        "Start and end 8 no-op ranks": "8 no-op ranks",
        "Resident memory": "Resident memory",
        "Exit after a rank's failure": "From a shell rank's failure",
        "Start 8 real ranks, with --preload": "From the start",
        "Restart them, with --preload": "From a rank's exception",
    }
    groups = {label: row("benchmarks.md", start)[-1] for label, start in rows.items()}
    return chart("The launcher: torchrun's time or memory over rsrun's", ["One node, 2 cores"], groups)


def cpu() -> str:
    names = ["all-reduce", "all-gather", "reduce-scatter", "broadcast", "all-to-all"]
    groups = {name.capitalize(): [cell[0] for cell in row("cpu-library.md", name)[1:]] for name in names}
    series = ["Up to 64 KiB", "From 1 MiB", "The worst size"]
    return chart("2 ranks in shared memory: Open MPI's time over rsrun's", series, groups)


def gpu() -> str:
    rows = {
        "All-reduce, mean": "All-reduce",
        "All-reduce from 16 MiB, worst size": "The worst all-reduce",
        "All-reduce from a graph, mean": "From a graph",
        "All-gather, mean": "All-gather",
        "Reduce-scatter, mean": "Reduce-scatter",
        "Decoding step": "A tensor-parallel decoding step",
        "DDP step": "A transformer's DDP step",
    }
    groups = {label: [cell[0] for cell in row("benchmarks.md", start)] for label, start in rows.items()}
    title = "All ranks on one GPU, no NVLink or RDMA: NCCL's time over rsrun's"
    return chart(title, ["2 ranks", "4 ranks", "8 ranks"], groups)


def chart(title: str, series: list[str], groups: Groups) -> str:
    """Bars that start at 1 on a logarithmic axis, so that a loss shows as much as a gain."""
    ratios = [ratio for group in groups.values() for ratio in group]
    low, high = math.floor(math.log2(min(1, *ratios))), math.ceil(math.log2(max(ratios)))
    pitch = BAR * len(series) + GAP
    bottom = TOP + pitch * len(groups)

    def x(ratio: float) -> float:
        return round(LEFT + (math.log2(ratio) - low) / (high - low) * (WIDTH - LEFT - RIGHT), 1)

    def text(x: float, y: float, words: str, style: str = "") -> str:
        return f'<text x="{x:g}" y="{y:g}" {style}>{escape(words)}</text>'

    parts = [
        '<rect width="100%" height="100%" fill="white"/>',
        text(16, 26, title, 'font-size="15" font-weight="bold"'),
    ]
    for index, name in enumerate(series):
        parts.append(f'<rect x="{LEFT + 130 * index}" y="42" width="12" height="12" fill="{COLOURS[index]}"/>')
        parts.append(text(LEFT + 130 * index + 17, 52, name))
    for tick in (2.0**power for power in range(low, high + 1)):
        parts.append(f'<path d="M{x(tick)} {TOP - 6}V{bottom}" stroke="{"#333" if tick == 1 else "#e4e4e4"}"/>')
        parts.append(text(x(tick), bottom + 16, f"{tick:g}", 'text-anchor="middle"'))
    parts.append(
        text(WIDTH - RIGHT, bottom + 36, "Above 1, rsrun is better. The axis is logarithmic.", 'text-anchor="end"')
    )
    for place, (label, group) in enumerate(groups.items()):
        top = TOP + pitch * place
        parts.append(text(LEFT - 12, top + BAR * len(series) / 2 + 3, label, 'text-anchor="end"'))
        for index, ratio in enumerate(group):
            y, end = top + BAR * index, x(ratio)
            parts.append(f'<path d="M{x(1)} {y}H{end}v{BAR - 2}H{x(1)}z" fill="{COLOURS[index]}"/>')
            parts.append(text(max(end, x(1)) + 5, y + 10, f"{ratio:g}", 'font-size="11"'))
    size = f'width="{WIDTH}" height="{bottom + 48}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([opening, *parts, "</svg>\n"])


if __name__ == "__main__":
    directory = Path(sys.argv[1]) if sys.argv[1:] else DOCS / "plots"
    directory.mkdir(exist_ok=True)
    for draw in launcher, cpu, gpu:
        (directory / f"{draw.__name__}.svg").write_text(draw())
