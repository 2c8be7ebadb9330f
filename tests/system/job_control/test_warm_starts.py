"""Later workers are forked from a server that has imported the script's libraries.

The library here is a small one under the name of a large one, so that a test can make its import do
anything. tests/frameworks has the real ones.
"""

import functools
import json
import os
import re
import signal
import sys
import textwrap

import pytest
from support import hvdrun, is_running, start_hvdrun, wait_until
from support.processes import find_processes, parent_of

LIBRARY = """
import os
PID, VERSION, MODE = os.getpid(), 1, os.environ.get("MODE")
"""
# Each attempt but the last dies once all its ranks have reported.
SCRIPT = """
import json, os, sys, time
attempt, rank = int(os.environ["HVDRUN_ATTEMPT"]), int(os.environ["RANK"])
facts = {{}}
{before}
import timm
facts.update(warm=timm.PID != os.getpid(), version=timm.VERSION, mode=timm.MODE)
{after}
print("facts", json.dumps(facts))
open(f"reported.{{attempt}}.{{rank}}", "w").close()
if attempt < {attempts}:
    reports = [f"reported.{{attempt}}.{{each}}" for each in range({ranks})]
    while rank > 0 or not all(map(os.path.exists, reports)):
        time.sleep(0.01)
    {between}
    os.kill(os.getpid(), 9)
"""
PROCESS_FACTS = """
import resource, signal, stat, subprocess, threading, __main__
status = dict(line.split(":\\t", 1) for line in open("/proc/self/status").read().splitlines())
varying = ("HVDRUN_", "MASTER_PORT", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_ERROR_FILE")
facts.update(
    argv=sys.argv, path=sys.path, cwd=os.getcwd(), command=open("/proc/self/cmdline").read(),
    main=[__name__, __main__.__file__, getattr(__spec__, "name", None), sorted(globals())],
    variables={n: n.startswith(varying) or v for n, v in os.environ.items()},
    inherited=subprocess.getoutput("echo $RANK $WORLD_SIZE $SET_BY_IMPORT"),
    status=[status[key] for key in ("SigBlk", "SigIgn", "SigCgt", "Umask", "Threads", "Name")],
    streams=[stat.S_IFMT(os.fstat(n).st_mode) for n in range(3)],
    descriptors=sorted(
        os.path.realpath(f"/proc/self/fd/{n}").translate(dict.fromkeys(b"0123456789"))
        for n in os.listdir("/proc/self/fd")),
    cpus=sorted(os.sched_getaffinity(0)),
    leads=[os.getsid(0) == os.getpid(), threading.main_thread().native_id == os.getpid()],
    files=resource.getrlimit(resource.RLIMIT_NOFILE), priority=os.sched_getscheduler(0),
    parent=open(f"/proc/{os.getppid()}/comm").read(), depth=sys._getframe().f_back is None,
)
"""


class Job:
    def __init__(self, folder):
        self.folder = folder
        self.library = folder / "site-packages/timm/__init__.py"
        self.library.parent.mkdir(parents=True)
        self.library.write_text(LIBRARY)

    def add_to_library(self, text):
        self.library.write_text(LIBRARY + textwrap.dedent(text))

    def add_library(self, name, text):
        (self.library.parents[1] / f"{name}.py").write_text(text)

    def arguments(
        self, *options, python=sys.executable, command=("train.py",), attempts=2, ranks=2, **parts
    ):
        parts = {"before": "", "after": "", "between": "pass", **parts}
        (self.folder / "train.py").write_text(
            SCRIPT.format(attempts=attempts, ranks=ranks, **parts)
        )
        path = f"PYTHONPATH={self.library.parents[1]}"
        fixed = ["-np", ranks, "--verbose", f"--restarts={attempts - 1}", "-x", path]
        return [*fixed, *options, python, *command]

    def run(self, *options, launch=hvdrun, **parts):
        self.result = launch(*self.arguments(*options, **parts), cwd=self.folder).check()
        return self.facts(0)

    def facts(self, rank):
        return [json.loads(each[6:]) for each in self.result.out(rank) if each.startswith("facts")]

    def says(self, pattern):
        return re.search(pattern, self.result.stderr) is not None


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def warmth(facts):
    return [each["warm"] for each in facts]


