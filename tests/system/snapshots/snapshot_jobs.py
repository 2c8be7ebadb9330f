"""Drives jobs whose workers hold still at chosen steps, so that no test depends on timing."""

import json
import os
import signal
import sys
from pathlib import Path

from support import start_hvdrun, wait_until
from support.processes import is_sshd, signal_processes

HERE = Path(__file__).parent
# After the first snapshot, only the job's end writes another. What is recovered is from memory.
RARELY = {"HVDRUN_SNAPSHOT_INTERVAL": 3600}
# Up to this step, rank 0 reports that it holds only once the newest snapshot is on two hosts.
REPLICATED = {"AWAIT_REPLICAS": 1000}


def on_disk(directory):
    return sorted(int(path.name.removeprefix("snapshot-")) for path in directory.glob("snapshot-*"))


def damage(path, offset=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if offset is None else offset] ^= 1
    path.write_bytes(data)


def reports(result, kind):
    lines = (line.partition("<stdout>:")[2] for line in result.stdout.splitlines())
    found = (json.loads(line) for line in lines if line.startswith("{"))
    return [each for each in found if each["kind"] == kind]


def starts(result):
    return [each["step"] for each in reports(result, "start") if each["rank"] == 0]


def weights(result):
    [first, *others] = [each["weights"] for each in reports(result, "end")]
    assert all(each == first for each in others)
    return first


def snapshot_memory(agent):
    """The bytes in an agent's buffers."""
    return sum(map(_size, Path(f"/proc/{agent}/fd").iterdir()))


def _size(path):
    try:
        return path.stat().st_blocks * 512 if "hvdrun-snapshot" in os.readlink(path) else 0
    except FileNotFoundError:
        return 0


class Job:
    """`holds` are the steps after whose save all ranks wait until release() is called."""

    def __init__(self, folder, worker, *options, holds=(), hosts=None, env=None, cwd=None):
        self._folder, self._hosts = folder, hosts
        for step in holds:
            (folder / f"hold.{step}").touch()
        self.launch = (hosts.start_hvdrun if hosts else start_hvdrun)(
            *options,
            *(sys.executable, HERE / worker, folder),
            env={"OMP_NUM_THREADS": 1, **RARELY, **(env or {})},
            cwd=cwd,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.launch.__exit__()

    def held(self, step, size):
        """Waits until that many ranks hold there, and returns their reports by rank."""
        result = self.launch.wait_for(f'"kind": "hold", "step": {step},', size, timeout=180)
        found = [each for each in reports(result, "hold") if each["step"] == step]
        return sorted(found, key=lambda each: each["rank"])

    def release(self, step):
        (self._folder / f"hold.{step}").unlink()

    def lose(self, host):
        """Kills the host's agent and workers at once, as a power failure would."""
        doomed = self._hosts.processes(host, lambda process: not is_sshd(process))
        self._hosts.shell("mount -n --bind /dev/null /etc/passwd", on=host)  # Nobody can log in.
        for how in (signal.SIGSTOP, signal.SIGKILL):
            signal_processes(doomed, how)

    def finish(self, status=0):
        return self.launch.finish(240).check(status)


def run(folder, worker, *options, status=0, **keywords):
    with Job(folder, worker, *options, **keywords) as job:
        return job.finish(status)


def await_disk(directory, number):
    wait_until(lambda: number in on_disk(directory), f"snapshot {number} on disk")
