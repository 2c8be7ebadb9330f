"""Failure reports, restarts, signals and silent hosts."""

import os
import re
import signal
import sys
import time
from pathlib import Path

import pytest
from job_commands import SLEEPER, jobs, kinds_of_events, pids_by_rank, status
from support import Launch, hvdrun, is_running, start_hvdrun, wait_until

REDUCER = """if True:
    import os, numpy, horovod.numpy as hvd
    hvd.init()
    print("pid", os.getpid())
    while not hvd.allreduce(numpy.array([float(os.path.exists("end"))]))[0]:
        assert not (hvd.rank() == 2 and os.path.exists("fail")), "the true cause"
"""


def cut(hosts, name):
    rules = "add table inet cut"
    for hook, way in [("input", "iifname"), ("output", "oifname")]:
        rules += f"; add chain inet cut {hook} {{ type filter hook {hook} priority 0; }}"
        rules += f"; add rule inet cut {hook} {way} {hosts.interface(name)} drop"
    hosts.shell(f"nft '{rules}'", on=name)


def mend(hosts, name):
    hosts.shell("nft delete table inet cut", on=name)


def test_the_report_has_the_first_failure_and_its_hidden_errors(hosts, tmp_path):
    options = ["-H", "host1:2,host2:1", "--output-ranks", 0, sys.executable, "-c", REDUCER]
    with hosts.start_hvdrun(*options, cwd=tmp_path) as job:
        job.wait_for("pid")
        (tmp_path / "fail").touch()
        result = job.finish().check(1)
    assert result.err(2) == []
    assert "hvdrun: the standard error of rank 2 on host2 ends with:" in result.messages
    assert result.stderr.splitlines()[-2:] == [
        "  | AssertionError: the true cause",
        "hvdrun: error: rank 2 on host2 exited with status 1",
    ]


def test_the_report_quotes_only_the_end_and_a_bars_last_state():
    script = r"seq 5000 >&2; printf '\r10%%\r20%%\r\nlast words' >&2; kill -SEGV $$"
    assert hvdrun("-np", 1, "sh", "-c", script).check(139).messages == [
        "hvdrun: the standard error of rank 0 on localhost ends with:",
        *(f"  | {line}" for line in [*range(4988, 5001), "20%", "last words"]),
        "hvdrun: error: rank 0 on localhost was killed by SIGSEGV",
    ]


@pytest.mark.parametrize(
    ("kills", "ending", "report"),
    [
        (
            8,
            "kill -9 $$",
            "SIGKILL: memory ran out, and the kernel's out-of-memory killer ended it",
        ),
        (8, "exit 1", "1, just after the kernel's out-of-memory killer ended a process there"),
        (7, "kill -9 $$", "was killed by SIGKILL"),
    ],
)
def test_the_out_of_memory_killer_is_named(make_hosts, kills, ending, report):
    """The host's cgroup files are stand-ins, so that no test has to exhaust a machine."""
    hosts = make_hosts(1)
    count = "echo oom_kill {} | tee /sys/fs/cgroup/memory.events"
    count += " >/sys/fs/cgroup/memory/memory.oom_control"
    mount = "mount -t tmpfs none /sys/fs/cgroup; mkdir /sys/fs/cgroup/memory"
    hosts.shell(f"{mount}; {count.format(7)}", on="host1")
    result = hosts.hvdrun("-H", "host1:1", "sh", "-c", f"{count.format(kills)}; {ending}")
    assert result.messages[-1].endswith(report)


def test_a_failed_job_runs_again_until_it_succeeds(hosts, tmp_path):
    source = """if True:
        import os, numpy, horovod.numpy as hvd
        hvd.init()
        print(attempt := os.environ["HVDRUN_ATTEMPT"])
        hvd.barrier()
        assert hvd.rank() == 0 or attempt == "3"
        hvd.barrier()
    """
    options = ["-H", "host1:1,host2:1", "--restarts", 5, "--output-filename", tmp_path]
    result = hosts.hvdrun(*options, sys.executable, "-c", source).check()
    assert result.out(0) == result.out(1) == ["1", "2", "3"]
    assert result.stderr.count("hvdrun: error: rank 1 on host2 exited with status 1") == 2
    assert (tmp_path / "rank.1/stdout").read_text().count("\n") == 3
    record = status()
    assert record["attempt"] == 3
    attempt = ["started", "stopping", "restarted"]
    assert kinds_of_events(record) == [*attempt, *attempt, "started", "succeeded"]


