"""hvdrun under another launcher, and the variables by which PyTorch's libraries see one job."""

import os
import re
import sys

import pytest
from support import Launch, hvdrun

import horovod

TORCH_PLACE = ["sh", "-c", "echo $RANK/$WORLD_SIZE/$LOCAL_RANK/$MASTER_ADDR"]
OUTER = {
    "pod": {"RANK": 1, "WORLD_SIZE": 2, "MASTER_ADDR": "outer", "MASTER_PORT": 1},
    "kubeflow": {"PET_NNODES": 2, "PET_NODE_RANK": 0},
    "elastic kubeflow": {"PET_NNODES": "1:4"},
    "srun": {"SLURM_STEP_NUM_TASKS": 2, "SLURM_PROCID": 0, "PMI_SIZE": 2, "PMI_RANK": 0},
    "openmpi": {"OMPI_COMM_WORLD_SIZE": 2, "OMPI_COMM_WORLD_RANK": 0},
}


def run(*command, **options):
    with Launch(command, **options) as launch:
        return launch.finish()


@pytest.mark.parametrize("program", ["hvdrun", "horovodrun"])
@pytest.mark.parametrize("outer", OUTER)
def test_one_of_several_launchers_starts_nothing_unless_told_as_it_says(program, outer):
    command = [program, "-np", 1, "echo", "started"]
    refused = run(*command, env=OUTER[outer]).check(2)
    assert "is one of several" in refused.stderr and refused.stdout == ""
    separate = re.search(r"put `(.*)` before each", refused.stderr)[1].split()
    assert run(*separate, *command, env=OUTER[outer]).check().out(0) == ["started"]


def test_hvdrun_in_each_worker_and_horovod_run_in_each_pod_are_refused(monkeypatch):
    nested = hvdrun("-np", 2, "hvdrun", "-np", 1, "true").check(2)
    assert "Leave out the inner hvdrun: `hvdrun true`" in nested.stderr
    for name, value in OUTER["pod"].items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(RuntimeError, match=r"WORLD_SIZE=2 says.*not through horovod\.run"):
        horovod.run(os.getpid)


def test_only_the_first_pod_may_start_a_job_on_all(hosts):
    command = ["-H", "head:1,host1:1", *TORCH_PLACE]
    hosts.hvdrun(*command, env=OUTER["pod"]).check(2)
    result = hosts.hvdrun(*command, env={**OUTER["pod"], "RANK": 0}).check()
    assert result.out(0) + result.out(1) == [f"{r}/2/0/{hosts.address('head')}" for r in (0, 1)]


def test_a_size_that_a_batch_script_exports_is_no_launcher():
    result = hvdrun("-np", 2, *TORCH_PLACE, env={"WORLD_SIZE": 8, "MASTER_ADDR": "mine"})
    assert result.check().out(1) == ["1/2/1/mine"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("hvdrun", "1/2/1/127.0.0.1"),
        ("hvdrun --no-torch-env", "///"),
        ("hvdrun off.yaml", "///"),
        ("hvdrun off.yaml --torch-env", "1/2/1/127.0.0.1"),
        ("hvdrun --min-np 2", "1/2/1/127.0.0.1"),
        ("horovodrun --min-np 2", "///"),
        ("horovodrun", "///"),
        ("horovodrun --torch-env", "1/2/1/127.0.0.1"),
    ],
)
def test_hvdrun_sets_torchruns_variables_by_default(line, expected, tmp_path):
    (tmp_path / "off.yaml").write_text("torch_env: false")
    assert run(*line.split(), "-np", 2, *TORCH_PLACE, cwd=tmp_path).check().out(1) == [expected]


def test_horovod_run_sets_none_of_torchruns_variables():
    assert horovod.run(os.getenv, ("RANK",)) == [None]


def test_a_users_value_of_a_ranks_variable_is_not_replaced_silently():
    command = ["-np", 1, "RANK=16", "printenv", "RANK"]
    assert "add --no-torch-env" in hvdrun(*command).check(2).stderr
    assert hvdrun("--no-torch-env", *command).check().out(0) == ["16"]


def test_a_plain_ddp_script_does_not_use_an_outer_torchruns_store():
    source = """if True:
        import torch.distributed as dist
        dist.init_process_group("gloo")
        print(dist.get_rank(), dist.get_world_size())
        dist.barrier()  # The other rank may still be connecting to this one.
        dist.destroy_process_group()
    """
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--no-python"]
    result = run(*torchrun, "hvdrun", "-np", 2, sys.executable, "-c", source).check()
    assert (result.out(0)[-1], result.out(1)[-1]) == ("0 2", "1 2")
