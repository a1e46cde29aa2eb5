"""Sides take turns, and a cache-line hand-over is timed between any two."""

import os
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from .results import Aim, Case, Count, Run
from .tools import NoFigure, Tools, figure_of

HAND_OVER = "limit/two_line_lat/8"
BUSY_CPUS = 0.15

Side = Callable[[], float]


@dataclass
class Plan:
    """A part fills this in, and builds what it needs meanwhile."""

    tools: Tools
    rounds: int
    seconds: float
    globs: list[str]
    cases: list[Case] = field(default_factory=list)
    counts: list[Count] = field(default_factory=list)
    turns: list[Callable[[], None]] = field(default_factory=list)
    hand_over_ns: float | None = None

    def wants(self, name: str) -> bool:
        return any(fnmatchcase(name, glob) for glob in self.globs)

    def limit(self, name: str) -> Side:
        return partial(figure_of, [self.tools.limits, name, str(self.seconds)])

    def add(self, name: str, unit: str, sides: dict[str, Side], aims: list[Aim], limit: str | None = None) -> None:
        """`limit` is one of the sides, or else a case of `limits.c`."""
        if self.wants(name):
            self.cases.append(case := Case(name, unit, aims, limit))
            sides = sides | {limit: self.limit(limit)} if limit and limit not in sides else sides
            self.turns += [partial(self.run_side, case, *side) for side in sides.items()]

    def run_side(self, case: Case, name: str, side: Side) -> None:
        if name in case.errors:
            return
        hand_over = partial(figure_of, [self.tools.limits, HAND_OVER, "0.004"])
        before, self.hand_over_ns = self.hand_over_ns or hand_over(), None
        try:
            figure = side()
        except NoFigure as reason:
            fail([case], name, reason)
            return
        self.hand_over_ns = hand_over()
        note(case, name, figure, before, self.hand_over_ns)

    def run(self, title: str) -> bool:
        """Returns whether the machine was busy. A round visits every case, so all see the CPUs placed each way."""
        start_s, others_s = time.monotonic(), others_cpu_s()
        for number in range(self.rounds):
            if sys.stderr.isatty():
                print(f"{title}: round {number + 1} of {self.rounds}", end="\r", file=sys.stderr)
            for turn in self.turns[:: -1 if number % 2 else 1]:
                turn()
        return others_cpu_s() - others_s > BUSY_CPUS * (time.monotonic() - start_s)


def others_cpu_s() -> float:
    """The CPU time of all programs but ours."""
    user, nice, system = map(int, Path("/proc/stat").read_text().split()[1:4])
    return (user + nice + system) / os.sysconf("SC_CLK_TCK") - sum(os.times()[:4])


def note(case: Case, side: str, figure: float, before_ns: float, after_ns: float) -> None:
    case.runs.setdefault(side, []).append(Run(float(f"{figure:.4g}"), round(before_ns), round(after_ns)))


def fail(cases: Iterable[Case], side: str, reason: NoFigure) -> None:
    """A side that has failed once has no figure at all."""
    for case in cases:
        case.errors[side] = str(reason)
        case.runs.pop(side, None)
