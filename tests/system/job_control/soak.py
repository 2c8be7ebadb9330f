"""Two long jobs, one with elastic Horovod and one with FSDP2, under one fault after another.

Each must end with exactly the weights of a job without faults. In the last third its launcher
stays, and neither that nor the agent on host1 may grow in memory or descriptors meanwhile.
"""

import argparse
import contextlib
import os
import random
import re
import sys
import tempfile
import time
import zlib
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import endless_training
import numpy as np
from control_faults import make_cluster, shut_down
from control_stress import LINE, ONLY_DETACHED, WEIGHTS, Job
from support import wait_until, why_no_hosts
from support.descriptors import descriptors_by_kind
from support.processes import parent_of

FAULTS = {**WEIGHTS, "kill_worker": 6, "reboot": 2, "fill_disk": 2}
SECONDS_BETWEEN_FAULTS = 5
# The record's events, the series and the allocator's pools fill up over time.
MAX_GROWTH_MIB = 8
# An agent keeps the snapshots' buffers that a fault has taken for 1,000 saves.
STEPS_OF_REST = 1020


class LongJob(Job):
    def __init__(self, cluster, folder, chance, stack, kind):
        self.disk = Path(os.environ["HVDRUN_STATE_DIR"])
        cluster.hosts.shell(f"mkdir {self.disk}; mount -t tmpfs -o size=256m none {self.disk}")
        super().__init__(cluster, folder, chance, stack, kind, is_detached=True)

    def output(self):
        return self.hosts.shell(f"cat {self.disk}/jobs/{self.id}/output.*")

    def reboot(self):
        shut_down(self.hosts, "host2")
        self.linger(5)
        self.hosts.start_sshd("host2")

    def fill_disk(self):
        self.hosts.shell(f"! cat /dev/zero >{self.disk}/filler")
        self.kill_worker()
        self.await_progress()
        self.hosts.shell(f"rm {self.disk}/filler")

    def last_step(self):
        tail = self.hosts.shell(f"tail -qn 100 {self.disk}/jobs/{self.id}/output.*")
        lines = map(LINE.fullmatch, tail.splitlines())
        return max(int(line[3]) for line in lines if line and line[3])

    def sizes(self):
        """The MiB and the fewest descriptors over a few seconds, by process, after a rest."""
        rested = self.last_step() + STEPS_OF_REST
        wait_until(lambda: self.last_step() >= rested, "the steps without faults", 900, 2)
        agent = parent_of(
            parent_of(next(pid for pid in self.pids if pid in self.hosts.processes("host1")))
        )
        pids = {"launcher": self.launcher(), "agent": agent}
        files = {name: [] for name in pids}
        for _ in range(10):
            time.sleep(0.5)
            for name, pid in pids.items():
                files[name].append(descriptors_by_kind(pid))
        return {
            name: (pid, field(pid, "RssAnon") / 1024, min(files[name], key=Counter.total))
            for name, pid in pids.items()
        }

    def check_weights(self):
        (self.folder / "enough").touch()
        lines = map(
            LINE.fullmatch, self.hosts.hvdrun("attach", self.id).check().stdout.splitlines()
        )
        found = {(int(line[3]), int(line[4])) for line in lines if line and line[3]}
        weights, right = np.zeros(endless_training.SIZE), set()
        for step in range(max(found)[0]):
            gradient = endless_training.batch_of(step).sum(0)
            weights = (
                weights + gradient
                if self.kind == "fsdp"
                else endless_training.update(weights, gradient)
            )
            right.add((step + 1, zlib.crc32(weights)))
        assert found <= right, f"wrong weights from step {min(found - right)[0]} on"
        return len(right)


def field(pid, name):
    return int(re.search(rf"^{name}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text(), re.M)[1])


def disturb(job, faults, seconds, tally):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        [fault] = job.chance.choices(faults, [FAULTS[each] for each in faults])
        tally[fault] += 1
        try:
            getattr(job, fault)()
            job.await_progress()
            job.await_output()
        except (AssertionError, OSError) as error:
            said = [line for line in job.output().splitlines() if "<stdout>" not in line]
            raise AssertionError(
                "\n".join([f"{job.kind}, {fault}: {error}", *said[-30:]])
            ) from error
        time.sleep(SECONDS_BETWEEN_FAULTS)


def soak(kind, seconds, seed):
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ["HVDRUN_STATE_DIR"] = str(folder / "records")
        cluster = stack.enter_context(make_cluster("ssh"))
        job, tally = (
            LongJob(cluster, folder, random.Random(f"{seed} {kind}"), stack, kind),
            Counter(),
        )
        job.await_progress()
        disturb(job, list(FAULTS), seconds * 2 / 3, tally)
        # A launcher has its full size only once it has seen a failure.
        disturb(job, ["kill_worker"], 1, tally)
        before = job.sizes()
        disturb(job, [each for each in FAULTS if each not in ONLY_DETACHED], seconds / 3, tally)
        after = job.sizes()
        steps = job.check_weights()
        cluster.mend()
        cluster.await_rest()
    lines = [f"{kind}: right weights in {steps} steps, with {dict(tally)}"]
    is_flat = True
    for name, (pid, mib, files) in after.items():
        old_pid, old_mib, old_files = before[name]
        counts = old_files.total(), files.total()
        lines.append(
            f"  {name}: {old_mib:.1f} -> {mib:.1f} MiB, {counts[0]} -> {counts[1]} descriptors"
            + "".join(f", {count} more of {what}" for what, count in (files - old_files).items())
        )
        is_flat &= pid == old_pid and mib < old_mib + MAX_GROWTH_MIB and counts[1] <= counts[0]
    assert is_flat, "\n".join(lines)
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(prog="scripts/stress soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if missing := why_no_hosts():
        sys.exit(f"this needs {missing}")
    with ProcessPoolExecutor(2) as pool:
        jobs = [
            pool.submit(soak, kind, 60 * options.minutes, options.seed)
            for kind in ("elastic", "fsdp")
        ]
        for job in jobs:
            print(job.exception() or job.result(), flush=True)
    sys.exit(1 if any(job.exception() for job in jobs) else 0)


if __name__ == "__main__":
    main()
