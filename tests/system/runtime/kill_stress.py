"""Kills a random rank inside a random collective, job after job, and checks what follows.

A job has 2 to 19 C workers on 1 to 5 test hosts, which check every element. In half of the jobs on
several hosts, a firewall drops, resets or corrupts connections meanwhile. A round fails if a rank
hangs for 60 s, a wrong result passes as a success, the death is misreported, or a process, socket
or file is left.

The seed and a round's number fix its placement, collectives, faults, victim and delay, but not how
far the ranks get in that time.
"""

import argparse
import contextlib
import os
import random
import re
import signal
import sys
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from c_workers import UNTIL_KILLED
from link_faults import DROP_CONNECTION, FLIP_A_BIT, RESET, Firewall, large_packet
from support import Hosts, wait_until, why_no_hosts
from support.processes import find_processes

HOSTS = 5
# The ranks on each host. Pairs, lone ranks and counts that are no power of two have paths of their
# own, and so has a host with more ranks than hang on its leader.
ON_ONE_HOST = [[2], [2], [3], [3], [4], [5]]
ON_SEVERAL = [[1, 1], [2, 2], [2, 1], [1, 1, 1], [2, 1, 1], [2, 2, 2], [1, 1, 1, 1], [1] * 5]
CROWDS = [[19], [18, 1]]
# No wait of the runtime's or the launcher's may end by its timeout before a round is called hung.
DEADLINE = 60
LAUNCHER_OPTIONS = [f"--grace-period={10 * DEADLINE}"]
# A silent connection is noticed only by a timeout, after a third of this one.
TIMEOUT_WITH_DROPS = 9
FAULTS = {
    "changed bits": lambda number: (f"meta length > 2000 {large_packet(number, 30)}", FLIP_A_BIT),
    "resets": lambda number: (large_packet(number, 30), RESET),
    "silent drops": lambda number: (large_packet(number), DROP_CONNECTION),
}
ABORTED = re.compile(r"failed with status 5: (.*)")
CALL_FAILED = 4
# What the launcher is meant to keep of a job.
RECORD = re.compile(r"record\.json|series\.jsonl|(output|times)\.\d+")


@dataclass
class Round:
    number: int
    placement: list
    # Without hvdrun, ranks start as under a bare srun, and they alone can notice the death.
    under_hvdrun: bool
    seed: int
    victim: int
    spared: int
    microseconds: int
    # For each kind of fault: on which host, and at which of its packets.
    faults: dict = field(default_factory=dict)

    @classmethod
    def draw(cls, seed, number):
        chance = random.Random(f"{seed} {number}")
        counts = chance.choice(chance.choices([ON_ONE_HOST, ON_SEVERAL, CROWDS], [40, 58, 2])[0])
        placement = [f"host{i}" for i, count in enumerate(counts, 1) for _ in range(count)]
        plan = cls(
            number,
            placement,
            under_hvdrun=chance.random() < (0.5 if len(counts) == 1 else 0.2),
            seed=chance.getrandbits(32),
            victim=chance.randrange(len(placement)),
            spared=chance.randrange(3),
            microseconds=round(10 ** chance.uniform(0.5, 4.3)),
        )
        if len(counts) > 1 and chance.random() < 0.5:
            plan.spared += 15
            for kind in chance.sample(list(FAULTS), chance.choice([1, 1, 2, 3])):
                plan.faults[kind] = (chance.choice(placement), chance.randrange(30))
        return plan

    @property
    def timeout(self):
        return TIMEOUT_WITH_DROPS if "silent drops" in self.faults else 10 * DEADLINE

    @property
    def worker(self):
        return [UNTIL_KILLED, self.seed, self.victim, self.spared, self.microseconds]

    @property
    def setting(self):
        where = "one host" if len(set(self.placement)) == 1 else "several hosts"
        return f"{where}, {'under' if self.under_hvdrun else 'without'} hvdrun"


