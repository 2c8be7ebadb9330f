"""A job outlives its launcher's connections, and its launcher's silence."""

import os
import signal
import sys
import time
from pathlib import Path

import pytest
from control_faults import FAILURE_TIMEOUT, RESET, ROUTES, Training, await_end
from job_commands import SLEEPER, pids_by_rank
from support import is_running, start_hvdrun, wait_until
from support.processes import is_sshd

SAVER = [
    "sh",
    "-c",
    "trap 'sleep 2.5; touch $0/saved.$HOROVOD_RANK; exit' TERM; echo pid $$; sleep 600 & wait",
]


def cases(*quick):
    """Each route with each kind of job. Only the `quick` ones are not slow."""
    return [
        pytest.param(route, kind, marks=[] if (route, kind) in quick else pytest.mark.slow)
        for route in ROUTES
        for kind in ("static", "elastic")
    ]


def outlast_failure_timeout():
    time.sleep(1.5 * FAILURE_TIMEOUT)


def is_stopped(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "T"


def check_undisturbed(result, undisturbed):
    assert [result.check().out(rank) for rank in range(3)] == [undisturbed] * 3
    assert "size" not in result.stderr and "lost" not in result.stderr


@pytest.mark.parametrize(
    ("cluster", "kind"),
    cases(("ssh", "static"), ("command", "elastic"), ("agent", "elastic"), ("srun", "static")),
    indirect=["cluster"],
)
def test_connections_that_are_reset_or_dropped_are_made_again(cluster, kind, tmp_path, undisturbed):
    training = Training(tmp_path, kind == "elastic")
    with cluster.start(*training.command) as job:
        training.reach(1)
        cluster.break_connections("host2", "drop")
        training.go(1)  # The lines of this stage go into the dead connection.
        job.wait_for("reached host2 again")
        training.reach(2)
        cluster.break_connections("host2", RESET)
        job.wait_for("reached host2 again", count=2)
        training.go(2)
        check_undisturbed(job.finish(), undisturbed)


@pytest.mark.parametrize("cluster", ["ssh"], indirect=True)
def test_the_ssh_of_a_dropped_connection_ends_once_it_is_replaced(cluster):
    with cluster.start(*SLEEPER) as job:
        workers = pids_by_rank(job.wait_for("pid", count=3))
        tasks = Path(f"/proc/{job.process.pid}/task")

        def children():
            return [pid for each in tasks.glob("*/children") for pid in each.read_text().split()]

        before = children()
        cluster.break_connections("host2", "drop")
        job.wait_for("reached host2 again")
        wait_until(lambda: len(children()) == len(before), "the old ssh to end", timeout=20)
        assert set(children()) != set(before) and is_running(workers[2])


@pytest.mark.parametrize(("cluster", "kind"), cases(("ssh", "elastic")), indirect=["cluster"])
def test_a_job_goes_on_and_ends_while_its_launcher_is_cut_off(cluster, kind, tmp_path, undisturbed):
    training = Training(tmp_path, kind == "elastic")
    with cluster.start(*training.command) as job:
        pids = training.reach(1)
        cluster.cut_off_launcher()
        job.wait_for("no host answers, so the workers go on for up to 600 s")
        outlast_failure_timeout()
        training.go(1)
        training.go(2)
        await_end(*pids)
        cluster.mend()
        check_undisturbed(job.finish(), undisturbed)


@pytest.mark.slow
@pytest.mark.parametrize(("cluster", "kind"), cases(), indirect=["cluster"])
def test_a_job_goes_on_while_its_launcher_is_stopped(cluster, kind, tmp_path, undisturbed):
    training = Training(tmp_path, kind == "elastic")
    with cluster.start(*training.command) as job:
        training.reach(1)
        job.process.send_signal(signal.SIGSTOP)
        training.go(1)
        outlast_failure_timeout()
        training.reach(2)
        job.process.send_signal(signal.SIGCONT)
        training.go(2)
        check_undisturbed(job.finish(), undisturbed)


def test_ctrl_z_stops_neither_workers_nor_their_output_even_past_the_orphan_timeout(tmp_path):
    script = "echo ready; until [ -e go ]; do sleep 0.02; done; seq 500000; touch written"
    options = ["--failure-timeout=1", "--orphan-timeout=1"]
    with start_hvdrun(*options, "sh", "-c", script, cwd=tmp_path, preexec_fn=os.setpgrp) as job:
        job.wait_for("ready")
        job.process.send_signal(signal.SIGTSTP)
        wait_until(lambda: is_stopped(job.process.pid), "the launcher to stop")
        time.sleep(2)
        (tmp_path / "go").touch()
        wait_until((tmp_path / "written").exists, "the worker to get rid of its output")
        job.process.send_signal(signal.SIGCONT)
        assert job.finish().check().out(0) == ["ready", *map(str, range(1, 500001))]


def test_output_beyond_the_bound_leaves_a_marked_gap_and_keeps_its_end(tmp_path):
    source = """if True:
        import os, time
        print("ready", flush=True)
        while not os.path.exists("go"): time.sleep(0.01)
        for number in range(80_000): print(f"{number:999}")
        print("the end", flush=True)
        open("written", "w").close()
    """
    with start_hvdrun("--failure-timeout=1", sys.executable, "-c", source, cwd=tmp_path) as job:
        job.wait_for("ready")
        job.process.send_signal(signal.SIGSTOP)
        (tmp_path / "go").touch()
        wait_until((tmp_path / "written").exists, "the worker to get rid of its output")
        job.process.send_signal(signal.SIGCONT)
        lines = job.finish().check().out(0)
    [gap] = [at for at, line in enumerate(lines) if "lines are missing here" in line]
    kept = [int(line) for line in lines[gap + 1 : -1]]
    assert lines[-1] == "the end" and kept == list(range(80_000 - len(kept), 80_000))
    assert 60_000 < len(kept) <= (64 << 20) // 1000
    assert [int(line) for line in lines[1 : gap - 1]] == list(range(gap - 2))


def test_a_restarted_sshd_costs_no_job(make_hosts):
    hosts = make_hosts(2)
    with hosts.start_hvdrun("-H", "host1,host2", *SLEEPER) as job:
        pids = pids_by_rank(job.wait_for("pid", count=2))
        hosts.kill("host2", is_sshd)
        job.wait_for("Connection refused")
        job.process.send_signal(signal.SIGTERM)  # The signal has to wait for the link.
        await_end(pids[0])
        assert is_running(pids[1])
        hosts.start_sshd("host2")
        job.finish().check(143)
        assert not is_running(pids[1])


def test_after_the_orphan_timeout_workers_get_their_whole_grace_period(cluster, tmp_path):
    with cluster.start("--orphan-timeout=4", *SAVER, tmp_path) as job:
        pids = pids_by_rank(job.wait_for("pid", count=3))
        cluster.cut_off_launcher()
        assert "it was silent for 4 s" in job.finish().check(125).stderr
        await_end(*pids)
    assert len(list(tmp_path.glob("saved.*"))) == 3


def test_a_failure_without_the_launcher_ends_the_workers_and_is_reported_later(cluster, tmp_path):
    training = Training(tmp_path)
    # The last rank is in no collective, so only its agent can end it.
    script = 'if [ $HOROVOD_RANK = 2 ]; then "$@"; sleep 600; else exec "$@"; fi'
    with cluster.start("sh", "-c", script, "sh", *training.command) as job:
        pids = training.reach(1)
        cluster.cut_off_launcher()
        training.go(1, "fail 1")
        await_end(*pids)
        wait_until(lambda: "hvd-subreaper" not in str(cluster.leftovers()), "the last rank to end")
        cluster.mend()
        assert job.finish().check(7).messages[-1].endswith("rank 1 on host2 exited with status 7")


@pytest.mark.parametrize("cluster", ROUTES, indirect=True)
def test_a_killed_launcher_leaves_nothing_behind(cluster):
    with cluster.start(*SLEEPER) as job:
        pids = pids_by_rank(job.wait_for("pid", count=3))
        job.process.kill()
        await_end(*pids)


def test_a_local_agent_that_is_slow_for_a_while_is_not_replaced(tmp_path):
    script = "echo pid $$; until [ -e go.$HOROVOD_RANK ]; do sleep 0.02; done"
    with start_hvdrun("-np", 2, "--failure-timeout=6", "sh", "-c", script, cwd=tmp_path) as job:
        pids = pids_by_rank(job.wait_for("pid", count=2))
        launcher = job.process.pid
        [agent] = map(int, Path(f"/proc/{launcher}/task/{launcher}/children").read_text().split())
        os.kill(agent, signal.SIGSTOP)
        (tmp_path / "go.0").touch()
        await_end(pids[0])
        time.sleep(4)
        os.kill(agent, signal.SIGCONT)
        (tmp_path / "go.1").touch()
        job.finish().check()


@pytest.mark.parametrize(
    "cluster", ["agent", pytest.param("ssh", marks=pytest.mark.slow)], indirect=True
)
def test_the_workers_of_a_lost_host_are_ended_once_it_is_back(cluster):
    def lose_host2():
        # The old connection stays dead, so the launcher's last words cannot come through it.
        cluster.break_connections("host2", "drop")
        cluster.hosts.cut("host2")

    with cluster.start("--restarts=1", *SLEEPER) as job:
        first = pids_by_rank(job.wait_for("pid", count=3))
        lose_host2()
        job.wait_for("restarting the job")
        assert is_running(first[2])
        cluster.hosts.restore("host2")
        both = pids_by_rank(job.wait_for("pid", count=6))
        assert not any(map(is_running, first))
        lose_host2()
        assert "workers may still run on host2" in job.finish().check(125).stderr
        cluster.hosts.restore("host2")
        await_end(*both)
