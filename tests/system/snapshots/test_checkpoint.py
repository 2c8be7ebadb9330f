"""SnapshotWriter and SnapshotReader, under torch.distributed.checkpoint."""

import os
import signal
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from fsdp_task import assert_trained, make_model
from snapshot_jobs import HERE, REPLICATED, Job, damage, on_disk, reports, run, starts, weights
from support import Launch, wait_until
from support.processes import signal_processes
from torch.distributed.checkpoint.api import CheckpointException

from horovod.torch.checkpoint import SnapshotReader, SnapshotWriter

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
WORKER = "fsdp_worker.py"


def mixed_state(seed):
    random = torch.Generator().manual_seed(seed)
    matrix = torch.randn(6, 4, generator=random)
    return {
        "plain": matrix,
        "transposed": matrix.t(),
        "view": matrix[1:3, ::2],
        "half": matrix.bfloat16(),
        "complex": torch.complex(matrix, matrix),
        "mask": matrix > 0,
        "scalar": torch.tensor(seed),
        "empty": torch.zeros(0, 3),
        "large": torch.randn(3 << 20, generator=random),
        "nested": {"step": seed, "name": f"run {seed}"},
    }


def loaded(reader, **options):
    state = {
        name: torch.zeros(value.shape, dtype=value.dtype) if torch.is_tensor(value) else value
        for name, value in mixed_state(0).items()
    }
    dcp.load(state, storage_reader=reader, **options)
    expected = mixed_state(state["nested"]["step"])
    assert state.pop("nested") == expected.pop("nested")
    torch.testing.assert_close(state, expected, rtol=0, atol=0)
    return int(state["scalar"])


def save(directory, *seeds, **options):
    for seed in seeds:
        dcp.save(mixed_state(seed), storage_writer=SnapshotWriter(directory), **options)


def test_without_an_agent_it_keeps_the_last_two_in_pytorchs_format(tmp_path):
    directory = tmp_path / "new/snapshots"
    assert not SnapshotReader(directory).exists()
    save(directory, 1, 2, 3)
    assert sorted(os.listdir(directory)) == ["latest", "snapshot-000000002", "snapshot-000000003"]
    assert SnapshotReader(directory).exists() and loaded(SnapshotReader(directory)) == 3
    assert loaded(dcp.FileSystemReader(directory / "latest")) == 3
    assert loaded(SnapshotReader(directory / "snapshot-000000002")) == 2
    assert not [path for path in tmp_path.rglob("*") if path.stat().st_mode & 0o077]


@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata", "snapshot.json"])
@pytest.mark.parametrize("harm", [damage, os.unlink, lambda path: os.truncate(path, 9)])
def test_a_damaged_file_is_named_and_the_previous_snapshot_loads(tmp_path, caplog, name, harm):
    save(tmp_path, 1, 2)
    harm(tmp_path / "snapshot-000000002" / name)
    assert loaded(SnapshotReader(tmp_path)) == 1
    assert f"Snapshot 2 is left out, because {tmp_path}/snapshot-000000002/" in caplog.text


def test_it_does_not_start_afresh_when_all_is_damaged(tmp_path):
    save(tmp_path, 1)
    damage(tmp_path / "latest/__0_0.distcp")
    with pytest.raises(CheckpointException, match=r"__0_0\.distcp is damaged"):
        loaded(SnapshotReader(tmp_path))
    (tmp_path / "latest/.metadata").unlink()
    with pytest.raises(OSError, match=r"no snapshot in .* is usable.*\.metadata is missing"):
        SnapshotReader(tmp_path).exists()


def test_a_later_format_is_refused(tmp_path):
    save(tmp_path, 1, 2)
    (tmp_path / "latest/snapshot.json").write_text('{"version": 2}')
    with pytest.raises(OSError, match="version 2 of the format"):
        SnapshotReader(tmp_path).exists()


def test_each_checkpoint_id_is_kept_where_it_says(tmp_path):
    (tmp_path / "step-2").mkdir()
    (tmp_path / "step-2/tokenizer.json").touch()
    writer = SnapshotWriter(tmp_path / "series")
    for step in (1, 2, 3, 4):
        dcp.save(mixed_state(step), storage_writer=writer, checkpoint_id=tmp_path / f"step-{step}")
    reader = SnapshotReader(tmp_path / "series")
    assert loaded(reader, checkpoint_id=tmp_path / "step-1") == 1
    assert loaded(dcp.FileSystemReader(tmp_path / "step-2")) == 2
    assert (tmp_path / "step-2/tokenizer.json").exists()
    assert loaded(reader) == 4
    dcp.save(mixed_state(5), storage_writer=writer)
    assert (loaded(reader), loaded(reader, checkpoint_id=tmp_path / "step-4")) == (5, 4)


def test_it_loads_the_checkpoint_of_pytorchs_own_writer_until_there_is_a_snapshot(tmp_path):
    dcp.save(mixed_state(1), checkpoint_id=tmp_path)
    assert SnapshotReader(tmp_path).exists() and loaded(SnapshotReader(tmp_path)) == 1
    save(tmp_path, 2)
    assert loaded(SnapshotReader(tmp_path)) == 2


