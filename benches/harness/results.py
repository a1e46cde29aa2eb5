"""The results file. It keeps every run, and all ratios are worked out from those."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

VERSION = 1


class Run(NamedTuple):
    """A figure, and the time of a cache-line hand-over on either side of it."""

    figure: float
    before_ns: float
    after_ns: float


@dataclass
class Aim:
    """One of our sides against a rival, which counts with the best of its ways."""

    ours: str
    rival: str
    ways: list[str]
    target: float
    # Reaching this share of the case's limit, while not behind the rival, also meets the target.
    enough_of_limit: float | None = None


@dataclass
class Case:
    name: str
    unit: str
    aims: list[Aim]
    limit: str | None = None
    runs: dict[str, list[Run]] = field(default_factory=dict)
    # Why a side has no runs.
    errors: dict[str, str] = field(default_factory=dict)

    @property
    def stem(self) -> str:
        return self.name.rpartition("/")[0]

    @property
    def size(self) -> int:
        return int(self.name.rpartition("/")[2])


@dataclass
class Count:
    name: str
    instructions: float
    target: int | None


@dataclass
class Part:
    machine: str
    commit: str
    date: str
    rounds: int
    seconds: float
    # Whether other programs took much CPU time meanwhile.
    was_busy: bool
    cases: list[Case]
    counts: list[Count]


Results = dict[str, Part]


def read(path: Path) -> Results:
    def case(fields: dict[str, Any]) -> Case:
        runs = {side: [Run(*run) for run in runs] for side, runs in fields["runs"].items()}
        fields.update(aims=[Aim(**aim) for aim in fields["aims"]], runs=runs)
        return Case(**fields)

    def part(fields: dict[str, Any]) -> Part:
        fields.update(cases=list(map(case, fields["cases"])), counts=[Count(**count) for count in fields["counts"]])
        return Part(**fields)

    if not path.exists():
        return {}
    file = json.loads(path.read_text())
    if file.get("version") != VERSION:
        raise SystemExit(f"{path} has version {file.get('version')}, and only {VERSION} is understood")
    return {name: part(fields) for name, fields in file["parts"].items()}


def merge(path: Path, name: str, part: Part) -> None:
    """Replaces one part, and leaves the others as they are."""
    parts = {name: asdict(part) for name, part in sorted((read(path) | {name: part}).items())}
    text = json.dumps({"version": VERSION, "parts": parts}, separators=(",", ":"))
    # A line for each case. Inside a string, the quotes would be escaped.
    path.with_suffix(".new").write_text(text.replace('{"name":', '\n{"name":') + "\n")
    path.with_suffix(".new").replace(path)
