"""Subsets of the job's ranks that run collectives among themselves.

```python
evens = hvd.ProcessSet([0, 2])
hvd.init(process_sets=[evens])  # The same list on every rank.
if evens.included():
    total = hvd.allreduce(x, op=hvd.Sum, process_set=evens)
```

`global_process_set` has all ranks. On the CPU, sets progress independently of each other.
`shutdown()` drops all sets but the global one.

In an elastic job a set is its rank numbers. It survives a reset, and new workers get it, whether it
was passed to `init()` or added later. While the job is too small for a set, its `process_set_id` is
None and using it is a `ValueError`. It returns when the job grows. Adding a set that has survived
is no error, so the decorated function may add its own.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any, Callable

from horovod import _native
from horovod.common import _job

__all__ = ["ProcessSet", "add_process_set", "global_process_set", "remove_process_set"]


def _is_communicator(value: object) -> bool:
    return hasattr(value, "Get_rank")


class ProcessSet:
    """A set of ranks. Pass it to init() or add_process_set() before using it in an operation.

    It has the attributes `ranks` and `process_set_id`, which is None until it is registered. In
    `init(process_sets=...)` it may also be made from an mpi4py communicator. After `comm.Split`,
    each rank passes its own part, and all the parts are registered.
    """

    def __init__(self, ranks_or_comm: Iterable[int] | Any) -> None:
        self.process_set_id: int | None = None
        self.ranks: list[int] | None = None
        self.mpi_comm: Any = None
        if _is_communicator(ranks_or_comm):
            self.mpi_comm = ranks_or_comm
            return
        try:
            self.ranks = sorted(operator.index(rank) for rank in ranks_or_comm)
        except TypeError:
            raise ValueError(
                f"a ProcessSet takes integer ranks or an mpi4py communicator, not {ranks_or_comm!r}"
            ) from None

    def size(self) -> int | None:
        """The number of members, or None if the set is not registered."""
        if self.process_set_id is None or self.ranks is None:
            return None
        _job.query("size")
        return len(self.ranks)

    def rank(self) -> int | None:
        """The caller's rank among the members, or None if the set is not registered."""
        if self.process_set_id is None or self.ranks is None:
            return None
        rank = _job.query("rank")
        if rank not in self.ranks:
            raise ValueError(f"rank {rank} is not a member of {self}")
        return self.ranks.index(rank)

    def included(self) -> bool | None:
        """Whether the caller is a member."""
        return None if self.ranks is None else _job.require().rank in self.ranks

    def __repr__(self) -> str:
        return (
            f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks}, "
            f"mpi_comm={self.mpi_comm})"
        )

    def __reduce__(self) -> str | tuple[Any, ...]:
        if self is global_process_set:
            return "global_process_set"
        # An id lasts only until the next init(), so a copy must find the set by its ranks.
        return super().__reduce__() if self.mpi_comm is not None else (_find, (self.ranks,))


global_process_set = ProcessSet([])
global_process_set.process_set_id = 0

# The objects that stand for each registered set other than the global one, by its ranks.
_registered: dict[tuple[int, ...], list[ProcessSet]] = {}

# In a reset of an elastic job, survivors and newcomers run different code, so they cannot change
# sets together. Until all reach _resume(), changes touch only `_registered`.
_postponing = False
_POSTPONED_ID = -1
# The sets that came through the last reset. The code that added one may now run again.
_inherited: set[tuple[int, ...]] = set()


