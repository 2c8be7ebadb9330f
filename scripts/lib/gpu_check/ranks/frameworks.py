"""What the checks of JAX and TensorFlow share: the collectives' right results, and training."""

from __future__ import annotations

from typing import Any

import numpy as np

import horovod.numpy as hvd
from gpu_check.ranks.context import WARM_UP_STEPS, Context, note, require
from gpu_check.ranks.timing import describe, figures, time_in_turns


def input_and_results(rank: int, size: int) -> tuple[Any, dict[str, Any]]:
    """The broadcast's root is the last rank. In the uneven allgather, rank r omits r rows."""
    every = np.arange(size * size * 3, dtype=np.float32).reshape(size, size, 3)
    return every[rank], {
        "allreduce": every.mean(0),
        "broadcast": every[-1],
        "reducescatter": every.sum(0)[rank : rank + 1],
        "allgather": every.reshape(-1, 3),
        "uneven allgather": np.concatenate([rows[sender:] for sender, rows in enumerate(every)]),
        "alltoall": every[:, rank],
    }


def check_training(context: Context, title: str, trainer: Any) -> None:
    """`trainer(weights, batch, distributed)` has `weights`, step() and wait()."""
    width, depth, rows = (16, 3, 4) if context.small else (1024, 12, 2048)
    random = np.random.default_rng(0)
    weights = random.standard_normal((depth, width, width), "f") / width**0.5
    batches = random.standard_normal((hvd.size(), rows, width), "f")
    ours = trainer(weights, batches[hvd.rank()], distributed=True)
    alone = trainer(weights, batches.reshape(-1, width), distributed=False)
    for _ in range(WARM_UP_STEPS):
        ours.step()
        alone.step()
    for got, wanted, first in zip(np.array(ours.weights), np.array(alone.weights), weights):
        error, change = np.linalg.norm(got - wanted), np.linalg.norm(wanted - first)
        require(error < change / 100, "the weights differ from one process's")

    bare = trainer(weights, batches[hvd.rank()], distributed=False)
    times = time_in_turns(
        context,
        {"bare": bare.step, "hvdrun": ours.step},
        5,
        lambda: (bare.wait(), ours.wait()),
        lambda flag: any(hvd.allgather_object(flag)),
    )
    note(f"{title}: {describe(times)}", **figures(times))
