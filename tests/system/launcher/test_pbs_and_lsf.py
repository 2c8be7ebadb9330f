"""Jobs under stand-ins for PBS and LSF, with host1 as the first host and host2 as the other."""

import json
import os
import re
import shlex
import shutil
import signal
import sys
from pathlib import Path

import pytest
from support import ROOT, hvdrun
from support.batch_scripts import assert_trained, prepare_example
from support.processes import signal_processes

BOTH = pytest.mark.parametrize("program", ["pbsdsh", "blaunch"])
SHOW = ["sh", "-c", "echo $(uname -n) $CUDA_VISIBLE_DEVICES ${SSH_CONNECTION:+ssh}"]


def job_of(program, hosts, folder):
    """Returns the options that run a command as the script of a job with two slots on each host."""
    enter = {name: hosts.command([], on=name, cwd=folder) for name in hosts.names}
    (folder / "hosts.json").write_text(json.dumps(enter))
    (folder / "bin").mkdir()
    words = [sys.executable, "-IS", f"{ROOT}/tests/support/task_stand_in.py", program, str(folder)]
    (folder / "bin" / program).write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
    (folder / "bin" / program).chmod(0o755)
    (folder / "home").mkdir()
    env = {"HOME": folder / "home", "CUDA_VISIBLE_DEVICES": 1}
    if program == "pbsdsh":
        (folder / "7.head").write_text("host1\nhost1\nhost2\nhost2\n")
        env |= {"PBS_JOBID": "7.head", "PBS_NODEFILE": folder / "7.head", "PBS_NODENUM": 0}
        env |= {"PBS_ENVIRONMENT": "PBS_BATCH", "PBS_O_WORKDIR": folder}
        env["PATH"] = f"{folder}/bin:{os.environ['PATH']}"
    else:
        env |= {"LSB_JOBID": 7, "LSB_JOBINDEX": 0, "LSB_MCPU_HOSTS": "host1 2 host2 2"}
        env["LSF_BINDIR"] = folder / "bin"
    return {"env": env, "on": "host1", "cwd": folder, "start_new_session": True}


@pytest.mark.slow
@pytest.mark.parametrize(("program", "heading"), [("pbsdsh", "PBS"), ("blaunch", "LSF")])
def test_the_example_trains_by_the_docs(program, heading, hosts, tmp_path):
    prepare_example(tmp_path, "schedulers.md", heading)
    result = hosts.run(["sh", "job.sh"], timeout=400, **job_of(program, hosts, tmp_path))
    assert_trained(result.check().stdout, 4)
    assert len((tmp_path / "sessions").read_text().split()) == 1


@BOTH
def test_ranks_are_tasks_of_the_job_and_see_their_hosts_gpus(program, hosts, tmp_path):
    result = hosts.hvdrun(*SHOW, **job_of(program, hosts, tmp_path)).check()
    assert [result.out(rank) for rank in range(4)] == [["host1 1"]] * 2 + [["host2 2"]] * 2
    assert result.messages == []


def test_under_pbs_ranks_stay_in_the_sessions_that_it_accounts_for(hosts, tmp_path):
    show = ["sh", "-c", "echo $PBS_NODENUM $(ps -o sid= $$)"]
    with hosts.start_hvdrun(*show, **job_of("pbsdsh", hosts, tmp_path)) as job:
        result = job.finish().check()
    task = (tmp_path / "sessions").read_text().strip()
    assert result.out(0) + result.out(3) == [f"0 {job.process.pid}", f"1 {task}"]


def test_under_pbs_the_secret_is_in_a_private_file_until_the_agent_calls(hosts, tmp_path):
    options = job_of("pbsdsh", hosts, tmp_path)
    script = f'#!/bin/sh\nstat -c %a ~/.hvdrun-* >mode\nexec {shutil.which("hvdrun")} "$@"\n'
    (tmp_path / "agent").write_text(script)
    (tmp_path / "agent").chmod(0o755)
    flags = ["--verbose", "--remote-hvdrun", tmp_path / "agent"]
    result = hosts.hvdrun(*flags, "sh", "-c", "ls -A ~ | grep hvdrun-; true", **options).check()
    assert (tmp_path / "mode").read_text() == "600\n" and result.stdout == ""
    assert "pbsdsh -n 2 -- /bin/sh" in result.stderr and not re.search(
        "[0-9a-f]{64}", result.stderr
    )


