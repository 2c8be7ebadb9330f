"""Jobs through standing agents: launching, accounting and isolation."""

import json
import os
import re
import shutil
import signal
import sys

import pytest
from support import ROOT, hvdrun, is_running, wait_until
from support.agents import Agent

SUM = (
    "import socket, numpy as np, horovod.numpy as hvd; hvd.init();"
    "print(socket.gethostname(), hvd.allreduce(np.array([hvd.rank()]), op=hvd.Sum)[0])"
)


def test_a_job_file_and_check_across_hosts(hosts, authority, tmp_path):
    (tmp_path / "job.yaml").write_text(
        f"command: {json.dumps([sys.executable, '-c', SUM])}\nhosts: [host1:2, host2:1]\n"
        "connect: {via: agent, credentials: credentials/users/alice.pem}\n"
    )
    with (
        Agent(authority, "--slots", 2, hosts=hosts, on="host1"),
        Agent(authority, "--slots", 2, hosts=hosts, on="host2") as second,
    ):
        result = hosts.hvdrun(tmp_path / "job.yaml").check()
        assert [result.out(rank) for rank in range(3)] == [["host1 3"], ["host1 3"], ["host2 3"]]
        assert re.search(
            rf"job 1 of alice at {hosts.address('head')} has 1 slot\n", second.so_far().stderr
        )

        options = [tmp_path / "job.yaml", "-H", "host1:2,host2:3"]
        refused = hosts.hvdrun(*options, "touch", tmp_path / "started").check(125)
        assert "host2: the job needs 3 slots there, and its agent has 2" in refused.stderr
        assert not (tmp_path / "started").exists()

        report = json.loads(hosts.hvdrun("check", "--json", tmp_path / "job.yaml").check().stdout)
        assert [bool(route["addresses"]) for route in report["connections"]] == [True, True]
        report = json.loads(hosts.hvdrun("check", "--json", *options).check(1).stdout)
        assert [host["reachable"] for host in report["hosts"]] == [True, True]
        assert [p["hosts"] for p in report["problems"] if "3 slots" in p["text"]] == [["host2"]]

        options = ["--credentials", authority.user(), "--start-timeout", 1, "-H", "host3"]
        absent = hosts.hvdrun(*options, "true").check(125).stderr
        assert "no agent answers on port 7430" in absent and "start hvdrun agent there" in absent


@pytest.mark.parametrize("mode", [[], ["--min-np", 1]])
def test_only_listed_and_named_variables_reach_a_standing_agent(agent, tmp_path, mode):
    page = (ROOT / "docs/guides/agents.md").read_text()
    table = page.partition("| These go | |")[2].partition("\n\n")[0]
    listed = [name.replace("*", "ANY") for name in re.findall(r"`([A-Z_*]+)`", table)]
    assert {"PATH", "NCCL_ANY"} <= set(listed)
    passed = dict.fromkeys([*listed, "NAMED"], str(tmp_path)) | {"PATH": os.environ["PATH"]}
    secrets = ["HF_TOKEN", "DATABASE_URL", "HOROVOD_API_KEY", "NCCL_PLUGIN_TOKEN"]
    (tmp_path / "job.yaml").write_text("env: {IN_FILE: set}")
    options = [tmp_path / "job.yaml", "-np", 1, *mode, "-x", "NAMED"]
    result = agent.hvdrun(*options, "env", env=passed | dict.fromkeys(secrets, "hunter2")).check()
    assert {"IN_FILE=set", *map("=".join, passed.items())} <= set(result.out(0))
    assert "hunter2" not in result.stdout


def test_a_launcher_waits_for_an_agent_that_is_starting(hosts, authority):
    options = ["--credentials", authority.user(), "--verbose", "-H", "host1"]
    with hosts.start_hvdrun(*options, "true") as job:
        job.wait_for("reaching host1", count=2)
        with Agent(authority, hosts=hosts, on="host1"):
            job.finish().check()


def test_a_cut_off_agent_ends_the_job_and_frees_its_slots(make_hosts, authority):
    hosts = make_hosts(1)
    options = ["--credentials", authority.user(), "-H", "host1:1"]
    script = ["sh", "-c", "echo $$ ready; exec sleep 600"]
    with Agent(authority, "--slots", 1, hosts=hosts, on="host1") as agent:
        timeouts = ["--failure-timeout=3", "--orphan-timeout=3"]
        with hosts.start_hvdrun(*options, *timeouts, *script) as job:
            worker = int(job.wait_for("ready").out(0)[0].split()[0])
            hosts.cut("host1")
            assert "lost the host host1" in job.finish().check(125).stderr
        agent.wait_for("job 1 is over")
        assert not is_running(worker)
        hosts.restore("host1")
        hosts.hvdrun(*options, "true").check()


def test_where_a_launcher_finds_its_credentials(agent, authority, tmp_path):
    options = ["--via", "agent", "--agent-port", agent.port, "true"]
    env = {"HOME": tmp_path, "HVDRUN_CREDENTIALS": None}
    assert ".config/hvdrun/user.pem" in hvdrun(*options, env=env).check(2).stderr
    (tmp_path / ".config/hvdrun").mkdir(parents=True)
    shutil.copy(authority.user("alice"), tmp_path / ".config/hvdrun/user.pem")
    hvdrun(*options, env=env).check()
    hvdrun(*options, env={**env, "HVDRUN_CREDENTIALS": authority.user("bob")}).check()
    assert re.findall(r"job \d of (\w+)", agent.wait_for("2 is over").stderr) == ["alice", "bob"]


