"""The number of this process's newest commit, and the one collective that a commit needs."""

from __future__ import annotations

from array import array

from horovod import _native
from horovod.common import _job
from horovod.common._objects import start_maximum
from horovod.common.process_sets import global_process_set

# HVD_RANKS_REMOVED and HVD_RANKS_ADDED, which are also Horovod's numbers.
REMOVED, ADDED = 1, 2

# The launcher compares these to find the newest state. Zero: this process has none to offer.
newest = 0


def is_newcomer() -> bool:
    """Whether this worker has joined a running elastic job, and has yet to receive its state."""
    return newest == 0 and _job.current is not None and _job.membership().commit > 0


def advance() -> None:
    """Counts a finished save. Before the first sync, the state is not yet the job's."""
    global newest
    if newest:
        newest += 1


def adopt() -> None:
    """Counts the save that follows a sync."""
    global newest
    newest = max(newest, _job.membership().commit) + 1
    for callback in _job.after_sync:
        callback()


def wait_for_gpus() -> bool:
    """Whether the process uses any. Their results are sound only once an allreduce has passed.

    A GPU operation that fails leaves garbage, also on ranks that have yet to hear of the failure.
    A rank that has heard of it takes part in no more.
    """
    uses_gpus = any([wait() for wait in _job.gpu_waits])  # noqa: C419
    _native.check_results()
    return uses_gpus


def verify() -> None:
    """Raises unless all results so far are sound. All ranks call this."""
    wait_for_gpus()
    agree_on_changes(0)


def agree_on_changes(changes: int) -> int:
    """Returns the changes that any rank knows of. All ranks call this."""
    global newest
    highest = array("q", [changes & REMOVED, changes & ADDED, newest])
    start_maximum(highest, "elastic.commit", global_process_set).wait()
    removed, added, newest_anywhere = highest
    # A rank that waited in join() has missed commits, and would otherwise lag for ever.
    if newest:
        newest = newest_anywhere
    return removed | added
