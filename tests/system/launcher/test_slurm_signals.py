"""Slurm's signals in the documented batch script, under both ways of tracking processes."""

import contextlib
import sys

import pytest
from support import Hosts, require, wait_until, why_no_hosts
from support.batch_scripts import documented_script
from support.slurm import child_cgroup, start_slurm

DOCUMENTED = documented_script("slurm.md", "Slurm")
# Saving takes longer than an agent gives the workers of a launcher that has merely died.
TRAIN = """
import signal, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGUSR1])
import numpy, horovod.numpy as hvd
hvd.init()
print("ready")
while signal.sigwait([signal.SIGTERM, signal.SIGUSR1]) == signal.SIGUSR1:
    print("warned")
time.sleep(3)
total = hvd.allreduce(numpy.ones(1), op=hvd.Sum)
open(f"saved.{hvd.rank()}", "w").write(str(total[0]))
print("saved")
"""


@pytest.fixture(
    scope="module", params=["cgroup", pytest.param("linuxproc", marks=pytest.mark.slow)]
)
def slurm(request):
    require(not why_no_hosts(), why_no_hosts())
    tracking = child_cgroup() if request.param == "cgroup" else contextlib.nullcontext()
    with tracking as cgroup, Hosts(2) as hosts:
        (hosts.home / ".ssh/authorized_keys").unlink()
        env = start_slurm(hosts, cgroup)
        yield lambda *words, **options: hosts.run(words, env=env, **options).check().stdout.strip()


def submit(slurm, folder, script, *options):
    (folder / "job.sh").write_text(script.replace(" python ", f" {sys.executable} "))
    (folder / "train.py").write_text(TRAIN)
    (folder / "log").touch()
    return slurm("sbatch", "--parsable", "-o", "log", *options, "job.sh", cwd=folder)


def await_lines(folder, word, count, timeout=60):
    log = folder / "log"
    wait_until(
        lambda: log.read_text().count(word) >= count, lambda: f"{word}: {log.read_text()}", timeout
    )
    return sorted(line for line in log.read_text().splitlines() if word in line)


@pytest.mark.parametrize(
    ("nodes", "launcher"),
    [
        (1, "hvdrun"),
        (2, "hvdrun"),
        pytest.param(1, "hvdrun -H localhost:2", marks=pytest.mark.slow),
        pytest.param(2, "exec hvdrun", marks=pytest.mark.slow),
        pytest.param(2, "hvdrun -np 4 --min-np 1", marks=pytest.mark.slow),
    ],
)
def test_every_rank_is_warned_once_and_saves_after_scancel(slurm, nodes, launcher, tmp_path):
    script = DOCUMENTED.replace("hvdrun", launcher)
    job = submit(slurm, tmp_path, script, f"--nodes={nodes}")
    ranks = range(2 * nodes)
    await_lines(tmp_path, "ready", len(ranks))
    slurm("scancel", "--signal=USR1", job)  # To the steps alone, as --signal=USR1@120 sends it.
    await_lines(tmp_path, "warned", len(ranks))
    slurm("scancel", job)
    for word in ("saved", "warned"):
        assert await_lines(tmp_path, word, len(ranks)) == [f"[{r}]<stdout>:{word}" for r in ranks]
    assert [(tmp_path / f"saved.{r}").read_text() for r in ranks] == [f"{len(ranks)}.0"] * len(
        ranks
    )
    wait_until(lambda: not slurm("squeue", "-h"), "the job to end")


@pytest.mark.slow
def test_the_warning_before_the_time_limit_reaches_every_rank(slurm, tmp_path):
    # Slurm looks at the time every 30 s, and may send the signal up to a minute early.
    job = submit(slurm, tmp_path, DOCUMENTED, "--nodes=1", "--time=5", "--signal=USR1@220")
    await_lines(tmp_path, "warned", 2, timeout=150)
    slurm("scancel", job)
    wait_until(lambda: not slurm("squeue", "-h"), "the job to end")


@pytest.mark.parametrize(
    "shape",
    [
        "--ntasks=2 --gpus-per-task=1 --nodes=1",
        pytest.param("--gres=gpu:2", marks=pytest.mark.slow),
        pytest.param("--gpus=4 --nodes=2", marks=pytest.mark.slow),
    ],
)
def test_a_job_on_the_scripts_own_node_keeps_its_gpus_and_variables(slurm, shape, tmp_path):
    script = """#!/bin/sh
        hvdrun -H localhost:1 sh -c 'echo has $SLURM_STEP_GPUS and sees $CUDA_VISIBLE_DEVICES'
        CUDA_VISIBLE_DEVICES=1 hvdrun -H localhost:1 sh -c 'echo then sees $CUDA_VISIBLE_DEVICES'
    """
    submit(slurm, tmp_path, script, *shape.split())
    assert await_lines(tmp_path, "sees", 2) == [
        "[0]<stdout>:has 0,1 and sees 0,1",
        "[0]<stdout>:then sees 1",
    ]
