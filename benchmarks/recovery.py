"""Times an elastic job's recovery from SIGKILL beside torchrun's restart, and the cost of a commit.

A recovery lasts from the signal until every rank of the next generation has finished a step.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tables import print_table

WORKER = str(Path(__file__).with_name("recovery_worker.py"))
TIMEOUT = 120


class Step(NamedTuple):
    time: float
    pid: int
    generation: int
    rank: int
    size: int
    number: int


class Job:
    """Follows the steps that a job's ranks report."""

    def __init__(self, process: subprocess.Popen[bytes], folder: Path) -> None:
        self._process, self._folder = process, folder
        self._offset = 0
        self._firsts: dict[int, dict[int, Step]] = {}  # By generation and rank.
        self.latest: dict[int, int] = {}  # Each generation's last step.

    def first_steps(self, after: int, size: int | None = None) -> list[Step]:
        """Those of the ranks of a later generation, once all have taken one."""
        deadline = time.monotonic() + TIMEOUT
        while time.monotonic() < deadline and self._process.poll() is None:
            time.sleep(0.3)  # The ranks note the times, so looking seldom only spares them.
            self._read()
            for generation, ranks in sorted(self._firsts.items()):
                steps = [ranks[rank] for rank in sorted(ranks)]
                if generation > after and len(steps) == steps[0].size == (size or len(steps)):
                    return steps
        output = (self._folder / "output").read_text(errors="replace")
        raise SystemExit(f"the job made no progress:\n{output[-4000:]}")

    def _read(self) -> None:
        with open(self._folder / "steps", "rb") as file:
            file.seek(self._offset)
            lines = file.read().split(b"\n")[:-1]
        for line in lines:
            self._offset += len(line) + 1
            step = Step(*json.loads(line))
            self._firsts.setdefault(step.generation, {}).setdefault(step.rank, step)
            self.latest[step.generation] = step.number


@contextlib.contextmanager
def running(launcher: list[str], mode: str) -> Iterator[tuple[subprocess.Popen[bytes], Path]]:
    with tempfile.TemporaryDirectory(prefix="hvdrun-recovery-") as name:
        folder = Path(name)
        (folder / "steps").touch()
        env = {**os.environ, "OMP_NUM_THREADS": "1", "HVDRUN_STATE_DIR": name}
        with open(folder / "output", "wb") as output:
            command = [*launcher, WORKER, mode, name]
            process = subprocess.Popen(command, stdout=output, stderr=output, env=env)
        try:
            yield process, folder
        finally:
            process.terminate()
            process.wait(TIMEOUT)


def time_recoveries(launcher: list[str], mode: str, ranks: int, kills: int) -> list[float]:
    times = []
    with running(launcher, mode) as (process, folder):
        job, generation = Job(process, folder), -1
        for kill in range(kills):
            whole = job.first_steps(generation, ranks)
            start = time.monotonic()
            os.kill(whole[kill % ranks].pid, signal.SIGKILL)
            resumed = job.first_steps(whole[0].generation)
            if resumed[0].number < job.latest[whole[0].generation]:
                raise SystemExit(f"{mode} lost its progress")
            times.append(max(step.time for step in resumed) - start)
            generation = whole[0].generation
            print(f"{mode}: {times[-1]:.3f} s", file=sys.stderr)
    return times


def print_recoveries(ranks: int, kills: int) -> None:
    elastic = ["hvdrun", f"-np={ranks}", "--min-np=1", f"--hosts=localhost:{ranks}", sys.executable]
    restarting = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    restarting += ["--standalone", "--local-addr=127.0.0.1", f"--max-restarts={kills}"]
    rows = {
        "hvdrun, elastic": time_recoveries(elastic, "hvdrun", ranks, kills),
        "torchrun `--max-restarts`": time_recoveries(restarting, "torchrun", ranks, kills),
    }
    print_table(
        [f"SIGKILL of one of {ranks} ranks to the next step", "Median", "Fastest", "Slowest"],
        [
            [name, *(f"{1000 * of(times):,.0f} ms" for of in (statistics.median, min, max))]
            for name, times in rows.items()
        ],
    )


def print_commits() -> None:
    with running(["hvdrun", "-np=2", "--min-np=2", sys.executable], "commit") as (process, folder):
        if process.wait(TIMEOUT) != 0:
            raise SystemExit((folder / "output").read_text(errors="replace"))
        rows = json.loads((folder / "commits").read_text())
    print_table(
        ["State", "`commit()`", "Its copy", "One small allreduce", "`deepcopy` of the state dicts"],
        [[f"{size / 1e6:.1f} MB", *(f"{1000 * t:.3f} ms" for t in times)] for size, *times in rows],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=3)
    parser.add_argument("--kills", type=int, default=3, help="of each rank in turn")
    options = parser.parse_args()
    if options.ranks < 2 or options.kills < 1:
        parser.error("a recovery needs at least two ranks and one kill")
    print_recoveries(options.ranks, options.kills)
    print_commits()


if __name__ == "__main__":
    main()
