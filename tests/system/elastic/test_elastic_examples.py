"""The example script, and the example discovery scripts."""

import os
import re
import signal
import sys

import pytest
from elastic_jobs import Training
from support import ROOT, Launch, start_hvdrun
from support.slurm import start_slurm

EXAMPLES = ROOT / "examples"
KUBECTL = """#!/bin/sh
case "$*" in "get pods -l app=trainer "*) ;; *) echo 'no such resource' >&2; exit 1 ;; esac
echo 'trainer-0   Running     <none>'
echo 'trainer-1   Pending     <none>'
echo 'trainer-2   Running     2026-01-01T00:00:00Z'
echo 'trainer-3   Running     <none>'
"""


def test_the_example_learns_the_digits_although_rank_0_dies(tmp_path):
    (tmp_path / "hosts").write_text("localhost:2\n")
    discovery = f"--host-discovery-script={EXAMPLES}/discovery/file.sh {tmp_path}/hosts"
    script = [sys.executable, EXAMPLES / "pytorch" / "train_elastic.py", "--epochs=20"]
    with start_hvdrun("-np", 2, "--min-np", 1, discovery, *script) as launch:
        [first] = launch.wait_for("from step 0", count=2).out(0)
        os.kill(int(first.split()[1]), signal.SIGKILL)
        result = launch.finish(240).check()
    assert "is rank 0 of 1" in result.stdout
    assert float(re.search(r"held-out accuracy: ([\d.]+)%", result.stdout)[1]) >= 97


def test_the_kubernetes_script_offers_running_pods_and_passes_failures_on(tmp_path):
    (tmp_path / "kubectl").write_text(KUBECTL)
    (tmp_path / "kubectl").chmod(0o755)

    def discover(*arguments):
        env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        with Launch([EXAMPLES / "discovery" / "kubernetes.sh", *arguments], env=env) as launch:
            return launch.finish()

    assert discover("-l", "app=trainer").check().stdout == "trainer-0\ntrainer-3\n"
    assert discover("-l", "other").check(1).stdout == ""


@pytest.mark.slow
def test_a_job_follows_a_pool_of_slurm_jobs(make_hosts, tmp_path):
    hosts = make_hosts(3)
    env = start_slurm(hosts)

    def submit(name, nodes):
        words = ["sbatch", "--parsable", "-J", name, "-w", nodes, "-o", "/dev/null"]
        return hosts.run([*words, "--wrap", "sleep 600"], env=env).check().stdout.strip()

    submit("other", "host3")
    first = submit("pool", "host1,host2")
    discovery = f"--host-discovery-script={EXAMPLES}/discovery/slurm.sh pool"
    with Training(tmp_path, "-np", 2, "--min-np", 1, discovery, hosts=hosts, env=env) as job:
        job.settle(2, on={"host1": 1, "host2": 1})
        submit("pool", "host3")
        job.settle(3)
        hosts.run(["scancel", first], env=env).check()
        job.settle(1, on={"host3": 1})
        job.finish()
