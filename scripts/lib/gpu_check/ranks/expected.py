"""The input and the right results of the collectives that JAX and TensorFlow are checked with."""

from __future__ import annotations

from typing import Any

import numpy as np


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
