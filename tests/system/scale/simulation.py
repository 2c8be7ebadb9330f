"""Drives the real launcher with simulated hosts. simulated_host.h says what their ranks do.

with Simulation(256, "fail") as job:
    job.await_ready()
    job.signal(signal.SIGUSR1)
    job.finish().check(3)
    print(job.costs)
"""

import contextlib
import os
import secrets
import shlex
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from support import Launch, wait_until

RANKS_PER_HOST = 8
SIMULATORS = 4
TIMEOUT = 600
# One thread shakes hands for a thousand hosts, so it cannot afford a system's slower curves.
DEFAULT_TLS = {"OPENSSL_CONF": os.devnull}


def built(name):
    return Path(os.environ["HVDRUN_BUILD_DIR"], name)


@dataclass
class Costs:
    """The launcher's own, without its children's."""

    cpu_seconds: float = 0
    peak_mib: float = 0
    threads: int = 0
    descriptors: int = 0
    commands: int = 0
    bytes_sent: int = 0


class Watched(Launch):
    """A launcher whose costs are noted whenever it is waited for."""

    def __init__(self, command, **options):
        super().__init__(command, **options)
        self.costs = Costs()
        self._next_count = 0
        self._proc = Path(f"/proc/{self.process.pid}")

    def sample(self):
        """Returns False once it has exited. It is not reaped, so that its times can be read."""
        flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
        running = os.waitid(os.P_PID, self.process.pid, flags) is None
        costs = self.costs
        user, system = (self._proc / "stat").read_text().rpartition(")")[2].split()[11:13]
        costs.cpu_seconds = (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
        lines = (self._proc / "status").read_text().splitlines()
        status = {words[0]: words[1] for words in map(str.split, lines) if len(words) > 1}
        costs.peak_mib = max(costs.peak_mib, int(status.get("VmHWM:", 0)) / 1024)
        costs.threads = max(costs.threads, int(status["Threads:"]))
        # Listing thousands is too slow to do every time.
        if running and time.monotonic() > self._next_count:
            self.count_descriptors()
        return running

    def count_descriptors(self):
        count = len(os.listdir(self._proc / "fd"))
        self.costs.descriptors = max(self.costs.descriptors, count)
        self._next_count = time.monotonic() + count / 5000

    def children(self):
        return (self._proc / f"task/{self.process.pid}/children").read_text().split()

    def finish(self, timeout=TIMEOUT):
        wait_until(lambda: not self.sample(), "the launcher to exit", timeout)
        return super().finish()


class Simulation:
    """A job on `hosts` simulated hosts. `wrapper` goes before the launcher, `login` before ssh."""

    def __init__(self, hosts, scenario, *options, wrapper=(), login=(), elastic=False, np=None):
        self.size = hosts * RANKS_PER_HOST
        self.victim = self.size // 2 + 1
        self.name = f"simulation-{secrets.token_hex(8)}"
        sockets = [f"hvdrun-{self.name}-{number}" for number in range(SIMULATORS)]
        ssh = shlex.join(map(str, [*login, built("tests/system/scale/simulated_ssh"), *sockets]))
        words = [
            *(*wrapper, "hvdrun", "--name", self.name, "--remote-command", ssh),
            *("-np", np or self.size, "-H", f"node[0000-{hosts - 1:04}]:{RANKS_PER_HOST}"),
            *(("--min-np", self.size // 2) if elastic else ()),
            *(*options, scenario, self.victim),
        ]
        with contextlib.ExitStack() as stack:
            program = built("tests/system/scale/simulated_agents")
            self._simulators = [
                stack.enter_context(Launch([program, name], stdin=subprocess.PIPE, env=DEFAULT_TLS))
                for name in sockets
            ]
            for simulator in self._simulators:
                stack.callback(simulator.process.stdin.close)
                simulator.wait_for("listening")
            self.launcher = stack.enter_context(Watched(words))
            self.costs = self.launcher.costs
            self._stack = stack.pop_all()

    def wait_for(self, text, count=1):
        def seen():
            self.launcher.sample()
            result = self.launcher.so_far()
            if (result.stdout + result.stderr).count(text) >= count:
                return result
            assert result.status is None, f"ended without {count} of {text!r}: {result}"
            time.sleep(self.size / 100_000)  # Looking takes time for each rank.
            return None

        return wait_until(seen, lambda: f"{count} of {text!r}: {self.launcher.so_far()}", TIMEOUT)

    def await_ready(self, generation=1, size=None):
        size = size or self.size
        self.wait_for(f"ready in generation {generation} of size {size}\n", size)
        self.launcher.count_descriptors()

    def signal(self, number=signal.SIGUSR1):
        os.kill(self.launcher.process.pid, number)

    def finish(self):
        result = self.launcher.finish()
        for simulator in self._simulators:
            simulator.process.stdin.close()
            _, commands, size = simulator.finish().check().stdout.split()
            self.costs.commands += int(commands)
            self.costs.bytes_sent += int(size)
        return result

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()
