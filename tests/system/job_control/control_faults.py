"""Two test hosts behind any route, and faults between them and the launcher on "head"."""

import contextlib
import json
import signal
import sys
from pathlib import Path

from support import Hosts, is_running, wait_until
from support.agents import Agent, Authority
from support.processes import signal_processes
from support.slurm import start_slurm

ROUTES = ["ssh", "command", "agent", "srun"]
FAILURE_TIMEOUT = 3
TRAINING = Path(__file__).with_name("staged_training.py")
RESET = "reject with tcp reset"


class Cluster:
    def __init__(self, hosts, route, stack):
        self.hosts, self.route = hosts, route
        self.env = {}  # What the launcher that starts a job needs.
        self.options = ["-H", "host1:1,host2:2", f"--failure-timeout={FAILURE_TIMEOUT}"]
        if route == "command":
            self.options += ["--remote-command", "ssh -T -o BatchMode=yes"]
        if route == "agent":
            authority = Authority(hosts.directory / "credentials")
            self.options += ["--credentials", authority.user()]
            for name in hosts.names:
                stack.enter_context(Agent(authority, "--slots", 2, hosts=hosts, on=name))
        if route == "srun":
            self.env = start_slurm(hosts)
            hosts.run(["salloc", "--no-shell", "--nodes=2", "--exclusive"], env=self.env).check()
            self.env |= {"SLURM_JOB_ID": 1, "SLURM_JOB_NODELIST": "host[1-2]"}
            self.env |= {"SLURM_TASKS_PER_NODE": "4(x2)"}
            self.options += ["--via", "srun"]

    def start(self, *arguments, env=None, **options):
        variables = {**self.env, **(env or {})}
        return self.hosts.start_hvdrun(*self.options, *arguments, env=variables, **options)

    def detach(self, *arguments, **options):
        """Returns the job's id."""
        with self.start("--detach", *arguments, **options) as launch:
            return launch.finish().check().stdout.strip()

    def record(self, job, on="head"):
        listed = json.loads(self.hosts.hvdrun("jobs", "--json", on=on).check().stdout)
        return next(each for each in listed if each["id"] == job)

    def connections(self, host):
        """The local and remote ports of the launcher's connections with that host."""
        listing = self.hosts.shell(f"ss -Htn state established dst {self.hosts.address(host)}")
        return [[end.split(":")[-1] for end in line.split()[2:4]] for line in listing.splitlines()]

    def break_connections(self, host, action=RESET):
        """Resets or drops the connections that there are now. New ones work."""
        ports = wait_until(lambda: self.connections(host), f"a connection with {host}")
        self._filter(
            [f"tcp dport {own} tcp sport {other} {action}" for own, other in ports],
            [f"tcp sport {own} tcp dport {other} {action}" for own, other in ports],
        )

    def cut_off_launcher(self):
        self._filter(['iifname != "lo" drop'], ['oifname != "lo" drop'])

    def mend(self):
        self.hosts.shell("nft flush ruleset")

    def leftovers(self):
        """The processes of hvdrun's that still run for a job, on any host."""
        found = []
        for name in ["head", *self.hosts.names]:
            for pid in self.hosts.processes(name):
                with contextlib.suppress(OSError):
                    words = Path(f"/proc/{pid}/cmdline").read_text().replace("\0", " ")
                    if "--internal" in words or "hvd-" in words or "_training.py" in words:
                        found.append(f"{name}: {pid} {words}")
        return found

    def await_rest(self):
        wait_until(lambda: not self.leftovers(), lambda: f"these to end: {self.leftovers()}")

    def _filter(self, inward, outward):
        lines = ["add table inet control"]
        for chain, rules in (("input", inward), ("output", outward)):
            lines += [f"add chain inet control {chain} {{ type filter hook {chain} priority 0; }}"]
            lines += [f"add rule inet control {chain} {rule}" for rule in rules]
        self.hosts.shell("nft -f - <<'END'\n" + "\n".join(lines) + "\nEND")


@contextlib.contextmanager
def make_cluster(route):
    with Hosts(2) as hosts, contextlib.ExitStack() as stack:
        yield Cluster(hosts, route, stack)


class Training:
    """The test's side of staged_training.py."""

    def __init__(self, folder, elastic=False):
        self.folder = folder
        self.command = [sys.executable, TRAINING, folder]
        if elastic:
            self.command = ["--min-np=2", "-np", 3, *self.command, "elastic"]

    def reach(self, stage, ranks=3):
        """Returns the process id of each rank, once all have finished that stage."""
        marks = [self.folder / f"reached.{stage}.{rank}" for rank in range(ranks)]
        wait_until(lambda: all(map(Path.exists, marks)), f"the end of stage {stage}")
        return [int(mark.read_text()) for mark in marks]

    def go(self, stage, plan=""):
        (self.folder / "plan").write_text(plan)
        (self.folder / "plan").rename(self.folder / f"go.{stage}")


def shut_down(hosts, name):
    """As init does: every process gets SIGTERM, sshd included."""
    signal_processes(sorted(hosts.processes(name)), signal.SIGTERM)
    wait_until(lambda: not hosts.processes(name), f"{name} to be empty")


def await_end(*pids):
    wait_until(lambda: not any(map(is_running, pids)), f"the processes {pids} to end")
