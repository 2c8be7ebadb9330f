"""How the optimizers of a process set agree whose gradients to reduce next.

Ranks need not run the same passes: one may take a branch that skips a whole optimizer, or have no
batch at all. So the optimizers of a process set form a team, and every round starts with a vote of
that team. A rank at the end of a pass votes for a round of an optimizer that it reached. A rank
that is about to step takes part in the rounds that the others vote for, until a vote shows that
all are about to step. That last vote also reveals gradients that are not the same everywhere,
because an accumulation was cut short or the script changed them, and one more round mends that.

In a team of one, a pass's vote and its outcome are known from the start. So the vote can be cast
with the first bucket, and be read after the pass.
"""

from __future__ import annotations

import gc
import threading
import weakref
from array import array
from collections import Counter
from typing import Callable, Protocol

from horovod.common import _job
from horovod.common._objects import start_maximum
from horovod.common.exceptions import HorovodMismatchError
from horovod.common.process_sets import ProcessSet, global_process_set

_NOBODY = 0
# The rest of the ballot of a rank that is not about to step.
_ABSTAINING = (0, 0, 0, 0, 0)
# Above the number of any optimizer that was carried through a reset.
_MADE_SINCE_RESET = 1_000_000

# Shared by the teams of all threads, since their operations must not have the same names either.
_name_uses: Counter[tuple[tuple[int, ...], int, str]] = Counter()


class Member(Protocol):
    number: int
    label: str
    process_set: ProcessSet

    def run_round(self) -> None: ...
    def can_defer(self) -> bool: ...
    def run_deferred_round(self) -> Callable[[], None]: ...
    def is_superseded(self) -> bool: ...
    def rename(self) -> None: ...


class _Vote:
    """A vote for a round of `member`, which goes on in the background."""

    def __init__(self, name: str, member: Member) -> None:
        self._reunions = _job.reunions
        self._ballot = array("q", [member.number, *_ABSTAINING])
        self._operation = start_maximum(self._ballot, name, member.process_set, flags=0)

    def is_current(self) -> bool:
        return self._reunions == _job.reunions and _job.current is not None

    def wanted(self) -> int:
        self._operation.wait()
        return self._ballot[0]


