"""--queue, and how the jobs of a standing agent share its cores."""

import contextlib
import json
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import hvdrun, require, wait_until
from support.agents import Agent

WAITING = "waiting for slots"
GATED = ["sh", "-c", 'echo ready; until [ -e "$0" ]; do sleep 0.02; done']


def noting(name, log):
    """A command whose rank 0 adds a line to `log`."""
    return ["sh", "-c", '[ "$HOROVOD_RANK" != 0 ] || echo "$0" >> "$1"', name, log]


@pytest.fixture
def stack():
    with contextlib.ExitStack() as made:
        yield made


class Cluster:
    """Two test hosts, each with an agent of two slots."""

    def __init__(self, hosts, authority, stack):
        self.hosts, self._authority, self._stack = hosts, authority, stack
        self.agents = {}
        for name in ("host1", "host2"):
            self.start_agent(name)

    def start_agent(self, name):
        agent = Agent(self._authority, "--slots", 2, "--gpus", "none", hosts=self.hosts, on=name)
        self.agents[name] = self._stack.enter_context(agent)

    def kill_agent(self, name):
        self.agents[name].process.kill()
        self.agents[name].finish()

    def start(self, *arguments, until=None, count=1, **options):
        credentials = ["--credentials", self._authority.user()]
        job = self.hosts.start_hvdrun(*credentials, *arguments, **options)
        self._stack.enter_context(job)
        if until:
            job.wait_for(until, count)
        return job


@pytest.fixture
def cluster(hosts, authority, stack):
    return Cluster(hosts, authority, stack)


def test_jobs_start_in_the_order_of_their_coming(agent, hold, tmp_path):
    def queue(name, slots):
        options = ["--queue", "--detach", "--name", name, "-np", slots]
        return agent.hvdrun(*options, *noting(name, log)).check().stdout.strip()

    def status(job):
        return json.loads(hvdrun("status", "--json", job).check().stdout)

    log = tmp_path / "log"
    first = hold(agent, "-np", 3)
    large, stopped, small, last = map(queue, ["large", "stopped", "small", "last"], [4, 4, 1, 4])
    states = {job["id"]: job["state"] for job in json.loads(hvdrun("jobs", "--json").stdout)}
    assert {states[job] for job in (large, stopped, small, last)} == {"waiting"}
    assert "1 of 4 free (job 1 of alice has 3 slots)" in hvdrun("status", large).check().stdout
    assert "behind a waiting job 'large' of alice and 1 more" in status(small)["events"][0]["text"]

    refusal = agent.hvdrun("-np", 1, "true", user="bob").check(125).stderr
    assert "behind a waiting job 'large'" in refusal and "add --queue" in refusal
    assert "behind" in hvdrun("check", *agent.options(), "-np", 1).check(1).stdout
    hvdrun("check", "--queue", *agent.options(), "-np", 1).check()

    assert hvdrun("stop", stopped).check().stdout == f"{stopped} stopped\n"
    assert not log.exists()
    first.release()
    hvdrun("wait", last).check()
    assert log.read_text().split() == ["large", "small", "last"]


def test_what_can_never_start_is_refused_at_once(agent, hold):
    hold(agent, "-np", 4)
    for options in (["-np", 5], ["-np", 5, "--detach"], ["--min-np", 1, "-H", "localhost:5"]):
        result = agent.hvdrun("--queue", *options, "true").check(125)
        assert "needs 5 slots there, and its agent has 4;" in result.stderr
    result = agent.hvdrun("--queue", "--min-np", 3, "-H", "localhost:2", "true").check(125)
    assert "needs 3 slots to start, and the hosts that it can use have 2" in result.stderr
    result = agent.hvdrun("--queue", "-x", "CUDA_VISIBLE_DEVICES=3", "true").check(125)
    assert "has no GPU '3'" in result.stderr
    assert "standing agents" in hvdrun("--queue", "-np", 1, "true").check(2).stderr


def test_a_waiter_that_dies_leaves_the_queue(agent, hold, stack):
    hold(agent, "-np", 3)
    dead = stack.enter_context(agent.start_hvdrun("--queue", "-np", 4, "true"))
    dead.wait_for(WAITING)
    behind = stack.enter_context(agent.start_hvdrun("--queue", "-np", 1, "true"))
    behind.wait_for(WAITING)
    dead.process.kill()
    behind.finish().check()


