"""Notices that a script may have summed its gradients itself, before a Keras optimizer sums them.

Clipping or scaling a sum leaves no trace of where it came from. Equal gradients on all ranks prove
nothing either, since ranks may have equal batches. Only both signs together do.
"""

from __future__ import annotations

import contextlib
import sys
from collections import Counter
from collections.abc import Iterable, Iterator

from horovod.common._operation import Sum

# For each process set's id: how many elements the script has summed, or traced a sum of.
elements: Counter[int | None] = Counter()


def record(op: int | None, set_id: int | None, sizes: Iterable[int | None]) -> None:
    """Counts an allreduce. A size is None if it is known only at run time."""
    if op == Sum:
        elements[set_id] += sum(sys.maxsize if size is None else size for size in sizes)


@contextlib.contextmanager
def uncounted(set_id: int | None) -> Iterator[None]:
    """Leaves out the sums that an optimizer makes."""
    before = elements[set_id]
    try:
        yield
    finally:
        elements[set_id] = before