def test_much_output_arrives_whole(agent):
    result = agent.hvdrun("-np", 2, "seq", 200_000).check()
    assert result.out(0) == result.out(1) == [str(n) for n in range(1, 200_001)]


def test_slots_are_counted_and_come_back_at_once(agent, hold):
    first = hold(agent, "-np", 3)
    refusal = agent.hvdrun("-np", 2, "true", user="bob").check(125).stderr
    assert "needs 2 slots there, and its agent has 1 of 4 free (job 1 of alice has 3" in refusal
    assert "1 of 4 free" in hvdrun("check", *agent.options(), "-np", 2).check(1).stdout
    # Extra ranks share the job's own slots.
    assert agent.hvdrun("-np", 3, "-H", "localhost:1", "echo").check().stdout.count("\n") == 3
    first.release()
    for _ in range(10):
        agent.hvdrun("-np", 4, "true").check()


def test_gpus_are_given_to_one_job_at_a_time(authority, hold, gpus, tmp_path):
    def refusal(*options):
        return agent.hvdrun(*options, "true", env=gpus).check(125).stderr

    (tmp_path / "job.yaml").write_text("hosts: [{name: localhost, gpus: [2]}]\nname: named")
    with Agent(authority, "--slots", 6, env=gpus) as agent:
        named = hold(agent, tmp_path / "job.yaml", env=gpus)
        one = hold(agent, "-np", 1, env={**gpus, "CUDA_VISIBLE_DEVICES": "2"})
        assert "GPU 2 is taken (job 1 'named' of alice has" in refusal(tmp_path / "job.yaml")
        assert "no GPU '7', only 0,1,2,3" in refusal("-x", "CUDA_VISIBLE_DEVICES=7")
        assert "needs 3 GPUs there, and its agent has 2 of 4 free" in refusal("-np", 3)
        rest = hold(agent, env=gpus)
        rest.wait_for("ready", count=2)
        assert "0 of 4 free" in refusal()
        none = hold(agent, "-x", "CUDA_VISIBLE_DEVICES=", env=gpus)
        jobs = [named, one, rest, none]
        assert [job.gpus for job in jobs] == ["[2]", "[0]", "[1,3]", "[]"]
        for job in jobs:
            job.release()
        result = agent.hvdrun("printenv", "CUDA_VISIBLE_DEVICES", env=gpus).check()
        assert result.stdout.count("0,1,2,3\n") == 4


def test_ranks_go_where_gpus_are_free(hosts, authority, gpus):
    with (
        Agent(authority, "--gpus", "3,1", hosts=hosts, on="host1", env=gpus),
        Agent(authority, hosts=hosts, on="host2", env=gpus),
        Agent(authority, hosts=hosts, on="host3", env=gpus),
    ):
        options = ["--credentials", authority.user(), "-H", "host[1-3]", "-np", 3]
        script = "echo $(uname -n) $CUDA_VISIBLE_DEVICES"
        result = hosts.hvdrun(*options, "sh", "-c", script, env=gpus).check()
        assert [result.out(rank)[0] for rank in range(3)] == ["host1 3,1", "host1 3,1", "host2 0"]
    options = ["--listen", "127.0.0.1:0", "--credentials", authority.host(), "--allow-root"]
    assert "lacks some" in hvdrun("agent", *options, "--gpus", "0,9", env=gpus).check(2).stderr


@pytest.mark.parametrize("victim", ["worker", "session", "launcher"])
def test_one_jobs_death_leaves_the_others_alone(agent, hold, victim):
    bystander, doomed = hold(agent, "-np", 2), hold(agent, "-np", 2, user="bob")
    os.kill(doomed.process.pid if victim == "launcher" else getattr(doomed, victim), signal.SIGKILL)
    doomed.finish().check({"worker": 137, "session": 125, "launcher": -9}[victim])
    wait_until(lambda: not is_running(doomed.worker), "its worker to end")
    agent.wait_for("job 2 is over")
    agent.hvdrun("-np", 2, "true").check()
    bystander.release()


def test_a_job_whose_reader_stalls_holds_up_no_other(agent):
    ours, theirs = os.pipe()
    with open(ours, "rb") as reader, agent.start_hvdrun("-np", 2, "yes", stdout=theirs):
        os.close(theirs)
        assert reader.read(1) == b"["
        assert len(agent.hvdrun("-np", 1, "seq", 100_000).check().out(0)) == 100_000


def test_a_restart_gets_the_slots_of_the_failed_attempt(agent):
    script = "[ $HVDRUN_ATTEMPT = 2 ]"
    with agent.start_hvdrun("-np", 4, "--restarts", 1, "sh", "-c", script) as job:
        assert "attempt 2 of 2" in job.finish().check().stderr


def test_a_detached_job_is_controlled_like_any_other(agent):
    script = "echo ready; exec sleep 600"
    job = agent.hvdrun("--detach", "-np", 4, "sh", "-c", script).check().stdout.strip()
    try:
        wait_until(lambda: hvdrun("logs", job).stdout.count("ready") == 4, "the job's output")
        assert "0 of 4 free" in agent.hvdrun("true").check(125).stderr
    finally:
        hvdrun("stop", job).check()
    agent.hvdrun("-np", 4, "true").check()