def _find(ranks: list[int]) -> ProcessSet:
    twins = _registered.get(tuple(ranks))
    return twins[0] if twins else ProcessSet(ranks)


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Registers a set. Every rank of the job calls this, member or not.

    It takes a set or a list of ranks, returns the set, and needs `init(process_sets="dynamic")` or
    `HOROVOD_DYNAMIC_PROCESS_SETS=1`.
    """
    _require_dynamic()
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    if process_set.mpi_comm is not None:
        raise NotImplementedError("add_process_set() takes ranks, not an MPI communicator")
    ranks = _checked_ranks(process_set)
    if not _may_repeat(ranks) and (ranks in _registered or _is_everyone(ranks)):
        raise ValueError(f"a process set of the ranks {process_set.ranks} already exists")
    _inherited.discard(ranks)
    _bind(process_set, ranks)
    return process_set


def remove_process_set(process_set: ProcessSet) -> bool:
    """Unregisters a set. Every rank of the job calls this. False if there was none to remove."""
    ranks, set_id = tuple(process_set.ranks or ()), process_set.process_set_id
    if not set_id and process_set not in _registered.get(ranks, ()):
        return False
    _require_dynamic()
    if set_id and set_id != _POSTPONED_ID:
        _native.remove_process_set(set_id)
    _inherited.discard(ranks)
    for twin in (process_set, *_registered.pop(ranks, ())):
        twin.process_set_id = None
    return True


def _require_dynamic() -> None:
    if not _job.require().dynamic_process_sets:
        raise ValueError(
            'process sets can change only after hvd.init(process_sets="dynamic"), '
            "or with HOROVOD_DYNAMIC_PROCESS_SETS=1"
        )


def _is_everyone(ranks: tuple[int, ...]) -> bool:
    return list(ranks) == global_process_set.ranks


def _may_repeat(ranks: tuple[int, ...]) -> bool:
    """Whether these ranks may have been valid at another size of the job."""
    return _postponing or ranks in _inherited


def _checked_ranks(process_set: ProcessSet) -> tuple[int, ...]:
    ranks, size = tuple(process_set.ranks or ()), _job.require().size
    is_malformed = not ranks or len(set(ranks)) < len(ranks) or ranks[0] < 0
    if is_malformed or (ranks[-1] >= size and not _may_repeat(ranks)):
        raise ValueError(
            f"a process set needs distinct ranks from 0 to {size - 1}, not {list(ranks)}"
        )
    return ranks


def _new_id(ranks: tuple[int, ...]) -> int | None:
    """Only after a resize can a set have all the ranks of the job, or ranks beyond them."""
    if _postponing:
        return _POSTPONED_ID
    if ranks[-1] >= _job.require().size:
        return None
    return 0 if _is_everyone(ranks) else _native.add_process_set(ranks)


def _bind(process_set: ProcessSet, ranks: tuple[int, ...]) -> None:
    twins = _registered.get(ranks)
    if twins is None:
        process_set.process_set_id = _new_id(ranks)
        _registered[ranks] = [process_set]
    elif process_set not in twins:
        process_set.process_set_id = twins[0].process_set_id
        twins.append(process_set)


def _register_static(process_sets: list[ProcessSet]) -> None:
    """Registers init()'s distinct sets, and only then objects to any repeated one."""
    seen = set()
    repeated = []
    for process_set in process_sets:
        if process_set is global_process_set:
            continue
        ranks = _checked_ranks(process_set)
        if ranks in seen or (_is_everyone(ranks) and not _may_repeat(ranks)):
            repeated.append(list(ranks))
        else:
            seen.add(ranks)
            _bind(process_set, ranks)
    if repeated:
        raise ValueError(
            f"init() was given a process set twice, or a copy of the global one: {repeated}"
        )


def _set_all_ids(set_id: int | None) -> None:
    for twins in _registered.values():
        for process_set in twins:
            process_set.process_set_id = set_id


def _forget_all() -> None:
    if not _postponing:
        _set_all_ids(None)
        _registered.clear()
        _inherited.clear()


def _postpone() -> None:
    """Carries the sets through shutdown() and init(), unusable until _resume()."""
    global _postponing
    _postponing = True
    _set_all_ids(_POSTPONED_ID)


def _resume(share: Callable[[Any], Any]) -> None:
    """Gives every rank the sets of rank 0, whose value `share` returns. All ranks call this."""
    global _postponing
    if not _postponing:
        return
    wanted = share(list(_registered))
    _set_all_ids(None)
    kept = {ranks: _registered.get(ranks) or [ProcessSet(ranks)] for ranks in wanted}
    for known in (_registered, _inherited):
        known.clear()
    _registered.update(kept)
    _inherited.update(kept)
    _postponing = False
    for ranks, twins in kept.items():
        set_id = _new_id(ranks)
        for process_set in twins:
            process_set.process_set_id = set_id
