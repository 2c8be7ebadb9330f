"""Mixes faults of the launcher, of its links and of the ranks' links with kills, job after job.

Jobs are static or elastic, attached or detached, and take each route in turn: ssh, a substitute,
standing agents and srun. Each must succeed with the right weights at every step, lose no line and
leave no process. A line may repeat only after a takeover. The seed and a job's number fix its
route, kind and faults, but not their timing.
"""

import argparse
import contextlib
import functools
import os
import random
import re
import signal
import sys
import tempfile
import time
import zlib
from collections import Counter, defaultdict
from pathlib import Path

import endless_training
import numpy as np
from control_faults import FAILURE_TIMEOUT, RESET, ROUTES, await_end, make_cluster
from support import is_running, wait_until, why_no_hosts

FAULTS_PER_JOB = 20
# The slow faults take a failure timeout each.
WEIGHTS = {
    "reset_link": 8,
    "drop_link": 1,
    "cut_off_launcher": 1,
    "stop_launcher": 2,
    "kill_launcher": 6,
    "replace_launcher": 2,
    "reset_ranks": 3,
    "kill_worker": 2,
    "kill_launcher_and_worker": 2,
}
ONLY_DETACHED = {"kill_launcher", "replace_launcher", "kill_launcher_and_worker"}
LINE = re.compile(r"\[\d+\]<stdout>:line (\d+) (\d+) (?:step (\d+) (\d+)|(done))?")


class Job:
    def __init__(self, cluster, folder, chance, stack, kind, is_detached):
        self.cluster, self.hosts, self.folder = cluster, cluster.hosts, folder
        self.chance, self.stack = chance, stack
        self.kind, self.is_detached = kind, is_detached
        self.has_new_launcher = False
        self.pids = []
        options = ["--restarts=9999"]
        if self.kind == "elastic":
            options = ["--min-np=3", "--blacklist-cooldown-range", 1, 1]
        script = Path(__file__).with_name(f"endless_{'fsdp' if kind == 'fsdp' else 'training'}.py")
        command = [*options, sys.executable, script, folder, self.kind]
        if self.is_detached:
            self.id = cluster.detach(*command)
        else:
            self.attached = stack.enter_context(cluster.start(*command))

    def await_progress(self):
        for mark in self.folder.glob("alive.*"):
            mark.unlink()

        def pids():
            found = [int(mark.suffix[1:]) for mark in self.folder.glob("alive.3.*")]
            running = set(filter(is_running, found))
            return sorted(running) if len(running) == 3 else None

        self.pids = wait_until(pids, "three ranks to train")

    def await_output(self):
        """Waits until the launcher has all links again, which shows in lines from every rank."""
        before = len(self.output())
        wait_until(
            lambda: all(f"line {pid} " in self.output()[before:] for pid in self.pids), "new lines"
        )

    def output(self):
        if not self.is_detached:
            return self.attached.so_far().stdout
        return Path(os.environ["HVDRUN_STATE_DIR"], "jobs", self.id, "output.0").read_text()

    def launcher(self):
        return (
            self.cluster.record(self.id)["pid"] if self.is_detached else self.attached.process.pid
        )

    def linger(self, most):
        time.sleep(most * self.chance.random() ** 3)

    def take_over(self, *options):
        self.has_new_launcher = True
        epoch = self.cluster.record(self.id)["epoch"]
        with self.hosts.start_hvdrun("attach", *options, self.id) as attach:
            wait_until(
                lambda: self.output().count("has taken over from") == epoch,
                lambda: f"a takeover: {attach.so_far().stderr[-2000:]}",
            )

    def reset_link(self):
        self.cluster.break_connections(self.chance.choice(self.hosts.names), RESET)
        self.linger(0.3)

    def drop_link(self):
        self.cluster.break_connections(self.chance.choice(self.hosts.names), "drop")

    def cut_off_launcher(self):
        self.cluster.cut_off_launcher()
        time.sleep(self.chance.uniform(0, 1.5 * FAILURE_TIMEOUT))
        self.cluster.mend()

    def stop_launcher(self):
        pid = self.launcher()
        os.kill(pid, signal.SIGSTOP)
        self.linger(1.5 * FAILURE_TIMEOUT)
        os.kill(pid, signal.SIGCONT)

    def kill_launcher(self, and_worker=False):
        pid = self.launcher()
        os.kill(pid, signal.SIGKILL)
        await_end(pid)
        if and_worker:
            self.kill_worker()
        self.linger(0.5)
        self.take_over()

    def kill_launcher_and_worker(self):
        self.kill_launcher(and_worker=True)

    def replace_launcher(self):
        former = self.launcher()
        self.take_over("--take-over")
        await_end(former)

    def reset_ranks(self):
        self.hosts.shell(f"ss -Ktn dst {self.hosts.address('host2')}", on="host1")

    def kill_worker(self):
        victim = self.chance.choice(self.pids)
        os.kill(victim, signal.SIGKILL)
        await_end(victim)

    def finish(self):
        (self.folder / "enough").touch()
        result = (
            self.hosts.hvdrun("attach", self.id) if self.is_detached else self.attached.finish()
        )
        check_lines(result.check().stdout, self.pids, may_repeat=self.has_new_launcher)