@pytest.mark.parametrize(
    ("program", "cause"),
    [("pbsdsh", "the job's error file has the cause"), ("blaunch", "there is no hvdrun at")],
)
def test_a_task_that_cannot_start_an_agent_is_reported(program, cause, hosts, tmp_path):
    result = hosts.hvdrun("--remote-hvdrun=/missing", "true", **job_of(program, hosts, tmp_path))
    assert re.search(f"error: host2: .*{cause}", result.check(125).stderr)
    assert not list((tmp_path / "home").glob(".hvdrun-*"))


@BOTH
def test_without_the_schedulers_program_ssh_serves_with_a_notice(program, hosts, tmp_path):
    options = job_of(program, hosts, tmp_path)
    (tmp_path / "bin" / program).unlink()
    result = hosts.hvdrun(*SHOW, **options).check()
    assert result.out(3) == ["host2 ssh"]
    assert f"{program} is not on PATH, so the hosts are reached through ssh" in result.stderr


def test_pbsdsh_is_not_used_with_a_node_file_that_the_script_has_made(hosts, tmp_path):
    options = job_of("pbsdsh", hosts, tmp_path)
    (tmp_path / "unique").write_text("host1\nhost2\n")
    options["env"]["PBS_NODEFILE"] = tmp_path / "unique"
    result = hosts.hvdrun(*SHOW, **options).check()
    assert result.out(1) == ["host2 ssh"] and "not the file that PBS has written" in result.stderr


@pytest.mark.parametrize("flags", ["--via ssh -H host2:1", "-H host2:1,host3:1"])
def test_ssh_serves_on_request_and_for_hosts_outside_the_job(flags, hosts, tmp_path):
    result = hosts.hvdrun(*flags.split(), *SHOW, **job_of("blaunch", hosts, tmp_path))
    assert result.check().out(0) == ["host2 ssh"]


@pytest.mark.parametrize("program", ["qrsh", "pbsdsh", "blaunch"])
def test_a_schedulers_program_is_refused_outside_its_job(program):
    assert "only inside a parallel job" in hvdrun("--via", program, "true").check(2).stderr


@pytest.mark.slow
@BOTH
def test_the_death_of_an_agent_is_no_crash_of_its_task(program, hosts, tmp_path):
    worker = '[ $HVDRUN_ATTEMPT = 2 ] || { echo "subreaper $PPID"; exec sleep 600; }'
    options = job_of(program, hosts, tmp_path)
    with hosts.start_hvdrun("--restarts=1", "sh", "-c", worker, **options) as job:
        subreaper = job.wait_for("subreaper", count=4).out(3)[0].split()[1]
        agent = re.search(r"PPid:\s+(\d+)", Path(f"/proc/{subreaper}/status").read_text())[1]
        os.kill(int(agent), signal.SIGKILL)
        job.finish().check()
    assert len((tmp_path / "sessions").read_text().split()) >= 2
    assert not (tmp_path / "crashed").exists()


@pytest.mark.slow
def test_every_rank_saves_when_pbs_signals_all_of_the_jobs_processes(hosts, tmp_path):
    source = """if True:
        import signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        import horovod.numpy as hvd
        hvd.init()
        print("ready")
        signal.sigwait([signal.SIGTERM])
        hvd.barrier()
        print("saved")
    """
    options = job_of("pbsdsh", hosts, tmp_path)
    with hosts.start_hvdrun(sys.executable, "-c", source, **options) as job:
        job.wait_for("ready", count=4)
        sessions = f"{job.process.pid},{(tmp_path / 'sessions').read_text().strip()}"
        pids = hosts.shell(f"ps -o pid= --sid {sessions}").split()
        signal_processes(map(int, pids), signal.SIGTERM)
        assert job.finish().check(143).stdout.count("saved") == 4
