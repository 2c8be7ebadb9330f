"""Training on test hosts that come and go. finish() compares it with an undisturbed run."""

import contextlib
import os
import re
import signal

import pytest
from elastic_jobs import Training, kill, pids
from elastic_soak import soak
from support import is_running, wait_until
from support.agents import Agent, Authority
from support.processes import signal_processes

SIZES = ("--min-np", 1, "--slots-per-host", 2)


@pytest.fixture(params=["ssh", "agents"])
def cluster(request, make_hosts, tmp_path):
    """Three hosts, the options that reach them, and their standing agents by name."""
    hosts = make_hosts(3)
    with contextlib.ExitStack() as stack:
        agents, options = {}, ()
        if request.param == "agents":
            authority = Authority(tmp_path / "credentials")
            options = ("--credentials", authority.user())
            for name in hosts.names:
                agents[name] = stack.enter_context(
                    Agent(authority, "--slots", 2, hosts=hosts, on=name)
                )
        yield hosts, options, agents


def on(host, workers):
    return [worker for worker in workers if worker.host == host]


def wait_for_the_end_of(workers):
    wait_until(lambda: not any(map(is_running, pids(workers))), f"the end of {pids(workers)}")


def test_growth_and_shrinkage_roll_nothing_back(cluster, tmp_path):
    hosts, options, _ = cluster
    with Training(tmp_path, *SIZES, *options, "-np", 2, hosts=hosts, discover=["host1"]) as job:
        first = job.settle(2)
        with job.slow_starts():
            job.discover("host2", "host1", "host3:1")
            job.wait(lambda: len(job.events("started")) == 5, "three newcomers")
            job.advance()
        workers = job.settle(5)
        assert pids(workers[:2]) == pids(first)

        syncs = len(job.events("sync"))
        job.discover("host2:1", "host3:1")
        assert set(pids(job.settle(2))) < set(pids(workers[2:]))
        wait_for_the_end_of(first)
        assert len(job.events("sync")) == syncs

        job.discover("host1")  # No host stays, so one hands the state over before it leaves.
        job.settle(2, on={"host1": 2})
        wait_for_the_end_of(workers)
        job.advance()
        assert "Traceback" not in job.finish().stderr
        assert not job.events("rollback")


def test_the_host_of_rank_0_is_lost(cluster, tmp_path):
    hosts, options, _ = cluster
    with Training(tmp_path, *SIZES, *options, "-np", 6, hosts=hosts, discover=hosts.names) as job:
        workers = job.settle(6)
        hosts.kill(workers[0].host)
        assert pids(job.settle(4)) == pids(job.ranked(workers[2:]))
        assert "lost the host" in job.finish().stderr


def test_a_host_whose_agent_gets_sigterm_leaves_at_the_next_commit(cluster, tmp_path):
    hosts, options, agents = cluster
    with Training(
        tmp_path, *SIZES, *options, "-np", 4, hosts=hosts, discover=hosts.names[:2]
    ) as job:
        workers = job.settle(4)
        leaving = workers[0]
        os.kill(agents[leaving.host].process.pid if agents else leaving.agent, signal.SIGTERM)
        assert pids(job.settle(2)) == pids(workers[2:])
        wait_for_the_end_of(workers[:2])
        assert "Traceback" not in job.finish().stderr
        assert not job.events("rollback")


@pytest.mark.parametrize(
    "cluster", ["ssh", pytest.param("agents", marks=pytest.mark.slow)], indirect=True
)
def test_a_partitioned_host_is_dropped_and_returns_with_new_workers(cluster, tmp_path):
    hosts, options, _ = cluster
    options += ("-np", 4, "--failure-timeout=3", "--blacklist-cooldown-range", 1, 1)
    with Training(tmp_path, *SIZES, *options, hosts=hosts, discover=hosts.names[:2]) as job:
        workers = job.settle(4)
        # Frozen as well, so that they are still there to send old traffic when the network is back.
        stale = hosts.processes(workers[0].host)
        hosts.cut(workers[0].host)
        signal_processes(stale, signal.SIGSTOP)
        survivors = job.settle(2)
        assert pids(survivors) == pids(job.ranked(workers[2:]))
        rollbacks = len(job.events("rollback"))
        hosts.restore(workers[0].host)
        signal_processes(stale, signal.SIGCONT)
        assert pids(job.settle(4, without=workers[:2])[:2]) == pids(survivors)
        wait_for_the_end_of(workers[:2])
        job.finish()
        assert not set(pids(job.events("rollback")[rollbacks:])) & set(pids(workers[2:]))


