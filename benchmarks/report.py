"""The table and the chart, from the record of a run. `python -m benchmarks.report results.json` makes them again."""

import json
import sys
from pathlib import Path
from statistics import geometric_mean

from tkc.timing import duration

COLOURS = ["#2563b0", "#e08a1e", "#2f9468", "#8a5bb5"]


def best_peer(row: dict) -> tuple[str, float] | None:
    return min(row["peers"].items(), key=lambda peer: peer[1], default=None)


def ratio(row: dict, column: str) -> float | None:
    """The best peer's time over tkc's."""
    peer = best_peer(row)
    return peer[1] / row["tkc"][column] if peer and column in row["tkc"] else None


def groups(run: dict) -> dict[str, list[dict]]:
    """The rows of each mean. On a GPU `hgemm` is a contest of matrix units, and is left out."""
    rows = [row for name, row in run["workloads"].items() if not (name == "hgemm" and run["scale"] == "gpu")]
    return {"suite": rows, "custom.tk": [row for row in rows if row["file"] == "custom.tk"]}


def mean(rows: list[dict], column: str) -> str:
    ratios = [found for row in rows if (found := ratio(row, column))]
    if not ratios:
        return ""
    return f"{geometric_mean(ratios):.2f}x" + (f" ({len(ratios)} of {len(rows)})" if len(ratios) < len(rows) else "")


def cell(run: dict, row: dict, column: str) -> str:
    if column not in row["tkc"]:
        return "failed"
    seconds, parts = row["tkc"][column], [duration(row["tkc"][column])]
    if found := ratio(row, column):
        parts.append(f"{found:.2f}x")
    if row["bytes"] and run["copy_bandwidth"]:
        parts.append(f"{row['bytes'] / seconds / run['copy_bandwidth']:.0%}")
    return ", ".join(parts)


def line(run: dict, name: str) -> list[str]:
    row = run["workloads"][name]
    peer = best_peer(row)
    return [name, f"{duration(peer[1])} {peer[0]}" if peer else "", *(cell(run, row, c) for c in run["columns"])]


def table(run: dict) -> str:
    lines = [["workload", "best peer", *run["columns"]], *(line(run, name) for name in run["workloads"])]
    for title, rows in groups(run).items():
        if any(means := [mean(rows, column) for column in run["columns"]]):
            lines.append([f"mean of {title}", "", *means])
    widths = [max(map(len, column)) for column in zip(*lines)]
    lines.insert(1, ["-" * width for width in widths])
    notes = [
        f"{'; '.join(f'{name}: {text}' for name, text in run['devices'].items())}. PyTorch {run['torch']}.",
        "A cell has tkc's time, the best peer's time over it and, where memory is the bound, the share of a copy's "
        f"{run['copy_bandwidth'] / 1e9:,.0f} GB/s. A starred peer is the second way to write it. Means are geometric"
        + (", and leave out hgemm." if run["scale"] == "gpu" else "."),
    ]
    rows = (f"| {' | '.join(text.ljust(width) for text, width in zip(cells, widths))} |" for cells in lines)
    return "\n".join([*rows, "", *notes, ""])


def chart(run: dict, path: Path) -> None:
    """Bars of the ratio, on a logarithmic axis. A device that was tuned shows its untuned ratio as a tick."""
    from matplotlib.figure import Figure

    shown = {name: f"{name} tuned" if f"{name} tuned" in run["columns"] else name for name in run["devices"]}
    lead = next(iter(shown.values()))
    rows = sorted(run["workloads"].items(), key=lambda item: -(ratio(item[1], lead) or 0))
    figure = Figure(figsize=(11, 4.2), dpi=130, layout="constrained")
    axes, width = figure.subplots(), 0.8 / len(shown)
    for n, (device, column) in enumerate(shown.items()):
        places = [(x + (n + 0.5) * width - 0.4, row) for x, (_, row) in enumerate(rows) if ratio(row, column)]
        label = f"{column}: mean {mean(groups(run)['suite'], column)}"
        heights = [ratio(row, column) - 1 for _, row in places]
        axes.bar([x for x, _ in places], heights, width, bottom=1, color=COLOURS[n % len(COLOURS)], label=label)
        if column != device and (ticks := [(x, ratio(row, device)) for x, row in places if ratio(row, device)]):
            axes.plot(*zip(*ticks), "k_", markersize=22 * width, label="untuned" if n == 0 else None)
    axes.set_yscale("log", base=2)
    axes.yaxis.set_major_formatter(lambda value, _: f"{value:g}x")
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(rows)), [name for name, _ in rows], rotation=40, ha="right", rotation_mode="anchor")
    axes.set(xlim=(-0.6, len(rows) - 0.4), ylabel="speed over the best peer", axisbelow=True)
    axes.use_sticky_edges = False
    axes.set_title(f"Plain loops in tkc on {next(iter(run['devices'].values()))}", loc="left")
    axes.grid(axis="y", color="#dddddd")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path)


def write(run: dict, folder: Path) -> None:
    (folder / "results.md").write_text(table(run))
    if any(ratio(row, column) for row in run["workloads"].values() for column in run["columns"]):
        chart(run, folder / "benchmark.png")


if __name__ == "__main__":
    write(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[1]).parent)
