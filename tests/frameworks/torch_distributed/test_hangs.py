"""Each hang of hangs.py is traced to its rank and line, with nothing added to the script."""

import json
import re
import sys
import time
from pathlib import Path

import pytest
import torch
from support import hvdrun, start_hvdrun, wait_until, without_py_spy
from worlds import needs_backend

HERE = Path(__file__).parent
STALLED = "hvdrun: warning: the job is stalled: "
WARN = "--stall-check-warning-time-seconds=3"
HAS_RECORDER = hasattr(torch._C._distributed_c10d, "_dump_fr_trace_json")
needs_recorder = pytest.mark.skipif(not HAS_RECORDER, reason="this PyTorch has no flight recorder")

# The ranks that each needs, and what the report says of the last one.
GALLERY = {
    "busy": (2, "busy elsewhere"),
    "skips_backward": (2, "busy elsewhere"),
    "other_call": (3, "made a different call, barrier"),
    "other_root": (2, r"made a different call, broadcast.*root rank 0"),
    "fewer_batches": (2, "made a different call, barrier.*ran out of batches"),
    "saves_early": (2, "busy elsewhere.*ran out of batches"),
    "no_init": (2, "has not called init_process_group"),
    "stuck_import": (2, "has not called init_process_group, in an import"),
    "stopped": (2, "stopped by a signal"),
    "holds_gil": (2, "busy elsewhere, holding the GIL"),
    "deadlock": (2, "busy elsewhere"),
    "loader": (2, "busy elsewhere, waiting for its data loader"),
    "subgroups": (3, "busy elsewhere"),
    "pipeline": (3, "busy elsewhere"),
    "asynchronous_receive": (2, "busy elsewhere"),
    "no_new_group": (2, "busy elsewhere"),
    "second_world": (2, "busy elsewhere"),
}
QUICK = ("fewer_batches", "stuck_import", "loader", "pipeline")


def marked_line(name):
    for path in (HERE / "hangs.py", HERE / "slow_module.py"):
        for number, line in enumerate(path.read_text().splitlines(), 1):
            if line.endswith(f"# line: {name}"):
                return path, number
    raise LookupError(name)


def place(name):
    return "{}:{} in ".format(*marked_line(name))


def frame(name):
    return '> File "{}", line {} in '.format(*marked_line(name))


@pytest.fixture(params=["one host", pytest.param("two hosts", marks=pytest.mark.slow)])
def start(request, tmp_path):
    """Starts a hang, and returns its Launch and the last rank's host."""

    def start(name, size, *flags):
        command = [WARN, *flags, sys.executable, HERE / "hangs.py", name]
        if request.param == "one host":
            return start_hvdrun("-np", size, *command, cwd=tmp_path), "localhost"
        hosts = request.getfixturevalue("hosts")
        return hosts.start_hvdrun(
            "-H", f"host1:{size - 1},host2:1", *command, cwd=tmp_path
        ), "host2"

    return start


def report_of(job):
    job.wait_for("Python stacks", timeout=180)
    return "\n".join(job.so_far().messages).partition(STALLED)[2]


@pytest.mark.parametrize(
    "name",
    [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in GALLERY],
)
def test_the_first_lines_name_the_rank_and_the_line(start, name, flags=()):
    size, reason = GALLERY[name]
    job, host = start(name, size, *flags)
    with job:
        report = report_of(job)
    waiting, guilty = report.splitlines()[:2]
    assert re.search(r" has waited \d+ s on ranks? 0", waiting), report
    assert re.match(rf"  rank {size - 1} on {host}: {reason}", guilty), report
    assert place(name) in guilty and frame(name) in report, report
    assert ("ran out of batches" in report) == ("ran out" in reason), report
    is_in_init = "init_process_group" in reason
    assert ("rests on the stacks alone" in report) == (not HAS_RECORDER and not is_in_init), report
    if name == "loader":
        inner = frame("loader's process")
        assert re.search(f"a data loader's process:\n  {re.escape(inner)}", report)
        assert report.count("a data loader's process") == 1, report
    if name == "pipeline":
        assert waiting.startswith("recv from rank 1 ")
        assert re.search(r"\nby way of\n  rank 1 on \w+: waits in recv from rank 2", report)
    if name == "subgroups":
        assert "in the group of ranks 0-1" in waiting
        assert re.search(r"\n  rank 1 on \w+: waits in all_reduce .*group of ranks 1-2", report)


