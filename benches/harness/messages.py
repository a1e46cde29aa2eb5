"""The parts that measure two processes: Bellwire beside UCX, other libraries and the machine's limits."""

import json
from functools import partial
from pathlib import Path

from .ratios import NOT_BEHIND
from .results import Aim
from .tools import BENCHES, CACHE, QUICK_LOAD, Command, call, figure_of, last, output, require_loaded
from .turns import HAND_OVER, Plan, Side

KIB, MIB = 1 << 10, 1 << 20
NEAR_LIMIT = 0.85
NATIVE_FIELDS = {"ns": ("latency_ns", 1), "Mmsg/s": ("messages_per_s", 1e6), "GB/s": ("bytes_per_s", 1e9)}

# The last size of each of our ways to send: in the slot, by a plain copy, in one frame, and without waiting.
THRESHOLDS = [32, 2 * KIB - 8, 8 * KIB, 64 * KIB]
SWEEP = sorted({8 << power for power in range(22)} | {size + more for size in THRESHOLDS for more in (0, 8)})
SWEEP_TESTS = {"tag_lat": "ns", "tag_bw": "GB/s"}
SWEEP_LIMITS = {"tag_lat/8": HAND_OVER, f"tag_bw/{MIB}": f"limit/cma_halves/{MIB}"}
# Settings that make UCX faster, and the sizes at which each may.
UCX_SETTINGS = {
    "UCX_MM_FIFO_ELEM_SIZE=512": range(128, 512),
    "UCX_MM_FIFO_ELEM_SIZE=1152": range(512, KIB + 1),
    "UCX_MM_FIFO_SIZE=1024": range(256, 4 * KIB + 1),
    "UCX_RNDV_THRESH=inf": range(8 * KIB, 2 * MIB + 1),
    "UCX_RNDV_SCHEME=am": range(128 * KIB, 16 * MIB + 1),
}


def warm_up_bytes(size: int) -> int:
    """Enough to go round a ring in each direction, since its pages fault when they are first used."""
    return 6 * MIB if size > THRESHOLDS[0] else 0


def variables(settings: str) -> dict[str, str]:
    return dict(setting.split("=") for setting in settings.split())


def run_perf(command: Command, unit: str) -> float:
    field, scale = NATIVE_FIELDS[unit]
    return float(json.loads("{" + last(output(command), "{"))[field]) / scale


def perf(plan: Plan, unit: str, *options: str) -> Side:
    return partial(run_perf, [plan.tools.bellwire, "perf", "--json", f"--seconds={plan.seconds}", *options], unit)


def native(plan: Plan, case: str, unit: str, *options: str) -> Side:
    transport, test, size = case.split("/")
    return perf(plan, unit, f"--transport={transport}", f"--test={test}", f"--size={size}", *options)


def run_library(command: Command, directory: Path, settings: dict[str, str]) -> float:
    lines = output(command, LD_LIBRARY_PATH=str(directory), **settings)
    figure, loaded = last(lines, "result ").split(" ", 1)
    require_loaded(loaded, directory)
    return float(figure)


def add_beside_ucx(
    plan: Plan,
    case: str,
    unit: str,
    targets: dict[str, float],
    settings: list[str],
    limit: str | None,
    enough_of_limit: float | None = None,
    warm_up: int = 0,
) -> None:
    def library(prefix: Path, settings: dict[str, str]) -> Side:
        return partial(run_library, [plan.tools.ucp, case, str(plan.seconds), str(warm_up)], prefix / "lib", settings)

    # Loading quickly leaves work for `ucp_init`, which these two cases would count.
    load = {} if case.split("/")[1] in ("startup", "endpoint_bytes") else QUICK_LOAD
    sides = {setting or "UCX": library(plan.tools.ucx, load | variables(setting)) for setting in ["", *settings]}
    aims = [Aim(ours, "UCX", list(sides), target, enough_of_limit) for ours, target in targets.items()]
    if "native" in targets:
        sides["native"] = native(plan, case, unit, f"--warm-up={warm_up}")
    sides["libucp"] = library(plan.tools.prefix, {})
    plan.add(case, unit, sides, aims, limit)


def yardstick(plan: Plan) -> None:
    """the cases of yardstick/targets, through the safe API and through libucp"""
    units = dict(line.split() for line in output([plan.tools.ucp], LD_LIBRARY_PATH=str(plan.tools.ucx / "lib")))
    for line in (BENCHES / "yardstick/targets").read_text().splitlines():
        if not line.startswith("#"):
            case, *cells = line.split()
            native_target, drop_in_target, limit, *settings = (None if cell == "-" else cell for cell in cells)
            targets = {side: float(it) for side, it in [("native", native_target), ("libucp", drop_in_target)] if it}
            add_beside_ucx(plan, case, units[case], targets, list(filter(None, settings)), limit, NEAR_LIMIT)


def sweep(plan: Plan) -> None:
    """latency and bandwidth from 8 B to 16 MiB, beside UCX"""
    for test, unit in SWEEP_TESTS.items():
        for size in SWEEP:
            settings = [setting for setting, sizes in UCX_SETTINGS.items() if size in sizes]
            targets = {"native": NOT_BEHIND, "libucp": NOT_BEHIND}
            limit = SWEEP_LIMITS.get(f"{test}/{size}")
            add_beside_ucx(plan, f"shm/{test}/{size}", unit, targets, settings, limit, warm_up=warm_up_bytes(size))


def allocator(plan: Plan) -> None:
    """bandwidth between buffers from our allocator, beside two CPUs that each copy half"""
    case, limit = f"shm/tag_bw/{MIB}", f"limit/map_halves/{MIB}"
    sides = {"allocator": native(plan, case, "GB/s", "--allocator")}
    plan.add(case, "GB/s", sides, [Aim("allocator", limit, [limit], NEAR_LIMIT)], limit)


def rivals(plan: Plan) -> None:
    """8-byte latency beside iceoryx2 and libfabric's shm provider"""
    case, seconds = "shm/tag_lat/8", str(plan.seconds)
    sides: dict[str, Side] = {
        f"libfabric, {kind}": partial(figure_of, [plan.tools.fabric, kind, seconds], FI_PROVIDER="shm")
        for kind in ("tagged", "plain")
    }
    aims = [Aim("native", "iceoryx2", ["iceoryx2"], NOT_BEHIND), Aim("native", "libfabric", list(sides), NOT_BEHIND)]
    sides["iceoryx2"] = partial(figure_of, [plan.tools.iceoryx2, CACHE / "iceoryx2-files", seconds])
    plan.add(case, "ns", sides | {"native": native(plan, case, "ns")}, aims, HAND_OVER)


def limits(plan: Plan) -> None:
    """what the machine does with no library in the way"""
    for name, unit in map(str.split, call(plan.tools.limits).splitlines()):
        plan.add(name, unit, {}, [], name)
