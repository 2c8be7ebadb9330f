"""One job under hvdrun: its start, its output, the stacks of its ranks, and its end."""

from __future__ import annotations

import contextlib
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from gpu_check.checks import Check
from gpu_check.installation import Installation

# stacks() and stop() together take at most this long.
CLEANUP_SECONDS = 3


@dataclass
class Machine:
    installation: Installation
    scratch: Path
    cpu: bool
    small: bool
    gpus: int = 1


class Launch:
    def __init__(self, machine: Machine, checks: list[Check]) -> None:
        job = checks[0].job
        self.ranks = max(job.ranks, machine.gpus if job.uses_every_gpu else 0)
        self.shares_gpus = not machine.cpu and self.ranks > machine.gpus
        self._hvdrun = machine.installation.hvdrun
        self._folder = Path(tempfile.mkdtemp(dir=machine.scratch))
        self._variables = {
            "NCCL_DEBUG": "INFO",
            "GLOO_SOCKET_IFNAME": "lo",
            "TORCHINDUCTOR_CACHE_DIR": str(machine.scratch / "inductor"),
            **os.environ,
            **machine.installation.variables,
            **dict(job.variables),
            "GPU_CHECK_HVDRUN": str(self._hvdrun),
            "HVDRUN_STATE_DIR": str(self._folder / "state"),
            # A higher level would hide the warning that an operation goes through the host.
            "HOROVOD_LOG_LEVEL": "warning",
        }
        flags = {"--cpu": machine.cpu, "--small": machine.small, "--share-gpus": self.shares_gpus}
        self.command = [
            *(self._hvdrun, "--name", "gpu-check", "-H", f"localhost:{self.ranks}"),
            *("-np", str(self.ranks), *["--min-np", str(self.ranks)] * job.elastic),
            *(sys.executable, "-m", "gpu_check.ranks", str(self._folder)),
            *(check.name for check in checks),
            *(flag for flag, is_set in flags.items() if is_set),
        ]
        self._process = subprocess.Popen(
            self.command,
            env=self._variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="replace",
        )
        self._lines: queue.Queue[str | None] = queue.Queue(10_000)
        self._open_pipes = 2
        for pipe in (self._process.stdout, self._process.stderr):
            threading.Thread(target=self._read, args=[pipe], daemon=True).start()

    def _read(self, pipe: IO[str]) -> None:
        with pipe:
            for line in pipe:
                self._lines.put(line.rstrip("\n"))
        self._lines.put(None)

    def next_line(self, deadline: float) -> str | None:
        """None when the job has ended. Raises TimeoutError at the deadline, whatever it prints."""
        with contextlib.suppress(queue.Empty, subprocess.TimeoutExpired):
            while (seconds := deadline - time.monotonic()) > 0:
                if not self._open_pipes:
                    self._process.wait(seconds)
                    return None
                if (line := self._lines.get(timeout=seconds)) is not None:
                    return line
                self._open_pipes -= 1
        raise TimeoutError

    @property
    def status(self) -> int | None:
        return self._process.returncode

    def stacks(self) -> str:
        """The operation that each rank is in, and the Python stacks of all its threads."""
        try:
            command = [self._hvdrun, "status", "gpu-check"]
            status = subprocess.run(command, env=self._variables, capture_output=True, timeout=1.5)
            parts = [(status.stdout + status.stderr).decode(errors="replace")]
        except subprocess.TimeoutExpired:
            parts = ["hvdrun status gave no answer.\n"]
        self._process.send_signal(signal.SIGUSR1)  # hvdrun passes it on to the ranks.
        time.sleep(0.5)
        parts += [path.read_text(errors="replace") for path in sorted(self._folder.glob("stack.*"))]
        return "\n".join(parts)

    def stop(self) -> None:
        """The ranks end with their launcher."""
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0.5)
