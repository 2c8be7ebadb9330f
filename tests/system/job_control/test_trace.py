"""`hvdrun trace`."""

import collections
import json
import shutil
import signal
import sys
import textwrap

import pytest
from job_commands import SLEEPER, detach, jobs
from support import hvdrun, start_hvdrun, wait_until

TRAINING = """
    import itertools, os, time
    rank = int(os.environ["HOROVOD_RANK"])
    def load_batch():
        time.sleep(0.05 if rank == 1 else 0.005)
    {setup}
    print("ready", flush=True)
    for step in itertools.count():
        load_batch()
        {reduce}
"""
HOROVOD = TRAINING.format(
    setup="import numpy, horovod.numpy as hvd; hvd.init()",
    reduce="for each in [hvd.allreduce_async(numpy.ones(9), name=f'{n}.{step}') for n in 'ab']: "
    "hvd.synchronize(each)",
)


def torch_training(backend):
    return TRAINING.format(
        setup=f"import torch, torch.distributed as dist; dist.init_process_group('{backend}')",
        reduce="dist.all_reduce(torch.ones(9))",
    )


def start(tmp_path, source, *options, run=hvdrun):
    (tmp_path / "train.py").write_text(textwrap.dedent(source))
    run("--detach", *options, sys.executable, tmp_path / "train.py").check()
    wait_until(lambda: run("logs").stdout.count("ready") == 2, "the ranks", 120, 0.1)


def record(tmp_path, *options, run=hvdrun):
    words = ["trace", "--json", "-o", tmp_path / "trace.json", *options]
    return json.loads(run(*words).check().stdout), read(tmp_path / "trace.json")


def read(path):
    """Returns the slices by rank. Those of each track must nest, as Perfetto needs."""
    events = json.loads(path.read_text())["traceEvents"]
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    by_rank = {int(name.split()[1]): [] for name in names.values()}
    ends = collections.defaultdict(list)
    for event in (each for each in events if each["ph"] == "X"):
        begin, open_ends = round(event["ts"] * 1000), ends[event["tid"]]
        end = begin + round(event["dur"] * 1000)
        open_ends[:] = [each for each in open_ends if each > begin]
        assert 0 <= begin <= end <= min(open_ends, default=end), event
        open_ends.append(end)
        by_rank[int(names[event["pid"]].split()[1])].append(event)
    return by_rank


def check_training(summary, slices, key):
    """A collective cannot end on one rank before the other has begun it."""
    first, second = (
        {key(each): each for each in slices[rank] if each["cat"] == "collective"} for rank in (0, 1)
    )
    shared = [name for name in first if name in second]
    ended = [n for n in shared if "unfinished" not in str((first[n], second[n]))]
    assert len(ended) >= 3
    slack = 1e6 * sum(clock["error"] for clock in summary["clocks"])
    for name in ended:
        for one, other in (first[name], second[name]), (second[name], first[name]):
            assert one["ts"] + one["dur"] >= other["ts"] - slack, (one, other)
    assert max(each["ts"] for each in second.values()) < 1e6 * (summary["seconds"] + 1)
    # The coarse clock has whole milliseconds.
    assert len({round(each["dur"]) % 1000 for each in first.values()}) > len(first) / 2
    for rank in (0, 1):
        assert any(each["name"].startswith("<module> (train.py:") for each in slices[rank])
    assert any(each["name"] == "load_batch (train.py:5)" for each in slices[1])
    assert summary["warnings"] == []


