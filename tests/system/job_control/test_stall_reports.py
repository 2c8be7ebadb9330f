"""What the launcher and `hvdrun status` say of real Python ranks that stall or straggle."""

import re
import sys
from pathlib import Path

import pytest
from job_commands import kinds_of_events, pids_by_rank, status
from support import wait_until

WORKER = [sys.executable, Path(__file__).with_name("stalling_rank.py")]
HOSTS = ["-H", "host1:2,host2:1"]
STALLED = "hvdrun: warning: the job is stalled: "
WAITING = r"'allreduce.second' has waited \d+ s on ranks 0-1 on host1 for\n  rank 2 on host2: "


def report_on(job, about):
    """An earlier report may be on init, where imports were slow."""
    job.wait_for(STALLED + about)
    return "\n".join(job.so_far().messages).rpartition(STALLED)[2]


@pytest.fixture
def start(hosts, tmp_path):
    return lambda way, *flags: hosts.start_hvdrun(
        *HOSTS, "--stall-check-warning-time-seconds=2", *flags, *WORKER, way, cwd=tmp_path
    )


def test_a_missing_rank_is_reported_once_and_the_job_goes_on(start, hosts, tmp_path):
    with start("missing") as job:
        report = report_on(job, "'allreduce.second'")
        assert re.match(WAITING + "running; last finished 'allreduce.first'", report)
        assert re.search(r"rank 2 on host2:\n  > File .* in load_batch\n", report)
        assert "\n  ranks 0-1 on host1:\n" in report and report.count(" in reduce\n") == 1
        assert re.search(r"0-1 on host1:\n.* in allreduce\n.* in reduce\n", report)

        live = status(run=hosts.hvdrun)
        assert [rank["activity"] for rank in live["ranks"]] == ["waiting", "waiting", "running"]
        assert re.match(WAITING, live["stall"]) and "in load_batch" in live["stall"]
        assert re.search(WAITING, hosts.hvdrun("status").check().stdout)
        job.wait_for("Missing ranks", count=2)
        (tmp_path / "go").touch()
        assert job.finish().check().stderr.count(STALLED + "'allreduce.second'") == 1
    assert "stalled" in kinds_of_events(status())


@pytest.mark.parametrize(
    ("way", "expected"),
    [
        ("gil", r"running.*rank 2 on host2:\n  > File [^\n]* in hold_the_gil"),
        ("stopped", "stopped by a signal or a debugger; last finished 'allreduce.first'"),
        ("names", "waiting for 'allreduce.other' instead.*wait under different names"),
    ],
)
def test_the_report_says_what_the_rank_is_doing(start, way, expected):
    with start(way) as job:
        assert re.match(WAITING + expected, report_on(job, "'allreduce.second'"), re.S)


def test_a_rank_that_never_calls_init_is_named(start):
    with start("late") as job:
        assert "on host2: has not called init()" in report_on(job, "init()")


@pytest.mark.parametrize("way", ["missing", "stopped"])
def test_the_report_comes_before_a_stall_shutdown(start, way):
    with start(way, "--stall-check-shutdown-time-seconds=2", "--grace-period=1h") as job:
        job.finish().check(1)
        assert re.match(WAITING, report_on(job, "'allreduce.second'"))


def test_status_shows_rates_and_the_straggler(hosts):
    with hosts.start_hvdrun(*HOSTS, *WORKER, "slow") as job:
        pids = pids_by_rank(job.wait_for("pid", count=3))
        live = wait_until(
            lambda: (seen := status(run=hosts.hvdrun))["straggler"] == 2 and seen, "the straggler"
        )
        assert [rank["pid"] for rank in live["ranks"]] == pids and live["stall"] is None
        assert all(0 < rank["rate"] < 12 and rank["operations"] > 1 for rank in live["ranks"])
        assert live["ranks"][0]["waiting"] > live["ranks"][2]["waiting"]
        line = "Straggler: the others wait for rank 2 on host2."
        table = wait_until(lambda: line in (text := hosts.hvdrun("status").stdout) and text, line)
        assert re.search(rf"^0 +host1 +running +{pids[0]} .*% +\d+M +allreduce.step$", table, re.M)