@pytest.mark.parametrize(
    ("name", "size"), [("receive_cycle", 3), pytest.param("group_order", 2, marks=pytest.mark.slow)]
)
def test_a_cycle_is_shown(start, name, size, flags=()):
    with start(name, size, *flags)[0] as job:
        lines = report_of(job).splitlines()
    assert lines[0].endswith("because ranks wait for each other in a cycle:"), lines
    for rank, line in enumerate(lines[1 : size + 1]):
        assert re.match(rf"  rank {rank} on \w+: waits for rank {(rank + 1) % size} in ", line)
        assert place(name) in line


@pytest.mark.slow
@needs_recorder
def test_a_cycle_of_dtensors_collectives_is_shown(start):
    test_a_cycle_is_shown(start, "functional_cycle", 2)


LAZY_NCCL = ["-x", "LAZY_NCCL=1"]


@needs_recorder
@pytest.mark.parametrize(
    "name",
    ["subgroups", *(pytest.param(name, marks=pytest.mark.slow) for name in ("busy", "pipeline"))],
)
def test_ranks_that_spin_until_nccl_connects_are_waiting(start, name):
    test_the_first_lines_name_the_rank_and_the_line(start, name, LAZY_NCCL)


@pytest.mark.slow
@needs_recorder
@pytest.mark.parametrize(
    ("name", "size"), [("receive_cycle", 3), ("group_order", 2), ("functional_cycle", 2)]
)
def test_cycles_are_shown_while_nccl_connects(start, name, size):
    test_a_cycle_is_shown(start, name, size, LAZY_NCCL)


# NCCL's recorder counts none of these calls, and the collector is off.
UNRECORDED_CALLS = """if True:
    import gc, time, weakref, lazy_nccl, torch, torch.distributed as dist
    lazy_nccl.add_recorder()
    del torch._C._distributed_c10d._dump_fr_trace_json
    dist.init_process_group("gloo")
    gc.disable()

    def step():
        loss = torch.ones(1, requires_grad=True) + 1
        for _ in range(2000):
            loss = loss + 1
        loss.backward()
        return weakref.ref(loss)

    end, losses = time.monotonic() + 5, []
    while time.monotonic() < end:
        losses.append(step())
    time.sleep(1)
    assert all(loss() is None for loss in losses), "a look has kept a step's tensors"
    for _ in range(200):
        time.sleep(0.05 * dist.get_rank())
        dist.barrier()
"""


@pytest.mark.slow
@needs_recorder
def test_looking_for_nccls_first_calls_keeps_no_tensor_and_sees_no_stall_in_many_short_calls():
    result = hvdrun("-np", 2, WARN, sys.executable, "-c", UNRECORDED_CALLS, cwd=HERE, timeout=200)
    assert STALLED not in result.check().stderr


# On our back end, ranks that make different calls get an error and do not hang.
@needs_backend
@pytest.mark.parametrize(
    "name",
    [
        name if name == "skips_backward" else pytest.param(name, marks=pytest.mark.slow)
        for name, (_, reason) in GALLERY.items()
        if "different call" not in reason and "init_process_group" not in reason
    ],
)
def test_hangs_on_our_backend_are_traced_too(start, name):
    test_the_first_lines_name_the_rank_and_the_line(start, name, ["--replace-gloo"])


@pytest.mark.slow
@needs_backend
def test_a_call_that_has_failed_is_not_taken_for_the_hang(start):
    with start("after_a_mismatch", 2, "--replace-gloo")[0] as job:
        waiting, guilty = report_of(job).splitlines()[:2]
    assert waiting.startswith("all_reduce #3 ") and place("busy") in guilty


@pytest.mark.slow
@needs_backend
@pytest.mark.parametrize(
    ("name", "size"), [("receive_cycle", 3), ("group_order", 2), ("functional_cycle", 2)]
)
def test_cycles_on_our_backend_are_shown_too(start, name, size):
    test_a_cycle_is_shown(start, name, size, ["--replace-gloo"])


@pytest.mark.slow
def test_a_rank_that_has_raised_but_lingers_is_named(start):
    with start("raises_and_lingers", 2)[0] as job:
        assert "has raised 'ValueError: a bad batch', but has not exited" in report_of(job)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["busy", "holds_gil", "stuck_import", "loader"])
def test_stacks_need_no_ptrace(name, tmp_path):
    command = ["-np", 2, WARN, sys.executable, HERE / "hangs.py", name]
    with without_py_spy(tmp_path, *command, cwd=tmp_path) as job:
        report = report_of(job)
        assert frame(name) in report and job.so_far().status is None
    assert name != "loader" or frame("loader's process") in report


