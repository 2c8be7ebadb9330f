"""Prints the tables of docs/scaling.md. scripts/scale runs it."""

import argparse
import os
import resource
import tempfile
import time

import scenarios
import real_jobs
from simulation import Simulation
from support import Hosts, why_no_hosts

IDLE_SECONDS = 20


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(*cells):
    print()
    row(*cells)
    print("|---" * len(cells) + "|")


def cells_of(costs):
    return f"{costs.cpu_seconds:.2f}", f"{costs.peak_mib:.0f}", costs.threads, costs.descriptors


def simulated(options):
    heading("Job", "Hosts", "CPU, s", "Peak, MiB", "Threads", "Descriptors", "Commands", "Sent, MB")
    for scenario in scenarios.SCENARIOS:
        for hosts in options.agents if scenario.__name__ in options.scenarios else ():
            costs = scenario(hosts)
            sent = f"{costs.bytes_sent / 1e6:.1f}"
            row(scenario.__name__, hosts, *cells_of(costs), costs.commands, sent)


def idle(options):
    heading("Hosts", "CPU for heartbeats, % of a core")
    for hosts in options.agents:
        with Simulation(hosts, "finish", "--start-timeout=600") as job:
            job.await_ready()
            before = job.costs.cpu_seconds
            time.sleep(IDLE_SECONDS)
            job.launcher.sample()
            row(hosts, f"{(job.costs.cpu_seconds - before) / IDLE_SECONDS * 100:.1f}")
            job.signal()
            job.finish().check()


def real_row(title, costs, ranks):
    heading("Job", "CPU, s", "Peak, MiB", "Threads", "Descriptors", "The ranks' largest")
    row(title, *cells_of(costs), ", ".join(f"{key} {value}" for key, value in ranks.items()))


def local(options):
    real_row(f"{options.ranks} ranks on one host", *real_jobs.on_one_host(options.ranks))


def ssh(options):
    if missing := why_no_hosts():
        raise SystemExit(f"test hosts need {missing}")
    with Hosts(options.hosts) as hosts:
        real_row(f"{options.hosts} hosts", *real_jobs.on_test_hosts(hosts))


def main():
    parts = {part.__name__: part for part in (simulated, idle, local, ssh)}
    names = [scenario.__name__ for scenario in scenarios.SCENARIOS]
    parser = argparse.ArgumentParser("scripts/scale")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--scenarios", nargs="+", choices=names, default=names, help="of `simulated`")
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
