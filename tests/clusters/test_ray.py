"""Each test's inner function runs on the cluster's driver, which is the one to import Ray."""

import contextlib
import importlib.util
import os
import re
import socket
import sys
import time

import numpy as np
import pytest
import workloads
from ray_cluster import RayCluster
from support import ROOT, Hosts, is_running, require, wait_until, why_no_hosts
from support.pages import blocks

import horovod
import horovod.numpy as hvd
from horovod.common.exceptions import HorovodInternalError

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def running_cluster():
    require(importlib.util.find_spec("ray"), "Ray, which scripts/test --all installs")
    require(not why_no_hosts(), why_no_hosts())
    with contextlib.closing(RayCluster(Hosts(2))) as cluster:
        cluster.start()
        yield cluster


@pytest.fixture
def cluster(running_cluster):
    """Two nodes with two CPUs and two GPUs each. A test must leave them all free."""
    yield running_cluster
    running_cluster.run(await_free_resources)

    def left():
        return workloads.our_programs(running_cluster.processes())

    wait_until(lambda: not left(), lambda: f"the end of {left()}")


def await_free_resources():
    import ray

    def free():
        return ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"]

    wait_until(free, ray.available_resources)


@contextlib.contextmanager
def started(*executable, timeout=100, **options):
    from horovod.ray import RayExecutor

    settings = RayExecutor.create_settings(placement_group_timeout_s=timeout)
    executor = RayExecutor(settings, **options)
    executor.start(*executable)
    try:
        yield executor
    finally:
        executor.shutdown()


def test_digits_train_as_under_the_launcher(cluster):
    def drive(data):
        with started(num_hosts=2) as executor:
            return executor.run(workloads.train, data), executor.run(socket.gethostname)

    data = workloads.load_digits()
    results, names = cluster.run(drive, data)
    assert sorted(names) == ["host1", "host2"]
    np.testing.assert_array_equal(results, horovod.run(workloads.train, data, num_proc=2))
    assert workloads.accuracy(results[0], *data) > 0.93