def test_restarts_run_out_and_a_stopped_job_has_none(tmp_path):
    (tmp_path / "job.yaml").write_text("{command: [sh, -c, 'exit $HVDRUN_ATTEMPT'], restarts: 1}")
    assert "attempt 2 of 2" in hvdrun(tmp_path / "job.yaml").check(2).stderr
    with start_hvdrun("-np", 1, "--restarts", 9, *SLEEPER) as job:
        job.wait_for("pid")
        job.process.terminate()
        assert "restarting" not in job.finish().check(143).stderr
    with start_hvdrun("-np", 1, "--restarts", 999, "false") as job:
        job.wait_for("restarting")
        job.process.terminate()
        assert job.finish().status in (1, 143)
    assert jobs()[-1]["attempt"] < 999


def test_the_failure_timeout_reaches_the_runtime_unless_the_user_set_its_own():
    name = "HOROVOD_GLOO_TIMEOUT_SECONDS"
    for flags, env, expected in [
        ([], {}, "7.5"),
        (["--gloo-timeout-seconds", 9], {}, "9"),
        ([], {name: 11}, "11"),
    ]:
        result = hvdrun("-np", 1, "--failure-timeout=7.5", *flags, "printenv", name, env=env)
        assert result.check().out(0) == [expected]


def test_user_signals_reach_handlers_and_end_nothing():
    script = """[ $HOROVOD_RANK = 0 ] && trap 'echo one' USR1 && trap 'echo two' USR2
        echo pid $$; sleep 600 & while wait $!; [ $? -gt 128 ]; do :; done"""
    with start_hvdrun("-np", 2, "sh", "-c", script) as job:
        pids = pids_by_rank(job.wait_for("pid", count=2))
        for number, word in [(signal.SIGUSR1, "one"), (signal.SIGUSR2, "two")]:
            job.process.send_signal(number)
            job.wait_for(word)
        assert status()["state"] == "running" and all(map(is_running, pids))


