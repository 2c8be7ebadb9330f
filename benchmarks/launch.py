"""Times launches of `true` beside other launchers in one run, and prints the table in Markdown."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tables import print_table
from tests.support.hosts import Hosts, why_no_hosts

# A contender is some commands that run at once.
Contenders = dict[str, list[list[str]]]

HOSTS = 4


def milliseconds(commands: list[list[str]]) -> float:
    began = time.perf_counter()
    processes = [
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=sys.stderr)
        for command in commands
    ]
    # Without a timeout, which would make this poll.
    if any([process.wait() for process in processes]):  # noqa: C419
        sys.exit(f"{commands} failed")
    return (time.perf_counter() - began) * 1000


def compare(case: str, contenders: Contenders, rounds: int) -> None:
    """The contenders take turns, so that all meet the same noise. The first is ours."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(rounds + 1):
        for name, commands in contenders.items():
            if name != "torchrun" or number < 3:  # It takes seconds.
                times[name].append(milliseconds(commands))
    medians = {name: statistics.median(taken[1:]) for name, taken in times.items()}
    ours = next(iter(medians.values()))
    rows = [(name, f"{median:.1f}", f"{ours / median:.3g}") for name, median in medians.items()]
    print_table([case, "Milliseconds", "hvdrun's time over that"], rows)


def compare_locally() -> None:
    peers = Path(os.environ["HVDRUN_PEERS"])
    open_mpi = [f"{peers}/openmpi/bin/mpirun", "--allow-run-as-root", "--oversubscribe"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    contenders = {
        "hvdrun": [["hvdrun", "-np", "2", "true"]],
        "MPICH": [[f"{peers}/mpich/bin/mpirun", "-np", "2", "true"]],
        "Open MPI": [[*open_mpi, "-np", "2", "true"]],
        "torchrun": [[*torchrun, "--nproc-per-node=2", "--no-python", "true"]],
    }
    compare("2 local ranks", contenders, 60)


def compare_over_ssh(names: list[str]) -> None:
    contenders = {
        "hvdrun": [["hvdrun", "-H", ",".join(f"{name}:1" for name in names), "true"]],
        "`ssh HOST true`, in parallel": [["ssh", name, "true"] for name in names],
    }
    compare(f"{len(names)} test hosts", contenders, 15)


def main() -> None:
    if len(sys.argv) > 1:
        return compare_over_ssh(sys.argv[1:])
    with tempfile.TemporaryDirectory() as records:
        os.environ["HVDRUN_STATE_DIR"] = records
        compare_locally()
        if reason := why_no_hosts():
            return print(f"not timed over ssh: {reason}", file=sys.stderr)
        with Hosts(HOSTS) as hosts:
            subprocess.run(hosts.command([sys.executable, __file__, *hosts.names]), check=True)


if __name__ == "__main__":
    main()
