"""The agents' store, under an elastic script with --snapshot-dir."""

import contextlib
import json
import os
import random
import signal
import sys

import pytest
from snapshot_jobs import (
    HERE,
    RARELY,
    REPLICATED,
    Job,
    await_disk,
    damage,
    on_disk,
    reports,
    run,
    snapshot_memory,
    starts,
    weights,
)
from support import Hosts, hvdrun, is_running, require, wait_until, why_no_hosts
from support.agents import Agent, Authority
from support.processes import signal_processes
from support.slurm import child_cgroup, start_slurm

from horovod.common._snapshots import agent

WORKER = "numpy_worker.py"
MIB = 1 << 20
LARGE = {"WIDTH": 4 * MIB // 8}


def undisturbed(steps=8):
    value = 0
    for step in range(1, steps + 1):
        value = value / 2 + 66 * step
    return [value]


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "snapshots"


@pytest.fixture
def start(tmp_path, directory):
    def start_job(size, *options, **keywords):
        return Job(tmp_path, WORKER, "-np", size, "--snapshot-dir", directory, *options, **keywords)

    return start_job


def assert_resumes(tmp_path, step, size=1):
    """Another job goes on from the disk."""
    for hold in tmp_path.glob("hold.*"):
        hold.unlink()
    options = "-np", size, "--snapshot-dir", "snapshots"
    result = run(tmp_path, WORKER, *options, cwd=tmp_path)
    assert starts(result) == [step]
    assert f"Resuming from snapshot {step} in {tmp_path}/snapshots/snapshot-" in result.stderr
    assert weights(result) == undisturbed()
    return result


def test_a_job_that_loses_all_workers_goes_on_from_memory(start, directory):
    with start(2, "--restarts", 1, holds=[5]) as job:
        signal_processes([worker["pid"] for worker in job.held(5, 2)], signal.SIGKILL)
        result = job.finish()
    assert starts(result) == [0, 5] and "Resuming from snapshot 5 in memory" in result.stderr
    assert weights(result) == undisturbed() and not reports(result, "callback")
    assert on_disk(directory)[-1] == 8
    assert not [
        path for path in directory.parent.glob("snapshots/**/*") if path.stat().st_mode & 0o077
    ]


def test_a_survivors_commits_go_on_where_rank_0s_ended(start, directory):
    with start(2, "--min-np", 1, "-H", "localhost:2", holds=[5]) as job:
        os.kill(job.held(5, 2)[0]["pid"], signal.SIGKILL)
        job.release(5)
        result = job.finish()
    assert weights(result) == undisturbed() and "Resuming" not in result.stderr
    assert on_disk(directory)[-1] == 8


def test_sigterm_writes_the_newest_commit_and_the_job_goes_on_at_another_size(start, tmp_path):
    with start(2, holds=[5]) as job:
        job.held(5, 2)
        job.launch.process.terminate()
        job.finish(143)
    result = assert_resumes(tmp_path, 5, size=3)
    assert [each["step"] for each in reports(result, "callback")] == [5] * 3


def test_it_is_written_while_the_workers_use_up_their_grace_period(start, directory):
    with start(2, "--grace-period", 600, holds=[1, 5], env={"IGNORE_SIGTERM": 1}) as job:
        await_disk(directory, 1)
        job.release(1)
        workers = job.held(5, 2)
        job.launch.process.terminate()
        await_disk(directory, 5)
        assert is_running(workers[0]["pid"])
        signal_processes([worker["pid"] for worker in workers], signal.SIGKILL)
        job.launch.finish()


def test_a_damaged_snapshot_is_named_and_the_one_before_is_loaded(start, tmp_path, directory):
    with start(1, holds=[1], env={"STEPS": 5}) as job:
        await_disk(directory, 1)
        job.release(1)
        job.finish()
    damage(directory / "latest/state")
    result = run(tmp_path, WORKER, "-np", 1, "--snapshot-dir", directory)
    assert starts(result) == [1] and weights(result) == undisturbed()
    assert f"{directory}/snapshot-000000005/state is damaged" in result.stderr


def test_a_job_file_names_the_directory_and_another_model_is_refused(tmp_path, directory):
    (tmp_path / "job.yaml").write_text(
        f"np: 2\ncommand: [{sys.executable}, {HERE / WORKER}, {tmp_path}]\n"
        "snapshots:\n  dir: snapshots\n  interval: 1h\n"
    )
    hvdrun("-f", tmp_path / "job.yaml").check()
    before = on_disk(directory)
    result = hvdrun("-f", tmp_path / "job.yaml", env={"WIDTH": 7}).check(1)
    assert "weights is float64[1000] there, and float64[7] here" in result.stderr
    assert on_disk(directory) == before and before[-1] == 8


def test_only_the_jobs_own_token_opens_its_store(start, directory):
    with start(1, holds=[1]) as job:
        name, token = job.held(1, 1)[0]["store"].split()
        for wrong in ("", token[:-1], "0" * len(token)):
            with pytest.raises(OSError, match="not that of this job"):
                agent.Connection(name, wrong)
        with contextlib.closing(agent.Connection(name, token)) as connection:
            assert connection.request(op="locate", directory=str(directory))["snapshots"]


def test_a_new_directory_at_each_save_does_not_fill_the_memory(tmp_path):
    script = (
        "from snapshot_worker import FOLDER, hold\n"
        "from horovod.common._snapshots.series import Save\n"
        "for step in range(12):\n"
        f"    Save.begin(f'{{FOLDER}}/{{step}}', True).finish('state', [bytes({4 * MIB})])\n"
        "hold(1, 0)\n"
    )
    (tmp_path / "script.py").write_text(script)
    with Job(
        tmp_path, tmp_path / "script.py", "-np", 1, holds=[1], env={"PYTHONPATH": HERE}
    ) as job:
        assert 4 * MIB < snapshot_memory(job.held(1, 1)[0]["agent"]) <= 3 * 5 * MIB
        job.release(1)
        job.finish()
    assert [on_disk(tmp_path / str(step)) for step in range(12)] == [[1]] * 12


def test_a_worker_unmaps_the_buffers_that_its_agent_has_freed(tmp_path):
    # A write to the disk may still hold a forgotten directory's buffer, which a later save frees.
    script = (
        "from snapshot_worker import FOLDER\n"
        "from horovod.common._snapshots.series import Save\n"
        "for step in range(50):\n"
        "    Save.begin(f'{FOLDER}/{step}', True).finish(f'state{step}', [b'weights'])\n"
        "    mappings = open('/proc/self/maps').read().count('hvdrun-snapshot')\n"
        "    if step > 10 and mappings <= 2: break\n"
        "print(mappings)\n"
    )
    job = hvdrun("-np", 1, sys.executable, "-c", script, tmp_path, env={"PYTHONPATH": HERE})
    assert job.check().out(0) == ["2"]


def test_a_full_disk_is_named_and_leaves_the_previous_snapshot(start, directory, make_hosts):
    hosts = make_hosts(0)
    directory.mkdir()
    hosts.shell(f"mount -n -t tmpfs -o size=6m small {directory}")
    with start(1, hosts=hosts, holds=[1], env=LARGE) as job:
        wait_until(lambda: "latest" in hosts.shell(f"ls {directory}"), "the first snapshot")
        job.release(1)
        result = job.finish(125)
    assert weights(result) == undisturbed()
    assert "is not on disk" in result.stderr and "No space left on device" in result.stderr
    assert hosts.shell(f"ls -A {directory}").split() == ["latest", "snapshot-000000001"]
    with start(1, hosts=hosts, env=LARGE) as job:
        assert starts(job.finish(125)) == [1]


def test_the_survivor_writes_the_commit_of_a_lost_host(start, tmp_path, make_hosts):
    options = "-H", "host1,host2", "--orphan-timeout", 0  # The launcher does not try to reconnect.
    with start(2, *options, hosts=make_hosts(2), holds=[5], env=REPLICATED) as job:
        job.lose(job.held(5, 2)[0]["host"])
        assert job.launch.finish().status != 0
    assert_resumes(tmp_path, 5)


def test_saves_that_outrun_their_replication_use_no_more_memory(start, hosts):
    env = {**LARGE, "AWAIT_REPLICAS": 3, "STEPS": 60}
    options = "-H", "host1,host2", "--failure-timeout", 600
    with start(2, *options, hosts=hosts, holds=[3, 50], env=env) as job:
        first, second = job.held(3, 2)
        os.kill(second["agent"], signal.SIGSTOP)
        try:
            job.release(3)
            job.launch.wait_for('"kind": "hold", "step": 50, "rank": 0')
            assert 2 * 4 * MIB < snapshot_memory(first["agent"]) <= 4 * 5 * MIB
        finally:
            os.kill(second["agent"], signal.SIGCONT)
        job.release(50)
        assert weights(job.finish()) == undisturbed(60)


@pytest.mark.slow
def test_saves_that_outrun_the_disk_use_no_more_memory(start, directory):
    env = {**LARGE, "STEPS": 300, "HVDRUN_SNAPSHOT_INTERVAL": 0}
    with start(1, holds=[300], env=env) as job:
        assert 4 * MIB < snapshot_memory(job.held(300, 1)[0]["agent"]) <= 3 * 5 * MIB
        await_disk(directory, 300)


def test_the_agents_need_no_launcher(start, tmp_path, directory, hosts):
    """As under scancel, which kills the launcher and then signals the rest."""
    options = "-H", "host1,host2", "--orphan-timeout", 600
    with start(2, *options, hosts=hosts, holds=[2, 6], env=REPLICATED) as job:
        workers = job.held(2, 2)
        job.launch.process.kill()
        job.release(2)
        wait_until((tmp_path / "held.6.0").exists, "a replica of the sixth commit")
        for worker in workers:
            os.kill(worker["agent"], signal.SIGTERM)
        wait_until(
            lambda: not any(is_running(each["agent"]) for each in workers), "the agents' end"
        )
    assert_resumes(tmp_path, 6)


def test_one_hvdrun_on_each_node(tmp_path, directory, hosts):
    (tmp_path / "hold.5").touch()

    def node(rank):
        words = "--nnodes=2", f"--node-rank={rank}", "--master-addr=host1", "--max-restarts=1"
        words += "--snapshot-dir", directory, sys.executable, HERE / WORKER, tmp_path
        env = {**RARELY, **REPLICATED, "HOME": tmp_path}
        return hosts.start_hvdrun(*words, on=f"host{rank + 1}", env=env)

    with node(0) as first, node(1) as second:
        wait_until((tmp_path / "held.5.0").exists, lambda: f"a replica: {first.so_far()}")
        os.kill(int((tmp_path / "held.5.0").read_text()), signal.SIGKILL)
        result = first.finish().check()
        second.finish().check()
    assert "Resuming from snapshot 5 in memory" in result.stderr
    assert on_disk(directory)[-1] == 8


@pytest.mark.slow
def test_a_node_that_is_stopped_writes_its_snapshot_before_it_exits(tmp_path, directory, hosts):
    (tmp_path / "hold.5").touch()

    def node(rank, host):
        words = "--nnodes=2", f"--node-rank={rank}", "--master-addr=host1", "--max-restarts=1"
        words += "--snapshot-dir", directory, sys.executable, HERE / WORKER, tmp_path
        return hosts.start_hvdrun(*words, on=host, env={**RARELY, **REPLICATED, "HOME": tmp_path})

    with node(0, "host1") as first, node(1, "host2") as second:
        wait_until((tmp_path / "held.5.0").exists, lambda: f"a replica: {first.so_far()}")
        second.process.terminate()
        second.finish().check(143)
        assert on_disk(directory)[-1] == 5
        (tmp_path / "hold.5").unlink()
        with node(1, "host3") as third:
            third.finish().check()
        assert "Resuming from snapshot 5" in first.finish().check().stderr


@pytest.mark.slow
def test_a_kill_at_any_moment_leaves_a_whole_snapshot(start, tmp_path, directory):
    env, last = {**LARGE, "STEPS": 10**6, "HVDRUN_SNAPSHOT_INTERVAL": 0}, 0
    for _ in range(25):
        with start(1, holds=[last + 1], env=env) as job:
            [worker] = job.held(last + 1, 1)
            assert starts(job.launch.so_far()) == [last] and "left out" not in str(
                job.launch.so_far()
            )
            job.release(last + 1)
            goal = last + random.randrange(2, 30)
            wait_until(lambda goal=goal: max(on_disk(directory), default=0) >= goal, "snapshots")
            wait_until(lambda: list(directory.glob(".partial-*")), "a write")
            os.kill(worker["agent"], signal.SIGKILL)
            job.launch.finish()
        last = on_disk(directory)[-1]
    assert len(os.listdir(directory)) <= 6


@pytest.mark.slow
@pytest.mark.parametrize("tracking", [child_cgroup, contextlib.nullcontext])
def test_scancel_leaves_the_newest_commit(tmp_path, tracking):
    (tmp_path / "hold.5").touch()
    words = "--snapshot-dir snapshots --snapshot-interval 1h"
    script = f"#!/bin/sh\nexec hvdrun {words} {sys.executable} {HERE / WORKER} {tmp_path}\n"
    (tmp_path / "job.sh").write_text(script)
    require(not why_no_hosts(), why_no_hosts())
    with tracking() as cgroup, Hosts(2) as hosts:
        env = start_slurm(hosts, cgroup)

        def slurm(*words):
            return hosts.run(words, env=env, cwd=tmp_path).check().stdout.strip()

        job = slurm("sbatch", "--parsable", "-N2", "-n2", "job.sh")
        wait_until((tmp_path / "held.5.0").exists, "the fifth commit")
        slurm("scancel", job)
        wait_until(lambda: not slurm("squeue", "-h"), "the job's end")
    assert_resumes(tmp_path, 5)


@pytest.mark.slow
def test_a_launcher_that_takes_over_introduces_the_agents_to_a_new_host(
    tmp_path, directory, make_hosts
):
    hosts = make_hosts(3)
    for step in (3, 6):
        (tmp_path / f"hold.{step}").touch()
    (tmp_path / "hosts").write_text("host1\nhost2\n")
    options = "-np", 2, "--min-np", 1, "--max-np", 2, "--restarts", 1, "--snapshot-dir", directory
    options += "--host-discovery-script", f"cat {tmp_path}/hosts", "--failure-timeout", 5
    command = sys.executable, HERE / WORKER, tmp_path
    job = (
        hosts.hvdrun("--detach", *options, *command, env=RARELY | REPLICATED).check().stdout.strip()
    )
    wait_until((tmp_path / "held.3.0").exists, "a replica of the third commit")
    launcher = json.loads(hosts.hvdrun("status", "--json", job).check().stdout)["pid"]
    os.kill(launcher, signal.SIGKILL)
    wait_until(lambda: not is_running(launcher), "the launcher's end")
    with hosts.start_hvdrun("attach", job) as attached:
        (tmp_path / "hold.3").unlink()
        attached.wait_for('"kind": "hold", "step": 6,', 2)
        (tmp_path / "hosts").write_text("host3\nhost2\n")
        held = [int((tmp_path / f"held.6.{rank}").read_text()) for rank in (0, 1)]
        signal_processes(held, signal.SIGKILL)
        result = attached.finish().check()
    assert "Resuming from snapshot 6 in memory" in result.stderr
    assert weights(result) == undisturbed() and on_disk(directory)[-1] == 8


def test_a_standing_agents_job(start, tmp_path, directory):
    with Agent(Authority(tmp_path / "credentials"), "--slots", 2, "--gpus", "none") as standing:
        options = *standing.options(), "--via", "agent", "-H", "localhost:2"
        with start(2, *options, "--snapshot-interval", "1h") as job:
            job.finish()
    assert on_disk(directory)[-1] == 8
