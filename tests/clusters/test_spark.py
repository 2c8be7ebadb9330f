import contextlib
import io
import os
import re
import runpy
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import workloads
from support import ROOT, is_running, wait_until
from support.pages import blocks
from support.processes import find_processes, parent_of

import horovod
import horovod.spark
from horovod.spark.task import get_available_devices

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def spark_settings(tmp_path_factory):
    """Spark only hands out the GPUs' names, so they need not exist."""
    script = tmp_path_factory.mktemp("gpus") / "discover"
    script.write_text("""#!/bin/sh\necho '{"name": "gpu", "addresses": ["4", "5"]}'\n""")
    script.chmod(0o755)
    return {
        "spark.worker.resource.gpu.discoveryScript": str(script),
        "spark.worker.resource.gpu.amount": "2",
        "spark.executor.resource.gpu.amount": "2",
        "spark.task.resource.gpu.amount": "1",
        "spark.executorEnv.WHOSE": "the executor's",
    }


def processes_of_this_test():
    """Those that were started from here, or by Spark, even if they have lost their parents."""
    mark = f"HVDRUN_STATE_DIR={os.environ['HVDRUN_STATE_DIR']}".encode()

    def is_ours(process):
        is_child = parent_of(process.name) == os.getpid()
        return is_child or mark in (process / "environ").read_bytes().split(b"\0")

    return list(find_processes(is_ours))


@pytest.fixture(autouse=True)
def nothing_is_left(spark):
    yield
    tracker = spark.sparkContext.statusTracker()

    def left():
        return [*workloads.our_programs(processes_of_this_test()), *tracker.getActiveJobsIds()]

    wait_until(lambda: not left(), lambda: f"the end of {left()}")


@contextlib.contextmanager
def sleeping_job(folder, run=horovod.spark.run, **options):
    """Gives the call's future and the ids of its four workers, which must end with the block."""
    with ThreadPoolExecutor() as pool:
        call = pool.submit(run, workloads.report_and_sleep, (folder,), num_proc=4, **options)
        wait_until(lambda: len(workloads.reported(folder)) == 4 or call.done(), "workers", 120)
        yield call, workloads.reported(folder)
    wait_until(lambda: not any(map(is_running, workloads.reported(folder))), "the workers to end")


def executors_of(spark):
    """The ids of the executors' JVMs, by their working directories."""
    home = os.environ["SPARK_HOME"]
    found = {}
    for pid in processes_of_this_test():
        with contextlib.suppress(OSError):
            if b"CoarseGrainedExecutorBackend" in Path(f"/proc/{pid}/cmdline").read_bytes():
                found[os.readlink(f"/proc/{pid}/cwd")] = pid
    assert all(directory.startswith(home) for directory in found)
    return found


def test_digits_train_as_under_the_launcher():
    data = workloads.load_digits()
    results = horovod.spark.run(workloads.train, data)
    expected = horovod.run(workloads.train, data, num_proc=4)
    np.testing.assert_array_equal(results, expected)
    assert workloads.accuracy(results[0], *data) > 0.93


def test_each_rank_has_what_its_task_has(spark, tmp_path, monkeypatch):
    (tmp_path / "jsonschema.py").write_text("ANSWER = 42")
    spark.sparkContext.addPyFile(str(tmp_path / "jsonschema.py"))
    sys.path[:] = [folder for folder in sys.path if "userFiles" not in folder]
    monkeypatch.setenv("WHOSE", "the driver's")
    output, errors = io.StringIO(), io.StringIO()

    def look(word, *, padding):
        import jsonschema  # The shipped file must hide the installed package.

        print(word, len(padding), jsonschema.ANSWER)
        print(os.environ["WHOSE"], os.environ["GIVEN"], os.environ["BY_MPI"], file=sys.stderr)
        return workloads.place(), os.getcwd(), *get_available_devices()

    results = horovod.spark.run(
        look,
        ("größe",),
        {"padding": bytes(20_000_000)},
        env={"GIVEN": "$(a 'b')"},
        extra_mpi_args="-x BY_MPI=1",
        stdout=output,
        stderr=errors,
    )
    assert [result[0] for result in results] == [(rank, rank, 4, 0, 4) for rank in range(4)]
    expected = {(directory, gpu) for directory in executors_of(spark) for gpu in "45"}
    assert {result[1:] for result in results} == expected
    for rank in range(4):
        assert f"[{rank}]<stdout>:größe 20000000 42\n" in output.getvalue()
        assert f"[{rank}]<stderr>:the executor's $(a 'b') 1\n" in errors.getvalue()
    assert spark.sparkContext.getLocalProperty("spark.jobGroup.id") is None