def test_two_hosts_lose_each_other_but_not_the_launcher(make_hosts, tmp_path):
    hosts = make_hosts(2)
    options = ("-np", 4, "--gloo-timeout-seconds=2")
    with Training(tmp_path, *SIZES, *options, hosts=hosts, discover=hosts.names) as job:
        workers = job.settle(4)
        hosts.shell("ip link set port1 type bridge_slave isolated on")
        hosts.shell("ip link set port2 type bridge_slave isolated on")
        assert pids(job.settle(2)) in (
            pids(job.ranked(workers[:2])),
            pids(job.ranked(workers[2:])),
        )
        job.finish()


def blacklisted(result):
    return set(re.findall(r"(host\d)\b[^;:\n]*? blacklisted", result.stderr))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "minority"),
    [(3, ["host1"]), (4, ["host2"]), (4, ["host4"]), (5, ["host1", "host3"])],
    ids=["the root of three", "an inner host", "a leaf", "two of five"],
)
def test_the_hosts_that_are_cut_off_are_dropped_and_return(make_hosts, tmp_path, count, minority):
    hosts = make_hosts(count)
    options = ("-np", 2 * count, "--gloo-timeout-seconds=3", "--blacklist-cooldown-range", 1, 1)
    with Training(tmp_path, *SIZES, *options, hosts=hosts, discover=hosts.names) as job:
        healthy = [worker for worker in job.settle(2 * count) if worker.host not in minority]
        with job.slow_starts():
            hosts.split(*minority)
            survivors = job.settle(len(healthy))
            assert pids(survivors) == pids(job.ranked(healthy))
        # They come back too soon, and are dropped again.
        job.launch.wait_for(f"{minority[0]} is cut off from the other hosts", count=2)
        with job.slow_starts():
            healthy = job.settle(len(healthy))
            assert pids(healthy) == pids(job.ranked(survivors))
            hosts.mend(*minority)
        assert pids(job.settle(2 * count)[: len(healthy)]) == pids(healthy)
        assert blacklisted(job.finish()) == set(minority)


@pytest.mark.slow
def test_the_hosts_that_are_cut_off_from_the_launcher_too_are_dropped(make_hosts, tmp_path):
    hosts, minority = make_hosts(5), ["host1", "host2"]
    options = ("-np", 10, "--failure-timeout=3")
    with Training(tmp_path, *SIZES, *options, hosts=hosts, discover=hosts.names) as job:
        healthy = [worker for worker in job.settle(10) if worker.host not in minority]
        hosts.split(*minority, keeps_head=False)
        assert pids(job.settle(6)) == pids(job.ranked(healthy))
        hosts.mend(*minority)
        assert not blacklisted(job.finish()) - set(minority)


@pytest.mark.slow
@pytest.mark.parametrize("cluster", ["agents"], indirect=True)
def test_standing_agents_are_restarted_one_after_another(cluster, tmp_path):
    hosts, options, agents = cluster
    options += ("-np", 6, "--min-np", 4, "-H", ",".join(f"{name}:2" for name in hosts.names))
    with contextlib.ExitStack() as stack:
        job = stack.enter_context(Training(tmp_path, *options, hosts=hosts))
        first = job.settle(6)
        for name, agent in agents.items():
            agent.process.terminate()
            assert not on(name, job.settle(4))
            agent.finish().check()
            stack.enter_context(Agent(agent.authority, "--slots", 2, hosts=hosts, on=name))
            last = job.settle(6)
        assert not set(pids(first)) & set(pids(last))
        job.finish()
        assert not job.events("rollback")


def test_a_job_waits_below_its_minimum_until_a_host_appears(hosts, tmp_path):
    sizes = ("-np", 3, "--min-np", 3)
    with Training(tmp_path, *sizes, hosts=hosts, discover=["host1:2", "host2:1"]) as job:
        workers = job.settle(3)
        job.discover("host2:1")
        job.launch.wait_for("waiting for 3 workers")
        [survivor] = on("host2", workers)
        job.discover("host3:2", "host2:1")
        workers = job.settle(3)
        assert workers[0].pid == survivor.pid
        kill(survivor)
        job.settle(3, without=[survivor])
        job.finish()


@pytest.mark.slow
def test_a_short_soak(make_hosts, tmp_path):
    soak(make_hosts(3), tmp_path, faults=25, seed=1)
