"""Subsets of the job's ranks that run collectives among themselves."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

from horovod import _native
from horovod.common import _job

__all__ = ["ProcessSet", "add_process_set", "global_process_set", "remove_process_set"]


def _is_communicator(value: object) -> bool:
    return hasattr(value, "Get_rank")


class ProcessSet:
    """A set of ranks. Pass it to init() or add_process_set() before using it in an operation."""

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
        _job.require()
        return len(self.ranks)

    def rank(self) -> int | None:
        """The caller's place among the members, or None if the set is not registered."""
        if self.process_set_id is None or self.ranks is None:
            return None
        rank = _job.require().rank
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
        return "global_process_set" if self is global_process_set else super().__reduce__()


global_process_set = ProcessSet([])
global_process_set.process_set_id = 0

# The objects that stand for each registered set other than the global one, by its ranks.
_registered: dict[tuple[int, ...], list[ProcessSet]] = {}


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Registers a set. Every rank of the job calls this, member or not."""
    _require_dynamic()
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    if process_set.mpi_comm is not None:
        raise NotImplementedError("add_process_set() takes ranks, not an MPI communicator")
    ranks = _checked_ranks(process_set)
    if ranks in _registered or process_set.ranks == global_process_set.ranks:
        raise ValueError(f"a process set of the ranks {process_set.ranks} already exists")
    _bind(process_set, ranks)
    return process_set


def remove_process_set(process_set: ProcessSet) -> bool:
    """Unregisters a set. Every rank of the job calls this. False if there was none to remove."""
    if not process_set.process_set_id:
        return False
    _require_dynamic()
    _native.remove_process_set(process_set.process_set_id)
    for twin in (process_set, *_registered.pop(tuple(process_set.ranks or ()), ())):
        twin.process_set_id = None
    return True


def _require_dynamic() -> None:
    if not _job.require().dynamic_process_sets:
        raise ValueError(
            'process sets can change only after hvd.init(process_sets="dynamic"), '
            "or with HOROVOD_DYNAMIC_PROCESS_SETS=1"
        )


def _checked_ranks(process_set: ProcessSet) -> tuple[int, ...]:
    ranks, size = tuple(process_set.ranks or ()), _job.require().size
    if not ranks or len(set(ranks)) < len(ranks) or ranks[0] < 0 or ranks[-1] >= size:
        raise ValueError(
            f"a process set needs distinct ranks from 0 to {size - 1}, not {list(ranks)}"
        )
    return ranks


def _bind(process_set: ProcessSet, ranks: tuple[int, ...]) -> None:
    twins = _registered.get(ranks)
    if twins is None:
        process_set.process_set_id = _native.add_process_set(ranks)
        _registered[ranks] = [process_set]
    elif process_set not in twins:
        process_set.process_set_id = twins[0].process_set_id
        twins.append(process_set)


def _register_static(process_sets: list[ProcessSet]) -> None:
    """Registers init()'s distinct sets, and only then objects to any repeated one."""
    seen = {tuple(global_process_set.ranks or ())}
    repeated = []
    for process_set in process_sets:
        if process_set is global_process_set:
            continue
        ranks = _checked_ranks(process_set)
        if ranks in seen:
            repeated.append(list(ranks))
        else:
            seen.add(ranks)
            _bind(process_set, ranks)
    if repeated:
        raise ValueError(
            f"init() was given a process set twice, or a copy of the global one: {repeated}"
        )


def _forget_all() -> None:
    for twins in _registered.values():
        for process_set in twins:
            process_set.process_set_id = None
    _registered.clear()