def test_an_exception_arrives_with_its_traceback():
    expected = r"(?s)rank 2.*in fail_on_last_rank.*KeyError: 'no such shard'"
    with pytest.raises(RuntimeError, match=expected):
        horovod.spark.run(workloads.fail_on_last_rank, num_proc=3)
    with pytest.raises(RuntimeError, match="/no/such/python"):
        horovod.spark.run(print, num_proc=1, executable="/no/such/python")
    with pytest.raises(RuntimeError, match=r"(?s)Spark task 0.*Argument list too long"):
        horovod.spark.run(print, num_proc=1, env={"HUGE": "x" * 2**22})


def test_too_few_slots(monkeypatch):
    monkeypatch.setenv("HOROVOD_SPARK_START_TIMEOUT", "3")
    expected = r"after 3 s, 5 Spark tasks must run at once, and \d have started; .* room for 4\."
    with pytest.raises(TimeoutError, match=expected):
        horovod.spark.run(print, num_proc=5)


def test_bad_arguments():
    for run, options, message in [
        (horovod.spark.run, {"num_proc": 0}, "num_proc must be a positive integer"),
        (horovod.spark.run, {"start_timeout": "soon"}, "start_timeout must be"),
        (horovod.spark.run, {"env": {"A=B": "1"}}, "'A=B' cannot be set"),
        (horovod.spark.run, {"use_mpi": True, "use_gloo": True}, "not both"),
        (horovod.spark.run_elastic, {"num_proc": 2, "min_num_proc": 3}, "out of order"),
    ]:
        with pytest.raises(ValueError, match=message):
            run(print, **options)


def test_cancelling_in_spark_ends_the_workers(spark, tmp_path):
    with sleeping_job(tmp_path) as (call, _):
        spark.sparkContext.cancelAllJobs()
        error = call.exception(60)
    assert re.search(r"(?s)Spark has ended the job horovod.spark.run.\d+: .*cancelled", str(error))


def test_an_interrupt_ends_the_workers_and_sparks_job(tmp_path):
    def interrupt():
        wait_until(lambda: len(workloads.reported(tmp_path)) == 2, "the workers", 120)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with ThreadPoolExecutor() as pool, pytest.raises(KeyboardInterrupt):
            pool.submit(interrupt)
            horovod.spark.run(workloads.report_and_sleep, (tmp_path,), num_proc=2)
    finally:
        signal.signal(signal.SIGINT, before)
    assert not any(map(is_running, workloads.reported(tmp_path)))


def test_a_lost_executor_fails_a_static_job(spark, tmp_path):
    with sleeping_job(tmp_path) as (call, _):
        os.kill(executors_of(spark).popitem()[1], signal.SIGKILL)
        error = call.exception(60)
    assert re.search(r"lost (Spark task|the host)", str(error))


def test_an_elastic_job_survives_its_executor_and_takes_in_the_next(spark, tmp_path):
    data, errors = workloads.load_digits(), io.StringIO()
    options = {"num_proc": 4, "min_num_proc": 1, "nics": ["lo"], "stderr": errors}
    with ThreadPoolExecutor() as pool:
        run = horovod.spark.run_elastic
        call = pool.submit(run, workloads.train_elastically, (*data, tmp_path), **options)
        try:
            workloads.await_size(tmp_path, 4, call.done)
            os.kill(executors_of(spark).popitem()[1], signal.SIGKILL)
            workloads.await_size(tmp_path, 2, call.done)
            workloads.await_size(tmp_path, 4, call.done)
        finally:
            (tmp_path / "resume").touch()
        workloads.check_undisturbed(call.result(120), 4, data)
    assert "lost the host" in errors.getvalue()


def test_an_elastic_job_that_cannot_go_on_raises_the_workers_exception():
    with pytest.raises(RuntimeError, match=r"(?s)in fail_on_last_rank.*KeyError: 'no such shard'"):
        horovod.spark.run_elastic(workloads.fail_on_last_rank, num_proc=1, reset_limit=0)


def test_the_guide(tmp_path, capsys):
    script, command, *_ = blocks(ROOT / "docs/guides/spark.md")
    (tmp_path / script.file).write_text(script.text)
    runpy.run_path(tmp_path / script.file, run_name="__main__")
    assert command.output in capsys.readouterr().out


def test_the_example(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    runpy.run_path(ROOT / "examples/spark/train.py", run_name="__main__")
    assert float(re.search(r"accuracy: ([\d.]+)%", capsys.readouterr().out)[1]) > 94
