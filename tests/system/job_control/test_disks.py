"""Disks that are full, that block, or whose files are rotated, under records and log files."""

import os
import re

import pytest
from job_commands import jobs, status
from support import hvdrun, start_hvdrun, wait_until

AWAIT = "await() { until [ -e $1 ]; do sleep 0.02; done; }; "
GAP = "hvdrun: lines are missing here: "
# Well over what is kept in memory for a disk that takes nothing.
FLOOD = "yes $(seq -s, 300) | head -n 12000"


class SmallDisk:
    """A file system that only one test host has."""

    def __init__(self, hosts, path):
        self.hosts, self.path = hosts, path
        hosts.shell(f"mkdir {path}; mount -t tmpfs -o size=24m none {path}")

    def fill(self):
        self.hosts.shell(f"! cat /dev/zero >>{self.path}/filler")

    def free(self):
        self.hosts.shell(f"rm {self.path}/filler")

    def hvdrun(self, *arguments):
        env = {"HVDRUN_STATE_DIR": self.path}
        return self.hosts.hvdrun(*arguments, env=env, cwd=self.path.parent)


@pytest.fixture
def disk(make_hosts, tmp_path):
    return SmallDisk(make_hosts(0), tmp_path / "disk")


def await_end(disk):
    wait_until(lambda: jobs(disk.hvdrun)[0]["state"] not in ("starting", "running"), "the end")
    return status(run=disk.hvdrun)


def run_while_full(disk, command, *options):
    """Has a detached job run `command` on a full disk. The job ends once `end` exists."""
    script = f"{AWAIT} echo first; await full; {command}; touch written; await end; echo last"
    disk.hvdrun("--detach", "-np", 1, *options, "sh", "-c", script).check()
    wait_until(lambda: disk.hvdrun("logs").out(0), "the first line")
    disk.fill()
    (disk.path.parent / "full").touch()
    wait_until((disk.path.parent / "written").exists, "the job to write")
    wait_until(lambda: "No space left" in disk.hvdrun("status").stdout, "a write to fail")


def test_a_disk_that_is_full_for_a_moment_loses_nothing(disk, tmp_path):
    run_while_full(disk, "seq 20000", "--output-filename", disk.path / "logs")
    disk.free()
    (tmp_path / "end").touch()
    assert await_end(disk)["state"] == "succeeded"
    expected = ["first", *map(str, range(1, 20001)), "last"]
    logs = disk.hvdrun("logs").check()
    assert logs.out(0) == expected and logs.stderr == ""
    filed = disk.hosts.shell(f"cat {disk.path}/logs/rank.0/stdout")
    assert filed.replace("[0]<stdout>:", "").split() == expected


def test_a_gap_is_marked_in_its_place_and_no_line_is_cut(disk, tmp_path):
    run_while_full(disk, FLOOD, "--output-filename", disk.path / "logs")
    disk.free()
    path = disk.path / "logs/rank.0/stdout"
    texts = [
        lambda: disk.hvdrun("logs", "--rank", 0).stdout,
        lambda: disk.hosts.shell(f"cat {path}"),
    ]
    wait_until(lambda: all(GAP in text() for text in texts), "the kept lines to be written")
    (tmp_path / "end").touch()
    assert await_end(disk)["state"] == "succeeded"
    line = r"\[0\]<stdout>:"
    numbers = ",".join(map(str, range(1, 301)))
    for text in texts:
        shape = re.sub(rf"({line}{numbers}\n)+", "", text())
        assert re.fullmatch(rf"{line}first\n({GAP}.*No space left.*\n)+{line}last\n", shape)


def test_a_job_that_ends_on_a_full_disk_has_its_outcome_recorded(disk, tmp_path):
    run_while_full(disk, "seq 20000")
    (tmp_path / "end").touch()
    record = await_end(disk)
    assert (record["state"], record["status"]) == ("succeeded", 0)
    said = disk.hvdrun("logs").check().stderr
    assert "the end of the output is missing" in said and "No space left" in said


def test_a_log_file_that_cannot_be_opened_or_written_holds_up_nothing(tmp_path):
    for rank in (0, 1):
        (tmp_path / f"rank.{rank}").mkdir()
        os.mkfifo(tmp_path / f"rank.{rank}/stdout")
    never_read = os.open(tmp_path / "rank.1/stdout", os.O_RDONLY | os.O_NONBLOCK)
    options = ["-np", 3, "--failure-timeout=3", "--output-filename", tmp_path]
    result = hvdrun(*options, "seq", 50000, timeout=60).check()
    os.close(never_read)
    assert [len(result.out(rank)) for rank in range(3)] == [50000] * 3
    assert len((tmp_path / "rank.2/stdout").read_text().splitlines()) == 50000
    [warning] = result.messages
    assert "may lack lines" in warning and "rank.0/stdout" in warning


@pytest.mark.slow
def test_a_detached_job_whose_disk_hangs_still_ends_and_says_so(store, tmp_path):
    script = f"{AWAIT} await go; {FLOOD}; exit 3"
    job = hvdrun("--detach", "-np", 1, "sh", "-c", script, cwd=tmp_path).check().stdout.strip()
    os.mkfifo(store / job / "output.0")  # Opening it blocks for ever.
    (tmp_path / "go").touch()
    wait_until(lambda: jobs()[0]["ended"], "the end")
    assert (status()["status"], status()["output_error"]) == (3, "the disk does not answer")


def test_a_directory_for_log_files_that_cannot_be_made_is_an_error():
    result = hvdrun("-np", 1, "--output-filename", "/dev/null/logs", "echo", "ran").check(125)
    assert "cannot create /dev/null/logs" in result.stderr and result.stdout == ""


def test_files_survive_rotation_by_truncation(store, tmp_path):
    script = f"{AWAIT} echo a long first line; await go; echo next"
    log = tmp_path / "rank.0/stdout"
    options = ["-np", 1, "--output-filename", tmp_path]
    with start_hvdrun(*options, "sh", "-c", script, cwd=tmp_path) as job:
        wait_until(lambda: log.exists() and log.read_text() and jobs(), "the first line")
        with start_hvdrun("logs", "-f") as follower:
            follower.wait_for("first line")
            for path in (log, *store.glob("*/output.0")):
                os.truncate(path, 0)
            (tmp_path / "go").touch()
            job.finish().check()
            assert follower.finish().check().out(0) == ["a long first line", "next"]
    assert log.read_text() == "[0]<stdout>:next\n"
