"""breakpoint() on any rank: the prompt, the turns, and the time-outs that are held meanwhile."""

import os
import re
import signal
import subprocess
import sys
import textwrap
import time

import pytest
from job_commands import detach, kinds_of_events, status
from pseudo_terminal import on_terminal
from support import hvdrun, start_hvdrun, wait_until

slow = pytest.mark.slow
STALL_LIMITS = ["--stall-check-warning-time-seconds", 1, "--stall-check-shutdown-time-seconds", 2]
# A rank stays at its breakpoint for twice the time-outs that the tests set.
LONGER = 4


@pytest.fixture
def script(tmp_path):
    def write(*parts):
        head = 'import os, time\nrank = int(os.environ["HOROVOD_RANK"])\n'
        (tmp_path / "train.py").write_text(head + "".join(map(textwrap.dedent, parts)))
        return [sys.executable, tmp_path / "train.py"]

    return write


ON_RANK_1 = """
    x = 41
    if rank == 1:
        breakpoint()
    print("x is", x)
"""


def test_a_rank_on_another_host_has_the_terminal(hosts, script):
    command = hosts.command(["hvdrun", "-H", "host1:1,host2:1", "--output-ranks", 0])
    with on_terminal(*command, *script(ON_RANK_1, "assert x == 41 + rank"), NO_COLOR=1) as terminal:
        # Before Python 3.13, pdb stops at the line after the breakpoint.
        line = 6 if sys.version_info >= (3, 13) else 7
        terminal.wait_for(b"hvdrun: rank 1 on host2 has stopped at train.py:%d" % line)
        terminal.wait_for(b"[rank 1] (Pdb) ")
        terminal.type(b"x += 1; print('now', x, '\xc3\xa9')\n")
        terminal.wait_for(b"now 42 \xc3\xa9\r\n")
        terminal.type(b"c\n")
        assert terminal.finish() == 0, terminal.screen
        assert terminal.screen.count(b"x += 1") == 1


def test_ranks_take_turns_and_one_that_steps_keeps_its_turn(script):
    command = script("def f():\n    breakpoint()\n    return rank\nf()\n")
    commands = "r\np f'is {rank}'\nc\n" * 3
    with start_hvdrun("-np", 3, *command, stdin=subprocess.PIPE) as job:
        job.process.communicate(commands.encode(), timeout=60)
        text = job.finish().check().stdout
    prompts = re.findall(r"^\[rank (\d)\] \(Pdb\) ", text, re.M)
    assert sorted(prompts[::3]) == ["0", "1", "2"], text
    assert prompts == [rank for rank in prompts[::3] for _ in range(3)], text
    assert re.findall(r"^'is (\d)'", text, re.M) == prompts[::3]
    assert len(re.findall("^--Return--", text, re.M)) == 3


def test_threads_take_turns_also_when_they_step(script):
    command = script("""
        import threading
        together = threading.Barrier(2)
        def work():
            together.wait()
            breakpoint()
            x = 1
            return x
        threads = [threading.Thread(target=work) for _ in range(2)]
        [each.start() for each in threads], [each.join() for each in threads]
        print("both have ended")
    """)
    with start_hvdrun("-np", 1, *command, stdin=subprocess.PIPE) as job:
        job.process.communicate(b"n\nn\n" + b"c\n" * 4, timeout=60)
        assert "both have ended" in job.finish().check().stdout


def test_attach_gives_a_detached_job_its_prompt(script):
    job = detach("-np", 2, *script(ON_RANK_1))
    wait_until(lambda: f"waits for `hvdrun attach {job}`" in hvdrun("logs").stdout, "the reason")
    with start_hvdrun("attach", stdin=subprocess.PIPE) as first:
        first.process.stdin.write(b"x = 7\n")
        first.process.stdin.close()
        first.wait_for("the debugger's input has ended")
    with on_terminal("hvdrun", "attach") as terminal:
        terminal.wait_for(b"[rank 1] (Pdb) x = 7\r\n")
        terminal.wait_for(b"[rank 1] (Pdb) ", count=2)
        terminal.type(b"c\n")
        assert terminal.finish() == 0
        assert b"[1]<stdout>:x is 7" in terminal.screen
    assert "breakpoint" in kinds_of_events(status())


def test_a_job_without_input_says_why_it_waits_and_can_be_stopped(script):
    handler = "import signal; signal.signal(signal.SIGTERM, lambda *_: print('saving'))\n"
    with start_hvdrun("-np", 2, "--grace-period", 600, *script(handler, ON_RANK_1)) as job:
        job.wait_for("its debugger has no input here, so the job waits for `hvdrun attach ")
        job.process.terminate()
        assert job.finish().check(143).out(1) == ["saving", "x is 41"]


