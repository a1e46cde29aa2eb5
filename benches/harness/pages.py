"""Results as text: for the terminal, and for the pages, between their markers."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from .ratios import PLACEMENTS, Ratio, Verdict, median_in, placed, steps, verdicts
from .results import Case, Part, Results, Run

Rows = list[list[str]]

# The parts that run over sizes, with a title for each of their aims.
CURVES = {"sweep": ["native", "`libucp`"], "mpi": ["to UCX", "to `ob1`"]}


def number(figure: float) -> str:
    return f"{figure:,.0f}" if figure >= 100 else f"{figure:.3g}"


def size_name(size: int) -> str:
    for unit, scale in (("MiB", 1 << 20), ("KiB", 1 << 10)):
        if size >= scale and size % scale == 0:
            return f"{size // scale} {unit}"
    return f"{size:,} B"


def medians(runs: list[Run], scale: float = 1) -> str:
    figures = (median_in(runs, placement) for placement in PLACEMENTS)
    return " / ".join("–" if figure is None else number(figure * scale) for figure in figures)


def spread(ratio: Ratio, mark: str = "") -> str:
    low, median, high = (
        f"{it:.{2 if it < 10 else 1 if it < 100 else 0}f}" for it in (ratio.low, ratio.median, ratio.high)
    )
    return f"{mark}{median}{mark} ({low}–{high}){'' if ratio.is_paired else ' unpaired'}"


def judged(verdict: Verdict) -> str:
    return spread(verdict.times, "**") + ("" if verdict.is_met else " ▼")


def share(verdict: Verdict) -> str:
    return f"{verdict.of_limit.median:.0%}" if verdict.of_limit else ""


def all_verdicts(part: Part) -> list[Verdict]:
    return [verdict for case in part.cases for verdict in verdicts(case)]


def share_placed(part: Part, placement: str) -> float:
    runs = [run for case in part.cases for runs in case.runs.values() for run in runs]
    return len(placed(runs, placement)) / max(len(runs), 1)


def shortfalls(name: str, part: Part) -> Iterator[str]:
    """Each aim that is missed, each step in a curve, and each case that could not be compared."""
    missed: dict[str, list[str]] = {}
    for it in (it for it in all_verdicts(part) if not it.is_met):
        case, aim, times = it.case, it.aim, f"{it.times.median:.2f}"
        if name in CURVES:
            title, cell = f"`{case.stem}`, {aim.ours} against {aim.rival}", f"{times} at {size_name(case.size)}"
        else:
            title, cell = f"`{case.name}` against {aim.rival}", f"{aim.ours} {times} (aim {aim.target:g})"
        missed.setdefault(title, []).append(cell)
    yield from (f"{title}: {', '.join(cells)}" for title, cells in missed.items())
    for short, long, growth in steps(part.cases, "native") if name == "sweep" else ():
        longer, shorter = size_name(long.size), size_name(short.size)
        yield f"`{short.stem}` has a step: {longer} takes {growth:.2f} times as long as {shorter}"
    for count in part.counts:
        if count.target and count.instructions > count.target:
            yield f"{count.name}: {count.instructions:.0f} instructions (aim {count.target})"
    yield from failures(part)


def failures(part: Part) -> Iterator[str]:
    for case in part.cases:
        if len(list(verdicts(case))) < len(case.aims) or not case.runs:
            yield f"`{case.name}` has no figure from {', '.join(case.errors)}"


def comparisons(part: Part) -> Rows:
    rows = [["case", "unit", "ours", "near / far", "against", "near / far", "times better", "aim", "of limit"]]
    for it in all_verdicts(part):
        rows.append(
            [
                f"`{it.case.name}`",
                it.case.unit,
                it.aim.ours,
                medians(it.case.runs[it.aim.ours]),
                it.way,
                medians(it.case.runs[it.way]),
                judged(it),
                f"{it.aim.target:g}",
                share(it),
            ]
        )
    return rows


def yardstick(part: Part) -> Rows:
    rows = [["case", "unit", "UCX", "Bellwire", "native", "aim", "`libucp`", "aim", "of limit"]]
    for case in part.cases:
        if found := {it.aim.ours: it for it in verdicts(case)}:
            first = next(iter(found.values()))
            row = [f"`{case.name}`", case.unit, medians(case.runs[first.way]) + ("" if first.way == "UCX" else " †")]
            row.append(medians(case.runs[first.aim.ours]))
            for it in map(found.get, ("native", "libucp")):
                row += [judged(it), f"{it.aim.target:g}"] if it else ["", ""]
            rows.append([*row, share(first)])
    return rows


def by_size(part: Part, titles: Sequence[str]) -> Rows:
    """Each size has a latency and a bandwidth, and each of those has two aims."""

    def cells(case: Case) -> list[str]:
        found = list(verdicts(case))
        of_limit = f", {share(found[0])} of the limit" if found and found[0].of_limit else ""
        ratios = [next((judged(it) for it in found if it.aim is aim), "") for aim in case.aims]
        return [medians(case.runs.get(case.aims[0].ours, [])) + of_limit, *ratios]

    rows = [["size", "latency, ns", *titles, "Mmsg/s", "GB/s", *titles]]
    for size, (latency, stream) in groupby(sorted(part.cases, key=lambda case: case.size), lambda case: case.size):
        rate = medians(stream.runs.get(stream.aims[0].ours, []), 1e3 / size)
        rows.append([size_name(size), *cells(latency), rate, *cells(stream)])
    return rows


def limits(part: Part) -> Rows:
    rows = [[f"`{case.name}`", case.unit, medians(case.runs.get(case.name, []))] for case in part.cases]
    return [["case", "unit", "near / far"], *rows]


def counts(part: Part) -> Rows:
    rows = [
        [it.name, f"{it.instructions:,.0f}", f"{it.target}{' ▼' * (it.instructions > it.target)}" if it.target else ""]
        for it in part.counts
    ]
    return [["operation", "instructions", "aim"], *rows]


def runs_made(results: Results) -> Rows:
    rows = [["part", "runs of each side", "with the CPUs near", "date", "commit", "machine"]]
    for name, part in results.items():
        if part.cases:
            each = f"{part.rounds} of {part.seconds:g} s" if part.seconds else str(part.rounds)
            near = f"{share_placed(part, 'near'):.0%}"
            rows.append([f"`{name}`", each, near, part.date, part.commit, part.machine])
    return rows


def markdown(rows: Rows) -> str:
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows]
    return "\n".join([lines[0], "|" + "---|" * len(rows[0]), *lines[1:]])


def table(name: str, part: Part) -> Rows:
    if name in CURVES:
        return by_size(part, CURVES[name])
    return {"yardstick": yardstick, "limits": limits, "counts": counts}.get(name, comparisons)(part)


def blocks(results: Results) -> dict[str, str]:
    found = {name: markdown(table(name, part)) for name, part in results.items()}
    short = [f"- {name}: {line}." for name, part in results.items() for line in shortfalls(name, part)]
    found["runs"] = markdown(runs_made(results))
    if busy := [f"`{name}`" for name, part in results.items() if part.was_busy and part.cases]:
        found["notice"] = f"**Provisional:** the machine had other work during {', '.join(busy)}."
    return {"notice": ""} | found | {"shortfalls": "\n".join(short) or "Every aim is met."}


def rewrite(page: Path, contents: dict[str, str]) -> None:
    """Replaces what is between `<!-- begin NAME -->` and `<!-- end -->`."""

    def block(found: re.Match[str]) -> str:
        text = contents.get(found[1], "This has not been measured.")
        return "\n\n".join(filter(None, [f"<!-- begin {found[1]} -->", text, "<!-- end -->"]))

    page.write_text(re.sub(r"<!-- begin (\w+) -->.*?<!-- end -->", block, page.read_text(), flags=re.DOTALL))


def by_placement(verdict: Verdict) -> Iterable[str]:
    """The ratio in each placement alone, where another of the rival's ways may be the best."""
    for placement in PLACEMENTS:
        runs = {side: found for side, runs in verdict.case.runs.items() if (found := placed(runs, placement))}
        alone = next(verdicts(replace(verdict.case, aims=[verdict.aim], runs=runs)), None)
        yield f"{alone.times.median:.2f}" if alone else "–"


def terminal(name: str, part: Part) -> str:
    if name in ("limits", "counts"):
        rows = table(name, part)
    else:
        column = ["times, near / far", *(" / ".join(by_placement(it)) for it in all_verdicts(part))]
        rows = [[*row, cell] for row, cell in zip(comparisons(part), column)]
    rows = [[cell.replace("**", "").replace("`", "") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = [f"== {name}{' (the machine was busy)' if part.was_busy and part.cases else ''}"]
    lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    lines += dict.fromkeys(f"{side} failed: {why}" for case in part.cases for side, why in case.errors.items())
    return "\n".join([*lines, *(f"short: {line}" for line in shortfalls(name, part)), ""])
