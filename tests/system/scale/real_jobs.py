"""Real agents and ranks, in numbers, with the soft and the hard limit on open files at 1,024."""

import json
import shlex
import shutil

from simulation import Watched, built
from support import wait_until

LIMITED = ["prlimit", "--nofile=1024:1024"]
# Starting hundreds of processes takes a small machine longer than the defaults allow.
LONG_TIMEOUTS = ["--start-timeout=600", "--failure-timeout=600"]


def allreduce(command):
    """Runs a worker that checks its result. Returns the launcher's costs and the ranks' largest."""
    worker = [built("tests/system/runtime/workers/every_collective"), 100_000, "allreduce"]
    with Watched([*command, *LONG_TIMEOUTS, *worker]) as launcher:
        result = launcher.finish().check()
    assert result.messages == [], result
    return launcher.costs, json.loads(result.out(0)[-1])


def on_one_host(ranks):
    return allreduce([*LIMITED, "hvdrun", "-np", ranks])


def on_test_hosts(hosts):
    """One rank on each, through ssh. Nothing but the sshds may be left."""
    agent = hosts.directory / "limited-hvdrun"
    agent.write_text(f'#!/bin/sh\nexec {shlex.join([*LIMITED, shutil.which("hvdrun")])} "$@"\n')
    agent.chmod(0o755)
    options = ["-H", f"host[1-{len(hosts.names)}]:1", "--remote-hvdrun", agent]
    costs = allreduce(hosts.command([*LIMITED, "hvdrun", *options]))
    for name in hosts.names:
        wait_until(lambda name=name: len(hosts.processes(name)) == 1, f"{name} to be left empty")
    return costs