@pytest.mark.parametrize("name", ["HUP", "INT", "QUIT", "TERM", "USR1"])
def test_a_signal_that_was_ignored_at_the_start_stays_ignored_everywhere(name, hosts, tmp_path):
    number = getattr(signal, "SIG" + name)
    script = "echo pid $$; until [ -e go ]; do sleep 0.02; done; echo finished"
    command = ["env", f"--ignore-signal={name}", "hvdrun", "-H", "head:1,host1:1", "sh", "-c"]
    with hosts.start([*command, script], cwd=tmp_path) as job:
        victims = [job.process.pid]
        for pid in pids_by_rank(job.wait_for("pid", count=2)):
            for _ in ("worker", "subreaper", "agent"):
                victims.append(pid)
                pid = int(re.search(r"PPid:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])
        for pid in victims:
            os.kill(pid, number)
        assert status(run=hosts.hvdrun)["state"] == "running"
        (tmp_path / "go").touch()
        result = job.finish().check()
    assert result.stdout.count("finished") == 2 and result.messages == []


def test_a_stopped_survivor_does_not_sit_out_the_grace_period():
    with start_hvdrun("-np", 2, "--grace-period=1h", *SLEEPER) as job:
        stopped, killed = pids_by_rank(job.wait_for("pid", count=2))
        os.kill(stopped, signal.SIGSTOP)
        os.kill(killed, signal.SIGKILL)
        assert "rank 1 on localhost was killed by SIGKILL" in job.finish().check(137).stderr


def test_a_killed_remote_agent_takes_its_trees_and_nothing_else(hosts):
    script = "(setsid sleep 600 & echo daemon $!); echo pid $$; exec sleep 600"
    with (
        hosts.start(["sleep", "600"], on="host2") as bystander,
        hosts.start_hvdrun("-H", "host2:1", *SLEEPER) as neighbour,
        hosts.start_hvdrun("-H", "host1:1,host2:1", "sh", "-c", script) as job,
    ):
        others = [bystander.process.pid, *pids_by_rank(neighbour.wait_for("pid"))]
        started = job.wait_for("pid", count=2)
        ours = [int(pid) for pid in re.findall(r" (\d+)\n", started.stdout)]
        agent = pids_by_rank(started)[1]
        for _ in ("subreaper", "agent"):
            agent = int(re.search(r"PPid:\s*(\d+)", Path(f"/proc/{agent}/status").read_text())[1])
        os.kill(agent, signal.SIGKILL)
        assert "lost the host host2" in job.finish().check(125).stderr
        wait_until(lambda: not any(map(is_running, ours)), "the job's processes to end")
        assert len(ours) == 4 and all(map(is_running, others))


def test_a_host_that_is_cut_off_is_named_and_the_job_can_start_again(make_hosts, tmp_path):
    hosts = make_hosts(2)
    options = ["-H", "host1:1,host2:1", "--failure-timeout=4", "--restarts=1"]
    with hosts.start_hvdrun(*options, sys.executable, "-c", REDUCER, cwd=tmp_path) as job:
        pids = pids_by_rank(job.wait_for("pid", count=2))
        cut(hosts, "host2")
        job.wait_for("hvdrun: error: lost the host host2: it was silent for 4 s")
        wait_until(lambda: not any(map(is_running, pids)), "the workers to end by themselves")
        (tmp_path / "end").touch()
        mend(hosts, "host2")
        assert len(job.finish().check().out(1)) == 2


def test_a_short_outage_and_a_slow_rank_are_no_failure(make_hosts, tmp_path):
    hosts = make_hosts(2)
    options = ["-H", "host1:1,host2:1", "--failure-timeout=7", sys.executable, "-c", REDUCER]
    with hosts.start_hvdrun(*options, cwd=tmp_path) as job:
        pids = pids_by_rank(job.wait_for("pid", count=2))
        cut(hosts, "host2")
        time.sleep(1.8)
        mend(hosts, "host2")
        os.kill(pids[1], signal.SIGSTOP)
        time.sleep(8)
        os.kill(pids[1], signal.SIGCONT)
        (tmp_path / "end").touch()
        assert job.finish().check().messages == []


def test_status_answers_while_a_host_is_silent(make_hosts):
    hosts = make_hosts(2)
    with hosts.start_hvdrun("-H", "host1:1,host2:1", "--failure-timeout=1h", *SLEEPER) as job:
        job.wait_for("pid", count=2)
        cut(hosts, "host2")
        activities = [rank["activity"] for rank in status(run=hosts.hvdrun)["ranks"]]
        assert activities == ["starting", "is on a host that does not answer"]


def test_a_limit_on_file_sizes_does_not_end_the_launcher():
    with Launch(["sh", "-c", "ulimit -f 1000; hvdrun -np 1 seq 100000 | tail -n 1"]) as job:
        assert job.finish().check().out(0) == ["100000"]
    assert status()["state"] == "succeeded"


def test_a_wrapped_worker_can_save_when_a_scheduler_signals_every_process(tmp_path):
    saver = """if True:
        import os, signal, time
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        print("pid", os.getpid())
        signal.sigwait([signal.SIGTERM])
        time.sleep(2)
        print("saved")
    """
    with start_hvdrun("-np", 1, "sh", "-c", '"$@"; true', "sh", sys.executable, "-c", saver) as job:
        lineage = [pids_by_rank(job.wait_for("pid"))[0]]
        while lineage[-1] != job.process.pid:
            stat = Path(f"/proc/{lineage[-1]}/stat").read_text()
            lineage.append(int(stat.rpartition(")")[2].split()[1]))
        python, shell, subreaper, *above = lineage
        for pid in (subreaper, python, shell):
            os.kill(pid, signal.SIGTERM)
        wait_until(lambda: not is_running(shell), "the shell to die")
        for pid in above:
            os.kill(pid, signal.SIGTERM)
        assert job.finish().check(143).out(0)[-1] == "saved"