def test_ctrl_c_at_the_prompt_stops_the_job(script):
    with on_terminal("hvdrun", "-np", 2, "--grace-period", 600, *script(ON_RANK_1)) as terminal:
        terminal.wait_for(b"(Pdb) ")
        terminal.type(b"\x03")
        assert terminal.finish() == 130
        assert b"KeyboardInterrupt" in terminal.screen


@pytest.mark.parametrize(
    ("hook", "typed", "shown"),
    [
        ("0", "", ""),
        ("hooks.log", "", "[1]<stdout>:called by <module>"),
        ("hooks.ask", "one\ntwo\n", "[rank 1] what? one\n[rank 1] and? two\none two 41\n"),
        ("hooks.own_pdb", "p x\nc\n", "[rank 1] own> p x\n41\n"),
    ],
)
def test_pythonbreakpoint_chooses_the_debugger(script, tmp_path, hook, typed, shown):
    hooks = """
        import pdb, sys
        def log(): print("called by", sys._getframe(1).f_code.co_name)
        def ask(): print(input("what? "), input("and? "), sys._getframe(1).f_locals["x"])
        def own_pdb():
            debugger = pdb.Pdb()
            debugger.prompt = "own> "
            debugger.set_trace(sys._getframe(1))
    """
    (tmp_path / "hooks.py").write_text(textwrap.dedent(hooks))
    command = script(ON_RANK_1, "import sys; assert sys.stdin is sys.__stdin__")
    with start_hvdrun(
        "-np", 2, *command, stdin=subprocess.PIPE, env={"PYTHONBREAKPOINT": hook}
    ) as job:
        job.process.communicate(typed.encode(), timeout=60)
        result = job.finish().check()
    assert shown in re.sub(r"\[\d\]<stdout>:x is 41\n", "", result.stdout)
    assert "x is 41" in result.out(1)
    assert ("has stopped" in result.stderr) == bool(typed)


@slow
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_set_trace_works_in_a_child_and_endless_output_is_cut(script, start):
    command = script(f"""
        def load(item):
            import pdb; pdb.set_trace()
            pass
        if __name__ == "__main__" and rank == 1:
            import multiprocessing
            child = multiprocessing.get_context("{start}").Process(target=load, args=[5])
            child.start(); child.join(); assert child.exitcode == 0
    """)
    with start_hvdrun("-np", 2, *command, stdin=subprocess.PIPE) as job:
        job.process.communicate(b"p 'y' * 10**7\np item\nc\n", timeout=60)
        text = job.finish().check().stdout
    assert "yyy\nhvdrun: the rest of this output is left out\n[rank 1] (Pdb) p item\n5\n" in text
    assert len(text) < 10**6


@slow
def test_the_prompt_survives_its_launcher(hosts, script):
    options = ["--detach", "-H", "host1:1,host2:1"]
    hosts.hvdrun(*options, *script(ON_RANK_1)).check()
    wait_until(lambda: "has stopped" in hosts.hvdrun("logs").stdout, "the breakpoint")
    os.kill(status(run=hosts.hvdrun)["pid"], signal.SIGKILL)
    with on_terminal(*hosts.command(["hvdrun", "attach"])) as terminal:
        terminal.wait_for(b"[rank 1] (Pdb) ")
        terminal.type(b"c\n")
        assert terminal.finish() == 0, terminal.screen


@slow
@pytest.mark.parametrize("has_input", [True, False])
def test_with_an_hvdrun_on_each_node_the_prompt_is_on_the_ranks_node(hosts, script, has_input):
    def node(rank, **options):
        words = ["--nnodes", 2, "--node-rank", rank, "--master-addr", hosts.address("host1")]
        command = script(HOROVOD.format(before="pass"))
        return hosts.start_hvdrun(*words, *STALL_LIMITS, *command, on=f"host{rank + 1}", **options)

    with node(0) as first, node(1, **({"stdin": subprocess.PIPE} if has_input else {})) as second:
        first.wait_for("its prompt is on that node")
        if not has_input:
            second.wait_for("the debugger's input has ended, so the debugger quits")
            first.finish().check(1)
            return
        second.wait_for("[rank 1] (Pdb) ")
        time.sleep(LONGER)
        second.process.communicate(b"c\n", timeout=60)
        assert "(Pdb)" not in first.finish().check().stdout


