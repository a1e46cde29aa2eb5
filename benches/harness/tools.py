"""Installs and builds what the parts need, each on first use, and runs programs."""

import hashlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

BENCHES = Path(__file__).resolve().parent.parent
ROOT = BENCHES.parent
CACHE = Path(os.environ.get("BELLWIRE_CACHE") or Path(os.environ.get("TMPDIR") or "/tmp", "bellwire-cache")).resolve()
LIBRARY = "libucp.so.0"
MATPLOTLIB = "3.11.2"
HUNG_AFTER_S = 40
# UCX otherwise takes 0.4 s to patch the C library as it loads, which is before anything is timed.
QUICK_LOAD = {"UCX_MEM_MMAP_HOOK_MODE": "reloc"}

Command = Sequence[str | Path]


class NoFigure(Exception):
    """A run failed, hung or met something unsupported."""


def call(*command: str | Path) -> str:
    """Runs a step of the preparation, whose failure ends everything."""
    if not shutil.which(command[0]):
        sys.exit(f"{command[0]} is not installed")
    done = subprocess.run(command, check=False, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    return done.stdout.strip() if done.returncode == 0 else sys.exit(f"{shlex.join(map(str, command))} failed")


def install(script: str, *arguments: str | Path) -> str:
    """Runs a script that has the installers of CI."""
    return call("bash", "-ec", f"source .ci/toolchain; source .ci/mpi; {script}", "bash", *arguments)


def output(command: Command, **variables: str) -> list[str]:
    """The lines that a measuring program prints. It inherits no setting of a rival's."""
    dropped = ("UCX_", "OMPI_", "FI_", "LD_BIND_NOW")
    env = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    env |= {"UCX_NET_DEVICES": "lo", "BELLWIRE_NET_DEVICES": "lo"} | variables
    try:  # The ranks die with the process that a timeout kills.
        done = subprocess.run(
            command,
            check=False,
            env=env,
            text=True,
            errors="replace",
            capture_output=True,
            stdin=subprocess.DEVNULL,
            timeout=HUNG_AFTER_S,
        )
    except subprocess.TimeoutExpired:
        raise NoFigure(f"no result in {HUNG_AFTER_S} s") from None
    if done.returncode == 128 + signal.SIGALRM:
        raise NoFigure("hung")
    if done.returncode:
        said = [line.strip() for line in (done.stderr or done.stdout).splitlines() if line.strip("- ")]
        raise NoFigure(f"exit status {done.returncode}: {' '.join(said)[:300]}")
    return done.stdout.splitlines()


def last(lines: list[str], prefix: str) -> str:
    """The rest of the last line that starts with `prefix`."""
    for line in reversed(lines):
        if line.startswith(prefix):
            return line.removeprefix(prefix)
    raise NoFigure(f"it printed no line that starts with {prefix!r}")


def figure_of(command: Command, **variables: str) -> float:
    return float(last(output(command, **variables), "result "))


def require_loaded(loaded: str, directory: Path) -> None:
    if not (directory / LIBRARY).samefile(loaded):
        raise NoFigure(f"the loader chose {loaded}")


def cached(name: str, sources: list[Path], *settings: str) -> Path:
    """Where the program goes that is built from these."""
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources) + repr(settings).encode())
    CACHE.mkdir(parents=True, exist_ok=True)
    return CACHE / f"{name}-{digest.hexdigest()[:12]}"


def build_c(source: str, *flags: str) -> Path:
    path = BENCHES / source
    compiler = [*shlex.split(os.environ.get("CC", "cc")), "-std=gnu11", "-O2", "-Wall", "-Wextra"]
    program = cached(path.stem, [path, *sorted(path.parent.glob("*.h"))], *compiler, *flags)
    if not program.exists():
        call(*compiler, path, *flags, "-o", new := program.with_suffix(f".{os.getpid()}"))
        new.rename(program)
    return program