def test_actors_keep_their_state_and_see_their_nodes_gpus(cluster):
    class Tally:
        def __init__(self, start, *, step):
            hvd.init()
            self.total, self.step = start, step

        def add(self):
            self.total += int(hvd.allreduce(self.step, op=hvd.Sum))
            return self.total

    def look():
        import ray

        own = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        assert len(own) == 2 and [own[hvd.local_rank()]] == [*map(str, ray.get_gpu_ids())]
        assert os.environ["HOROVOD_HOSTNAME"] == ray.get_runtime_context().get_node_id()
        return workloads.place(), os.environ["HOROVOD_RANK"], os.environ["EXTRA"]

    def drive():
        import ray

        with started(Tally, [100], {"step": 2}, {"EXTRA": 7}, num_workers=4, use_gpu=True) as job:
            assert job.execute(Tally.add) == [108] * 4
            assert job.execute(Tally.add) == [116] * 4
            assert job.execute_single(lambda tally: (hvd.rank(), tally.total)) == (0, 116)
            assert job.run(ray.get, [ray.put("shared")]) == ["shared"] * 4
            return ray.get(job.run_remote(look))

    expected = [((rank, rank % 2, 2, rank // 2, 4), str(rank), "7") for rank in range(4)]
    assert cluster.run(drive) == expected


def test_failures_reach_the_driver_and_leave_no_rank_waiting(cluster):
    def fail_before_init():
        hvd.shutdown()
        assert os.environ["HOROVOD_RANK"] == "0", "no data here"
        hvd.init()

    def die():
        if hvd.rank() == 1:
            os._exit(1)
        hvd.barrier()

    def drive():
        import ray

        with started(num_hosts=2) as executor:
            with pytest.raises(KeyError, match=r"(?s)in fail_on_last_rank.*no such shard") as info:
                executor.run(workloads.fail_on_last_rank)
            assert isinstance(info.value, ray.exceptions.RayTaskError)
            with pytest.raises(HorovodInternalError, match="rank 1"):
                ray.get(executor.run_remote(workloads.fail_on_last_rank)[0], timeout=100)
            with pytest.raises(AssertionError, match="no data here"):
                executor.run(fail_before_init)
            assert executor.run(workloads.place) == [(0, 0, 1, 0, 2), (1, 0, 1, 1, 2)]
            with pytest.raises(ZeroDivisionError):
                executor.run(lambda: 1 / 0)
            assert executor.run(hvd.rank) == [0, 1]
            with pytest.raises(ray.exceptions.RayActorError):
                executor.run(die)

    cluster.run(drive)


def test_too_few_resources(cluster):
    def drive():
        exists = r"the cluster has 4 CPU and 4 GPU on 2 nodes \(10.77.0.\d has 2 CPU and 2 GPU"
        for options, asked in [
            ({"num_workers": 5}, "5 workers with 1 CPU and 0 GPU each"),
            ({"num_hosts": 3, "use_gpu": True}, "3 hosts of 1 workers with 1 CPU and 1 GPU each"),
            ({"min_workers": 3, "cpus_per_worker": 2, "elastic_timeout": 1}, "at least 3 workers"),
        ]:
            shortage = pytest.raises(TimeoutError, match=f"{asked}.*{exists}")
            with shortage, started(timeout=1, **options):
                pass

    cluster.run(drive)


def test_an_elastic_worker_that_finds_its_slot_taken_says_so(cluster):
    def drive():
        import ray

        others = ray.util.placement_group([{"CPU": 2}] * 2)
        assert others.wait(60)
        expected = r"not started an actor with 1 CPU .* in 30 s: .* of which 0 CPU and 4 GPU are"
        try:
            failure = pytest.raises(RuntimeError, match=expected)
            with failure, started(min_workers=1, max_workers=1, timeout=1) as executor:
                executor.run(print)
        finally:
            ray.util.remove_placement_group(others)

    cluster.run(drive)


def test_a_forgotten_executor_finishes_its_call_and_frees_its_room(cluster):
    def drive():
        import ray

        from horovod.ray import RayExecutor

        executor = RayExecutor(RayExecutor.create_settings(), num_workers=1)
        executor.start()
        calls = executor.run_remote(lambda: time.sleep(3) or workloads.place())
        del executor
        return ray.get(calls)

    assert cluster.run(drive) == [(0, 0, 1, 0, 1)]


def test_the_current_placement_group_is_used_and_kept(cluster):
    def trial():
        import ray

        def group_of_worker():
            return workloads.place(), ray.util.get_current_placement_group().id

        with started(num_workers=1) as executor:
            found = executor.run(group_of_worker)
        shortage = r"needs 3 workers with 1 CPU and 0 GPU each, .* bundles have 2 CPU and 0 GPU"
        try:
            # Two would fit, because a task gives up its own CPU while it waits.
            with started(num_workers=3, timeout=1):
                raise AssertionError("it has started")
        except TimeoutError as error:
            assert re.search(shortage, str(error))
        return found

    def drive():
        import ray
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        group = ray.util.placement_group([{"CPU": 2}])
        try:
            task = ray.remote(scheduling_strategy=PlacementGroupSchedulingStrategy(group))(trial)
            assert ray.get(task.remote()) == [((0, 0, 1, 0, 1), group.id)]
            assert ray.util.placement_group_table(group)["state"] == "CREATED"
        finally:
            ray.util.remove_placement_group(group)

    cluster.run(drive)


def test_bad_arguments(cluster):
    def drive():
        for options, error, message in [
            ({"max_workers": 2}, ValueError, "positive min_workers"),
            ({"min_workers": 1, "num_workers": 2}, ValueError, "not both"),
            ({"min_workers": 3, "max_workers": 2}, ValueError, "at most 2"),
            ({"num_workers": 1, "gpus_per_worker": 1}, ValueError, "use_gpu must be True"),
            ({"num_workers": 1, "use_gpu": True, "gpus_per_worker": 0}, ValueError, "at least 1"),
            ({"num_workers": 0}, ValueError, "positive integer"),
            ({"num_workers": 1, "num_hosts": 1}, AssertionError, "not both"),
            ({"min_workers": 1, "override_discovery": False}, ValueError, "settings.discovery"),
            ({}, ValueError, "pass num_workers"),
        ]:
            with pytest.raises(error, match=message), started(**options):
                pass

    cluster.run(drive)


@pytest.mark.parametrize("by", ["interrupt", "hvdrun stop"])
def test_stopping_ends_the_actors(cluster, tmp_path, by):
    def drive():
        expected = pytest.raises(KeyboardInterrupt if by == "interrupt" else RuntimeError)
        with started(num_hosts=2) as executor:
            with expected as caught:
                executor.run(workloads.report_and_sleep, [tmp_path])
            pids = workloads.reported(tmp_path)
            wait_until(lambda: not any(map(is_running, pids)), "the actors to end")
        return str(caught.value)

    cluster.begin(drive)
    wait_until(lambda: len(workloads.reported(tmp_path)) == 2, "the workers", 120)
    if by == "interrupt":
        cluster.interrupt()
    else:
        cluster.hosts.hvdrun("stop", next(tmp_path.iterdir()).stem, on="host1").check()
    assert ("stopped by hvdrun stop" in cluster.finish()) == (by == "hvdrun stop")


def test_a_driver_that_is_killed_leaves_nothing(cluster, tmp_path):
    script = (
        "import ray, sys, workloads, horovod.ray as hr; ray.init()\n"
        "executor = hr.RayExecutor(hr.RayExecutor.create_settings(), num_hosts=2)\n"
        "executor.start(); executor.run(workloads.report_and_sleep, sys.argv[1:])"
    )
    words = [sys.executable, "-c", script, tmp_path]
    with cluster.hosts.start(words, on="host1", env=cluster.env) as driver:
        wait_until(lambda: len(workloads.reported(tmp_path)) == 2, driver.so_far, 120)
    wait_until(lambda: not any(map(is_running, workloads.reported(tmp_path))), "the actors to end")


def test_through_ray_client(cluster):
    script = (
        "import ray, workloads, horovod.ray as hr; ray.init()\n"
        "executor = hr.RayExecutor(hr.RayExecutor.create_settings(), num_hosts=2)\n"
        "executor.start(); print('ranks', executor.run(workloads.place))\n"
        "print('refs', ray.get(executor.run_remote(abs, [-3]))); executor.shutdown()"
    )
    env = {**cluster.env, "RAY_ADDRESS": f"ray://{cluster.hosts.address('host1')}:10001"}
    result = cluster.hosts.run([sys.executable, "-c", script], env=env, timeout=200).check()
    assert "ranks [(0, 0, 1, 0, 2), (1, 0, 1, 1, 2)]\nrefs [3, 3]\n" in result.stdout


def test_an_elastic_job_survives_its_node_and_takes_in_the_next(cluster, tmp_path):
    def drive(data):
        with started(min_workers=1, cpus_per_worker=2) as executor:
            return executor.run(workloads.train_elastically, [*data, tmp_path])

    data = workloads.load_digits()
    cluster.begin(drive, data)
    try:
        workloads.await_size(tmp_path, 2, cluster.has_ended)
        cluster.kill_second_node()
        workloads.await_size(tmp_path, 1, cluster.has_ended)
        cluster.start_second_node()
        workloads.await_size(tmp_path, 2, cluster.has_ended)
    finally:
        (tmp_path / "resume").touch()
        results = cluster.finish()
    workloads.check_undisturbed(results, 2, data)


def test_own_discovery_callbacks_executables_and_gpus_of_an_elastic_job(cluster, tmp_path):
    def work(word):
        import ray

        from horovod.ray import ray_logger

        hvd.init()
        visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        assert sorted(visible) == ["0", "1"]
        assert [visible[hvd.local_rank()]] == [*map(str, ray.get_gpu_ids())]
        ray_logger.log({"rank": hvd.rank()})
        return word, os.environ["HOROVOD_HOSTNAME"], os.environ["EXTRA"], hvd.rank()

    def drive():
        from horovod.ray import RayExecutor
        from horovod.runner.elastic.discovery import FixedHosts

        settings, reports = RayExecutor.create_settings(), []
        settings.discovery = FixedHosts({"host2": 2, "no-such-node": 2})
        executor = RayExecutor(settings, min_workers=2, use_gpu=True, override_discovery=False)
        # The nodes of a Ray cluster that srun has started have the second variable.
        executor.start(str, ["built"], extra_env_vars={"EXTRA": 7, "SLURM_STEP_NUM_TASKS": 2})
        results = executor.execute(work, callbacks=[lambda _: 1 / 0, reports.append])
        executor.shutdown()
        return results, sorted(report["rank"] for report in reports)

    results, reports = cluster.run(drive)
    assert results == [("built", cluster.hosts.address("host2"), "7", rank) for rank in range(2)]
    assert reports == [0, 1]


def test_the_older_elastic_interface_and_its_failures(cluster):
    def drive():
        from horovod.ray import ElasticRayExecutor
        from horovod.ray.elastic import RayHostDiscovery, TestDiscovery

        both = RayHostDiscovery(use_gpu=True, cpus_per_slot=0.5).find_available_hosts_and_slots()
        assert both == {"10.77.0.2": 2, "10.77.0.3": 2}
        assert RayHostDiscovery(cpus_per_slot=3).find_available_hosts_and_slots() == {}
        churn = TestDiscovery(1, 2, change_frequency_s=0)
        assert [len(churn.find_available_hosts_and_slots()) for _ in range(4)] == [1, 2, 1, 2]

        with pytest.warns(DeprecationWarning, match="max_num_proc"):
            settings = ElasticRayExecutor.create_settings(max_np=1, reset_limit=0)
        executor = ElasticRayExecutor(settings, env_vars={"EXTRA": "7"})
        executor.start()
        assert executor.run(lambda: (workloads.place(), os.environ["EXTRA"])) == [
            ((0, 0, 1, 0, 1), "7")
        ]
        with pytest.raises(RuntimeError, match=r"(?s)in fail_on_last_rank.*no such shard"):
            executor.run(workloads.fail_on_last_rank)

    cluster.run(drive)


def test_the_guide(cluster):
    script, command = blocks(ROOT / "docs/guides/ray.md")
    words = [sys.executable, "-c", script.text]
    result = cluster.hosts.run(words, on="host1", env=cluster.env, timeout=250)
    assert command.output in result.check().stdout


def test_the_example(cluster):
    example = ROOT / "examples/ray/train.py"
    result = cluster.hosts.run([sys.executable, example], on="host1", env=cluster.env, timeout=250)
    assert float(re.search(r"accuracy: ([\d.]+)%", result.check().stdout)[1]) > 94