HOROVOD = """
    import numpy, horovod.numpy as hvd
    hvd.init()
    {before}
    if rank == 1:
        breakpoint()
    print("sum", hvd.allreduce(numpy.ones(1), op=hvd.Sum, name="first")[0])
"""
TORCH = """
    import datetime, torch, torch.distributed as dist
    limit = datetime.timedelta(seconds={seconds})
    dist.init_process_group("{backend}", timeout=datetime.timedelta(seconds=60))
    dist.barrier()
    group = dist.new_group(timeout=limit)
    if rank == 1:
        {stop}
    value = torch.ones(1)
    {call}
    print("sum", value.item())
"""
# No search of the script finds this one.
HIDDEN = "getattr(__builtins__, 'break' + 'point')()"
BLOCKING = "dist.all_reduce(value, group=group)"


def torch_script(backend, stop="breakpoint()", call=BLOCKING, seconds=2):
    return TORCH.format(backend=backend, stop=stop, call=call, seconds=seconds)


def sit_at_breakpoint(job):
    job.wait_for("[rank 1] (Pdb) ", timeout=120)
    time.sleep(LONGER)
    job.process.communicate(b"c\n", timeout=120)
    return job.finish()


@pytest.mark.parametrize(
    ("source", "options"),
    [
        pytest.param(HOROVOD.format(before="pass"), STALL_LIMITS, id="runtime"),
        pytest.param(torch_script("gloo"), [], id="gloo", marks=slow),
        pytest.param(torch_script("gloo", seconds=60), STALL_LIMITS, id="stall", marks=slow),
        pytest.param(torch_script("hvd", HIDDEN), [], id="hvd", marks=slow),
        pytest.param(
            torch_script(
                "hvd", HIDDEN, "dist.all_reduce(value, group=group, async_op=True).wait()"
            ),
            [],
            id="hvd-async",
            marks=slow,
        ),
        pytest.param(
            torch_script(
                "hvd",
                HIDDEN,
                "dist.monitored_barrier(dist.new_group(timeout=limit), limit); " + BLOCKING,
            ),
            [],
            id="hvd-new-group",
            marks=slow,
        ),
    ],
)
def test_no_timeout_ends_the_job_meanwhile(hosts, script, source, options):
    words = ["-H", "host1:1,host2:1", *options, *script(source)]
    with hosts.start_hvdrun(*words, stdin=subprocess.PIPE) as job:
        result = sit_at_breakpoint(job).check()
    assert result.out(0) == result.out(1) == ["sum 2.0"]
    assert "stalled" not in result.stderr.partition("has stopped")[2]


@slow
@pytest.mark.parametrize("backend", ["horovod", "gloo", "hvd"])
def test_timeouts_count_again_afterwards(script, backend):
    if backend == "horovod":
        source = HOROVOD.format(before="pass").replace("point()", "point(); time.sleep(600)")
    else:
        stop = "breakpoint()" if backend == "gloo" else HIDDEN
        source = torch_script(backend, stop + "; time.sleep(600)")
    options = STALL_LIMITS if backend == "horovod" else []
    with start_hvdrun("-np", 2, *options, *script(source), stdin=subprocess.PIPE) as job:
        result = sit_at_breakpoint(job).check(1)
    assert "(Pdb) c\n" in result.stdout
    assert ("timed out after 2 s" if backend == "hvd" else "shutdown time") in result.stderr


@slow
def test_status_says_that_the_others_wait_for_a_breakpoint(script):
    detach("-np", 2, *script(torch_script("gloo")))
    reason = "rank 1 on localhost: at a breakpoint"
    wait_until(lambda: reason in hvdrun("status").stdout, "the stall report", 120)


@slow
def test_an_elastic_job_waits_for_a_rank_that_stops_before_init(script):
    source = HOROVOD.format(before="pass").replace("breakpoint()", "pass")
    words = ["-np", 2, "--min-np", 2, "-H", "localhost:2", "--elastic-timeout", 2]
    stop = "import numpy, horovod.numpy\nif rank == 1: breakpoint()\nelse: time.sleep(1)\n"
    with start_hvdrun(*words, *script(stop, source), stdin=subprocess.PIPE) as job:
        assert sit_at_breakpoint(job).check().out(1) == ["sum 2.0"]


@slow
def test_gloos_timeout_goes_on_if_the_script_shows_no_breakpoint_and_the_prompt_says_so(script):
    source = torch_script("gloo", HIDDEN) + "    # breakpoint()\n"
    with start_hvdrun("-np", 2, *script(source), stdin=subprocess.PIPE) as job:
        result = job.finish().check(1)
        job.process.stdin.close()
    assert "PyTorch's time-out of 60 s goes on" in result.stdout
    assert "Timed out waiting 2000ms" in result.stderr
