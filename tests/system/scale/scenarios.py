"""Whole jobs on any number of simulated hosts. Each checks the outcome, and returns the costs."""

import json
import re
import signal

from simulation import RANKS_PER_HOST, Simulation
from support import hvdrun, start_hvdrun

# Heartbeats cost for each second, and so would mix the machine's load into the figures.
QUIET = ("--failure-timeout=1h", "--start-timeout=600")


def place_of(rank):
    return f"rank {rank} on node{rank // RANKS_PER_HOST:04}"


def assert_status_shows_victim(job, state):
    text = hvdrun("status", job.name, timeout=600).check().stdout
    rows = dict(re.findall(r"^(\d+) +node\d+ +(.*)", text, re.M))
    assert rows[str(job.victim)].startswith(state), text
    left_out = sum(map(int, re.findall(r"^and (\d+) more, which --json lists", text, re.M)))
    assert len(rows) + left_out == job.size
    assert len(rows) == job.size if job.size <= 256 else len(rows) < 40, text


def success(hosts, *options, **keywords):
    """Start, rendezvous, two lines from each rank, exit."""
    with Simulation(hosts, "finish", *QUIET, *options, **keywords) as job:
        job.await_ready()
        job.signal()
        result = job.finish().check()
    assert result.messages == []
    done = {line for line in result.stdout.splitlines() if line.endswith("done")}
    assert done == {f"[{rank}]<stdout>:done" for rank in range(job.size)}
    return job.costs


def failure(hosts):
    """One rank fails, and all the others after it."""
    with Simulation(hosts, "fail", *QUIET) as job:
        job.await_ready()
        job.signal()
        messages = job.finish().check(3).messages
    assert messages[-2:] == [
        "  | the cause",
        f"hvdrun: error: {place_of(job.victim)} exited with status 3",
    ]
    record = json.loads(hvdrun("status", job.name, "--json").check().stdout)
    assert (record["size"], record["failed_rank"]) == (job.size, job.victim)
    assert [rank["rank"] for rank in record["ranks"]] == list(range(job.size))
    assert record["ranks"][job.victim]["exit_code"] == 3
    assert_status_shows_victim(job, "exited with status 3")
    return job.costs


def stall(hosts, scenario="stall"):
    """All ranks but one report a stall. The launcher collects their stacks, and is stopped."""
    with Simulation(hosts, scenario, *QUIET) as job:
        job.await_ready()
        job.signal()
        job.wait_for("Python stacks")
        if scenario == "stall":
            assert_status_shows_victim(job, "running")
            with start_hvdrun("status", job.name, "--watch") as watch:
                screens = watch.wait_for(f"{place_of(job.victim)}: running", timeout=600).stdout
            assert max(map(len, screens.splitlines())) <= 120
        hvdrun("stop", job.name, timeout=600).check()
        report = job.finish().check(143).stderr
    others = f"ranks 0-{job.victim - 1}, {job.victim + 1}-{job.size - 1} on node0000"
    assert f"'gradients.0' has waited 60 s on {others}" in report, report
    assert f"for\n  {place_of(job.victim)}: running; last finished" in report, report
    assert "does not answer" not in report and len(report.splitlines()) < 50, report
    return job.costs


def outage(hosts):
    """Half of an elastic job's hosts fail at once, and the rest go on."""
    stay_out = ["--blacklist-cooldown-range", 3600, 3600]
    with Simulation(hosts, "outage", *QUIET, *stay_out, elastic=True) as job:
        job.await_ready()
        job.signal()
        job.await_ready(2, job.size // 2)
        job.signal(signal.SIGUSR2)
        result = job.finish().check()
    assert result.stdout.count("done") == job.size // 2
    return job.costs


def replacement(hosts):
    """An elastic job goes on without a worker, and then admits its replacement."""
    with Simulation(hosts, "fail", *QUIET, elastic=True) as job:
        job.await_ready()
        job.signal()
        job.wait_for(f"size {job.size} -> {job.size - 1} in ")
        job.await_ready(3)
        job.signal(signal.SIGUSR2)
        result = job.finish().check()
    assert result.stdout.count("done") == job.size
    assert " in 0 s" not in result.stderr
    return job.costs


SCENARIOS = [success, failure, stall, outage, replacement]
