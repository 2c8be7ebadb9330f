"""Whole jobs of horovod.tensorflow: the example, one thread, and the loss of ranks."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, Launch, hvdrun

EXAMPLE = ROOT / "examples" / "tensorflow" / "train.py"
WORKER = sys.executable, Path(__file__).with_name("tensorflow_workers.py")
THREADS = {"OMP_NUM_THREADS": 1, "TF_NUM_INTRAOP_THREADS": 1, "TF_NUM_INTEROP_THREADS": 1}


def run(*arguments, **env):
    return hvdrun(*arguments, env={**THREADS, **env}, timeout=280)


def weights(path):
    with np.load(path) as file:
        return np.concatenate([each.ravel() for each in file.values()])


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    path = tmp_path_factory.mktemp("example") / "weights.npz"
    with Launch([sys.executable, EXAMPLE, "--save", path], env=THREADS) as launch:
        [percent] = re.findall(r"held-out accuracy: ([\d.]+)%", launch.finish(280).check().stdout)
    assert float(percent) >= 96
    return weights(path)


def test_two_ranks_learn_what_one_process_does(one_process, tmp_path):
    result = run("-np", 2, sys.executable, EXAMPLE, "--save", tmp_path / "two.npz").check()
    assert result.out(0)[-2].endswith("2 ranks")
    np.testing.assert_allclose(weights(tmp_path / "two.npz"), one_process, atol=1e-4)


def test_the_example_survives_the_death_of_rank_0(one_process, tmp_path):
    result = run(
        *("-np", 2, "--min-np", 1, "-H", "localhost:2", *WORKER, "example_with_a_death", tmp_path),
        *(EXAMPLE.with_name("train_elastic.py"), "--save", tmp_path / "elastic.npz"),
    ).check()
    epochs = re.findall(r"epoch (\d+): loss \S+, (\d) ranks", result.stdout)
    sizes = [size for _, size in sorted(epochs, key=lambda pair: int(pair[0]))]
    assert "".join(sizes) == "22" + "1111" + "2" * 14, result
    np.testing.assert_allclose(weights(tmp_path / "elastic.npz"), one_process, atol=1e-4)


def test_a_traced_step_follows_the_size_of_the_job():
    result = run("-np", 3, "--min-np", 1, "-H", "localhost:3", *WORKER, "resizes").check()
    # Size; dense, sparse and local gradients; mean; sums over the sets {0} and {0, 1}.
    assert result.out(0) == ["3 2 2 0.333 2 1 3", "2 1.5 1.5 0.5 1.5 1 3", "1 1 1 1 1 1"], result
    assert result.out(2) == ["3 2 2 1 2 3 3"]


def test_one_thread_serves_any_order_and_a_lost_rank_is_named():
    result = run("-np", 2, *WORKER, "one_thread").check()
    assert result.out(1) == result.out(0)[:2] == ["same order: 2", "own orders: 10 12"]
    assert re.search("HorovodAllreduce failed: .*allreduce.alone.*rank 1", result.stdout), result


@pytest.mark.slow
def test_blocking_kernels_report_different_orders_by_name():
    result = run(
        *("--stall-check-warning-time-seconds", 5, "--stall-check-shutdown-time-seconds", 5),
        *("-np", 2, *WORKER, "one_thread"),
        HVDRUN_TENSORFLOW_BLOCKING=1,
    )
    assert result.status != 0 and result.out(0) == ["same order: 2"], result
    assert "0!: [allreduce.second]" in result.stderr or "1!: [allreduce.first]" in result.stderr
