"""Goodput, incidents, stragglers and `status --watch`, for scripts with nothing added to them."""

import json
import os
import re
import sys
import time
from pathlib import Path

import pytest
from job_commands import detach, jobs, status
from support import hvdrun, start_hvdrun, wait_until

SCRIPT = Path(__file__).with_name("paced_training.py")
PARTS = ("starting", "training", "lost", "recovering", "stalled")
slow = pytest.mark.slow


def place(name):
    [number] = [n for n, x in enumerate(SCRIPT.read_text().splitlines(), 1) if f"line: {name}" in x]
    return f"{SCRIPT.name}:{number} in load_batch"


def until(condition, what, run=hvdrun):
    def look():
        return condition(seen := status(run=run)) and seen

    wait_until(lambda: jobs(run), "the record")
    return wait_until(look, lambda: f"{what}: {status(run=run)}", timeout=180)


def steps(record):
    return record["ranks"] and all(rank["step_rate"] for rank in record["ranks"])


def of_kind(record, kind):
    return [incident for incident in record["incidents"] if incident["kind"] == kind]


def has_recovered(record):
    return [each["ongoing"] for each in of_kind(record, "failure")] == [False] and steps(record)


@pytest.mark.parametrize("way", ["ddp", pytest.param("horovod", marks=slow)])
def test_a_failure_costs_the_work_since_the_checkpoint(way, tmp_path):
    with start_hvdrun(
        "-np=2", "--restarts=1", "--verbose", sys.executable, SCRIPT, way, cwd=tmp_path
    ) as job:
        live = until(steps, "steps")
        assert all(0 < rank["step_rate"] < 25 and rank["steps"] > 0 for rank in live["ranks"])
        assert all(rank["memory"] > 50e6 and rank["cpu"] >= 0 for rank in live["ranks"])
        asked = time.time()
        (tmp_path / "save").touch()
        wait_until(lambda: not (tmp_path / "save").exists(), "the checkpoint")
        saved = time.time()
        status()  # This takes a second, which is the work to lose.
        killed = time.time()
        (tmp_path / "kill.1").touch()
        until(has_recovered, "the recovery")
        hvdrun("stop", live["id"]).check()
        said = job.finish().stderr
    record = status()
    [failure], goodput = of_kind(record, "failure"), record["goodput"]
    assert "rank 1" in failure["cause"] and "SIGKILL" in failure["cause"]
    assert killed - saved - 0.1 <= failure["lost"] <= failure["time"] - asked + 0.1
    assert failure["cost"] == pytest.approx(goodput["lost"] + goodput["recovering"], abs=0.01)
    assert goodput["failures"] == 1 and all(goodput[part] > 0 for part in PARTS[:4])
    whole = record["ended"] - record["started"]
    assert sum(goodput[part] for part in PARTS) == pytest.approx(whole, abs=0.5)
    assert re.search(r"goodput: about \d+% \(estimated: .*\n.*a failure cost about .*SIGKILL", said)
    screen = hvdrun("status", "--watch").check().stdout
    assert re.search(r"^steps/s .*█", screen, re.M) and re.search(r"^incidents +F", screen, re.M)


@slow
def test_an_elastic_job_loses_only_what_it_has_not_committed(tmp_path):
    hook = "--on-event=cat >> events"
    with start_hvdrun("-np=2", "--min-np=1", hook, sys.executable, SCRIPT, "elastic", cwd=tmp_path):
        before = until(lambda seen: steps(seen) and seen["goodput"]["training"] > 5, "training")
        (tmp_path / "kill.1").touch()
        after = until(lambda seen: has_recovered(seen) and seen["size"] == 2, "the recovery")
        assert after["goodput"]["lost"] < before["goodput"]["training"] / 2
        assert "SIGKILL" in of_kind(after, "failure")[0]["cause"]
        assert all(each["lost"] == 0 for each in of_kind(after, "resize"))
        wait_until(lambda: '"resized"' in (tmp_path / "events").read_text(), "the event")


@slow
@pytest.mark.parametrize("way", ["ddp", "horovod"])
def test_a_stall_has_its_rank_line_and_duration(way, tmp_path):
    flags = ["-np=2", "--on-event=cat >> events", "--stall-check-warning-time-seconds=6"]
    with start_hvdrun(*flags, sys.executable, SCRIPT, way, cwd=tmp_path):
        until(steps, "steps")
        (tmp_path / "events").write_text("")
        began = time.time()
        (tmp_path / "stall.1").touch()
        until(lambda seen: any(each["report"] for each in of_kind(seen, "stall")), "the stall")
        wait_until(lambda: '"stalled"' in (tmp_path / "events").read_text(), "the event")
        (tmp_path / "stall.1").unlink()
        record = until(lambda seen: not of_kind(seen, "stall")[-1]["ongoing"], "the stall's end")
    stall = of_kind(record, "stall")[-1]
    assert stall["cause"].startswith("rank 1 on localhost") and place("stall") in stall["cause"]
    assert 5 <= stall["cost"] <= time.time() - began + 1
    assert record["goodput"]["stalled"] >= stall["cost"] - 0.01