@pytest.mark.slow
def test_a_suspended_waiter_is_passed_and_gets_its_turn_back(agent, hold, stack, tmp_path):
    def queue(name, slots):
        job = agent.start_hvdrun("--queue", "--name", name, "-np", slots, *noting(name, log))
        stack.enter_context(job).wait_for(WAITING)
        return job

    log = tmp_path / "log"
    first = hold(agent, "-np", 3)
    suspended, small, last = queue("suspended", 4), queue("small", 1), queue("last", 4)
    suspended.process.send_signal(signal.SIGSTOP)
    small.finish().check()
    suspended.process.send_signal(signal.SIGCONT)
    agent.wait_for("'suspended' of alice at 127.0.0.1 waits", count=2)
    first.release()
    suspended.finish().check()
    last.finish().check()
    assert log.read_text().split() == ["small", "suspended", "last"]


def test_a_restart_keeps_its_slots_from_a_waiter(agent, stack, tmp_path):
    log, gate = tmp_path / "log", tmp_path / "gate"
    script = f"{GATED[2]}; echo $HVDRUN_ATTEMPT >> {log}; [ $HVDRUN_ATTEMPT = 2 ]"
    options = ["--queue", "--restarts", 1, "-np", 1]
    job = stack.enter_context(agent.start_hvdrun(*options, "sh", "-c", script, gate))
    job.wait_for("ready")
    waiter = stack.enter_context(agent.start_hvdrun("--queue", "-np", 4, *noting("waiter", log)))
    waiter.wait_for(WAITING)
    gate.touch()
    job.finish().check()
    waiter.finish().check()
    assert log.read_text().split() == ["1", "2", "waiter"]


def test_jobs_that_want_the_same_hosts_in_any_order_all_run_alone(cluster, tmp_path):
    def start(number):
        names = "host1:2,host2:2" if number % 2 else "host2:2,host1:2"
        script = '[ $HOROVOD_RANK != 0 ] || { mkdir "$0" && sleep 0.05 && rmdir "$0"; }'
        on = ["head", "host3", "host4"][number % 3]
        return cluster.start("--queue", "-H", names, "sh", "-c", script, tmp_path / "lock", on=on)

    with ThreadPoolExecutor(8) as threads:
        for job in list(threads.map(start, range(8))):
            job.finish().check()


@pytest.mark.slow
def test_a_job_goes_where_gpus_come_free_and_restarts_there(
    hosts, authority, gpus, stack, tmp_path
):
    def start(*arguments):
        job = hosts.start_hvdrun("--credentials", authority.user(), *arguments, env=gpus)
        return stack.enter_context(job)

    for name in ("host1", "host2"):
        stack.enter_context(Agent(authority, hosts=hosts, on=name, env=gpus))
        start("-H", name, *GATED, tmp_path / name).wait_for("ready", count=4)
    script = "echo $(uname -n) $CUDA_VISIBLE_DEVICES $HVDRUN_ATTEMPT; [ $HVDRUN_ATTEMPT = 2 ]"
    job = start("--queue", "--restarts=1", "-H", "host[1-2]", "-np", 3, "sh", "-c", script)
    job.wait_for(WAITING)
    (tmp_path / "host2").touch()
    result = job.finish().check()
    assert [result.out(rank)[-1] for rank in range(3)] == ["host2 0,1,2 2"] * 3
    assert result.stderr.count("restarting") == 1