@functools.cache
def right_checksums(steps):
    weights, sums = np.zeros(endless_training.SIZE), [None]
    for step in range(steps):
        weights = endless_training.update(weights, endless_training.batch_of(step).sum(0))
        sums.append(str(zlib.crc32(weights)))
    return sums


def check_lines(output, survivors, may_repeat):
    numbers = defaultdict(list)
    finished = set()
    for line in output.splitlines():
        match = LINE.fullmatch(line)
        assert match, f"a broken line: {line}"
        pid, number, step, checksum, done = match.groups()
        numbers[int(pid)].append(int(number))
        if step:
            right = right_checksums(1 << int(step).bit_length())[int(step)]
            assert checksum == right, f"wrong weights: {line}"
        elif done:
            finished.add(int(pid))
        else:
            assert int(pid) not in survivors, f"a line of a living worker is cut short: {line}"
    for pid, found in numbers.items():
        kept = list(dict.fromkeys(found)) if may_repeat else found
        assert kept == list(range(len(kept))), f"process {pid} has lines lost or repeated"
    assert finished == set(survivors), f"{finished} have finished, not {survivors}"


def play(cluster, chance, tally):
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        is_detached = chance.random() < 0.7
        kind = chance.choice(["static", "elastic"])
        job = Job(cluster, Path(folder), chance, stack, kind, is_detached)
        kinds = [kind for kind in WEIGHTS if job.is_detached or kind not in ONLY_DETACHED]
        done = []
        try:
            job.await_progress()
            for kind in chance.choices(kinds, [WEIGHTS[kind] for kind in kinds], k=FAULTS_PER_JOB):
                done.append(kind)
                getattr(job, kind)()
                job.await_progress()
                job.await_output()
            job.finish()
            cluster.mend()
            cluster.await_rest()
        except (AssertionError, OSError) as error:
            said = [line for line in job.output().splitlines() if "<stdout>" not in line]
            said += [] if job.is_detached else job.attached.so_far().stderr.splitlines()
            said += cluster.leftovers()
            raise AssertionError(
                "\n".join([f"{job.kind}, {done}: {error}", *said[-30:]])
            ) from error
        finally:
            cluster.mend()
            if job.is_detached:
                cluster.hosts.hvdrun("stop", "--force", job.id)
        tally.update([*done, f"{job.kind} jobs", f"jobs by {cluster.route}"])


def run(seed, numbers):
    """Prints each failure, and goes on."""
    tally = Counter()
    with contextlib.ExitStack() as stack:
        clusters = functools.cache(lambda route: stack.enter_context(make_cluster(route)))
        for number in numbers:
            route = ROUTES[number % len(ROUTES)]
            try:
                play(clusters(route), random.Random(f"{seed} {number}"), tally)
            except AssertionError as error:
                print(f"with --seed {seed} --first {number}, by {route}, {error}", flush=True)
                tally["failed"] += 1
    return tally


def main():
    parser = argparse.ArgumentParser(prog="scripts/stress control", description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first", type=int, default=0, help="the number of the first job")
    options = parser.parse_args()
    if missing := why_no_hosts():
        sys.exit(f"this needs {missing}")
    start, jobs = time.monotonic(), -(-options.faults // FAULTS_PER_JOB)
    with tempfile.TemporaryDirectory() as records:
        os.environ["HVDRUN_STATE_DIR"] = records
        tally = run(options.seed, range(options.first, options.first + jobs))
    for what, count in sorted(tally.items()):
        print(f"{count:6} {what.replace('_', ' ')}")
    print(f"{jobs} jobs in {time.monotonic() - start:.0f} s, {tally['failed']} failed")
    sys.exit(1 if tally["failed"] else 0)


if __name__ == "__main__":
    main()
