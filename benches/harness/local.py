"""The parts that run the programs in `benches/src/bin`."""

import json
from functools import partial
from pathlib import Path

from .ratios import NOT_BEHIND
from .results import Aim, Count
from .tools import call, figure_of, install
from .turns import HAND_OVER, Plan, Side

RINGS = {
    "rtrb": ["spsc_lat/8", "spsc_rate/8", "spsc_rate/32"],
    "ArrayQueue": ["mpsc_lat/8", "mpsc_rate/8", "mpsc_contended/8"],
}

# Each case of `scale`, with its lesser number of items.
SCALES = {
    "shm/peers": 256,
    "tcp/peers": 256,
    "shm/posted": 4096,
    "shm/unexpected": 4096,
    "shm/regions": 4096,
    "shm/message_mib": 16,
    "tcp/message_mib": 16,
}
# Tables double and outgrow caches, which may cost this much. A pass over all items for each would give 0.1.
IN_PROPORTION = 0.5


def side(plan: Plan, program: Path, name: str, case: str) -> Side:
    return partial(figure_of, [program, name, case, str(plan.seconds)])


def threads(plan: Plan) -> None:
    """two threads with a worker each, beside one"""
    program = plan.tools.program("threads")
    names = {"one thread": "one", "two threads": "two", "two processes": "processes"}
    sides = {title: side(plan, program, name, "loopback") for title, name in names.items()}
    plan.add(
        "loopback/tag_rate/8", "Mmsg/s", sides, [Aim("two threads", "one thread", ["one thread"], 1.9)], "two processes"
    )


def rings(plan: Plan) -> None:
    """our rings beside rtrb and crossbeam's ArrayQueue"""
    program = plan.tools.program("threads")
    for rival, cases in RINGS.items():
        for case in cases:
            unit, limit = ("ns", HAND_OVER) if "_lat" in case else ("Mmsg/s", "limit/ring_rate/8")
            sides = {"ring": side(plan, program, "bellwire", case), rival: side(plan, program, rival, case)}
            plan.add(case, unit, sides, [Aim("ring", rival, [rival], NOT_BEHIND)], limit)


def scale(plan: Plan) -> None:
    """time and memory for each item, with ten times as many"""
    program = plan.tools.program("scale")
    for case, few in SCALES.items():
        for figure, unit in (("time", "ns"), ("memory", "bytes")):
            sides: dict[str, Side] = {
                f"{items:,}": partial(figure_of, [program, case, str(items), figure]) for items in (10 * few, few)
            }
            more, fewer = sides
            plan.add(f"{case}/{figure}/{few}", unit, sides, [Aim(more, fewer, [fewer], IN_PROPORTION)])


def counts(plan: Plan) -> None:
    """instructions on the hot paths, which need no quiet machine"""
    install("need_program valgrind valgrind")
    program = plan.tools.program("counts")

    def count() -> None:
        found = (Count(**json.loads(line)) for line in call(program, "--json").splitlines())
        plan.counts += [count for count in found if plan.wants(count.name)]

    plan.rounds = 1
    plan.turns.append(count)
