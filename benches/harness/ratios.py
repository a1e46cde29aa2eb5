"""From runs to ratios and verdicts.

A virtual machine's CPUs share a cache one second and not the next, which changes a figure up to five times. So only
runs that saw a like cache-line hand-over are compared.
"""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from .results import Aim, Case, Run

ALIKE = 1.3  # Hand-overs within this factor count as one placement of the CPUs.
NEAR_NS = 200  # A quicker hand-over means that they share a cache.
NOT_BEHIND = 0.95  # UCX measured against itself is usually within 5%.
STEP = 1.15
PLACEMENTS = ("near", "far")


@dataclass
class Ratio:
    """The median and the quartiles over pairs of runs."""

    low: float
    median: float
    high: float
    # If no pair was alike, those count that were both near or both far, or else all.
    is_paired: bool


@dataclass
class Verdict:
    case: Case
    aim: Aim
    way: str
    times: Ratio
    of_limit: Ratio | None
    is_met: bool


def times_better(ours: list[Run], theirs: list[Run], unit: str) -> Ratio:
    pairs = [(a, b) for a in ours for b in theirs]
    alike = [(a, b) for a, b in pairs if max(ns := a[1:] + b[1:]) <= ALIKE * min(ns)]
    roughly = [(a, b) for a, b in pairs if len({ns < NEAR_NS for ns in a[1:] + b[1:]}) == 1]
    sign = 1 if unit.endswith("/s") else -1
    ratios = [(max(a.figure, 1e-9) / max(b.figure, 1e-9)) ** sign for a, b in alike or roughly or pairs]
    low, median, high = statistics.quantiles(ratios, method="inclusive") if ratios[1:] else ratios * 3
    return Ratio(low, median, high, bool(alike))


def placed(runs: list[Run], placement: str) -> list[Run]:
    return [run for run in runs if all((ns < NEAR_NS) == (placement == "near") for ns in run[1:])]


def median_in(runs: list[Run], placement: str) -> float | None:
    figures = [run.figure for run in placed(runs, placement)]
    return statistics.median(figures) if figures else None


def best_way(case: Case, aim: Aim) -> str:
    best, *others = (way for way in aim.ways if way in case.runs)
    for way in others:
        if times_better(case.runs[way], case.runs[best], case.unit).median > 1:
            best = way
    return best


def verdicts(case: Case) -> Iterator[Verdict]:
    """One for each aim whose sides have run."""
    for aim in case.aims:
        if aim.ours not in case.runs or case.runs.keys().isdisjoint(aim.ways):
            continue
        ours, way = case.runs[aim.ours], best_way(case, aim)
        times = times_better(ours, case.runs[way], case.unit)
        of_limit = times_better(ours, case.runs[case.limit], case.unit) if case.limit in case.runs else None
        is_met = times.median >= aim.target
        if aim.enough_of_limit and of_limit:
            is_met |= of_limit.median >= aim.enough_of_limit and times.median >= NOT_BEHIND
        yield Verdict(case, aim, way, times, of_limit, is_met)


def steps(cases: list[Case], side: str) -> Iterator[tuple[Case, Case, float]]:
    """Neighbouring sizes, and how many times as long a message of the second takes, where that is a step.

    A longer message should take no less time, and no more than in proportion. It is a step if the median is 15% outside
    that, and three pairs of runs in four are outside at all.
    """

    def time_of(case: Case) -> list[Run]:
        runs = case.runs[side]
        return [run._replace(figure=case.size / run.figure) for run in runs] if case.unit == "GB/s" else runs

    for short, long in pairwise(case for case in cases if side in case.runs):
        if short.stem == long.stem:
            growth, most = times_better(time_of(short), time_of(long), "ns"), long.size / short.size
            rises, falls = (
                growth.median > STEP * most and growth.low > most,
                growth.median < 1 / STEP and growth.high < 1,
            )
            if growth.is_paired and (rises or falls):
                yield short, long, growth.median
