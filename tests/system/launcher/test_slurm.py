"""Jobs on a real Slurm with two nodes, where ssh is forbidden."""

import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
from support import Hosts, is_running, require, wait_until, why_no_hosts
from support.slurm import start_slurm


@pytest.fixture(scope="module")
def slurm():
    require(not why_no_hosts(), why_no_hosts())
    with Hosts(2, decoys=True) as hosts:
        (hosts.home / ".ssh/authorized_keys").unlink()
        yield hosts, start_slurm(hosts)


def salloc(slurm, *words):
    hosts, env = slurm
    return hosts.start(["salloc", "--quiet", "--nodes=2", *words], env=env)


def test_a_batch_script_needs_no_host_list(slurm, tmp_path):
    hosts, env = slurm
    source = """if True:
        import os, numpy, horovod.numpy as hvd
        hvd.init()
        total = hvd.allreduce(numpy.array([hvd.rank()]), op=hvd.Sum)
        names = ["SLURM_CPUS_PER_TASK", "SLURM_STEP_ID", "SLURMD_NODENAME"]
        print(os.uname()[1], total[0], *map(os.getenv, names))
    """
    (tmp_path / "train.py").write_text(source)
    batch = ["sbatch", "--wait", "-N2", "-n4", "-c2", "-o", "log", "--wrap"]
    hosts.run([*batch, f"hvdrun {sys.executable} train.py"], env=env, cwd=tmp_path).check()
    assert sorted((tmp_path / "log").read_text().splitlines()) == [
        f"[{rank}]<stdout>:{node} 6 2 0 {node}"
        for rank, node in enumerate(["host1", "host1", "host2", "host2"])
    ]


@pytest.mark.parametrize("mpi", ["none", "pmi2", "pmix"])
def test_init_under_a_bare_srun_forms_one_job(slurm, mpi, tmp_path):
    hosts, env = slurm
    member = Path(__file__).parents[1] / "runtime/member.py"
    srun = ["srun", f"--mpi={mpi}", "--nodes=2", "--ntasks=3", "--distribution=plane=2"]
    result = hosts.run([*srun, sys.executable, member, "alone"], env=env, cwd=tmp_path).check()
    assert json.loads(re.search(r"members (.*)", result.stdout)[1]) == [
        ["host1", 0, 2, 0, 2, 6],
        ["host1", 1, 2, 0, 1, 6],
        ["host2", 0, 1, 1, 2, 6],
    ]


@pytest.mark.parametrize("mpi", ["none", "pmix"])
def test_hvdrun_with_np_on_each_node_is_refused(slurm, mpi):
    hosts, env = slurm
    result = hosts.run(["srun", f"--mpi={mpi}", "-N2", "hvdrun", "-np", 1, "hostname"], env=env)
    assert result.check(2).stdout == ""
    assert result.stderr.count("Leave out srun") == 2


def test_hvdrun_runs_from_the_shell_of_an_interactive_step(slurm, tmp_path):
    hosts, env = slurm
    shell = f"[ ! -t 0 ] || hvdrun --no-prefix printenv SLURMD_NODENAME </dev/null >{tmp_path}/log"
    ours, theirs = os.openpty()
    terminal = {"stdin": theirs, "stdout": theirs}
    hosts.run(["srun", "-N2", "--pty", "sh", "-c", shell], env=env, **terminal).check()
    os.close(ours)
    os.close(theirs)
    assert sorted((tmp_path / "log").read_text().split()) == ["host1", "host2"]


@pytest.mark.parametrize(
    "launchers",
    [
        ["hvdrun", "-np", 1, "-H", "localhost", "srun"],
        ["srun", "-N1", "-n1", "--mpi=pmix", "hvdrun", "-H", "host1:1,host2:1"],
    ],
)
def test_the_inner_of_srun_and_hvdrun_forms_the_job(slurm, launchers):
    member = Path(__file__).parents[1] / "runtime/member.py"
    with salloc(slurm, *launchers, sys.executable, member) as job:
        seen = json.loads(re.search(r"members (.*)", job.finish().check().stdout)[1])
    assert seen == [["host1", 0, 1, 0, 2, 3], ["host2", 0, 1, 1, 2, 3]]


def test_the_child_of_a_task_is_told_that_its_rank_is_taken(slurm):
    hosts, env = slurm
    source = """if True:
        import subprocess, sys, horovod.numpy as hvd
        hvd.init()
        if hvd.rank() == 1:
            subprocess.run([sys.executable, "-c", "import horovod.numpy as hvd; hvd.init()"])
        hvd.barrier()
    """
    result = hosts.run(["srun", "--mpi=none", "-N2", sys.executable, "-c", source], env=env)
    assert "rank 1 is taken by process" in result.check().stderr


