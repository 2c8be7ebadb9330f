"""How the optimizers of a process set agree whose gradients to reduce next.

Ranks need not run the same passes: one may take a branch that skips a whole optimizer, or have no
batch at all. So the optimizers of a process set form a group, and every round starts with a control
allreduce of that group. A rank at the end of a pass requests a round of an optimizer that it
reached. A rank that is about to step takes part in the rounds that the others request, until nobody
requests one. That last control allreduce also reveals gradients that are not the same everywhere,
because an accumulation was cut short or the script changed them, and one more round mends that.

In a group of one, a pass's request and its outcome are known from the start. So the request can be
sent with the first bucket, and its outcome be read after the pass.
"""

from __future__ import annotations

import gc
import threading
import weakref
from array import array
from collections import Counter
from typing import Callable, NamedTuple, Protocol

from horovod.common import _job
from horovod.common._objects import start_maximum
from horovod.common.exceptions import HorovodMismatchError
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.torch._local_edits import unsynchronized_edit

# Above the number of any optimizer that was carried through a reset.
_MADE_SINCE_RESET = 1_000_000

# Shared by the groups of all threads, since their operations must not have the same names either.
_name_uses: Counter[tuple[tuple[int, ...], int, str]] = Counter()


class Member(Protocol):
    number: int
    label: str
    process_set: ProcessSet

    def run_round(self) -> None: ...
    def require_alike_local_edits(self) -> None: ...
    def can_defer(self) -> bool: ...
    def run_deferred_round(self) -> Callable[[], None]: ...
    def is_superseded(self) -> bool: ...
    def rename(self) -> None: ...


class _Control(NamedTuple):
    """A rank's part in a control allreduce, whose result has the maximum of each field.

    A rank that requests a round leaves the other fields at zero. The maximum of a negated field
    gives the minimum, and so shows whether all ranks have the same value.
    """

    requested: int = 0  # The number of an optimizer.
    is_unreduced: int = 0
    has_local_edits: int = 0
    has_caught_up: int = 0
    stepping: int = 0  # The number of an optimizer.
    negated_stepping: int = 0
    checksum: int = 0
    negated_checksum: int = 0


class _Request:
    """A control allreduce that requests a round of `member`, and goes on in the background."""

    def __init__(self, name: str, member: Member) -> None:
        self._sync_epoch = _job.sync_epoch
        self._fields = array("q", _Control(requested=member.number))
        self._operation = start_maximum(self._fields, name, member.process_set, flags=0)

    def is_current(self) -> bool:
        return self._sync_epoch == _job.sync_epoch and _job.current is not None

    def wanted(self) -> int:
        self._operation.wait()
        return _Control._make(self._fields).requested


