"""Our collectives beside Open MPI's."""

from functools import partial

from .messages import MIB, perf
from .mpi import OB1, UCX
from .results import Aim
from .tools import QUICK_LOAD, figure_of
from .turns import HAND_OVER, Plan, Side

WAYS = {
    "ob1": OB1,
    "ob1 without cma": f"{OB1} --mca smsc ^cma",
    "coll sm": f"{OB1} --mca coll_sm_priority 100",
    "UCX": UCX,
    "UCC": f"{UCX} --mca coll_ucc_enable 1 --mca coll_ucc_priority 100",
}
# It spins even with yielding on, so that with more ranks than cores it is ten times slower than the others.
NEVER_YIELDS = "coll sm"
# A short call is as quick as it can be at 1.15 hand-overs.
ENOUGH_OF_LIMIT = 1 / 1.15
# The test, its ranks and bytes, how many times faster it should be, and a fixed number of calls or 0.
CASES = [
    ("barrier", 2, 0, 1.5, 0),
    ("allreduce", 2, 8, 1.5, 0),
    ("allreduce", 2, MIB, 1.3, 0),
    ("bcast", 2, MIB, 1.3, 0),
    ("barrier", 16, 0, 1, 10_000),
]


def collectives(plan: Plan) -> None:
    """barrier, allreduce and broadcast, beside Open MPI at its best"""
    program = plan.tools.build_mpi("collectives/mpi.c")
    for test, ranks, size, target, calls in CASES:
        launch = f"-n {ranks} --mca mpi_yield_when_idle {int(ranks > 2)}"
        arguments = [test, str(size), str(plan.seconds), str(calls)]
        ways = {name: way for name, way in WAYS.items() if ranks == 2 or name != NEVER_YIELDS}
        sides: dict[str, Side] = {
            name: partial(figure_of, plan.tools.mpirun(f"{launch} {way}", program, *arguments), **QUICK_LOAD)
            for name, way in ways.items()
        }
        options = [
            f"--test={test}",
            f"--size={size or 8}",
            f"--ranks={ranks}",
            *([f"--calls={calls}"] if calls else []),
        ]
        sides["native"] = perf(plan, "ns", *options)
        aim = Aim("native", "Open MPI", list(ways), target, ENOUGH_OF_LIMIT)
        plan.add(f"{ranks} ranks/{test}/{size}", "ns", sides, [aim], HAND_OVER if ranks == 2 and size <= 8 else None)
