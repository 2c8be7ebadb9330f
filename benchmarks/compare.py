"""Times allreduce on hvdrun and its peers in one run, and prints the table in Markdown."""

from __future__ import annotations

import argparse
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import uuid
from importlib import metadata
from pathlib import Path
from typing import Callable

import horovod

HERE = Path(__file__).resolve().parent
SIZES = {"4 B": 4, "4 KiB": 4 << 10, "256 KiB": 256 << 10, "4 MiB": 4 << 20, "64 MiB": 64 << 20}
ENVIRONMENT = {
    **os.environ,
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_btl": "self,sm",
    "GLOO_SOCKET_IFNAME": "lo",
}

Command = Callable[[], "list[str]"]


def output_of(command: list[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT, timeout=900)
    if done.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def compile_against(prefix: Path, library: str, program: Path, *flags: str) -> str:
    paths = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib"]
    source = str(HERE / "allreduce.c")
    output_of(["cc", "-O2", *flags, *paths, source, "-o", str(program), f"-l{library}"])
    return str(program)


def contenders(peers: Path, ranks: int, scratch: Path) -> dict[str, Command]:
    ours = compile_against(Path(horovod.__file__).parent, "hvd", scratch / "hvd")
    hvdrun = ["hvdrun", "-np", str(ranks)]
    commands: dict[str, Command] = {"hvdrun, from C": lambda: [*hvdrun, ours]}

    def add_mpi(title: str, name: str, *options: str) -> None:
        mpirun = str(peers / name / "bin/mpirun")
        program = compile_against(peers / name, "mpi", scratch / name, "-DUSE_MPI")
        version = re.findall(r"\d+\.\d+(?:\.\d+)?", output_of([mpirun, "--version"]))[0]
        commands[f"{title} {version}, from C"] = lambda: [
            mpirun,
            *options,
            "-np",
            str(ranks),
            program,
        ]

    def from_torch(library: str) -> Command:
        script = [sys.executable, str(HERE / "allreduce_torch.py"), library]
        return lambda: [*hvdrun, *script, str(scratch / uuid.uuid4().hex)]

    crowded = ranks > len(os.sched_getaffinity(0))
    add_mpi("Open MPI", "openmpi", "--oversubscribe" if crowded else "--use-hwthread-cpus")
    add_mpi("MPICH", "mpich")
    commands["hvdrun, from PyTorch"] = from_torch("hvdrun")
    commands[f"Gloo, from PyTorch {metadata.version('torch')}"] = from_torch("gloo")
    return commands


def measure(command: list[str]) -> list[float]:
    text = output_of([*command, *map(str, SIZES.values())])
    found = dict(re.findall(r"(\d+) ([\d.]+)$", text, re.MULTILINE))
    return [float(found[str(size)]) for size in SIZES.values()]


def print_row(title: str, values: list[float], digits: int = 3) -> None:
    cells = [f"{v:.{max(0, digits - 1 - math.floor(math.log10(v)))}f}" for v in values]
    print(f"| {title} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, required=True, help="holds openmpi/ and mpich/")
    parser.add_argument("-np", type=int, default=2, help="ranks, all on this host (default 2)")
    parser.add_argument("--rounds", type=int, default=7, help="turns for each (default 7)")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        commands = contenders(options.peers, options.np, Path(scratch))
        # Taking turns spreads the machine's moods over all of them.
        rounds = [[measure(make()) for make in commands.values()] for _ in range(options.rounds)]
    medians = [[statistics.median(times) for times in zip(*runs)] for runs in zip(*rounds)]

    print(f"| Microseconds, {options.np} ranks | {' | '.join(SIZES)} |")
    print("|---|" + "---:|" * len(SIZES))
    for title, row in zip(commands, medians):
        print_row(title, row)
    ours, open_mpi, mpich, ours_torch, gloo = medians
    print_row("hvdrun ÷ the faster MPI", [a / min(b) for a, *b in zip(ours, open_mpi, mpich)], 2)
    print_row("hvdrun ÷ Gloo", [a / b for a, b in zip(ours_torch, gloo)], 2)


if __name__ == "__main__":
    main()
