"""What the workers of both engines run, and how the tests look for what they leave behind."""

import contextlib
import os
import time
from pathlib import Path

import numpy as np
from support import wait_until

import horovod
import horovod.numpy as hvd
from horovod.common import elastic

STEPS = 60


def load_digits():
    from sklearn import datasets

    pixels, labels = datasets.load_digits(return_X_y=True)
    return pixels / 8 - 1, labels


def descend(weights, images, labels):
    """One step of softmax regression on all the images, of which each rank sees its share."""
    mine = slice(hvd.rank(), None, hvd.size())
    odds = np.exp(images[mine] @ weights)
    error = odds / odds.sum(1, keepdims=True) - np.eye(10)[labels[mine]]
    gradient = hvd.allreduce(images[mine].T @ error, name="gradient", op=hvd.Sum)
    return weights - 0.3 * gradient / len(labels)


def train(images, labels):
    hvd.init()
    weights = np.zeros((64, 10))
    for _ in range(STEPS):
        weights = descend(weights, images, labels)
    return weights


def train_elastically(images, labels, folder):
    """Idles halfway until `folder` has a file `resume`, and meanwhile keeps the size in `size`."""
    hvd.init()

    @elastic.run_fn
    def loop(state):
        while state.step < STEPS:
            resume = Path(folder, "resume").exists()
            if state.step == STEPS // 2 and not hvd.broadcast_object(resume, name="resume"):
                if hvd.rank() == 0:
                    Path(folder, "size").write_text(str(hvd.size()))
                time.sleep(0.2)
            else:
                state.weights = descend(state.weights, images, labels)
                state.step += 1
            state.commit()
        return hvd.rank(), state.weights

    return loop(elastic.ObjectState(weights=np.zeros((64, 10)), step=0))


def await_size(folder, size, has_ended):
    file = Path(folder, "size")

    def reached():
        return has_ended() or (file.exists() and file.read_text() == str(size))

    wait_until(reached, f"size {size}", 200)


def check_undisturbed(results, size, data):
    """The sums are taken in another order at each size, so the last bits differ."""
    assert [rank for rank, _ in results] == list(range(size))
    (expected,) = horovod.run(train, data)
    for _, weights in results:
        np.testing.assert_allclose(weights, expected, atol=1e-12)


def accuracy(weights, images, labels):
    return ((images @ weights).argmax(1) == labels).mean()


def place():
    hvd.init()
    return hvd.rank(), hvd.local_rank(), hvd.local_size(), hvd.cross_rank(), hvd.size()


def fail_on_last_rank():
    hvd.init()
    if hvd.rank() == hvd.size() - 1:
        raise KeyError("no such shard")
    hvd.barrier()


def report_and_sleep(folder):
    hvd.init()
    Path(folder, f"{os.environ['HVDRUN_JOB_ID']}.{os.getpid()}").touch()
    time.sleep(600)


def reported(folder):
    return [int(path.suffix[1:]) for path in Path(folder).iterdir()]


def our_programs(pids):
    """The command lines of those that are a launcher, a tunnel, an agent, a keeper or a worker."""
    found = []
    for pid in pids:
        with contextlib.suppress(OSError):
            words = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
            if Path(words[0]).name in ("hvdrun", "hvd-keeper") or "horovod.runner._worker" in words:
                found.append(words)
    return found