class Stress:
    """It changes the hosts, which must be its own."""

    def __init__(self, hosts):
        self.hosts = hosts
        self.scratch = hosts.directory / "scratch"
        for name in ("home", "tmp", "shm"):
            (self.scratch / name).mkdir(parents=True)
        self.records = hosts.directory / "records"
        self.variables = {
            "HOME": self.scratch / "home",
            "TMPDIR": self.scratch / "tmp",
            "HVDRUN_RENDEZVOUS_DIR": self.scratch / "meet",
            "HVDRUN_STATE_DIR": self.records,
        }
        for name in hosts.names:
            hosts.shell(f"mount -n --bind {self.scratch / 'shm'} /dev/shm", on=name)
        # Each host's only process is its sshd, through which /proc shows the host.
        self.views = [Path(f"/proc/{hosts.processes(name)[0]}") for name in hosts.names]
        self.at_rest = self.inventory()
        self.tally = Counter()

    def play(self, plan):
        self.variables["HOROVOD_GLOO_TIMEOUT_SECONDS"] = plan.timeout
        with self.faults(plan):
            lines = self.run_under_hvdrun(plan) if plan.under_hvdrun else self.run_bare(plan)
        last = lines.pop(plan.victim)[-1]
        assert last.startswith("in "), f"the victim ended with: {last}"
        for survivor in lines:
            assert ABORTED.fullmatch("\n".join(survivor)), f"a survivor said: {survivor}"
            assert re.search(rf"rank {plan.victim}\b", survivor[0]), f"not the victim: {survivor}"
        wait_until(
            lambda: not self.inventory() - self.at_rest,
            lambda: f"these to go: {sorted(self.inventory() - self.at_rest)}",
            DEADLINE,
        )
        self.tally.update([plan.setting, f"in {last.split()[1]}"])

    @contextlib.contextmanager
    def faults(self, plan):
        by_host = {}
        for kind, (host, number) in plan.faults.items():
            by_host.setdefault(host, {})[kind] = FAULTS[kind](number)
        try:
            for host, rules in by_host.items():
                Firewall(self.hosts, host).apply(*rules.values())
            yield
        finally:
            for host, rules in by_host.items():
                firewall = Firewall(self.hosts, host)
                self.tally.update(dict(zip(rules, firewall.hits())))
                firewall.clear()

    def run_under_hvdrun(self, plan):
        slots = ",".join(f"{name}:{count}" for name, count in Counter(plan.placement).items())
        words = [*LAUNCHER_OPTIONS, "-np", len(plan.placement), "-H", slots, *plan.worker]
        result = self.hosts.hvdrun(*words, on="host1", env=self.variables, timeout=DEADLINE)
        result.check(128 + signal.SIGKILL)
        assert re.search(rf"rank {plan.victim}\b.*SIGKILL", "\n".join(result.messages)), str(result)
        return [result.out(rank) for rank in range(len(plan.placement))]

    def run_bare(self, plan):
        size = len(plan.placement)
        step = {"SLURM_JOB_ID": 1, "SLURM_STEP_ID": plan.number, "SLURM_STEP_NUM_TASKS": size}
        with contextlib.ExitStack() as stack:
            ranks = []
            for rank, host in enumerate(plan.placement):
                variables = {**self.variables, **step, "SLURM_PROCID": rank}
                ranks.append(
                    stack.enter_context(self.hosts.start(plan.worker, host, env=variables))
                )
            wait_until(
                lambda: all(rank.process.poll() is not None for rank in ranks),
                lambda: "all ranks to end:\n" + "\n".join(str(rank.so_far()) for rank in ranks),
                DEADLINE,
            )
            results = [rank.so_far() for rank in ranks]
        for rank, result in enumerate(results):
            result.check(-signal.SIGKILL if rank == plan.victim else CALL_FAILED)
        return [result.stdout.splitlines() for result in results]

    def inventory(self):
        """Shared memory without a name lasts only while a process or a socket's queue holds it."""
        return {*self.processes(), *self.sockets(), *self.files()}

    def processes(self):
        networks = {os.readlink(view / "ns/net") for view in self.views}

        def describe(process):
            is_ours = os.readlink(process / "ns/net") in networks
            return is_ours and f"process {process.name} {(process / 'comm').read_text().strip()}"

        return find_processes(describe).values()

    def sockets(self):
        for view in self.views:
            for table, column in (("unix", 6), ("tcp", 9), ("tcp6", 9)):
                for line in (view / "net" / table).read_text().splitlines()[1:]:
                    # A TCP socket without an inode has been closed, and is the kernel's to finish.
                    if (inode := line.split()[column]) != "0":
                        yield f"{table} socket {inode}"

    def files(self):
        for top in (self.scratch, self.hosts.home, self.records):
            for folder, _, names in os.walk(top):
                for name in names:
                    if not (top == self.records and RECORD.fullmatch(name)):
                        yield f"file {folder}/{name}"


def run(hosts, seed, numbers):
    """Prints each failure, and goes on."""
    stress = Stress(hosts)
    for number in numbers:
        plan = Round.draw(seed, number)
        try:
            stress.play(plan)
        except (AssertionError, TimeoutError) as error:
            print(f"with --seed {seed} --first {number}, {plan}: {error}", flush=True)
            stress.tally["failed"] += 1
            stress.at_rest |= stress.inventory()
    return stress.tally


def main():
    parser = argparse.ArgumentParser(prog="scripts/stress", description=__doc__)
    parser.add_argument("--rounds", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first", type=int, default=0, help="the number of the first round")
    options = parser.parse_args()
    if missing := why_no_hosts():
        sys.exit(f"this needs {missing}")
    start = time.monotonic()
    with Hosts(HOSTS) as hosts:
        tally = run(hosts, options.seed, range(options.first, options.first + options.rounds))
    for what, count in sorted(tally.items()):
        print(f"{count:6} {what}")
    print(f"{options.rounds} kills in {time.monotonic() - start:.0f} s, {tally['failed']} failed")
    sys.exit(1 if tally["failed"] else 0)


if __name__ == "__main__":
    main()
