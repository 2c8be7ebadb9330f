"""One launcher inside another, and a rank's children: each process joins a job or says why not."""

import re
import shutil
import sys

import pytest
from support import Launch, hvdrun, require

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--no-python"]
# One write, so that the ranks' lines stay whole under any launcher.
REPORT = """if True:
    import os, horovod.numpy as hvd
    hvd.init()
    os.write(1, f"place {hvd.rank()} of {len(hvd.allgather_object(0))}\\n".encode())
"""
MEMBER = [sys.executable, "-c", REPORT]
RUN_CHILD = """if True:
    import subprocess, sys, horovod.numpy as hvd
    hvd.init()
    if hvd.rank() == 0:
        child = subprocess.run(sys.argv[1:], timeout=100, close_fds=False)
        print("the child's status is", child.returncode)
    assert hvd.allgather_object(hvd.rank()) == list(range(hvd.size()))
"""


def launcher(name, ranks):
    if name == "torchrun":
        return [*TORCHRUN, f"--nproc-per-node={ranks}"]
    if name == "elastic":
        return ["hvdrun", "-np", ranks, "--min-np", ranks]
    if name.endswith("run"):
        return [name, "-np", ranks]
    require(shutil.which(f"mpirun.{name}"), f"mpirun.{name}")
    options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    return [f"mpirun.{name}", *options * (name == "openmpi"), "-np", ranks]


def run(*command, **options):
    with Launch(command, **options) as launch:
        return launch.finish(240)


def places(result):
    return sorted(re.findall(r"place (\d+ of \d+)", result.check().stdout))


@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        ("hvdrun", "torchrun"),
        ("horovodrun", "openmpi"),
        ("hvdrun", "mpich"),
        ("torchrun", "hvdrun"),
        ("mpich", "hvdrun"),
    ],
)
def test_the_inner_launcher_forms_the_job(outer, inner):
    assert places(run(*launcher(outer, 1), *launcher(inner, 2), *MEMBER)) == ["0 of 2", "1 of 2"]


@pytest.mark.parametrize("inner", ["torchrun", "mpich"])
def test_the_place_that_is_read_before_init_is_the_inner_launchers(inner):
    source = """if True:
        import os
        from horovod.runner.common.util.env import get_env_rank_and_size
        os.write(1, b"place %d of %d\\n" % get_env_rank_and_size())
    """
    result = run(*launcher("hvdrun", 1), *launcher(inner, 2), sys.executable, "-c", source)
    assert places(result) == ["0 of 2", "1 of 2"]


@pytest.mark.parametrize(("outer", "inner"), [("torchrun", "mpich"), ("mpich", "torchrun")])
def test_one_of_several_ranks_can_start_another_launchers_job(outer, inner):
    first_only = ["sh", "-c", '[ "${RANK:-$PMI_RANK}" = 1 ] || "$@"', "sh"]
    result = run(*launcher(outer, 2), *first_only, *launcher(inner, 2), *MEMBER)
    assert places(result) == ["0 of 2", "1 of 2"]


@pytest.mark.parametrize("outer", ["hvdrun", "mpich"])
def test_a_script_that_starts_ranks_with_pytorchs_variables_is_a_launcher(outer):
    script = """export WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=$(python -c "$0")
        RANK=1 "$@" & RANK=0 "$@" && wait $!"""
    port = "import socket; print(socket.create_server(('127.0.0.1', 0)).getsockname()[1])"
    result = run(*launcher(outer, 1), "sh", "-c", script, port, *MEMBER)
    assert places(result) == ["0 of 2", "1 of 2"]


def test_an_inner_launcher_of_one_rank_does_not_split_the_job():
    result = run(*launcher("hvdrun", 2), *launcher("mpich", 1), *MEMBER)
    assert places(result) == ["0 of 2", "1 of 2"]


def test_a_worker_stays_in_its_job_whatever_it_does_to_pytorchs_variables():
    source = """if True:
        import os, horovod.numpy as hvd
        os.environ.update(RANK=os.environ["HOROVOD_RANK"], WORLD_SIZE="2", MASTER_PORT="1")
        hvd.init()
        hvd.shutdown()
        os.environ.update(RANK="0", WORLD_SIZE="4", MASTER_ADDR="127.0.0.1")
    """
    result = run(*launcher("horovodrun", 2), sys.executable, "-c", source + "\n" + REPORT)
    assert places(result) == ["0 of 2", "1 of 2"]


