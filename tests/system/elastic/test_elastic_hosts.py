"""Training on test hosts that come and go. finish() compares it with an undisturbed run."""

import contextlib
import os
import signal

import pytest
from elastic_jobs import Training, kill, pids
from elastic_soak import soak
from support import is_running, wait_until
from support.agents import Agent, Authority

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
        for pid in hosts.processes(workers[0].host):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        assert pids(job.settle(4)) == pids(workers[2:])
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
        for pid in stale:
            os.kill(pid, signal.SIGSTOP)
        assert pids(job.settle(2)) == pids(workers[2:])
        rollbacks = len(job.events("rollback"))
        hosts.restore(workers[0].host)
        for pid in stale:
            os.kill(pid, signal.SIGCONT)
        assert pids(job.settle(4, without=workers[:2])[:2]) == pids(workers[2:])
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
        assert pids(job.settle(2)) in (pids(workers[:2]), pids(workers[2:]))
        job.finish()


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["host1", "host4"])
def test_a_host_that_loses_all_the_others_is_dropped(make_hosts, tmp_path, victim):
    hosts = make_hosts(4)
    options = ("-np", 8, "--gloo-timeout-seconds=3")
    with Training(tmp_path, *SIZES, *options, hosts=hosts, discover=hosts.names) as job:
        workers = job.settle(8)
        others = ", ".join(hosts.address(name) for name in hosts.names if name != victim)
        others6 = ", ".join(hosts.address(name, 6) for name in hosts.names if name != victim)
        chain = "add chain inet t c { type filter hook input priority 0; }"
        rules = [f"ip saddr {{ {others} }}", f"ip6 saddr {{ {others6} }}"]
        drops = "; ".join(f"add rule inet t c {rule} drop" for rule in rules)
        hosts.shell(f"nft 'add table inet t; {chain}; {drops}'", on=victim)
        wait_for_the_end_of(on(victim, workers))
        job.advance()
        assert job.events("commit")[-1].size >= 4
        job.finish()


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
