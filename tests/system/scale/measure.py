"""Prints the tables of docs/reference/scaling.md. scripts/scale runs it."""

import argparse
import os
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import real_jobs
import scenarios
from simulation import Simulation
from support import Hosts, why_no_hosts
from tables import print_table

IDLE_SECONDS = 20
GROWTH_ROUNDS = 3
COSTS = ["CPU, s", "Peak, MiB", "Threads", "Descriptors"]


def cells_of(costs):
    return f"{costs.cpu_seconds:.2f}", f"{costs.peak_mib:.0f}", costs.threads, costs.descriptors


def simulated(options):
    rows = []
    for scenario in scenarios.SCENARIOS:
        for hosts in options.agents if scenario.__name__ in options.scenarios else ():
            costs = scenario(hosts)
            sent = f"{costs.bytes_sent / 1e6:.1f}"
            rows.append([scenario.__name__, hosts, *cells_of(costs), costs.commands, sent])
    print_table(["Job", "Hosts", *COSTS, "Commands", "Sent, MB"], rows)


def growth(options):
    """The same number of hosts in jobs of each size, one job after another and all at once.

    Jobs that run at once share the processor's caches, as the hosts of one large job do.
    """
    hosts = max(options.agents)
    seconds = {(size, at_once): [] for size in options.agents for at_once in (False, True)}
    for _ in range(GROWTH_ROUNDS):
        for (size, at_once), totals in seconds.items():
            jobs = hosts // size
            with ProcessPoolExecutor(jobs if at_once else 1) as pool:
                costs = pool.map(scenarios.success, [size] * jobs)
                totals.append(sum(each.cpu_seconds for each in costs))

    def cell(totals):
        return f"{statistics.median(totals):.1f} ({min(totals):.1f} to {max(totals):.1f})"

    rows = [
        [hosts // size, size, cell(seconds[size, False]), cell(seconds[size, True])]
        for size in options.agents
    ]
    print_table(["Jobs", "Hosts in each", "One after another, CPU s", "All at once, CPU s"], rows)


def instructions(options):
    """Unlike CPU time, these do not depend on how much of the job fits the processor's caches."""
    rows = []
    for hosts in options.agents:
        with tempfile.TemporaryDirectory() as folder:
            valgrind = ["valgrind", "--tool=cachegrind", "--cache-sim=no", "--log-file=/dev/null"]
            scenarios.success(hosts, wrapper=[*valgrind, f"--cachegrind-out-file={folder}/%p"])
            # The others are forks, with the launcher's count up to then.
            count = max(int(file.read_text().split()[-1]) for file in Path(folder).iterdir())
        rows.append([hosts, f"{count / 1e6:,.0f}", f"{count / 1e6 / hosts:.2f}"])
    print_table(["Hosts", "Instructions, millions", "For each host"], rows)


def idle(options):
    rows = []
    for hosts in options.agents:
        with Simulation(hosts, "finish", "--start-timeout=600") as job:
            job.await_ready()
            before = job.costs.cpu_seconds
            time.sleep(IDLE_SECONDS)
            job.launcher.sample()
            rows.append([hosts, f"{(job.costs.cpu_seconds - before) / IDLE_SECONDS * 100:.1f}"])
            job.signal()
            job.finish().check()
    print_table(["Hosts", "CPU for heartbeats, % of a core"], rows)


def real_row(title, costs, ranks):
    largest = ", ".join(f"{key} {value}" for key, value in ranks.items())
    print_table(["Job", *COSTS, "The ranks' largest"], [[title, *cells_of(costs), largest]])


def local(options):
    real_row(f"{options.ranks} ranks on one host", *real_jobs.on_one_host(options.ranks))


def ssh(options):
    if missing := why_no_hosts():
        raise SystemExit(f"test hosts need {missing}")
    with Hosts(options.hosts) as hosts:
        real_row(f"{options.hosts} hosts", *real_jobs.on_test_hosts(hosts))


def main():
    parts = {part.__name__: part for part in (simulated, growth, instructions, idle, local, ssh)}
    names = [scenario.__name__ for scenario in scenarios.SCENARIOS]
    parser = argparse.ArgumentParser("scripts/scale")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument(
        "--scenarios", nargs="+", choices=names, default=names, help="of `simulated`"
    )
    parser.add_argument("--agents", nargs="+", type=int, default=[256, 1024, 4096])
    parser.add_argument("--ranks", type=int, default=256, help="for `local`")
    parser.add_argument("--hosts", type=int, default=200, help="for `ssh`")
    options = parser.parse_args()
    # Each test host takes four of ours.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with tempfile.TemporaryDirectory() as records:
        os.environ["HVDRUN_STATE_DIR"] = records
        for name in options.parts:
            parts[name](options)


if __name__ == "__main__":
    main()
