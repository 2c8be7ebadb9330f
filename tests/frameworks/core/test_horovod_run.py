import contextlib
import io
import os
import signal
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import Launch, is_running, wait_until

import horovod
import horovod.numpy as hvd


def test_a_closure_from_a_thread_with_redirected_output_and_a_bare_path(monkeypatch):
    offset, output = 100, io.StringIO()

    def train(scale, *, padding):
        hvd.init()
        print(f"größe {hvd.size()}")
        return offset + scale * hvd.rank(), int(hvd.allreduce(1, op=hvd.Sum)), len(padding)

    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    with contextlib.redirect_stdout(output), ThreadPoolExecutor() as pool:
        call = pool.submit(horovod.run, train, (10,), {"padding": bytes(10_000_000)}, num_proc=3)
        assert call.result(120) == [(100 + 10 * rank, 3, 10_000_000) for rank in range(3)]
    assert sorted(output.getvalue().splitlines()) == [f"[{r}]<stdout>:größe 3" for r in range(3)]


def test_a_function_of_a_module_beside_the_script_on_two_hosts(hosts, tmp_path):
    (tmp_path / "beside.py").write_text("import socket\ndef where(): return socket.gethostname()")
    (tmp_path / "main.py").write_text(
        "import beside, horovod.runner\n"
        "print(horovod.runner.run(beside.where, num_proc=3, hosts='host1:1,host2:2'))"
    )
    result = hosts.run([sys.executable, tmp_path / "main.py"], cwd="/").check()
    assert result.stdout == "['host1', 'host2', 'host2']\n"


def test_the_error_holds_the_traceback_of_the_rank_at_fault():
    def train():
        hvd.init()
        if hvd.rank() == 2:
            raise KeyError("no such shard")
        hvd.barrier()

    with pytest.raises(RuntimeError, match=r"(?s)rank 2.*in train.*KeyError: 'no such shard'"):
        horovod.run(train, num_proc=3)


@pytest.mark.parametrize(
    ("train", "options", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), {}, "SIGKILL"),
        (lambda: os._exit(0), {}, "rank 0 exited before its function returned"),
        (lambda: (x for x in ()), {}, "cannot pickle 'generator'"),
        (print, {"executable": "/no/such/python"}, "/no/such/python"),
        (print, {"hosts": "localhost:many"}, "slots.*'many'"),
    ],
)
def test_other_failures_name_their_cause(train, options, message):
    with pytest.raises(RuntimeError, match=message):
        horovod.run(train, **options)


def test_arguments():
    with pytest.warns(DeprecationWarning, match="num_proc"):
        assert horovod.run(lambda: os.environ["HOROVOD_SIZE"], num_proc=5, np=2) == ["2", "2"]
    for options in ({"hosts": "a:1", "hostfile": "f"}, {"use_gloo": True, "use_mpi": True}):
        with pytest.raises(ValueError, match="not both"):
            horovod.run(print, **options)
    with pytest.raises(ValueError, match="min_num_proc must be a positive"):
        horovod.run(print, min_num_proc=0)
    with pytest.raises(ValueError, match="two numbers"):
        horovod.run(print, min_num_proc=1, cooldown_range=[5])


def test_a_count_from_numpy_and_a_variable_from_mpi_args():
    options = {"num_proc": np.int64(2), "mpi_args": "-x FLAVOUR=plain"}
    assert horovod.run(lambda: os.environ["FLAVOUR"], **options) == ["plain", "plain"]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_worker_outlives_the_caller(ending, tmp_path):
    body = """
        import os, signal, time, horovod
        signal.signal(signal.SIGINT, signal.default_int_handler)
        horovod.run(lambda: (print(os.getpid()), time.sleep(600)), num_proc=2)
    """
    with Launch([sys.executable, "-c", textwrap.dedent(body)], env={"TMPDIR": tmp_path}) as caller:
        output = caller.wait_for("\n", count=2)
        workers = [int(output.out(rank)[0]) for rank in range(2)]
        caller.process.send_signal(ending)
        caller.finish().check(-ending)
        wait_until(lambda: not any(map(is_running, workers)), "the workers to end")