@pytest.mark.slow
def test_the_order_owes_nothing_to_the_launchers_clocks(cluster, tmp_path):
    library = next(iter(sorted(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"))), None)
    require(library, "libfaketime")
    log, gate = tmp_path / "log", tmp_path / "gate"
    cluster.start("-H", "host1:2,host2:2", *GATED, gate, until="ready", count=4)
    jobs = []
    for days in ("+30d", "+20d", "+10d"):
        env = {"LD_PRELOAD": library, "FAKETIME": days, "FAKETIME_DONT_FAKE_MONOTONIC": 1}
        env["HVDRUN_STATE_DIR"] = tmp_path / days
        line = ["--queue", "-H", "host1:2,host2:2", *noting(days, log)]
        jobs.append(cluster.start(*line, env=env, until=WAITING))
        [record] = json.loads(hvdrun("jobs", "--json", env=env).check().stdout)
        assert record["started"] > time.time() + 86400
    gate.touch()
    for job in jobs:
        job.finish().check()
    assert log.read_text().split() == ["+30d", "+20d", "+10d"]


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_waiters_outlast_the_restart_of_an_agent(cluster, tmp_path, how):
    log, gate = tmp_path / "log", tmp_path / "gate"
    cluster.start("-H", "host1:2", *GATED, gate, until="ready")
    both = ["--queue", "-H", "host1:2,host2:2"]
    jobs = [cluster.start(*both, *noting(name, log), until=WAITING) for name in "abc"]
    impatient = cluster.start(
        *both, "--reboot-timeout=1", "--start-timeout=1", "true", until=WAITING
    )
    cluster.agents["host2"].process.send_signal(how)
    assert "has waited 1 s (--reboot-timeout)" in impatient.finish().check(125).stderr
    cluster.start_agent("host2")
    cluster.agents["host2"].wait_for(" waits for", count=3)
    cluster.agents["host1"].wait_for(" waits for", count=7)
    gate.touch()
    for job in jobs:
        job.finish().check()
    assert log.read_text().split() == ["a", "b", "c"]


@pytest.mark.slow
def test_waiters_keep_their_order_on_a_new_agent_whose_slots_are_free(cluster, tmp_path):
    log = tmp_path / "log"
    cluster.start("--orphan-timeout=0", "-H", "host1:2", *GATED, tmp_path / "gate", until="ready")
    line = ["--queue", "-H", "host1:2"]
    jobs = [cluster.start(*line, *noting(name, log), until=WAITING) for name in "ab"]
    jobs[0].process.send_signal(signal.SIGSTOP)
    cluster.kill_agent("host1")
    cluster.start_agent("host1")
    cluster.agents["host1"].wait_for(" waits for")
    jobs[0].process.send_signal(signal.SIGCONT)
    for job in jobs:
        job.finish().check()
    assert log.read_text().split() == ["a", "b"]


@pytest.mark.slow
def test_a_waiting_elastic_job_takes_a_host_that_comes_back(cluster, tmp_path):
    cluster.start("-H", "host1:2", *GATED, tmp_path / "gate", until="ready")
    cluster.kill_agent("host2")
    options = ["--queue", "--min-np", 2, "--start-timeout=2", "-H", "host[1-2]:2"]
    job = cluster.start(*options, "uname", "-n", until=WAITING)
    cluster.start_agent("host2")
    assert job.finish().check().out(0) == ["host2"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "mode", [["-np", 4, "-H", "host[1-2]"], ["--min-np", 4, "--torch-env", "-H", "host[1-2]:2"]]
)
def test_a_job_gets_a_lost_host_back_ahead_of_waiters(cluster, tmp_path, mode):
    gate, both = tmp_path / "gate", ["-H", "host1:2,host2:2"]
    options = [*mode, "--restarts=1", "--orphan-timeout=0"]
    job = cluster.start(*options, *GATED, gate, until="ready", count=4)
    waiter = cluster.start("--queue", *both, "true", until=WAITING)
    cluster.kill_agent("host2")
    job.wait_for("restarting the job")
    job.process.send_signal(signal.SIGSTOP)
    cluster.start_agent("host2")
    cluster.agents["host2"].wait_for(" waits for")
    job.process.send_signal(signal.SIGCONT)
    job.wait_for("ready", count=8)
    assert waiter.process.poll() is None
    gate.touch()
    job.finish().check()
    waiter.finish().check()


@pytest.mark.slow
def test_a_job_below_its_minimum_gets_a_new_host_ahead_of_waiters(cluster, tmp_path):
    gate, listed = tmp_path / "gate", tmp_path / "listed"
    listed.write_text("host1:2\nhost2:2\n")
    options = ["--min-np=4", "--torch-env", "--orphan-timeout=0"]
    options += ["--host-discovery-script", f"cat {listed}"]
    job = cluster.start(*options, *GATED, gate, until="ready", count=4)
    cluster.start_agent("host3")
    waiter = cluster.start("--queue", "-H", "host1:2,host3:2", "true", until=WAITING)
    cluster.kill_agent("host2")
    job.wait_for("restarting the job")
    with listed.open("a") as file:
        file.write("host3:2\n")
    job.wait_for("ready", count=8)
    gate.touch()
    job.finish().check()
    waiter.finish().check()


@pytest.mark.slow
def test_a_restart_whose_host_is_taken_gives_up_the_others_and_keeps_its_turn(cluster, tmp_path):
    gate, other_gate, log = tmp_path / "gate", tmp_path / "other", tmp_path / "log"
    both = ["--queue", "-H", "host1:2,host2:2"]
    options = ["--restarts=1", "--orphan-timeout=0"]
    script = f"{GATED[2]}; [ $HOROVOD_RANK != 0 ] || echo restarted >> {log}"
    job = cluster.start(*both, *options, "sh", "-c", script, gate, until="ready", count=4)
    cluster.kill_agent("host2")
    job.wait_for("restarting the job")
    job.process.send_signal(signal.SIGSTOP)
    cluster.start_agent("host2")
    cluster.start("-H", "host2:2", *GATED, other_gate, until="ready")
    later = cluster.start(*both, *noting("later", log), until=WAITING)
    job.process.send_signal(signal.SIGCONT)
    job.wait_for(WAITING)
    cluster.agents["host1"].wait_for("job 1 is over")
    gate.touch()
    other_gate.touch()
    job.finish().check()
    later.finish().check()
    assert log.read_text().split() == ["restarted", "later"]


@pytest.mark.slow
@pytest.mark.parametrize("is_discovered", [False, True])
def test_an_elastic_job_starts_on_what_comes_free_and_grows_behind_waiters(
    cluster, tmp_path, is_discovered
):
    gates = {name: tmp_path / name for name in ("host1", "host2", "elastic", "waiter")}
    for name in ("host1", "host2"):
        cluster.start("-H", f"{name}:2", *GATED, gates[name], until="ready")
    listed = tmp_path / "listed"
    listed.write_text("host1:2\n")
    where = ["--host-discovery-script", f"cat {listed}"] if is_discovered else ["-H", "host[1-2]:2"]
    script = 'echo "$(uname -n) of $WORLD_SIZE"; ' + GATED[2]
    options = ["--queue", "--min-np", 2, "--torch-env", *where]
    job = cluster.start(*options, "sh", "-c", script, gates["elastic"], until=WAITING)
    (tmp_path / "new").write_text("host1:2\nhost2:2\n")
    (tmp_path / "new").rename(listed)
    gates["host2"].touch()
    job.wait_for("host2 of 2", count=2)
    waiter = cluster.start("--queue", "-H", "host1:2", *GATED, gates["waiter"], until=WAITING)
    gates["host1"].touch()
    waiter.wait_for("ready")
    assert "of 4" not in job.so_far().stdout
    gates["waiter"].touch()
    job.wait_for("of 4", count=4, timeout=120)
    gates["elastic"].touch()
    job.finish().check()


def test_jobs_divide_the_cores_by_their_slots(authority, stack, tmp_path):
    def share(*options):
        code = "import os; print(os.environ['OMP_NUM_THREADS'], *os.sched_getaffinity(0))"
        line = [*options, "sh", "-c", f'"$1" -c "$2"; {GATED[2]}', gate, sys.executable, code]
        job = stack.enter_context(agent.start_hvdrun(*line, env=unset))
        threads, *cpus = map(int, job.wait_for("[0]<stdout>:ready").out(0)[0].split())
        return threads, set(cpus)

    def end_jobs(count):
        gate.touch()
        wait_until(lambda: agent.so_far().stderr.count("is over") == count, "the jobs' end")
        gate.unlink()

    everything, gate, unset = os.sched_getaffinity(0), tmp_path / "gate", {"OMP_NUM_THREADS": None}
    cores = int(hvdrun("-np", 1, "printenv", "OMP_NUM_THREADS", env=unset).check().out(0)[0])
    require(cores > 1, "two cores")
    agent = stack.enter_context(Agent(authority, "--slots", 2, "--gpus", "none", env=unset))
    (threads, first), (bound_threads, second) = share("-np", 1), share("-np", 1, "--bind")
    assert first.isdisjoint(second) and first | second == everything
    assert 1 <= threads <= bound_threads < cores
    end_jobs(2)
    assert share("-np", 1, "-x", "OMP_NUM_THREADS=9999") == (9999, everything)
    end_jobs(3)
    assert share("-np", 2) == (cores // 2, everything)
