"""Notices that a script may have summed its gradients itself, before a Keras optimizer sums them.

Clipping or scaling a sum leaves no trace of where it came from. Equal gradients on all ranks prove
nothing either, since ranks may have equal batches. Only both signs together do.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterable

from horovod.common._operation import Sum
from horovod.common.process_sets import ProcessSet

# For each process set: how many elements the script has summed, or traced a sum of.
elements: Counter[ProcessSet] = Counter()


def record(op: int | None, process_set: ProcessSet, sizes: Iterable[int | None]) -> None:
    """Counts an allreduce. A size is None if it is known only at run time."""
    if op == Sum:
        elements[process_set] += sum(sys.maxsize if size is None else size for size in sizes)
