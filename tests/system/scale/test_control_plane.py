"""The jobs of scripts/scale at small sizes, and the limits that large jobs meet."""

import fcntl
import itertools
import json
import shlex
import signal

import pytest
import real_jobs
import scenarios
from simulation import Simulation, built
from support import Launch, hvdrun, wait_until

FAN_OUT = 64
DIRECT_HOSTS = 64


def limited(soft, hard):
    return ["prlimit", f"--nofile={soft}:{hard}"]


def run(*words):
    with Launch(words) as job:
        return job.finish()


@pytest.mark.parametrize("scenario", scenarios.SCENARIOS)
def test_a_whole_job_on_simulated_hosts(scenario):
    scenario(16)


@pytest.mark.parametrize("scenario", [scenarios.failure, scenarios.stall])
def test_the_status_of_a_large_job_is_short_and_has_the_rank_to_blame(scenario):
    scenario(40)


def test_a_table_takes_a_few_bytes_for_each_rank():
    small, large = scenarios.success(16), scenarios.success(64)
    assert large.commands == small.commands * 4
    more_bytes = large.bytes_sent / 64 - small.bytes_sent / 16
    assert more_bytes / ((64 - 16) * 8) < 12


def test_the_launcher_sends_bytes_in_proportion_to_the_job():
    """Were every host sent the tables, three times the hosts would take over six times as much."""
    assert scenarios.success(240).bytes_sent < 3.2 * scenarios.success(80).bytes_sent


