"""hvd.init() under the real mpirun programs and torchrun. Slurm's tests cover srun."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
from support import Launch, require

MEMBER = [sys.executable, Path(__file__).with_name("member.py")]
# Two ranks on host1 and one on host2: host, local rank and size, cross rank and size, the sum.
EXPECTED = [["host1", 0, 2, 0, 2, 6], ["host1", 1, 2, 0, 1, 6], ["host2", 0, 1, 1, 2, 6]]
OPTIONS = {
    "openmpi": ["--allow-run-as-root", "--bind-to", "none", "-x", "MPI4PY_LIBMPI", "-H"],
    "mpich": ["-hosts"],
}
LIBRARIES = {"openmpi": "libmpi.so.40", "mpich": "libmpi.so.12"}


def members(result):
    return json.loads(re.search(r"members (.*)", result.check().stdout)[1])


def variables_for(flavour, hosts):
    # mpi4py's wheel asks for MPICH's library by its upstream name, which Debian changes.
    link = hosts.directory / "libmpi.so.12"
    if not link.exists():
        link.symlink_to(next(Path("/usr/lib").glob("*/libmpich.so.12")))
    return {"MPI4PY_LIBMPI": LIBRARIES[flavour], "LD_LIBRARY_PATH": hosts.directory}


def mpirun(hosts, flavour, *command):
    program = shutil.which(f"mpirun.{flavour}")
    require(program, f"mpirun.{flavour}")
    words = [program, *OPTIONS[flavour], "host1:2,host2:1", "-np", 3, *command]
    return hosts.run(words, on="host1", env=variables_for(flavour, hosts))


@pytest.mark.parametrize("mode", ["alone", "mpi4py-first", "mpi4py-later"])
@pytest.mark.parametrize("flavour", OPTIONS)
def test_mpirun_forms_one_job_across_hosts(hosts, flavour, mode):
    assert members(mpirun(hosts, flavour, *MEMBER, mode)) == EXPECTED


def test_communicators_choose_the_job_and_its_process_sets(hosts):
    script = """if True:
        from mpi4py import MPI
        import horovod.numpy as hvd
        world = MPI.COMM_WORLD
        half = world.Split(world.rank % 2)
        hvd.init(comm=half)
        assert hvd.allgather_object(world.rank) == [[0, 2], [1]][world.rank % 2]
        hvd.shutdown()
        mine = hvd.ProcessSet(half)
        hvd.init(comm=world, process_sets=[mine])
        assert mine.process_set_id == 1 + world.rank % 2
        assert hvd.allreduce(world.rank, op=hvd.Sum, process_set=mine) == [2, 1][world.rank % 2]
    """
    mpirun(hosts, "openmpi", sys.executable, "-c", script).check()


def test_under_hvdrun_a_communicator_of_one_does_not_split_the_job(hosts):
    script = """if True:
        from mpi4py import MPI
        import pytest, horovod.numpy as hvd
        with pytest.warns(UserWarning, match="start with mpirun"):
            hvd.init(comm=MPI.COMM_WORLD)
        assert hvd.size() == 2
        with pytest.raises(ValueError, match="start with mpirun"):
            hvd.init(comm=MPI.COMM_SELF)
        with pytest.raises(ValueError, match="start with mpirun"):
            hvd.init(process_sets=[hvd.ProcessSet(MPI.COMM_WORLD)])
    """
    hosts.hvdrun("-np", 2, sys.executable, "-c", script, env=variables_for("mpich", hosts)).check()


def test_a_communicator_of_another_mpi_does_not_split_the_job(hosts):
    script = """if True:
        from mpi4py import MPI
        import pytest, horovod.numpy as hvd
        with pytest.warns(UserWarning, match="MPI does not know"):
            hvd.init(comm=MPI.COMM_WORLD)
        assert (MPI.COMM_WORLD.size, hvd.size()) == (1, 2)
    """
    require(shutil.which("mpirun.openmpi"), "mpirun.openmpi")
    words = ["mpirun.openmpi", *OPTIONS["openmpi"], "host1:2", "-np", 2, sys.executable, "-c"]
    hosts.run([*words, script], on="host1", env=variables_for("mpich", hosts)).check()


def test_torchrun_forms_one_job_across_hosts(hosts):
    def node(number, workers):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
        torchrun += [f"--node-rank={number}", f"--nproc-per-node={workers}", "--master-addr=host1"]
        return hosts.start([*torchrun, MEMBER[1]], on=f"host{number + 1}")

    with node(0, 2) as first, node(1, 1) as second:
        assert members(first.finish()) == EXPECTED
        second.finish().check()


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"HOROVOD_SIZE": 4}, "HOROVOD_SIZE=4 says"),
        ({"OMPI_COMM_WORLD_SIZE": 2}, "OMPI_COMM_WORLD_SIZE=2 says"),
        ({"WORLD_SIZE": 2}, "WORLD_SIZE=2 says"),
        ({"PET_NNODES": "1:4"}, "PET_NNODES=1:4 says"),
        ({"PMI_SIZE": 2, "PMI_RANK": 0, "PMI_FD": 99}, "PMI_FD=99 is not open"),
        ({"HVDRUN_AGENT": "an-agent-that-has-gone"}, "cannot reach hvdrun's agent"),
    ],
)
def test_one_of_several_ranks_never_runs_alone(variables, message):
    with Launch(MEMBER, env=variables) as launch:
        assert message in launch.finish().check(1).stderr


def test_a_rank_that_never_arrives_is_named(tmp_path):
    step = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 2, "SLURM_PROCID": 0}
    variables = {**step, "HOROVOD_START_TIMEOUT": 0.2, "HVDRUN_RENDEZVOUS_DIR": tmp_path / "meet"}
    with Launch(MEMBER, env=variables) as launch:
        assert "from-rank-1; all hosts must share" in launch.finish().check(1).stderr
    (tmp_path / "meet").chmod(0o755)
    with Launch(MEMBER, env=variables) as launch:
        assert "must be yours alone" in launch.finish().check(1).stderr
