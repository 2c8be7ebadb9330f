"""Hosts that go down cleanly or are lost, and are used again."""

import contextlib
import sys

import pytest
from control_faults import Training, shut_down
from job_commands import status
from support import hvdrun, wait_until
from support.agents import Agent, Authority

ON_HOST = ["sh", "-c", "echo on $(uname -n); [ $HVDRUN_ATTEMPT = 2 ] || exec sleep 600"]


def test_a_static_job_waits_out_a_reboot_with_one_restart(make_hosts):
    hosts = make_hosts(2)
    options = ["-H", "host1,host2", "--restarts=1", "--start-timeout=2", "--failure-timeout=3"]
    with hosts.start_hvdrun(*options, *ON_HOST) as job:
        job.wait_for("on host", count=2)
        shut_down(hosts, "host2")
        job.wait_for("waiting for up to 600 s for the job's hosts: host2: not reached")
        hosts.start_sshd("host2")
        assert job.finish().check().out(1) == ["on host2"] * 2


@pytest.mark.parametrize("has_spare", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_static_job_moves_to_a_spare_host_or_says_how_long_it_has_waited(make_hosts, has_spare):
    hosts = make_hosts(3)
    options = ["-np", 2, "-H", "host1:1,host2:1" + ",host3:1" * has_spare, "--restarts=1"]
    options += ["--start-timeout=2", "--failure-timeout=3", "--reboot-timeout=5"]
    with hosts.start_hvdrun(*options, *ON_HOST) as job:
        job.wait_for("on host", count=2)
        shut_down(hosts, "host1")
        result = job.finish().check(0 if has_spare else 125)
    if has_spare:
        assert [result.out(0), result.out(1)] == [["on host1", "on host3"], ["on host2"] * 2]
    else:
        assert result.messages[-1].endswith("the job has waited 5 s (--reboot-timeout)")


def train_through_a_partition(hosts, tmp_path, victim, *options, keeps_head=True):
    """The last host is spare. Returns the result, and the hosts of the last attempt."""
    training, size = Training(tmp_path), len(hosts.names) - 1
    options += ("-np", size, "-H", ",".join(f"{name}:1" for name in hosts.names))
    with hosts.start_hvdrun(*options, *training.command) as job:
        training.reach(1, ranks=size)
        hosts.split(victim, keeps_head=keeps_head)
        training.go(1)
        training.go(2)
        result = job.finish().check()
    return result, [rank["host"] for rank in status()["ranks"]]


def test_a_spare_host_replaces_the_one_that_is_cut_off(make_hosts, tmp_path):
    options = ["--restarts=1", "--gloo-timeout-seconds=3"]
    result, used = train_through_a_partition(make_hosts(4), tmp_path, "host1", *options)
    assert used == ["host4", "host2", "host3"]
    assert "; host1 is cut off from the other hosts" in result.stderr


@pytest.mark.slow
def test_a_spare_host_replaces_one_that_is_cut_off_from_the_launcher_too(make_hosts, tmp_path):
    options = ["--restarts=1", "--failure-timeout=3", "--start-timeout=3", "--orphan-timeout=0"]
    hosts = make_hosts(4)
    _, used = train_through_a_partition(hosts, tmp_path, "host2", *options, keeps_head=False)
    assert used == ["host1", "host4", "host3"]


@pytest.mark.slow
def test_of_two_hosts_the_right_one_is_replaced_by_the_second_try(make_hosts, tmp_path):
    options = ["--restarts=2", "--gloo-timeout-seconds=3"]
    result, used = train_through_a_partition(make_hosts(3), tmp_path, "host1", *options)
    # The first guess depends on whether both ranks report before the job is stopped.
    guesses = result.stderr.count("because the network has failed")
    assert (guesses, used) in [(1, ["host3", "host2"]), (2, ["host2", "host3"])]
    assert "is cut off" not in result.stderr


def test_a_static_job_outlives_a_restart_of_its_standing_agent(make_hosts, tmp_path):
    hosts, authority = make_hosts(1), Authority(tmp_path / "credentials")
    options = ["--credentials", authority.user(), "-H", "host1", "--restarts=1"]
    with contextlib.ExitStack() as stack:
        first = stack.enter_context(Agent(authority, "--drain-timeout=0", hosts=hosts, on="host1"))
        job = stack.enter_context(hosts.start_hvdrun(*options, *ON_HOST))
        job.wait_for("on host1")
        first.process.terminate()
        first.finish().check()
        stack.enter_context(Agent(authority, hosts=hosts, on="host1"))
        assert "the agent on host1 got SIGTERM" in job.finish().check().stderr


def test_an_elastic_job_outlives_a_preempted_host_and_takes_it_back(
    make_hosts, tmp_path, undisturbed
):
    hosts, training = make_hosts(2), Training(tmp_path, elastic=True)
    # The script saves nothing, but exits as one that has.
    saver = ["sh", "-c", 'trap "sleep 0.3; exit 0" TERM; "$@" & wait $!', "sh"]
    at = training.command.index(sys.executable)
    command = [*training.command[:at], *saver, *training.command[at:]]
    with hosts.start_hvdrun("-H", "host1:2,host2:1", "--failure-timeout=3", *command) as job:
        training.reach(1)
        shut_down(hosts, "host2")
        training.go(1)
        job.wait_for("size 3 -> 2")
        training.reach(2, ranks=2)
        hosts.start_sshd("host2")
        wait_until(lambda: len(hosts.processes("host2")) > 4, "a new worker on host2")
        training.go(2)
        assert job.finish().check().out(0)[-1] == undisturbed[-1]


def test_a_failure_that_repeats_at_one_place_is_called_the_scripts():
    result = hvdrun("--restarts=2", sys.executable, "-c", "1 / 0").check(1)
    assert (
        'the last 3 attempts have all failed with status 1 at File "<string>", line 1'
        in result.stderr
    )
    assert status()["attempt"] == 3
