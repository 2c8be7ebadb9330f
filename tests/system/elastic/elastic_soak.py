"""Puts one elastic job on test hosts through random faults, and checks what it has learnt.

The seed fixes the faults and the pauses between them, but not where in a step each one falls.
"""

import argparse
import os
import random
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path

from elastic_jobs import Training
from support import Hosts, why_no_hosts
from support.processes import signal_processes

SMALLEST = 3
OPTIONS = (
    *("-np", 4, "--min-np", SMALLEST, "--failure-timeout=3", "--blacklist-cooldown-range", 1, 1),
    *("--stall-check-warning-time-seconds=2", "--stall-check-shutdown-time-seconds=4"),
)


class Saboteur:
    """Each fault returns the workers that must leave the job. One host is always spared."""

    def __init__(self, job, hosts, slots, seed):
        self.job, self.hosts, self.slots = job, hosts, slots
        self.chance = random.Random(seed)
        self.done = Counter()
        self.spared, self.targets, self.cut = None, [], set()
        self.weights = {
            self.kill_one: 6,
            self.kill_several: 3,
            self.kill_in_commit: 3,
            self.kill_in_recovery: 3,
            self.relist: 3,
            self.lose_host: 2,
            self.stop_agent: 2,
            self.partition: 1,
            self.freeze: 1,
        }

    def strike(self, workers, count):
        """Commits `count` faults in quick succession, and waits until the job is whole again."""
        self.spared = self.chance.choice(sorted(self.slots))
        self.targets = [worker for worker in workers if worker.host != self.spared]
        self.targets.sort(key=lambda worker: (worker.host, worker.local_rank))
        faults = []
        while len(faults) < count:
            [fault] = self.chance.choices(list(self.weights), self.weights.values())
            faults += [] if fault in faults else [fault]
        print(*(fault.__name__ for fault in faults), sep=" + ", end=": ", flush=True)
        victims = []
        for fault in faults:
            time.sleep(self.chance.uniform(0, 0.1))
            victims += fault()
            self.done[fault.__name__] += 1
        for host in self.cut:
            time.sleep(self.chance.uniform(2, 5))  # On either side of the failure timeout.
            self.hosts.restore(host)
        self.cut.clear()
        return self.job.settle(sum(self.slots.values()), victims, on=self.slots)

    def kill_one(self):
        victim = self.chance.choice(self.targets)
        signal_processes([victim.pid], signal.SIGKILL)
        return [victim]

    def kill_several(self):
        victims = self.chance.sample(self.targets, self.chance.randint(1, len(self.targets)))
        signal_processes([victim.pid for victim in victims], signal.SIGKILL)
        return victims

    def kill_in_commit(self):
        return self._trap(["step", "save", "allreduce"])

    def kill_in_recovery(self):
        return self._trap(["restore", "reset", "sync", "synced"]) + self.kill_one()

    def freeze(self):
        victim = self.chance.choice(self.targets)
        signal_processes([victim.pid], signal.SIGSTOP)
        return [victim]

    def lose_host(self):
        victims = self._neighbours()
        signal_processes([victims[0].agent, *(victim.pid for victim in victims)], signal.SIGKILL)
        return victims

    def stop_agent(self):
        victims = self._neighbours()
        signal_processes([victims[0].agent], signal.SIGTERM)
        return victims

    def partition(self):
        victims = self._neighbours()
        self.hosts.cut(victims[0].host)
        self.cut.add(victims[0].host)
        self.job.tell(victims[0], "die-in-step")  # So that even a short one ends a generation.
        return victims[:1]

    def relist(self):
        slots = self.slots
        while slots == self.slots or sum(slots.values()) < SMALLEST:
            slots = {name: self.chance.randint(0, 2) for name in self.hosts.names}
            slots[self.spared] = self.slots[self.spared]
            slots = {name: count for name, count in slots.items() if count}
        self.slots = slots
        self.job.discover(*listing(slots))
        return []

    def _trap(self, points):
        victim = self.chance.choice(self.targets)
        self.job.tell(victim, f"die-in-{self.chance.choice(points)}")
        return [victim]

    def _neighbours(self):
        host = self.chance.choice(self.targets).host
        return [worker for worker in self.targets if worker.host == host]


def listing(slots):
    return [f"{name}:{count}" for name, count in slots.items()]


def soak(hosts, folder, faults, seed):
    slots = dict.fromkeys(hosts.names[:2], 2)
    with Training(folder, *OPTIONS, hosts=hosts, discover=listing(slots)) as job:
        saboteur, workers = Saboteur(job, hosts, slots, seed), job.settle(4)
        while (left := faults - sum(saboteur.done.values())) > 0:
            print(faults - left + 1, end=" ")
            workers = saboteur.strike(workers, min(left, saboteur.chance.choice([1, 1, 2])))
            print(f"{len(workers)} ranks at step {workers[0].step}")
        job.finish()
    print(f"{faults} faults in {workers[0].generation} generations: {dict(saboteur.done)}")
    print("no commit was lost, each sample counted once an epoch, and the weights match")


def main():
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if missing := why_no_hosts():
        parser.exit(2, f"this needs {missing}\n")
    with Hosts(3) as hosts, tempfile.TemporaryDirectory(prefix="hvdrun-soak-") as folder:
        os.environ["HVDRUN_STATE_DIR"] = f"{folder}/state"
        soak(hosts, Path(folder), options.faults, options.seed)


if __name__ == "__main__":
    main()
