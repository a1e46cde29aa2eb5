"""Draws the plots: `python -m harness.plots RESULTS DIRECTORY`, in a Python that has matplotlib.

They have no background, and only middle tones, so that they read on light pages and on dark ones.
"""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt  # type: ignore[import-not-found, unused-ignore]

from .messages import THRESHOLDS
from .pages import CURVES, all_verdicts, share_placed, size_name
from .ratios import PLACEMENTS, Verdict, median_in, verdicts
from .results import Case, Part, Results, read

INK, BLUE, TEAL, ORANGE, PURPLE = "#767e89", "#2f81f7", "#14a39a", "#db6d28", "#a371f7"
LONGEST_BAR = 12  # Longer ones are cut, or they would dwarf the rest.
COLOURS = {"libucp": TEAL, "UCX": ORANGE, "ob1": PURPLE}
NAMES = {"native": "Bellwire, Rust API", "libucp": "Bellwire, libucp", "ob1": "Open MPI's ob1"}
TESTS = {
    "tag_lat": "latency",
    "tag_rate": "message rate",
    "tag_bw": "bandwidth",
    "am_lat": "active message latency",
    "am_rate": "active message rate",
    "put_lat": "put latency",
    "put_rate": "put rate",
    "get_lat": "get latency",
    "fadd_lat": "fetch-add latency",
    "match_posted": "matching past {} receives",
    "match_unexpected": "matching past {} messages",
    "startup": "start-up",
    "barrier": "barrier",
    "bcast": "broadcast",
    "idle_poll": "idle poll, {} peers",
    "endpoint_bytes": "memory for each of {} peers",
    "spsc_lat": "SPSC ring latency",
    "spsc_rate": "SPSC ring rate",
    "mpsc_lat": "MPSC ring latency",
    "mpsc_rate": "MPSC ring rate",
    "mpsc_contended": "MPSC ring rate, two producers",
}
STYLE = {
    "font.family": "sans-serif",
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "font.size": 10,
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    **dict.fromkeys(
        ["text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color", "grid.color"], INK
    ),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.alpha": 0.2,
    "legend.frameon": False,
    "savefig.transparent": True,
    "figure.constrained_layout.use": True,
    # Text stays text, and the same results give the same file.
    "svg.fonttype": "none",
    "svg.hashsalt": "bellwire",
}

# matplotlib's types are not there when the scripts are checked.
Axes = Any
Figure = Any


def title_of(case: Case) -> str:
    where, _, test = case.stem.rpartition("/")
    title = TESTS.get(test, test)
    if "{}" in title:
        title = title.format(f"{case.size:,}")
    elif test not in ("startup", "barrier"):
        title += f", {size_name(case.size)}"
    return title if where in ("", "shm") else f"{where.replace('tcp', 'TCP')}: {title}"


def log_scale(axes: Axes, axis: str, label: Callable[[float], str]) -> None:
    """Labels 1, 2 and 5 in each decade, or fewer where there are many decades."""
    axes.set(**{f"{axis}scale": "log"})
    low, high = getattr(axes, f"get_{axis}lim")()
    digits = [1] if high / low > 1000 else [1, 2, 5] if high / low > 12 else [1, 1.5, 2, 3, 5, 7]
    ticks = [tick for power in range(-3, 9) for digit in digits if low <= (tick := digit * 10.0**power) <= high]
    getattr(axes, f"set_{axis}ticks")(ticks, [label(tick) for tick in ticks])
    axes.minorticks_off()


def draw_bar(axes: Axes, y: float, verdict: Verdict) -> Any:
    """A bar from 1 to the median ratio, with a line over the middle half of the pairs."""
    times, colour = verdict.times, COLOURS.get(verdict.aim.ours, BLUE)
    low, median, high = (min(it, LONGEST_BAR) for it in (times.low, times.median, times.high))
    axes.plot([low, high], [y, y], color=colour, linewidth=1.2)
    text = f"{times.median:.2f}" if times.median < 10 else f"{'… ' * (times.median > median)}{times.median:.0f}"
    axes.annotate(text, (max(high, 1), y), (4, 0), textcoords="offset points", va="center", size=8.5, color=colour)
    return axes.barh(y, median - 1, 0.4, left=1, color=colour, alpha=0.6)


def bars(rows: list[tuple[str, list[Verdict]]], title: str) -> Figure:
    figure, axes = plt.subplots(figsize=(8.6, 1 + 0.28 * len(rows)))
    handles = {}
    for row, (_, found) in enumerate(rows):
        for index, it in enumerate(found):
            handles[it.aim.ours] = draw_bar(axes, row + 0.44 * (index - (len(found) - 1) / 2), it)
    ends = [min(end, LONGEST_BAR) for _, found in rows for it in found for end in (it.times.low, it.times.high)]
    low, high = min(0.8, min(ends) / 1.1), max(1.5, *ends)
    axes.set_xlim(low, high * (high / low) ** 0.09)
    log_scale(axes, "x", "{:g}×".format)
    axes.set_yticks(range(len(rows)), [name for name, _ in rows])
    axes.set(ylim=(len(rows) - 0.4, -0.6), title=title, xlabel="median of paired runs; lines span the middle half")
    axes.axvline(1, color=INK, linewidth=0.8)
    axes.tick_params(axis="y", length=0)
    axes.spines.left.set_visible(False)
    axes.grid(axis="x")
    if "libucp" in handles:
        axes.legend(handles.values(), [NAMES[side] for side in handles], loc="upper right")
    return figure


