"""Launches and running jobs under ulimit -u, -v and -f."""

import contextlib
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from support import ROOT, Launch, require, wait_until

NAMED = "the limit on processes and threads is reached (ulimit -u is "


class Users:
    """Runs commands under ids that no account has, since the limit counts a user's processes."""

    def __init__(self, folder, stack):
        self.folder, self._stack = folder, stack
        self._first = 2_000_000_000 + os.getpid() * 100

    def start(self, user, *words, limit=1000):
        variables = {
            "PATH": f"{self.folder}:/usr/bin:/bin",
            "HVDRUN_STATE_DIR": self.folder / str(user),
        }
        command = ["prlimit", f"--nproc={limit}:", *words]
        launch = Launch(command, variables, user=self._first + user, cwd=self.folder)
        return self._stack.enter_context(launch)

    def set_limit(self, user, pid, limit):
        self.start(user, "prlimit", f"--pid={pid}", f"--nproc={limit}:").finish().check()


@pytest.fixture
def users():
    require(os.geteuid() == 0, "root, to run as other users")
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        os.chmod(folder, 0o1777)
        shutil.copy(shutil.which("hvdrun"), folder)
        yield Users(Path(folder), stack)


def test_under_any_limit_on_processes_a_launch_works_or_names_the_limit(users):
    command = ["hvdrun", "-np", 2, "--start-timeout=5", "true"]
    jobs = [users.start(limit, *command, limit=limit) for limit in (*range(1, 30), 99)]
    results = [job.finish(60) for job in jobs]
    for result in results:
        assert result.status == 0 or (result.status in (125, 126) and NAMED in result.stderr), (
            result
        )
    assert results[0].status == 125 and results[-1].status == 0


def test_a_launch_waits_for_a_limit_to_pass(users):
    job = users.start(0, "hvdrun", "-np", 1, "--start-timeout=1h", "echo", "ran", limit=4)
    job.wait_for(NAMED)
    users.set_limit(0, job.process.pid, 1000)
    assert job.finish().check().out(0) == ["ran"]


def test_a_running_job_outlasts_a_launcher_that_can_start_nothing(users):
    options = ["-np", 1, "--host-discovery-script", "echo localhost:1"]
    job = users.start(
        0, "hvdrun", *options, "sh", "-c", "echo ready; until [ -e go ]; do sleep 0.05; done"
    )
    job.wait_for("ready")
    users.set_limit(0, job.process.pid, 1)
    job.wait_for(NAMED)
    users.set_limit(0, job.process.pid, 1000)
    job.wait_for("works again")
    (users.folder / "go").touch()
    job.finish().check()


def test_a_worker_that_cannot_be_forked_takes_no_other_with_it(users):
    (users.folder / "hosts").write_text("localhost:1")
    options = ["-np", 1, "--max-np", 2, "--host-discovery-script", "cat hosts"]
    source = """if True:
        import os, sys, time
        sys.path.append(os.path.abspath("tests/system/launcher"))
        from bare_worker import Connection
        link = Connection()
        link.join()
        print("agent", open(f"/proc/{os.getppid()}/stat").read().split()[3])
        while not os.path.exists("go"):
            time.sleep(0.02)
    """
    require(os.path.exists("/usr/bin/python3"), "a system Python")
    for path in ("tests/system/launcher/bare_worker.py", "proto/frames.h"):
        (users.folder / path).parent.mkdir(parents=True)
        shutil.copy(ROOT / path, users.folder / path)
    job = users.start(0, "hvdrun", *options, "/usr/bin/python3", "-c", source)
    users.set_limit(0, job.wait_for("agent ").out(0)[0].split()[1], 1)
    (users.folder / "hosts").write_text("localhost:2")
    job.wait_for(NAMED)
    wait_until(lambda: "before it joined" in job.so_far().stderr, job.so_far)
    (users.folder / "go").touch()
    job.finish().check()


def under(limits, *words):
    command = ["bash", "-c", f'ulimit {limits}; set -o pipefail; "$@" 2>&1 | cat', "bash", *words]
    return Launch(command, {"OMP_NUM_THREADS": 1, "OPENBLAS_NUM_THREADS": 1})


def test_stacks_that_do_not_fit_stop_no_launch_and_are_named_by_the_runtime():
    worker = [sys.executable, "-c", "import horovod.numpy as hvd; hvd.init()"]
    with under("-s 8000000 -v 4000000", "hvdrun", "-np", 2, *worker) as job:
        said = job.finish().check(1).stdout
    assert "its stack of 8000000 KiB does not fit" in said and "ulimit -v is 4000000" in said


def test_under_a_small_address_space_a_launch_works_or_names_the_limit():
    limits = [*range(24_000, 64_000, 4000), 200_000]
    with contextlib.ExitStack() as stack:
        command = ["hvdrun", "-np", 1, "--start-timeout=5", "true"]
        jobs = [stack.enter_context(under(f"-v {limit}", *command)) for limit in limits]
        results = [job.finish(60) for job in jobs]
    for limit, result in zip(limits, results, strict=True):
        assert result.status == 0 or f"ulimit -v is {limit}" in result.stdout, (limit, result)
    assert results[0].status != 0 and results[-1].status == 0


def test_a_limit_on_file_sizes_that_the_agent_meets_is_named():
    with under("-f 1", "hvdrun", "-np", 1, "true") as job:
        assert "ulimit -f is 1)" in job.finish().check(125).stdout


def test_a_limit_on_file_sizes_that_shared_memory_meets_is_the_cause():
    script = "import horovod.numpy as hvd; hvd.init()"
    with under("-f 1000", "hvdrun", "-np", 3, sys.executable, "-c", script) as job:
        output = job.finish().check(1).stdout
    assert "ulimit -f is 1000)" in output.partition("hvdrun: the standard error of rank 0")[2]
    assert "firewall" not in output