class Team:
    """The optimizers that one thread has made for one set of ranks, numbered from 1."""

    def __init__(self, ranks: tuple[int, ...]) -> None:
        self.ranks = ranks
        self.name = ""
        self.members: weakref.WeakValueDictionary[int, Member] = weakref.WeakValueDictionary()
        self._count = 0
        self._voting = threading.Lock()
        self._is_elastic = _job.flag("HOROVOD_ELASTIC")
        self._oldest_first: weakref.WeakValueDictionary[int, Member] = weakref.WeakValueDictionary()
        self._renumbering = threading.Lock()
        # In an elastic job, the init() that the numbers and names belong to.
        self._era = -1 if self._is_elastic else 0
        self._suffix = ""
        self._early_vote: _Vote | None = None
        # The vote of a round that has been deferred, and the rest of that round.
        self._deferred: tuple[_Vote, Callable[[], None]] | None = None

    def name_for(self, given: str) -> str:
        """Two models of one class have the same names, and one pass may reach both."""
        name = given + self._suffix
        _name_uses[self.ranks, self._era, name] += 1
        uses = _name_uses[self.ranks, self._era, name]
        return name if uses == 1 else f"{name}#{uses}"

    def enrol(self, member: Member) -> None:
        self._number(member)
        self._oldest_first[id(member)] = member

    def _number(self, member: Member) -> None:
        self._count += 1
        member.number = self._count
        self.members[self._count] = member
        if self._count == 1:
            self.name = f"{member.label}.vote"

    def catch_up(self) -> None:
        """Makes numbers and names independent of the past, at the first use after a reset.

        A survivor may have made any number of optimizers that a newcomer has not. Those are dead
        by now, or have lost their parameters to a newer one, or are at least older than the rest.
        """
        if not self._is_elastic or self._era == _job.inits:
            return
        with self._renumbering:
            if self._era == _job.inits:
                return
            if len(self.members) > 1:
                gc.collect()
            newest_first = list(self._oldest_first.values())[::-1]
            self.members.clear()
            self._count, self._era, self._suffix = 0, _job.inits, ""
            self._voting = threading.Lock()  # A failure may have been raised at any line.
            for member in sorted(newest_first, key=lambda member: member.is_superseded()):
                member.rename()
                self._number(member)
            self._count, self._suffix = _MADE_SINCE_RESET, "#new"

    def vote_early(self, member: Member) -> None:
        """A bucket that is launched ahead keeps the GPU waiting for all ranks' buckets.

        A rank that has no batch sends its own only when it has heard of the round.
        """
        if self._early_vote is None or not self._early_vote.is_current():
            self._early_vote = _Vote(self.name, member)

    def finish_pass(self, reached: list[Member]) -> None:
        early, self._early_vote = self._early_vote, None
        early = early if early is not None and early.is_current() else None
        if len(self.members) == 1 and reached[0].can_defer():
            vote = early or _Vote(self.name, reached[0])
            self._deferred = vote, reached[0].run_deferred_round()
            return
        waiting = {member.number: member for member in reached}
        while waiting:
            if early is not None:
                wanted, early = early.wanted(), None
            else:
                wanted = self._vote(reached[0].process_set, max(waiting), *_ABSTAINING)[0]
            self._member(wanted).run_round()
            waiting.pop(wanted, None)

    def finish_deferred(self) -> None:
        """Must come before anything else that the team's members do together."""
        if self._deferred is None:
            return
        vote, finish = self._deferred
        if vote.is_current():
            self._member(vote.wanted())
        self._deferred = None
        if vote.is_current():
            finish()

    def settle(
        self, member: Member, unreduced: bool, changes: int, after_round: Callable[[], int]
    ) -> bool | None:
        """Returns whether all ranks had the same `changes`, or None if a round made that moot.

        `after_round` gives them anew, for a rank that has first had to catch up.
        """
        is_moot = False
        while True:
            mine = member.number, -member.number, changes, -changes
            wanted, anywhere, *extremes = self._vote(member.process_set, _NOBODY, unreduced, *mine)
            if wanted == _NOBODY:
                break
            self._member(wanted).run_round()
            if wanted == member.number:
                unreduced, changes, is_moot = False, after_round(), True
        if extremes[0] != -extremes[1]:
            raise HorovodMismatchError(
                f"rank {_job.require().rank} is about to step the optimizer of {member.label!r}, "
                "but another rank a different one; all ranks must step optimizers in one order"
            )
        are_alike = extremes[2] == -extremes[3]
        if anywhere or not are_alike:
            member.run_round()
        return None if anywhere or (are_alike and is_moot) else are_alike

    def _vote(self, process_set: ProcessSet, *values: int) -> array[int]:
        if not self._voting.acquire(blocking=False):
            raise RuntimeError(
                "optimizers that run on several threads must be made on those threads"
            )
        try:
            ballot = array("q", values)
            start_maximum(ballot, self.name, process_set).wait()
            return ballot
        finally:
            self._voting.release()

    def _member(self, number: int) -> Member:
        member = self.members.get(number)
        if member is None:
            raise HorovodMismatchError(
                f"another rank's backward pass reached its DistributedOptimizer number {number}, "
                f"which rank {_job.require().rank} does not have"
            )
        return member


class _Teams(threading.local):
    def __init__(self) -> None:
        self.by_ranks: dict[tuple[int, ...], Team] = {}


_teams = _Teams()


def team_of(process_set: ProcessSet) -> Team:
    # The global set is the same set at any size.
    ranks = () if process_set is global_process_set else tuple(process_set.ranks or ())
    if ranks not in _teams.by_ranks:
        _teams.by_ranks[ranks] = Team(ranks)
    return _teams.by_ranks[ranks]