def draw_figures(axes: Axes, cases: list[Case], placement: str) -> None:
    """A rival has its best way at each size."""
    aims, best = cases[0].aims, max if cases[0].unit.endswith("/s") else min
    for name in dict.fromkeys([*(aim.rival for aim in aims), *(aim.ours for aim in reversed(aims))]):
        points = []
        for case in cases:
            sides = next((aim.ways for aim in case.aims if aim.rival == name), [name])
            if figures := [it for side in sides if (it := median_in(case.runs.get(side, []), placement))]:
                points.append((case.size, best(figures)))
        if points:
            axes.plot(*zip(*points), ".-", color=COLOURS.get(name, BLUE), markersize=4, label=NAMES.get(name, name))
    for case in cases:
        if case.limit and (limit := median_in(case.runs.get(case.limit, []), placement)):
            axes.plot(case.size, limit, "x", color=INK, label="with no library")


def draw_ratios(axes: Axes, found: list[Verdict]) -> None:
    has_one_rival = len({it.aim.rival for it in found}) == 1
    lines: dict[str, list[Verdict]] = {}
    for it in found:
        lines.setdefault(it.aim.ours if has_one_rival else it.aim.rival, []).append(it)
    for name, line in lines.items():
        sizes, colour = [it.case.size for it in line], COLOURS.get(name, BLUE)
        axes.plot(sizes, [it.times.median for it in line], ".-", color=colour, markersize=4)
        axes.fill_between(
            sizes, [it.times.low for it in line], [it.times.high for it in line], color=colour, alpha=0.18, lw=0
        )
    axes.axhline(1, color=INK, linewidth=0.8)
    axes.set_title(f"Bellwire, times better than {found[0].aim.rival if has_one_rival else 'each'}")
    log_scale(axes, "y", "{:g}×".format)


def time_name(ns: float) -> str:
    unit, scale = ("ms", 1e6) if ns >= 1e6 else ("µs", 1e3) if ns >= 1e3 else ("ns", 1)
    return f"{ns / scale:g} {unit}"


def curves(part: Part, thresholds: list[int]) -> Figure:
    """The figures in each placement that had enough runs for a curve, and then the ratios."""
    placements = [it for it in PLACEMENTS if share_placed(part, it) >= 0.15]
    figure, grid = plt.subplots(2, len(placements) + 1, figsize=(10.5, 6.2), sharex=True, squeeze=False)
    for row, unit, measure in zip(grid, ("ns", "GB/s"), ("latency", "bandwidth in GB/s")):
        for axes in row[1:-1]:
            axes.sharey(row[0])
        for axes, placement in zip(row, placements):
            draw_figures(axes, [case for case in part.cases if case.unit == unit], placement)
            axes.set_title(f"{measure}, CPUs {placement}")
        if unit == "ns":
            log_scale(row[0], "y", time_name)
        else:
            row[0].set_ylim(bottom=0)
        draw_ratios(row[-1], [it for it in all_verdicts(part) if it.case.unit == unit])
    ticks = [16**power for power in range(1, 7) if 16**power <= part.cases[-1].size]
    for axes in grid.flat:
        axes.set_xscale("log", base=2)
        axes.set_xticks(ticks, map(size_name, ticks))
        axes.minorticks_off()
        axes.grid(axis="y")
        for size in thresholds:
            axes.axvline(size, color=INK, linewidth=0.7, linestyle=":", label="a threshold of ours")
    entries = {label: handle for axes in grid.flat for handle, label in zip(*axes.get_legend_handles_labels())}
    entries = dict(sorted(entries.items()))
    figure.legend(entries.values(), entries, loc="outside lower center", ncols=len(entries))
    return figure


def draw(results: Results) -> Iterator[tuple[str, Figure, list[Part]]]:
    """Each plot's name, the plot, and the parts that it shows."""
    for name in results.keys() & CURVES:
        yield name, curves(results[name], THRESHOLDS if name == "sweep" else []), [results[name]]
    if part := results.get("yardstick"):
        rows = [(title_of(case), list(verdicts(case))) for case in part.cases]
        yield "yardstick", bars(rows, "Times better than UCX, over shared memory unless it says TCP"), [part]
    if parts := [results[name] for name in ("rivals", "rings", "collectives") if name in results]:
        rows = [(f"{title_of(it.case)} · {it.aim.rival}", [it]) for part in parts for it in all_verdicts(part)]
        yield "rivals", bars(rows, "Times better than each rival"), parts


def main(file: Path, directory: Path) -> None:
    plt.switch_backend("svg")
    plt.rcParams.update(STYLE)
    for name, figure, parts in draw({name: part for name, part in read(file).items() if all_verdicts(part)}):
        if any(part.was_busy for part in parts):
            figure.suptitle("Provisional: the machine had other work", color=ORANGE)
        figure.savefig(directory / f"{name}.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