def test_hosts_whose_clocks_differ_are_put_on_one(make_hosts, tmp_path):
    hosts = make_hosts(2)
    hosts.start_sshd("host1", 2222)
    sshd = [shutil.which("sshd", path="/usr/sbin"), "-De", "-f", hosts.directory / "sshd_config"]
    ahead = ["unshare", "--time", "--monotonic", 100_000]
    hosts.start_daemon([*ahead, *sshd, "-p", 2222], "host2").wait_for("Server listening", count=2)
    start(tmp_path, HOROVOD, "-H", "host1:1,host2:1", "-p", 2222, run=hosts.hvdrun)
    summary, slices = record(tmp_path, "--seconds", 1.5, run=hosts.hvdrun)
    hosts.hvdrun("stop", "--force", jobs(run=hosts.hvdrun)[0]["id"]).check()
    for clock, offset in zip(summary["clocks"], [0, 100_000]):
        assert abs(clock["offset"] - offset) <= clock["error"]
    check_training(summary, slices, lambda each: each["name"])
    assert len({each["tid"] for each in slices[0] if each["cat"] == "collective"}) == 2


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["gloo", "hvd"])
def test_a_plain_torch_script_is_traced(tmp_path, backend):
    start(tmp_path, torch_training(backend), "-np", 2)
    for _ in range(2):
        summary, slices = record(tmp_path, "--seconds", 2)
        check_training(summary, slices, lambda each: each["args"]["sequence"])
    call = next(each for each in slices[0] if each["cat"] == "collective")
    assert (call["name"], call["args"]["inputs"]) == (f"{backend}:all_reduce", "Float[9]")


@pytest.mark.slow
def test_a_stall_shows_as_an_unfinished_collective(tmp_path):
    start(tmp_path, HOROVOD.replace("0.05", "600"), "-np", 2)
    _, slices = record(tmp_path, "--seconds", 1, "--rank", 0)
    assert list(slices) == [0]
    calls = [(each["name"], each["args"]) for each in slices[0] if each["cat"] == "collective"]
    assert sorted(calls) == [(f"allreduce.{n}.0", {"unfinished": "true"}) for n in "ab"]


@pytest.mark.slow
@pytest.mark.parametrize("end", ["interrupt", "stop"])
def test_a_trace_that_is_cut_short_keeps_what_it_has(tmp_path, end):
    start(tmp_path, HOROVOD, "-np", 2)
    job = jobs()[0]["id"]
    file = tmp_path / f"trace-{job}.json"
    with start_hvdrun("trace", "--seconds", 600, cwd=tmp_path) as trace:
        wait_until(file.exists, "the trace")
        refusal = hvdrun("trace", "-o", tmp_path / "other").check(2).stderr
        assert "another hvdrun trace is recording" in refusal
        hvdrun("status").check()
        trace.process.send_signal(signal.SIGINT) if end == "interrupt" else hvdrun("stop", job)
        result = trace.finish().check()
    assert ("the workers have ended before the trace" in result.stderr) == (end == "stop")
    assert {each["cat"] for each in read(file)[1]} == {"collective", "python"}
    assert not (tmp_path / "other").exists()


@pytest.mark.slow
def test_the_workers_stop_tracing_when_the_reader_is_gone(tmp_path):
    start(tmp_path, HOROVOD, "-np", 2)

    def is_traced():
        return "_hvdrun/trace.py" in hvdrun("stacks", "--json").check().stdout

    with start_hvdrun("trace", "--seconds", 600, cwd=tmp_path):
        wait_until(is_traced, "the trace's thread", period=0.2)
    wait_until(lambda: not is_traced(), "the thread's end", period=0.5)


def test_mistakes_are_named(tmp_path):
    assert "no job" in hvdrun("trace", "nothing").check(2).stderr
    job = detach("-np", 1, *SLEEPER)
    wait_until(lambda: "pid" in hvdrun("logs").stdout, "the worker")
    assert "--seconds: expected" in hvdrun("trace", "--seconds", 0).check(2).stderr
    assert "so no rank 1" in hvdrun("trace", "--rank", 1).check(2).stderr
    summary, _ = record(tmp_path, "--seconds", 0.1)
    assert summary["warnings"][0].startswith("rank 0: there are no stacks")
    assert "No such file" in hvdrun("trace", "-o", tmp_path / "no/such").check(125).stderr
    hvdrun("stop", job).check()
    assert "has ended (stopped), so it has nothing to trace" in hvdrun("trace").check(2).stderr
