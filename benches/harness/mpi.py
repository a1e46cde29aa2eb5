"""One MPI program through Open MPI: on our libucp, on UCX, and on Open MPI's own shared memory."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from .messages import MIB, SWEEP_LIMITS, SWEEP_TESTS, variables, warm_up_bytes
from .results import Aim
from .tools import QUICK_LOAD, Command, NoFigure, last, output, require_loaded
from .turns import Plan, fail, note

OB1 = "--mca pml ob1 --mca btl self,sm"
UCX = "--mca pml ucx --mca btl self --mca opal_common_ucx_tls any --mca opal_common_ucx_devices any"
SIZES = [8 << power for power in range(20)]
UCX_SETTINGS = ["UCX_MM_FIFO_ELEM_SIZE=512 UCX_RNDV_THRESH=inf", "UCX_RNDV_SCHEME=am"]


@dataclass
class Way:
    options: str
    # Where the libucp is that must carry the messages, if one must.
    directory: Path | None = None
    settings: str = ""
    wrapper: Command = ()

    def launch(self, plan: Plan, *program: str | Path) -> list[str]:
        command = plan.tools.mpirun(f"-n 2 --mca mpi_yield_when_idle 0 {self.options}", *program, wrapper=self.wrapper)
        lines = output(command, UCX_TLS="sm,self", **QUICK_LOAD, **variables(self.settings))
        if self.directory:
            require_loaded(last(lines, "library "), self.directory)
        return lines


def mpi(plan: Plan) -> None:
    """ping-pong and windows of messages through Open MPI, from 8 B to 4 MiB"""
    tools = plan.tools
    ucx = {setting or "UCX": Way(UCX, tools.open_mpi / "lib", setting) for setting in ["", *UCX_SETTINGS]}
    ob1 = {"ob1": Way(OB1), "ob1 without cma": Way(f"{OB1} --mca smsc ^cma --mca btl_sm_eager_limit 32768")}
    ours = Way("", tools.prefix / "lib", wrapper=[tools.bellwire, "exec", "--prefix", tools.prefix, "--"])
    aims = [Aim("libucp", "UCX", list(ucx), 1), Aim("libucp", "ob1", list(ob1), 1)]
    for test, unit in SWEEP_TESTS.items():
        for name in (f"{test}/{size}" for size in SIZES):
            plan.add(name, unit, {}, aims, SWEEP_LIMITS.get(name))
    cases = {f"{case.name}:{warm_up_bytes(case.size)}": case for case in plan.cases}
    if not cases:
        return
    program = tools.build_mpi("yardstick/mpi.c")
    witness = tools.build_mpi("yardstick/mpi.c", "-DWITNESS", "-rdynamic")

    def prove(way: Way) -> None:
        """Counting slows a send, so it has a launch of its own."""
        sent = int(last(way.launch(plan, witness, "0", f"tag_lat/{MIB}"), "sent "))
        if not (sent >= MIB if way.directory else sent == 0):
            raise NoFigure(f"{sent} bytes went through libucp")

    def turn(side: str, way: Way) -> None:
        if side in plan.cases[0].errors:
            return
        plan.hand_over_ns = None
        try:
            if side not in plan.cases[0].runs:
                prove(way)
            lines = way.launch(plan, program, str(plan.seconds), *cases)
            for name, case in cases.items():
                note(case, side, *map(float, last(lines, f"result {name} ").split()))
        except NoFigure as reason:
            fail(plan.cases, side, reason)

    plan.turns += [partial(turn, *way) for way in (ucx | {"libucp": ours} | ob1).items()]