def processes_in(folder):
    """The command line of each, by its id."""

    def command_line(process):
        return os.readlink(process / "cwd") == str(folder) and (process / "cmdline").read_text()

    return find_processes(command_line)


@pytest.mark.parametrize(
    ("options", "command"),
    [([], ["train.py", "two words", ""]), (["--bind"], ["-X", "utf8", "-m", "train", "-x"])],
)
def test_a_warm_worker_has_all_that_a_cold_one_has(job, options, command):
    job.add_to_library("os.environ['SET_BY_IMPORT'] = 'yes'")
    before = "facts['before'] = ['timm' in sys.modules, os.environ.get('SET_BY_IMPORT')]"
    job.run(*options, command=command, before=before, after=PROCESS_FACTS)
    for rank in (0, 1):
        cold, warm = job.facts(rank)
        assert (cold.pop("warm"), warm.pop("warm")) == (False, True)
        assert cold["inherited"] == f"{rank} 2 yes"
        assert warm == cold
    wait_until(lambda: not processes_in(job.folder), "the fork server to end")


def test_under_pbs_a_warm_worker_stays_in_the_jobs_session(job):
    launch = functools.partial(hvdrun, env={"PBS_ENVIRONMENT": "PBS_BATCH"})
    after = "facts.update(session=os.getsid(0), leads=os.getpgrp() == os.getpid())"
    cold, warm = job.run(launch=launch, after=after)
    assert warm["warm"] and warm["leads"] and warm["session"] == cold["session"]


def test_warm_workers_have_their_own_seeds_and_status_and_input(job):
    job.add_to_library("import random, numpy.random")
    after = """
import random, numpy
facts["random"] = [random.random(), numpy.random.random()]
if (attempt, rank) == (3, 0):
    facts["input"] = input()
"""
    (job.folder / "input").write_text("typed\n")
    with (job.folder / "input").open() as file:
        job.run(launch=functools.partial(hvdrun, stdin=file), attempts=3, after=after)
    facts = job.facts(0) + job.facts(1)
    assert warmth(facts) == [False, True, True] * 2
    assert len({number for each in facts for number in each["random"]}) == 12
    assert facts[2]["input"] == "typed"


def test_a_warm_workers_failure_is_reported_and_its_children_are_ended(job):
    after = "if attempt == 2:\n    print('child', os.spawnlp(os.P_NOWAIT, 'setsid', 'setsid', 'sleep', '600')); sys.exit(7)"  # noqa: E501
    result = hvdrun(*job.arguments(ranks=1, after=after), cwd=job.folder).check(7)
    assert "rank 0 starts warm" in result.stderr
    assert result.messages[-1].endswith("rank 0 on localhost exited with status 7")
    assert not is_running(int(result.out(0)[-1].split()[1]))


def test_a_variable_that_the_script_sets_first_is_in_place_for_the_import(job):
    facts = job.run(before="os.environ['MODE'] = 'fast'")
    assert [(each["warm"], each["mode"]) for each in facts] == [(False, "fast"), (True, "fast")]


@pytest.mark.parametrize(
    ("value", "expected"), [("rank", ["1", "1", "1"]), ("attempt", ["1", "2", "3"])]
)
def test_a_variable_that_differs_between_workers_makes_them_cold(job, value, expected):
    job.run(before=f"os.environ['MODE'] = str({value})", attempts=3)
    assert [(each["warm"], each["mode"]) for each in job.facts(1)] == [(False, m) for m in expected]
    assert job.says("rank 1 starts cold, because the .* MODE differently")


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("os.environ.get('LOCAL_RANK')", "its import reads LOCAL_RANK"),
        ("KEPT = os.environ.copy()", "its import copies all variables"),
        ("import time, _thread; _thread.start_new_thread(time.sleep, (99,))", "starts a thread"),
        ("FILE = open('/dev/zero')", "leaves /dev/zero open"),
        ("import mmap; SHARED = mmap.mmap(-1, 4096)", "leaves .* mapped"),
        ("import logging; logging.basicConfig()", "leaves a handler on the root logger"),
        ("import helper", "it would run .*helper.py, which is not in an installed package"),
    ],
)
def test_a_library_that_cannot_be_shared_is_imported_by_each_worker(job, code, reason):
    job.add_to_library(code)
    (job.folder / "helper.py").write_text(
        "import os; os.environ['RANK']; open('ran', 'a').write('x')"
    )
    assert warmth(job.run(ranks=1)) == [False, False]
    assert job.says(f"timm is not preloaded, because .*{reason}")
    assert "helper" not in code or (job.folder / "ran").read_text() == "xx"