class OptimizerGroup:
    """The optimizers that one thread has made for one set of ranks, numbered from 1."""

    def __init__(self, ranks: tuple[int, ...]) -> None:
        self.ranks = ranks
        self.name = ""
        self.members: weakref.WeakValueDictionary[int, Member] = weakref.WeakValueDictionary()
        self._count = 0
        self._in_allreduce = threading.Lock()
        self._is_elastic = _job.flag("HOROVOD_ELASTIC")
        self._oldest_first: weakref.WeakValueDictionary[int, Member] = weakref.WeakValueDictionary()
        self._renumbering = threading.Lock()
        # In an elastic job, the init() that the numbers and names belong to.
        self._inits = -1 if self._is_elastic else 0
        self._suffix = ""
        self._early_request: _Request | None = None
        # The request of a round that has been deferred, and the rest of that round.
        self._deferred: tuple[_Request, Callable[[], None]] | None = None

    def name_for(self, given: str) -> str:
        """Two models of one class have the same names, and one pass may reach both."""
        name = given + self._suffix
        _name_uses[self.ranks, self._inits, name] += 1
        uses = _name_uses[self.ranks, self._inits, name]
        return name if uses == 1 else f"{name}#{uses}"

    def add(self, member: Member) -> None:
        self._number(member)
        self._oldest_first[id(member)] = member

    def _number(self, member: Member) -> None:
        self._count += 1
        member.number = self._count
        self.members[self._count] = member
        if self._count == 1:
            self.name = f"{member.label}.control"

    def renumber_after_reset(self) -> None:
        """Makes numbers and names independent of the past, at the first use after a reset.

        A survivor may have made any number of optimizers that a newcomer has not. Those are dead
        by now, or have lost their parameters to a newer one, or are at least older than the rest.
        """
        if not self._is_elastic or self._inits == _job.inits:
            return
        with self._renumbering:
            if self._inits == _job.inits:
                return
            if len(self.members) > 1:
                gc.collect()
            newest_first = list(self._oldest_first.values())[::-1]
            self.members.clear()
            self._count, self._inits, self._suffix = 0, _job.inits, ""
            self._in_allreduce = threading.Lock()  # A failure may have been raised at any line.
            for member in sorted(newest_first, key=lambda member: member.is_superseded()):
                member.rename()
                self._number(member)
            self._count, self._suffix = _MADE_SINCE_RESET, "#new"

    def request_round_early(self, member: Member) -> None:
        """A bucket that is launched ahead keeps the GPU waiting for all ranks' buckets.

        A rank that has no batch sends its own only when it has heard of the round.
        """
        if self._early_request is None or not self._early_request.is_current():
            self._early_request = _Request(self.name, member)

    def finish_pass(self, reached: list[Member]) -> None:
        early, self._early_request = self._early_request, None
        early = early if early is not None and early.is_current() else None
        if len(self.members) == 1 and reached[0].can_defer():
            request = early or _Request(self.name, reached[0])
            self._deferred = request, reached[0].run_deferred_round()
            return
        waiting = {member.number: member for member in reached}
        while waiting:
            if early is not None:
                wanted, early = early.wanted(), None
            else:
                wanted = self._allreduce(reached[0].process_set, _Control(max(waiting))).requested
            self._member(wanted).run_round()
            waiting.pop(wanted, None)

    def finish_deferred(self) -> None:
        """Must come before anything else that the group's members do together."""
        if self._deferred is None:
            return
        request, finish = self._deferred
        if request.is_current():
            self._member(request.wanted())
        self._deferred = None
        if request.is_current():
            finish()

    def synchronize(
        self,
        member: Member,
        unreduced: bool,
        edited: bool,
        checksum: int,
        after_round: Callable[[], int],
    ) -> bool | None:
        """Returns whether all ranks had the same `checksum`, or None if a round made that moot.

        `edited` says that the script has changed unreduced gradients. `after_round` gives the new
        checksum of a rank that has first had to catch up.
        """
        number, has_caught_up = member.number, False
        while True:
            own = _Control(
                is_unreduced=unreduced,
                has_local_edits=edited and not has_caught_up,
                has_caught_up=has_caught_up,
                stepping=number,
                negated_stepping=-number,
                checksum=checksum,
                negated_checksum=-checksum,
            )
            result = self._allreduce(member.process_set, own)
            if not result.requested:
                break
            self._member(result.requested).run_round()
            if result.requested == number:
                unreduced, checksum, has_caught_up = False, after_round(), True
        if result.stepping != -result.negated_stepping:
            raise HorovodMismatchError(
                f"rank {_job.require().rank} is about to step the optimizer of {member.label!r}, "
                "but another rank a different one; all ranks must step optimizers in one order"
            )
        are_alike = result.checksum == -result.negated_checksum
        if result.has_local_edits:
            member.require_alike_local_edits()
        if result.has_caught_up and not result.is_unreduced and not are_alike:
            raise unsynchronized_edit(member.label, "before a rank with fewer passes had them")
        if result.is_unreduced or not are_alike:
            member.run_round()
        return None if result.is_unreduced or (are_alike and has_caught_up) else are_alike

    def _allreduce(self, process_set: ProcessSet, own: _Control) -> _Control:
        if not self._in_allreduce.acquire(blocking=False):
            raise RuntimeError(
                "optimizers that run on several threads must be made on those threads"
            )
        try:
            fields = array("q", own)
            start_maximum(fields, self.name, process_set).wait()
            return _Control._make(fields)
        finally:
            self._in_allreduce.release()

    def _member(self, number: int) -> Member:
        member = self.members.get(number)
        if member is None:
            raise HorovodMismatchError(
                f"another rank's backward pass reached its DistributedOptimizer number {number}, "
                f"which rank {_job.require().rank} does not have"
            )
        return member


class _Groups(threading.local):
    def __init__(self) -> None:
        self.by_ranks: dict[tuple[int, ...], OptimizerGroup] = {}


_groups = _Groups()


def group_of(process_set: ProcessSet) -> OptimizerGroup:
    # The global set is the same set at any size.
    ranks = () if process_set is global_process_set else tuple(process_set.ranks or ())
    if ranks not in _groups.by_ranks:
        _groups.by_ranks[ranks] = OptimizerGroup(ranks)
    return _groups.by_ranks[ranks]
