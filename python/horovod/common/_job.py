"""What this process knows about the job that it has joined."""

from __future__ import annotations

import os
import re
from typing import Callable, NamedTuple

from horovod import _native

NOT_INITIALIZED = "Horovod has not been initialized; use hvd.init()."


class Job(NamedTuple):
    rank: int
    size: int
    local_rank: int
    local_size: int
    cross_rank: int
    cross_size: int
    is_homogeneous: bool
    dynamic_process_sets: bool
    timeline_enabled: bool


class Membership(NamedTuple):
    """hvd_membership of hvd.h."""

    generation: int
    commit: int
    is_elastic: bool
    synchronise: bool
    changes: int


# None outside init() and shutdown().
current: Job | None = None

# Counts the points at which all ranks are in step again after running different operations: each
# init() and finished join(). What ranks agreed on before the latest one may not be common to all.
sync_epoch = 0

# Counts the init() calls that have joined a job, and start_afresh(). Rank and size change only with
# this.
inits = 0

# Whether a collective may be given an earlier result, in which this rank's input had no part.
may_replay = False

# Called before the runtime stops, for adapters that have queued work. They may be called twice.
before_shutdown: list[Callable[[], None]] = []

# Called on all ranks when a join() has ended. They may be collective.
after_join: list[Callable[[], None]] = []

# Called when all ranks have received an elastic job's state.
after_sync: list[Callable[[], None]] = []

# Called with a field of Job and its value whenever a script asks for one, as it may while tracing.
on_query: list[Callable[[str, int], None]] = []

# Each waits for the work that its framework has queued on GPUs, and says whether it uses any.
gpu_waits: list[Callable[[], bool]] = []


def start_afresh() -> None:
    """Makes the adapters forget what the ranks have agreed on so far."""
    global sync_epoch, inits
    sync_epoch += 1
    inits += 1


def require() -> Job:
    if current is None:
        raise ValueError(NOT_INITIALIZED)
    return current


def query(field: str) -> int:
    value: int = getattr(require(), field)
    for callback in on_query:
        callback(field, value)
    return value


def membership() -> Membership:
    require()
    return Membership(*_native.membership())


def launches_ahead() -> bool:
    """Whether a loop that repeats itself on a GPU may go on before the other ranks confirm that."""
    return float(os.environ.get("HVDRUN_LAUNCH_AHEAD") or 1) != 0


def flag(variable: str) -> bool:
    """As in Horovod, a flag is on when it starts with a positive integer."""
    return re.match(r"\s*\+?0*[1-9]", os.environ.get(variable, "")) is not None