def test_a_report_comes_once_and_harms_nothing_and_status_has_it(tmp_path):
    command = ["-np", 2, WARN, "--name=hang", sys.executable, HERE / "hangs.py", "busy"]
    with start_hvdrun(*command, cwd=tmp_path) as job:
        report_of(job)
        assert "sitecustomize" not in job.so_far().stderr
        live = json.loads(hvdrun("status", "hang", "--json").check().stdout)
        assert [rank["activity"] for rank in live["ranks"]] == ["waiting", "running"]
        assert live["ranks"][0]["operation"] == "all_reduce" and place("busy") in live["stall"]
        stacks = hvdrun("stacks", "hang").check().stdout
        assert frame("busy") in stacks and "_hvdrun" not in stacks
        (tmp_path / "go").touch()
        assert job.finish().check().stderr.count(STALLED) == 1


def test_the_shutdown_time_ends_the_attempt_and_a_restart_follows(tmp_path):
    flags = [WARN, "--stall-check-shutdown-time-seconds=3", "--max-restarts=1"]
    with start_hvdrun(
        "-np", 2, *flags, sys.executable, HERE / "hangs.py", "busy", cwd=tmp_path
    ) as job:
        first = job.wait_for("restarting the job: attempt 2 of 2", timeout=180).stderr
        assert re.search(
            r"stalled for the shutdown time: all_reduce.* for rank 1 on localhost", first
        )
        assert first.index(STALLED) < first.index("shutdown time")
        (tmp_path / "go").touch()
        job.finish().check()


SLOW_EXIT = """if True:
    import atexit, os, time, torch.distributed as dist
    dist.init_process_group("gloo")
    dist.barrier()
    if os.environ["RANK"] == "1":
        atexit.register(time.sleep, 600)
"""


def test_a_rank_that_hangs_in_its_exit_is_named_and_a_wrapper_that_goes_on_is_not():
    command = ["sh", "-c", '"$@"; sleep 600', "sh", sys.executable, "-c", SLOW_EXIT]
    with start_hvdrun("-np", 2, "--stall-check-warning-time-seconds=6", *command) as job:
        job.wait_for("rank 1 on localhost has finished its script, but", timeout=180)
        time.sleep(2)  # The other rank would be reported within a second of it.
        assert job.so_far().stderr.count("has finished its script") == 1


# Gloo's thread waits for the GIL as the script ends, and gets a core only if the script sleeps.
LATE_GLOO_THREAD = """if True:
    import os, sys, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    backend = dist.group.WORLD._get_backend(torch.device("cpu"))
    threads = [int(each) for each in os.listdir("/proc/self/task")]
    sys.setswitchinterval(100)
    torch._C._stash_obj_in_tls("dropped by Gloo", object())
    dist.all_gather([torch.empty(1 << 22)], torch.ones(1 << 22), async_op=True)
    torch._C._stash_obj_in_tls("dropped by Gloo", None)
    dist.destroy_process_group()
    end = time.monotonic() + 0.5
    while time.monotonic() < end:
        pass
    for thread in threads:
        os.sched_setaffinity(thread, [min(os.sched_getaffinity(0))])
        if thread != os.getpid():
            os.sched_setscheduler(thread, os.SCHED_BATCH, os.sched_param(0))
"""


@needs_recorder
def test_gloos_thread_does_not_hang_the_exit():
    hvdrun("-np", 1, sys.executable, "-c", LATE_GLOO_THREAD).check()


STEPS = """if True:
    import os, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1))
    print("training")
    while True:
        time.sleep(0.2 if dist.get_rank() == 1 else 0)
        model(torch.ones(3)).sum().backward()
"""


def test_status_has_rates_and_the_straggler():
    def live():
        seen = json.loads(hvdrun("status", "slow", "--json").check().stdout)
        return seen if seen["straggler"] == 1 else None

    with start_hvdrun("-np", 2, "--name=slow", sys.executable, "-c", STEPS) as job:
        job.wait_for("training", count=2, timeout=180)
        seen = wait_until(live, "the straggler")
    assert seen["stall"] is None and seen["ranks"][0]["waiting"] > seen["ranks"][1]["waiting"]
    if torch.__version__[0] != "1":  # Those count no operations.
        assert all(0 < rank["rate"] < 12 and rank["operations"] > 1 for rank in seen["ranks"])


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], pytest.param(["--replace-gloo"], marks=needs_backend)])
def test_healthy_jobs_get_no_report(flags, tmp_path):
    command = [
        "-np",
        2,
        *flags,
        WARN,
        "--stall-check-shutdown-time-seconds=3",
        sys.executable,
        HERE / "healthy.py",
        1,
    ]
    result = hvdrun(*command, cwd=tmp_path, timeout=280).check()
    assert result.out(0)[-1] == "1 round" and "waited" not in result.stderr