def test_an_elastic_job_chooses_new_relays_when_it_loses_hosts():
    with Simulation(144, "outage", *scenarios.QUIET, "--verbose", elastic=True) as job:
        job.await_ready()
        job.signal()
        job.await_ready(2, job.size // 2)
        job.signal(signal.SIGUSR2)
        said = job.finish().check().stderr
    assert said.count("80 of 144 hosts fetch table") == 3
    assert said.count("8 of 72 hosts fetch table") >= 3


@pytest.mark.parametrize(("ports", "relayed"), [("20000-20998", False), ("20000-20999", True)])
def test_a_relay_takes_no_port_that_ranks_may_need(ports, relayed):
    with Simulation(
        DIRECT_HOSTS + 1, "finish", *scenarios.QUIET, "--verbose", "--port-range", ports
    ) as job:
        job.await_ready()
        job.signal()
        assert ("1 of 65 hosts fetch table 1" in job.finish().check().stderr) == relayed


@pytest.mark.parametrize("blocked", [False, True])
def test_real_agents_fetch_tables_from_each_other_or_else_from_the_launcher(make_hosts, blocked):
    """The last agent is the only one that relays, and the one before it calls it."""
    hosts = make_hosts(2)
    names = [f"node{number}" for number in range(DIRECT_HOSTS + 1)]
    enter = [shlex.join(map(str, hosts.command(["sh"], on=name))) for name in hosts.names]
    login = hosts.directory / "login"
    login.write_text(f"case $1 in {names[-1]}) exec {enter[1]} ;; *) exec {enter[0]} ;; esac\n")
    if blocked:
        # A relay listens before its host's ranks, and so has the first port.
        rule = "add rule inet t c tcp dport 20000 reject with tcp reset"
        chain = "add chain inet t c { type filter hook input priority 0; }"
        hosts.shell(f"nft 'add table inet t; {chain}; {rule}'", on="host2")
    worker = [built("tests/system/runtime/workers/every_collective"), 10, "allreduce"]
    options = ["-H", ",".join(f"{name}:1" for name in names), "--remote-command", f"sh {login}"]
    options += ["--verbose", "--port-range=20000-20999", *real_jobs.LONG_TIMEOUTS]
    said = hosts.hvdrun(*options, *worker, timeout=600).check().stderr
    assert said.count("1 of 65 hosts fetch table") == (1 if blocked else 3)
    assert said.count(f"{names[-2]} could not fetch table") == (1 if blocked else 0)


@pytest.mark.parametrize("elastic", [False, True])
def test_only_so_many_logins_are_under_way_at_once(tmp_path, elastic):
    log, gate = tmp_path / "log", tmp_path / "gate"
    log.touch()
    script = 'echo 1 >>"$0/log"; flock -s "$0/gate" true; echo -1 >>"$0/log"; exec "$@"'
    login = ["sh", "-c", script, tmp_path]
    with gate.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with Simulation(
            FAN_OUT + 8, "finish", *scenarios.QUIET, login=login, elastic=elastic
        ) as job:
            wait_until(lambda: len(log.read_text().split()) >= FAN_OUT, "the first logins")
            # It answers only after it has started all that it means to.
            wait_until(lambda: hvdrun("status", job.name).status == 0, "the job's record")
            assert len(job.launcher.children()) == FAN_OUT
            fcntl.flock(lock, fcntl.LOCK_UN)
            job.await_ready()
            job.signal()
            job.finish().check()
    steps = list(map(int, log.read_text().split()))
    assert steps.count(1) == FAN_OUT + 8 and max(itertools.accumulate(steps)) == FAN_OUT


def test_the_launcher_raises_its_soft_limit():
    assert scenarios.success(24, wrapper=limited(32, 1024)).descriptors > 3 * 24


def test_log_files_leave_descriptors_for_the_hosts(tmp_path):
    scenarios.success(16, "--output-filename", tmp_path, wrapper=limited(128, 128))
    for rank in range(128):
        lines = (tmp_path / f"rank.{rank:03}/stdout").read_text().splitlines()
        assert len(lines) == 2 and lines[1] == f"[{rank}]<stdout>:done"


def test_a_hard_limit_that_is_too_low_for_the_hosts_is_named():
    with Simulation(40, "finish", wrapper=limited(128, 128)) as job:
        (message,) = job.finish().check(125).messages
    assert "152 open files on the launcher's machine for 40 hosts" in message
    assert "hard limit (ulimit -Hn) is 128" in message and job.costs.commands == 0


def test_an_elastic_job_runs_on_the_hosts_that_its_limit_allows():
    with Simulation(40, "finish", wrapper=limited(128, 128), elastic=True, np=256) as job:
        job.await_ready(size=32 * 8)
        job.signal(signal.SIGUSR2)
        assert "cannot use node0032 for now: hvdrun needs 131 open" in job.finish().check().stderr


def test_as_many_workers_run_as_the_hard_limit_allows_and_one_more_is_refused():
    worker = built("tests/system/runtime/workers/every_collective")
    run(*limited(128, 128), "hvdrun", "-np", 32, worker, 10, "allreduce").check()
    result = run(*limited(128, 128), "hvdrun", "-np", 33, "echo", "started").check(125)
    assert "131 open files there for 33 workers, but the hard limit" in result.stderr
    assert result.stdout == ""


def test_a_record_of_a_hundred_thousand_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("HVDRUN_STATE_DIR", str(tmp_path))
    hvdrun("-np", 2, "true").check()
    (record,) = tmp_path.glob("jobs/*/record.json")
    stored = json.loads(record.read_text())
    record.write_text(json.dumps({**stored, "ranks": stored["ranks"] * 50_000}))
    assert json.loads(hvdrun("jobs", "--json").check().stdout)[0]["size"] == 100_000
    assert hvdrun("stop", record.parent.name).check().stdout.endswith("succeeded\n")


def test_hosts_under_the_usual_limit(make_hosts):
    real_jobs.on_test_hosts(make_hosts(3))


@pytest.mark.slow
def test_a_stall_is_reported_when_the_answers_wait_behind_other_events():
    scenarios.stall(4, "backlog")


@pytest.mark.slow
def test_256_ranks_under_the_usual_limit():
    real_jobs.on_one_host(256)


@pytest.mark.slow
def test_memory_grows_no_faster_than_the_job():
    assert scenarios.success(1024).peak_mib < 4 * scenarios.success(256).peak_mib
