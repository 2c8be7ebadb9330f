"""`hvdrun stacks`, for Python workers that use no framework."""

import json
import os
import signal
import sys

import pytest
from job_commands import SLEEPER, pids_by_rank
from support import hvdrun, start_hvdrun, without_py_spy

SCRIPT = """\
import os, threading, time
def prefetch():
    time.sleep(600)
def train():
    print("pid", os.getpid()); time.sleep(600)
threading.Thread(target=prefetch, name="reader", daemon=True).start()
train()
"""


@pytest.fixture
def command(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    return [sys.executable, tmp_path / "train.py"]


def functions(*flags):
    """The innermost function of each thread, by rank."""
    ranks = json.loads(hvdrun("stacks", "--json", *flags).check().stdout)["ranks"]
    return {
        rank["rank"]: [each["frames"][0]["function"] for each in rank["threads"]] for rank in ranks
    }


def test_every_thread_is_shown_and_equal_ones_once(command):
    with start_hvdrun("-np", 3, *command) as job:
        job.wait_for("pid", count=3)
        text = hvdrun("stacks").check().stdout
        assert f'ranks 0-2 on localhost:\n  > File "{command[1]}", line 5 in train\n' in text
        assert (
            f'ranks 0-2 on localhost, thread reader:\n  > File "{command[1]}", line 3 in prefetch\n'
            in text
        )
        assert functions("--rank", "0, 2") == {0: ["train", "prefetch"], 2: ["train", "prefetch"]}
        assert "the job has 3 ranks, so no rank 3" in hvdrun("stacks", "--rank=3").check(2).stderr


def test_a_stopped_worker_and_one_with_nothing_loaded_are_read_from_outside(command):
    with start_hvdrun("-np", 2, "--no-inject", *command) as job:
        os.kill(pids_by_rank(job.wait_for("pid", count=2))[1], signal.SIGSTOP)
        assert functions() == {rank: ["train", "prefetch"] for rank in (0, 1)}


def test_every_thread_is_shown_without_ptrace_also_behind_a_shell(command, tmp_path):
    with without_py_spy(tmp_path, "sh", "-c", '"$@"; exit', "sh", *command) as job:
        job.wait_for("pid")
        assert functions() == {0: ["train", "prefetch"]} and job.so_far().status is None


def test_where_there_is_no_stack_the_reason_is_given(command, tmp_path):
    with without_py_spy(tmp_path, "--no-inject", *command) as job:
        job.wait_for("pid")
        assert "no stack, because py-spy is not installed" in hvdrun("stacks").check().stdout
    with start_hvdrun("--name=shell", *SLEEPER) as job:
        job.wait_for("pid")
        assert "no stack, because it runs no Python" in hvdrun("stacks", "shell").check().stdout
        hvdrun("stop", "shell").check()
    assert "has ended (stopped), so it has no stacks" in hvdrun("stacks", "shell").check(2).stderr