def build_rust(*arguments: str | Path) -> Path:
    lines = call("cargo", "build", "--release", "--locked", "--message-format=json-render-diagnostics", *arguments)
    return next(Path(path) for line in lines.splitlines() if (path := json.loads(line).get("executable")))


@dataclass
class Tools:
    """What the user has ready built is given, and the rest is None."""

    given_bellwire: Path | None = None
    given_prefix: Path | None = None
    given_programs: Path | None = None
    given_ucx: Path | None = None

    @cached_property
    def bellwire(self) -> Path:
        return self.given_bellwire or build_rust("--bin", "bellwire")

    @cached_property
    def prefix(self) -> Path:
        if self.given_prefix:
            return self.given_prefix
        prefix = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "benches-prefix"
        call("host/ucx/install", "--no-verbs", prefix)
        return prefix

    def program(self, name: str) -> Path:
        """One of those in `benches/src/bin`."""
        return self.given_programs / name if self.given_programs else build_rust("-pbellwire-benches", "--bin", name)

    @cached_property
    def open_mpi(self) -> Path:
        return Path(install('need_program ip iproute2; need_open_mpi; echo "$open_mpi"'))

    @cached_property
    def ucx(self) -> Path:
        return self.given_ucx or self.open_mpi

    @cached_property
    def ucp(self) -> Path:
        # Lazy binding lets a library that lacks a symbol run the cases that do not call it.
        return build_c(
            "yardstick/ucp.c",
            f"-isystem{self.ucx}/include",
            f"-L{self.ucx}/lib",
            f"-l:{LIBRARY}",
            "-ldl",
            f"-Wl,-z,lazy,-rpath-link,{self.ucx}/lib",
        )

    @cached_property
    def limits(self) -> Path:
        return build_c("yardstick/limits.c")

    def build_mpi(self, source: str, *flags: str) -> Path:
        lib = self.open_mpi / "lib"
        return build_c(
            source,
            f"-isystem{self.open_mpi}/include",
            f"-L{lib}",
            "-lmpi",
            "-ldl",
            *flags,
            f"-Wl,--allow-shlib-undefined,-rpath,{lib}",
        )

    def mpirun(self, options: str, *program: str | Path, wrapper: Command = ()) -> Command:
        """Open MPI's launcher cannot be kept to loopback while there is another interface, so it gets a namespace."""
        namespace = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
        script = 'PATH=$PATH:/usr/sbin:/sbin ip link set lo up && exec "$@"'
        # The launcher must end its ranks before `output` loses patience and kills only the launcher.
        patience = ["timeout", "-k", "3", str(HUNG_AFTER_S - 5)]
        # The programs pin their own ranks, as `bellwire perf` does.
        options = f"--allow-run-as-root --bind-to none --map-by :oversubscribe {options}"
        launcher = self.open_mpi / "bin/mpirun"
        return [*namespace, "sh", "-c", script, "sh", *patience, *wrapper, launcher, *options.split(), *program]

    @cached_property
    def fabric(self) -> Path:
        """Debian has the headers. The library that runs is the newer one that comes with Open MPI."""
        install("need_package libfabric-dev")
        return build_c("yardstick/fabric.c", "-lfabric", f"-Wl,--disable-new-dtags,-rpath,{self.open_mpi}/lib")

    @cached_property
    def iceoryx2(self) -> Path:
        package = BENCHES / "iceoryx2"
        sources = [
            package / name for name in ("Cargo.toml", "Cargo.lock", "src/main.rs", "../src/bin/threads/timing.rs")
        ]
        program = cached("iceoryx2", sources)
        if not program.exists():
            shutil.copy(build_rust("--manifest-path", sources[0], "--target-dir", CACHE / "iceoryx2"), program)
        return program

    @cached_property
    def plotting_python(self) -> Path:
        environment = CACHE / f"matplotlib-{MATPLOTLIB}"
        make = f'make() {{ python3 -m venv "$1" && "$1/bin/pip" -q install --no-compile matplotlib=={MATPLOTLIB}; }}'
        install(f'{make}; fill_once "$1" make', environment)
        return environment / "bin/python"
