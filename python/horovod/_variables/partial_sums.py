"""Lets an elastic job keep all ranks' parts of an unfinished accumulation of gradients.

A commit gives each rank the mean of the ranks' sums. The step's result is then unchanged, and any
one rank holds all that the job has accumulated.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import horovod.numpy as hvd
from horovod.common.process_sets import ProcessSet, global_process_set


def mean(sums: Sequence[Any], process_set: ProcessSet) -> list[Any]:
    """Collective: averages over the members that have not joined, as only those add to the step."""
    wide = [np.asarray(each, np.promote_types(each.dtype, np.float32)) for each in sums]
    *totals, ranks = hvd.grouped_allreduce(
        [*wide, np.ones(1, np.float32)], name="elastic.sums", op=hvd.Sum, process_set=process_set
    )
    return [np.asarray(total / ranks[0], each.dtype) for total, each in zip(totals, sums)]


def factor_after_reset(op: int, process_set: ProcessSet, old_size: int) -> float:
    """The factor for each rank's mean that keeps the job's total when its size has changed."""
    return old_size / hvd.size() if op == hvd.Sum and process_set is global_process_set else 1.0