@slow
@pytest.mark.parametrize("way", ["ddp", "horovod"])
def test_a_rank_that_is_a_fifth_slower_is_named_with_its_line(way, tmp_path):
    with start_hvdrun("-np=3", sys.executable, SCRIPT, way, cwd=tmp_path) as job:
        until(lambda seen: seen["goodput"]["training"] > 65, "a minute of even work")
        assert "slower" not in job.so_far().stderr
        (tmp_path / "slow.2").write_text("0.011")
        said = job.wait_for("slower", timeout=180).stderr
        assert re.search(rf"rank 2 on localhost is \d+% slower .* goes to {place('slow')}", said)
        assert [rank["straggler"] for rank in status()["ranks"]] == [False, False, True]
        (tmp_path / "slow.2").unlink()
        record = until(lambda seen: not of_kind(seen, "straggler")[0]["ongoing"], "its end")
    [incident] = of_kind(record, "straggler")
    assert 0 < incident["cost"] < incident["duration"] / 3


@slow
@pytest.mark.parametrize("way", ["elastic", "ddp"])
def test_an_elastic_job_drops_a_slow_host_that_it_can_spare(way, hosts, tmp_path):
    (tmp_path / "slow.host2").write_text("0.2")
    flags = ["-H", "host1:2,host2:1", "--min-np=2", "--drop-stragglers", "--straggler-time=6"]
    with hosts.start_hvdrun(*flags, sys.executable, SCRIPT, way, cwd=tmp_path) as job:
        job.wait_for("host2 is slow, so", timeout=180)
        record = until(lambda seen: seen["size"] == 2 and steps(seen), "the resize", hosts.hvdrun)
        assert {rank["host"] for rank in record["ranks"]} == {"host1"}
        assert record["goodput"]["failures"] == 0
        (tmp_path / "slow.1").write_text("0.2")
        job.wait_for("host1 is kept, because --min-np needs its slots")


@slow
@pytest.mark.parametrize(
    ("ranks", "hosts_with_slots", "reason", "size"),
    [
        ([0, 3], "host1:3,host2:3", "most hosts have a slow rank", 6),
        ([0], "host1:1,host2:2,host3:1", "rank 0 was slow on another host too", 3),
    ],
)
def test_extra_work_of_some_ranks_does_not_cost_one_host_after_another(
    ranks, hosts_with_slots, reason, size, make_hosts, tmp_path
):
    hosts = make_hosts(3)
    for rank in ranks:
        (tmp_path / f"slow.{rank}").write_text("0.2")
    flags = ["-H", hosts_with_slots, "--min-np=1", "--drop-stragglers", "--straggler-time=6"]
    with hosts.start_hvdrun(*flags, sys.executable, SCRIPT, "ddp", cwd=tmp_path) as job:
        job.wait_for(f"is kept: {reason}", timeout=180)
        assert status(run=hosts.hvdrun)["size"] == size


def test_grouped_reductions_are_steps():
    script = """if True:
        import numpy, time, horovod.numpy as hvd
        hvd.init()
        while True:
            hvd.grouped_allreduce([numpy.ones(2), numpy.ones(3)], name="gradients")
            time.sleep(0.05)
    """
    with start_hvdrun("-np=1", "--straggler-time=3", sys.executable, "-c", script):
        assert until(steps, "steps")["ranks"][0]["step_rate"] < 25


def test_dropping_needs_an_elastic_job():
    assert "add --min-np" in hvdrun("-np=2", "--drop-stragglers", "true").check(2).stderr


@slow
def test_a_compiled_optimizer_is_compiled_once():
    script = """if True:
        import torch
        torch.distributed.init_process_group("gloo")
        weight = torch.nn.Parameter(torch.ones(3))
        weight.grad = torch.ones(3)
        optimizer, graphs = torch.optim.SGD([weight], lr=0.1), []
        step = torch.compile(optimizer.step, backend=lambda graph, _: graphs.append(1) or graph)
        for _ in range(5):
            step()
        print(len(graphs), weight.tolist())
    """
    command = ["-np=1", sys.executable, "-c", script]
    assert hvdrun(*command).check().out(0) == hvdrun("--no-inject", *command).check().out(0)


def test_a_watch_follows_any_command_to_its_end_and_shows_gpu_use(tmp_path):
    library = Path(os.environ["HVDRUN_BUILD_DIR"], "tests/gpu/nvml")
    env = {"LD_LIBRARY_PATH": library, "STANDIN_NVML_PID_FILE": tmp_path / "pid"}
    script = r"echo $$ > pid; printf 'a\033[2Jb\ac\n'; exec sleep 600"
    job = detach("-np=1", "--straggler-time=3", "sh", "-c", script, cwd=tmp_path, env=env)
    with start_hvdrun("status", "--watch") as text, start_hvdrun("status", "-w", "--json") as lines:
        assert "[0]<stdout>:ab c" in text.wait_for("GPU memory 3G").stdout
        lines.wait_for('"gpu":0.75')
        hvdrun("stop", job).check()
        assert f"Job {job}: stopped" in text.finish().check().stdout
        assert json.loads(lines.finish().check().stdout.splitlines()[-1])["state"] == "stopped"
    assert "there is no job" in hvdrun("status", "--watch", "other").check(2).stderr
