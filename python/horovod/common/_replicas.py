"""Checks now and then that the ranks' weights are still equal, whatever might have changed them.

Adapters compute the checksums. Functions that say so are collective, and use only allreduce, so
they also work while ranks have joined.
"""

from __future__ import annotations

import os
from array import array
from collections.abc import Sequence

from horovod.common import _job
from horovod.common._objects import start_maximum
from horovod.common.exceptions import HorovodMismatchError
from horovod.common.process_sets import global_process_set

# The first check comes after a broadcast that follows the first step. A checksum reads each weight
# once and a step at least four times, so the period keeps the cost far below 0.5%.
FIRST_STEP, PERIOD = 10, 200
# Processors and libraries may round an update differently, which adds up between two checks.
_ROUNDING_ULPS = 64


def is_due(steps: int) -> bool:
    return steps % PERIOD == FIRST_STEP and os.environ.get("HVDRUN_CHECK_REPLICAS") != "0"


def differing(checksums: Sequence[int | None], label: str) -> list[int]:
    """Collective: the positions at which ranks have different checksums, which are below 2**62.

    A rank gives None for a weight that it knows to differ on purpose.
    """
    extremes = array("q")
    for checksum in checksums:
        extremes.extend((0, 0, 1) if checksum is None else (checksum, -checksum, 0))
    start_maximum(extremes, f"{label}.replicas", global_process_set).wait()
    triples = zip(extremes[::3], extremes[1::3], extremes[2::3])
    return [i for i, (high, low, exempt) in enumerate(triples) if high != -low and not exempt]


def is_rounding(spread: float, magnitude: float, epsilon: float) -> bool:
    """Whether a weight's largest difference between ranks is negligible beside its size."""
    return spread <= min(_ROUNDING_ULPS * epsilon, 1 / 64) * magnitude


def drift(name: str, checksum: int, spread: float, label: str) -> HorovodMismatchError:
    """Collective: the error for a weight that differs, given this rank's checksum of it."""
    job = _job.require()
    by_rank = array("q", [-1] * job.size)
    by_rank[job.rank] = checksum
    start_maximum(by_rank, f"{label}.drift", global_process_set).wait()
    groups: dict[int, list[int]] = {}
    for rank, theirs in enumerate(by_rank):
        if theirs >= 0:
            groups.setdefault(theirs, []).append(rank)
    most, *others = sorted(groups.values(), key=len, reverse=True)
    odd = sorted(rank for group in others for rank in group)
    return HorovodMismatchError(
        f"the replicas have drifted apart: {name!r} on {_ranks(odd)} differs from that on "
        f"{_ranks(most)}, by up to {spread:.3g}. Broadcast the weights before training, and change "
        "them and the learning rate alike on all ranks. If they are meant to differ, set "
        "HVDRUN_CHECK_REPLICAS=0"
    )


def _ranks(ranks: list[int]) -> str:
    listed = ", ".join(map(str, ranks[:8])) + (f" and {len(ranks) - 8} more" * (len(ranks) > 8))
    return f"rank{'s' * (len(ranks) > 1)} {listed}"