@pytest.mark.parametrize("name", ["hvdrun", "elastic", "torchrun", "openmpi", "mpich"])
def test_a_child_is_told_that_its_rank_is_taken_and_the_job_goes_on(name):
    result = run(*launcher(name, 2), sys.executable, "-c", RUN_CHILD, *MEMBER).check()
    assert "the child's status is 1" in result.stdout
    assert re.search(r"rank 0 is taken by process \d+.*hvdrun -np 1 -H localhost", result.stderr)


@pytest.mark.parametrize(
    ("name", "ranks", "wrapper"),
    [
        ("hvdrun", 1, []),
        ("hvdrun", 2, ["hvdrun", "-np", 1, "-H", "localhost"]),
        ("elastic", 2, ["hvdrun", "-np", 1, "-H", "localhost"]),
        ("mpich", 2, ["hvdrun", "-np", 1, "-H", "localhost"]),
        ("hvdrun", 2, [*TORCHRUN, "--nproc-per-node=1"]),
    ],
)
def test_a_child_can_have_a_job_of_its_own(name, ranks, wrapper):
    result = run(*launcher(name, ranks), sys.executable, "-c", RUN_CHILD, *wrapper, *MEMBER)
    assert places(result) == ["0 of 1"] and "the child's status is 0" in result.stdout


RUN_CHILD_FIRST = """if True:
    import subprocess, sys, horovod.numpy as hvd
    from horovod.runner.common.util.env import get_env_rank_and_size
    if str(get_env_rank_and_size()[0]) in sys.argv[1]:
        subprocess.run(sys.argv[2:], check=True, close_fds=False)
    hvd.init()
    hvd.broadcast_object(0)
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hvdrun", "elastic", "mpich"])
def test_one_ranks_child_that_comes_before_its_parent_ends_the_job(name):
    result = run(*launcher(name, 2), sys.executable, "-c", RUN_CHILD_FIRST, "0", *MEMBER)
    assert result.status != 0 and "place" not in result.stdout
    assert re.search(r"taken rank 0 from its parent.*hvdrun -np 1 -H localhost", result.stderr)


def test_the_children_of_all_ranks_form_a_job_before_their_parents():
    result = run(*launcher("hvdrun", 2), sys.executable, "-c", RUN_CHILD_FIRST, "01", *MEMBER)
    assert places(result) == ["0 of 2", "1 of 2"]


def test_a_rank_passes_to_the_next_program_after_shutdown():
    source = """if True:
        import subprocess, sys, horovod.numpy as hvd
        hvd.init()
        hvd.barrier()
        hvd.shutdown()
        subprocess.run(sys.argv[1:], check=True)
    """
    assert places(hvdrun("-np", 2, sys.executable, "-c", source, *MEMBER)) == ["0 of 2", "1 of 2"]


@pytest.mark.parametrize(("name", "method"), [("hvdrun", "forkserver"), ("mpich", "spawn")])
def test_a_child_that_imports_the_script_has_its_parents_place(tmp_path, name, method):
    (tmp_path / "train.py").write_text(
        f"""if True:
        import multiprocessing, os, horovod.numpy as hvd
        hvd.init()
        def report():
            os.write(1, f"place {{hvd.rank()}} of {{hvd.size()}}\\n".encode())
        if __name__ == "__main__":
            if hvd.rank() == 1:
                child = multiprocessing.get_context("{method}").Process(target=report)
                child.start()
                child.join()
            hvd.barrier()
        """
    )
    assert places(run(*launcher(name, 2), sys.executable, tmp_path / "train.py")) == ["1 of 2"]


def test_in_kubeflows_pods_plain_python_is_refused_and_torchrun_forms_the_job(hosts):
    pod = {"PET_NNODES": 2, "PET_NPROC_PER_NODE": 1}
    pod |= {"PET_MASTER_ADDR": "host1", "PET_MASTER_PORT": 29517}
    first, second = ({**pod, "PET_NODE_RANK": node} for node in range(2))
    assert "`hvdrun train.py`" in run(*MEMBER, env=second).check(1).stderr
    assert "Give no -np or hosts" in hvdrun("-np", 1, *MEMBER, env=first).check(2).stderr
    command = [sys.executable, "-m", "torch.distributed.run", "--no-python", *MEMBER]
    with (
        hosts.start(command, on="host1", env=first) as one,
        hosts.start(command, on="host2", env=second) as other,
    ):
        assert places(one.finish(240)) + places(other.finish()) == ["0 of 2", "1 of 2"]