def test_cached_plans_and_asynchronous_saves(tmp_path):
    for seed in (1, 2, 3):
        save(tmp_path, seed, planner=dcp.DefaultSavePlanner(enable_plan_caching=True))
        assert loaded(SnapshotReader(tmp_path)) == seed
    dcp.async_save(mixed_state(4), storage_writer=SnapshotWriter(tmp_path)).result(60)
    assert loaded(SnapshotReader(tmp_path)) == 4


def test_bad_arguments_are_named(tmp_path):
    with pytest.raises(ValueError, match="mounted file system"):
        SnapshotWriter("s3://bucket/run")
    with pytest.raises(CheckpointException, match="there is no snapshot"):
        loaded(SnapshotReader(tmp_path))
    with pytest.raises(ValueError, match="use_collectives=True"):
        save(tmp_path, 1, use_collectives=False)
    (tmp_path / "file").touch()
    with pytest.raises(CheckpointException, match="is not a directory"):
        save(tmp_path / "file", 1)


def test_a_killed_worker_goes_on_from_memory_and_the_end_is_on_disk(tmp_path):
    with Job(tmp_path, WORKER, "-np", 2, "--restarts", 1, holds=[1, 5]) as job:
        job.held(1, 2)
        wait_until(lambda: on_disk(tmp_path / "snapshots") == [1], "the first snapshot")
        job.release(1)
        os.kill(job.held(5, 2)[1]["pid"], signal.SIGKILL)
        result = job.finish()
    assert starts(result) == [0, 5]
    assert_trained(weights(result), 8)
    assert on_disk(tmp_path / "snapshots") == [1, 8]
    state = {"model": make_model().state_dict()}
    dcp.load(state, storage_reader=dcp.FileSystemReader(tmp_path / "snapshots/latest"))
    assert_trained(torch.cat([each.flatten() for each in state["model"].values()]), 8)


@pytest.mark.slow
def test_a_job_that_lost_all_workers_goes_on_at_another_size(tmp_path):
    with Job(tmp_path, WORKER, "-np", 3, holds=[4]) as job:
        signal_processes([worker["pid"] for worker in job.held(4, 3)], signal.SIGKILL)
        job.finish(137)
    result = run(tmp_path, WORKER, "-np", 2)
    assert starts(result) == [4]
    assert_trained(weights(result), 8)


@pytest.mark.slow
@pytest.mark.parametrize("lost", [0, 2])
def test_a_lost_hosts_shards_come_from_their_replicas_at_a_new_size(tmp_path, make_hosts, lost):
    hosts = make_hosts(3)
    options = "-np", 3, "--min-np", 2, "--torch-env", "--restarts", 2, "-H", "host1,host2,host3"
    options += "--orphan-timeout", 0  # The launcher does not try to reconnect.
    with Job(tmp_path, WORKER, *options, hosts=hosts, holds=[5], env=REPLICATED) as job:
        job.lose(job.held(5, 3)[lost]["host"])
        result = job.finish()
    assert starts(result) == [0, 5] and len(reports(result, "end")) == 2
    assert on_disk(tmp_path / "snapshots")[-1] == 8
    assert_trained(weights(result), 8)


@pytest.mark.slow
def test_all_ranks_go_back_when_only_one_reads_the_damage(tmp_path):
    ballast = {"BALLAST": 4 << 20}  # Only its own rank reads the middle of each file.

    def torchrun(steps):
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        command += ["--master-addr=127.0.0.1", HERE / WORKER, tmp_path]
        with Launch(command, env={"STEPS": steps, **ballast, "OMP_NUM_THREADS": 1}) as launch:
            return launch.finish(240).check()

    torchrun(4)
    assert on_disk(tmp_path / "snapshots") == [3, 4]
    damage(tmp_path / "snapshots/latest/__1_0.distcp")
    result = run(tmp_path, WORKER, "-np", 2, env=ballast)
    assert starts(result) == [3]
    assert result.stderr.count("snapshot-000000004/__1_0.distcp is damaged") == 1
    assert_trained(weights(result), 8)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_job_grows_and_then_moves_to_other_hosts_without_losing_a_step(tmp_path, make_hosts):
    def discover(*names):
        (tmp_path / "new").write_text("".join(f"{name}\n" for name in names))
        (tmp_path / "new").rename(tmp_path / "hosts")

    discover("host1")
    options = "-np", 1, "--min-np", 1, "--torch-env", "--host-discovery-script"
    options += (f"cat {tmp_path}/hosts",)
    with Job(tmp_path, WORKER, *options, hosts=make_hosts(4), holds=[2, 4, 6]) as job:
        job.held(2, 1)
        discover("host1", "host2", "host3")
        job.held(4, 3)
        discover("host4")
        [worker] = job.held(6, 1)
        discover("host1")
        signal_processes([worker["agent"]], signal.SIGTERM)
        result = job.finish()
    assert sorted(set(starts(result))) == [0, 2, 4, 6]
    assert_trained(weights(result), 8)


@pytest.mark.slow
def test_a_directory_that_the_hosts_do_not_share_is_named(tmp_path, make_hosts):
    hosts = make_hosts(2)
    (tmp_path / "snapshots").mkdir()
    hosts.shell(f"mount -n -t tmpfs own {tmp_path}/snapshots", on="host2")
    result = run(tmp_path, WORKER, "-np", 2, "-H", "host1,host2", hosts=hosts, status=125)
    assert "must be on a file system that they share" in result.stderr