def test_a_folder_of_the_users_under_a_librarys_name_is_never_run_by_the_server(job):
    (job.folder / "datasets").mkdir()  # Without __init__.py, it is a namespace package.
    (job.folder / "datasets/own.py").write_text("import os; PID = os.getpid()")
    before = "import datasets.own; facts['is_own'] = datasets.own.PID == os.getpid()"
    facts = job.run(ranks=1, before=before)
    assert [(each["warm"], each["is_own"]) for each in facts] == [(False, True), (True, True)]


def test_logging_and_warnings_that_are_set_up_first_give_way_to_the_import(job):
    job.add_to_library("""
        import logging, warnings
        LOGGER = logging.getLogger("timm")
        LOGGER.setLevel(logging.INFO)
        LOGGER.addHandler(logging.StreamHandler())
        warnings.filterwarnings("ignore", "harmless")
    """)
    before = """
import logging.config, warnings
logging.config.dictConfig({"version": 1})
logging.getLogger("timm").setLevel(logging.ERROR)
warnings.simplefilter("error", UserWarning)
"""
    after = "timm.LOGGER.info('logged'); warnings.warn('harmless')"
    assert warmth(job.run(ranks=1, before=before, after=after)) == [False, True]
    assert job.result.err(0) == ["logged"] * 2


def test_a_library_writes_to_the_stream_that_the_script_has_put_in_place(job):
    job.add_to_library("import sys; STREAM = sys.stderr")
    job.run(ranks=1, before="sys.stderr = open('log', 'a', 1)", after="timm.STREAM.write('x\\n')")
    assert (job.folder / "log").read_text() == "x\n" * 2
    assert job.says("timm is not preloaded, because the script has changed sys.stdout or")


def test_a_variable_that_one_library_has_set_may_be_set_again_for_the_next(job):
    job.add_library("optax", "import os; os.environ.setdefault('MODE', 'default')")
    facts = job.run(ranks=1, before="import optax; os.environ['MODE'] = 'own'")
    assert [(each["warm"], each["mode"]) for each in facts] == [(False, "own"), (True, "own")]


def test_a_variable_that_a_library_overwrites_keeps_its_value_for_the_next(job):
    job.add_library("optax", "import os; os.environ['MODE'] = 'forced'")
    facts = job.run(ranks=1, before="os.environ['MODE'] = 'own'; import optax")
    assert [(each["warm"], each["mode"]) for each in facts] == [(False, "forced"), (True, "forced")]


def test_a_variable_that_some_ranks_set_before_a_late_import_makes_them_cold(job):
    before = """
import socket
connection = socket.socket()
while rank == 1 and not os.path.exists("reported.1.0"):
    time.sleep(0.01)
if rank == 1:
    os.environ["MODE"] = "quiet"
"""
    job.run(before=before)
    assert [[each["mode"] for each in job.facts(n)] for n in (0, 1)] == [[None] * 2, ["quiet"] * 2]


def test_a_package_that_the_script_imports_through_another_comes_at_that_line(job):
    job.add_library("optax", "")
    job.add_library("between", "import optax")
    job.add_to_library("import between")
    before = """
import between
facts["seen"] = "optax" in sys.modules
os.environ["MODE"] = "set"
import optax
"""
    facts = job.run(ranks=1, before=before)
    assert [(each["warm"], each["seen"]) for each in facts] == [(False, True), (True, True)]