def test_a_failure_and_a_flood_of_output_reach_the_login_node(slurm):
    script = "[ $HOROVOD_RANK = 1 ] && { seq 500000; exit 7; }; sleep 600"
    with salloc(slurm, "hvdrun", "sh", "-c", script) as job:
        result = job.finish().check(7)
    assert len(result.out(1)) == 500000
    assert result.messages == ["hvdrun: error: rank 1 on host2 exited with status 7"]


def test_a_node_without_hvdrun_is_named(slurm, tmp_path):
    launcher = shutil.copy(shutil.which("hvdrun"), tmp_path)
    slurm[0].shell(f"mount -t tmpfs none {tmp_path}", on="host2")
    with salloc(slurm, "hvdrun", "--remote-hvdrun", launcher, "true") as job:
        assert "error: host2: there is no hvdrun at" in job.finish().check(125).stderr


def test_the_secret_is_no_argument_and_no_worker_outlives_the_launcher(slurm):
    command = (
        "echo launcher $$; exec hvdrun sh -c 'echo pid $$ \"$HVDRUN_CALL_BACK\"; exec sleep 600'"
    )
    with salloc(slurm, "sh", "-c", command) as job:
        output = job.wait_for("pid", count=2).stdout
        workers = [int(pid) for pid in re.findall(r"pid (\d+) \n", output)]
        assert len(workers) == 2
        for host in ("head", "host1"):
            assert not slurm[0].processes(
                host,
                lambda process: re.search(rb"[0-9a-f]{64}", (process / "cmdline").read_bytes()),
            )
        os.kill(int(output.split()[1]), signal.SIGKILL)
        wait_until(lambda: not any(map(is_running, workers)), "the workers to end")


def test_a_caller_without_the_secret_is_refused_and_disturbs_nothing(slurm, tmp_path):
    impostor = tmp_path / "impostor"
    impostor.write_text(
        f"""#!/bin/sh
        wrong={"0" * 64},${{HVDRUN_CALL_BACK#*,}}
        HVDRUN_CALL_BACK=$wrong hvdrun "$1" 2>{tmp_path}/$SLURMD_NODENAME
        exec hvdrun "$1"
        """
    )
    impostor.chmod(0o755)
    with salloc(
        slurm, "hvdrun", "--remote-hvdrun", impostor, "--port-range=7000-7009", "true"
    ) as job:
        job.finish().check()
    assert "cannot call the launcher back on port 7000" in (tmp_path / "host1").read_text()


def test_scancel_leaves_the_workers_time_for_a_checkpoint(slurm, tmp_path):
    hosts, env = slurm
    worker = tmp_path / "worker.py"
    worker.write_text(
        """if True:
        import os, signal, time
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        print("ready")
        signal.sigwait([signal.SIGTERM])
        time.sleep(2)
        open("saved." + os.environ["HOROVOD_RANK"], "w")
        """
    )
    batch = [
        "sbatch",
        "--parsable",
        "-N2",
        "-o",
        "log",
        "--wrap",
        f"hvdrun {sys.executable} {worker}",
    ]
    number = hosts.run(batch, env=env, cwd=tmp_path).check().stdout.strip()
    log = tmp_path / "log"
    wait_until(lambda: log.exists() and log.read_text().count("ready") == 2, "the workers")
    hosts.run(["scancel", number], env=env).check()
    wait_until(lambda: len(list(tmp_path.glob("saved.*"))) == 2, log.read_text, timeout=25)


def test_a_failed_job_runs_again_in_its_allocation(slurm):
    script = "echo $HVDRUN_ATTEMPT; [ $HVDRUN_ATTEMPT = 2 ]"
    with salloc(slurm, "hvdrun", "--restarts=1", "sh", "-c", script) as job:
        assert job.finish().check().out(1)[-1] == "2"


def test_an_elastic_job_starts_a_step_on_each_node_that_it_finds(slurm):
    script = "scontrol show hostnames $SLURM_JOB_NODELIST"
    show = ["sh", "-c", "echo $SLURMD_NODENAME $HOROVOD_SIZE"]
    with salloc(slurm, "hvdrun", "-np", "2", "--host-discovery-script", script, *show) as launch:
        result = launch.finish().check()
    assert [result.out(0), result.out(1)] == [["host1 2"], ["host2 2"]]
