"""What the workers of both engines run, and how the tests look for what they leave behind."""

import contextlib
import os
import time
from pathlib import Path

import numpy as np

import horovod.numpy as hvd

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
    Path(folder, str(os.getpid())).touch()
    time.sleep(600)


def reported(folder):
    return [int(path.name) for path in Path(folder).iterdir()]


def our_programs(pids):
    """The command lines of those that are a launcher, a tunnel, an agent, a keeper or a worker."""
    found = []
    for pid in pids:
        with contextlib.suppress(OSError):
            words = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
            if Path(words[0]).name in ("hvdrun", "hvd-keeper") or "horovod.runner._worker" in words:
                found.append(words)
    return found