def test_threads_may_import_preloaded_packages_at_the_same_time(job):
    job.add_library("optax", "VALUE = 1")
    job.add_to_library("import optax")
    before = """
if attempt == 1:
    import timm
else:
    # This is the order in which two threads may take their steps.
    import importlib.util
    spec = importlib.util.find_spec("optax")
    import timm
    module = sys.modules["optax"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
facts["value"] = sys.modules["optax"].VALUE
"""
    assert warmth(job.run(ranks=1, before=before)) == [False, True]


def test_a_wrapper_with_a_name_like_pythons_runs_for_each_worker_and_for_no_server(job):
    wrapper = job.folder / "python_on_own_gpu.sh"
    wrapper.write_text(f'#!/bin/sh\necho >> ran; GPU=$RANK exec {sys.executable} "$@"')
    wrapper.chmod(0o755)
    job.run(python=wrapper, after="facts['gpu'] = os.environ['GPU']")
    assert [each["gpu"] for each in job.facts(1)] == ["1", "1"]
    assert (job.folder / "ran").read_text() == "\n" * 4


def test_a_python_that_skips_its_start_up_and_runs_another_is_not_run_as_a_server(job):
    run = "open('ran', 'a').write('x'); import os, sys; os.system(sys.executable + ' train.py')"
    job.run(ranks=1, command=["-S", "-c", run + "; sys.exit(os.environ['HVDRUN_ATTEMPT'] < '2')"])
    assert (job.folder / "ran").read_text() == "xx"


def test_a_server_that_is_still_starting_dies_with_its_agent(job):
    # Once the agent is gone, so is the code that would keep the server from running the script.
    shim = job.folder / "shims/python"
    shim.parent.mkdir()
    pause = '[ -n "$HVDRUN_FORK_SERVER" ] && echo $PPID $$ > pids && kill -STOP $$'
    shim.write_text(f'#!/bin/sh\n{pause}\nexec {sys.executable} "$@"')
    shim.chmod(0o755)
    arguments = job.arguments(ranks=1, python=shim, between="time.sleep(600)")
    with start_hvdrun(*arguments, cwd=job.folder):
        pids = job.folder / "pids"
        text = wait_until(lambda: pids.exists() and pids.read_text(), "a server")
        agent, server = map(int, text.split())
        os.kill(agent, signal.SIGKILL)
        wait_until(lambda: not is_running(server), "the server to end")


def test_a_rank_that_has_lost_a_peer_exits_although_a_thread_reads(job):
    after = """
import tempfile, threading
reader = open(os.pipe()[0], "rb")
threading.Thread(target=reader.read, daemon=True).start()
scratch = tempfile.NamedTemporaryFile(dir=".", prefix="scratch")
written = open("written", "w")
written.write("whole")
time.sleep(0.05)
raise type("DistError", (RuntimeError,), {})()
"""
    hvdrun(*job.arguments(ranks=1, after=after), cwd=job.folder).check(1)
    assert (job.folder / "written").read_text() == "whole"
    assert not list(job.folder.glob("scratch*"))


@pytest.mark.slow
def test_a_rank_that_has_lost_a_peer_leaves_its_hdf5_file_whole(job):
    import h5py

    after = """
import h5py
file = h5py.File("results.h5", "w")
file["loss"] = [1, 2]
raise type("DistError", (RuntimeError,), {})()
"""
    hvdrun(*job.arguments(ranks=1, after=after), cwd=job.folder).check(1)
    with h5py.File(job.folder / "results.h5") as file:
        assert list(file["loss"]) == [1, 2]


EDITS = {
    "library": ("open(timm.__file__, 'a').write(';VERSION = 2')", "timm/__init__.py has changed"),
    "script": ("open('train.py', 'a').write('#')", "train.py has changed"),
    "package": ("os.mkdir('site-packages/new')", "packages have been installed or removed in"),
    "shadow": ("open('colorsys.py', 'w').close()", "colorsys.py now hides a library"),
}


@pytest.mark.parametrize("edit", EDITS)
def test_changed_code_is_noticed(job, edit):
    job.add_to_library("import colorsys")
    code, reason = EDITS[edit]
    facts = job.run(attempts=4, between=f"attempt == 2 and {code}")
    # The library would now run a file of the user's.
    assert warmth(facts) == [False, True, False, edit != "shadow"]
    assert [each["version"] for each in facts[2:]] == [2 if edit == "library" else 1] * 2
    assert job.says(f"rank 0 starts cold, because .*{reason}")


def test_workers_start_cold_where_the_job_says_so_or_the_command_is_a_wrapper(job):
    assert warmth(job.run("--no-warm-start")) == [False, False]
    for stale in job.folder.glob("reported.*"):
        stale.unlink()
    assert warmth(job.run("env")) == [False, False]
    assert job.says("rank 0 starts cold, because its command is not Python itself")


def test_a_killed_fork_server_is_replaced_and_a_killed_agent_leaves_none(job):
    wait = "while not os.path.exists(f'go.{attempt}'): time.sleep(0.01)"
    arguments = job.arguments(attempts=4, ranks=1, after="print(os.getpid())", between=wait)
    with start_hvdrun(*arguments, cwd=job.folder) as launch:
        launch.wait_for("has preloaded timm")
        launch.wait_for("facts")
        worker = int(launch.so_far().out(0)[0])

        def servers():
            commands = processes_in(job.folder)
            scripts = {p for p in commands if commands[p].startswith(sys.executable + "\0train")}
            return scripts - {worker}

        wait_until(lambda: len(servers()) == 1, "one fork server")
        os.kill(*servers(), signal.SIGKILL)
        (job.folder / "go.1").touch()
        launch.wait_for("rank 0 starts cold, because the fork server has died")
        (job.folder / "go.2").touch()
        launch.wait_for("facts", count=3)
        worker = int(launch.so_far().out(0)[4])
        agent = parent_of(parent_of(worker))
        assert '"warm": true' in launch.so_far().out(0)[5]
        left = servers() | {worker}
        os.kill(agent, signal.SIGKILL)
        wait_until(lambda: not any(map(is_running, left)), "the agent's processes to end")
        launch.finish().check()


AGENT = """
parent = lambda pid: int(open(f"/proc/{pid}/stat").read().rpartition(")")[2].split()[1])
facts["agent"] = parent(os.getppid())
"""


@pytest.mark.parametrize(
    "cluster",
    ["ssh", *(pytest.param(route, marks=pytest.mark.slow) for route in ("agent", "srun"))],
    indirect=True,
)
def test_agents_stay_up_from_one_attempt_to_the_next(job, cluster):
    def launch(*arguments, **options):
        with cluster.start(*arguments[2:], **options) as started:
            return started.finish()

    job.run(launch=launch, attempts=3, ranks=3, after=AGENT)
    for rank in range(3):
        assert warmth(job.facts(rank)) == [False, True, True]
        assert len({each["agent"] for each in job.facts(rank)}) == 1


def test_a_new_worker_of_an_elastic_job_starts_warm(job):
    (job.folder / "train.py").write_text("""
import os, time, timm, horovod.numpy as hvd
from horovod.common.elastic import ObjectState, run_fn
hvd.init()
state = ObjectState(step=0)

@run_fn
def train(state):
    while state.step < 1 or hvd.size() < 2:
        state.commit()
        if hvd.rank() == 1 and not os.path.exists("killed"):
            open("killed", "w").close()
            os.kill(os.getpid(), 9)
        hvd.barrier()
        state.step += 1
        time.sleep(0.01)

train(state)
print("warm", timm.PID != os.getpid())
""")
    options = ["-np", 2, "--min-np", 2, "-H", "localhost:2"]
    path = f"PYTHONPATH={job.library.parents[1]}"
    result = hvdrun(*options, "-x", path, sys.executable, "train.py", cwd=job.folder).check()
    assert [result.out(0)[-1], result.out(1)[-1]] == ["warm False", "warm True"]


def test_a_search_of_all_variables_does_not_meet_the_launchers_own_rank(job, monkeypatch):
    monkeypatch.setenv("RANK", "0")  # As Kubernetes' training operators set it.
    job.add_to_library("OWN = {n: v for n, v in os.environ.items() if n.startswith('TIMM_')}")
    assert warmth(job.run(ranks=1)) == [False, True]
