"""Knows which variables the ranks train together, and how many steps this rank has taken."""

from __future__ import annotations

import weakref
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar, cast

from horovod._variables import drift
from horovod.common import _job, _replicas
from horovod.common.elastic._commits import is_newcomer

T = TypeVar("T", bound="VariableGroup")

# These two hold the variables that differ between ranks on purpose, by id.
_local: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_in_process_sets: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
# The variables that all ranks have received in a broadcast, by id.
_broadcast: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
# True while a broadcast is known to follow, as during the first execution of Keras's fit().
awaits_broadcast = False
# The groups, by the ids of their variables. The oldest comes first.
_all: dict[tuple[int, ...], VariableGroup] = {}


def mark_local(variable: Any) -> None:
    _local[id(variable)] = variable


def mark_in_process_set(variables: Iterable[Any]) -> None:
    _in_process_sets.update({id(variable): variable for variable in variables})


def mark_broadcast(variables: Iterable[Any]) -> None:
    _broadcast.update({id(variable): variable for variable in variables})


def is_local(variable: Any) -> bool:
    return id(variable) in _local


def is_exempt(variable: Any) -> bool:
    return id(variable) in _local or id(variable) in _in_process_sets


def name_of(variable: Any) -> str:
    return str(getattr(variable, "path", None) or variable.name)


class VariableGroup(ABC):
    """The variables of one reduction over all ranks. It lives as long as all of them do."""

    # The count starts again whenever the ranks meet anew, so all find a check due at one step.
    steps = 0

    def __init__(self, variables: Sequence[Any]) -> None:
        key, registry = tuple(map(id, variables)), _all
        self._references = [
            weakref.ref(each, lambda _: registry.pop(key, None)) for each in variables
        ]
        # Ranks match groups by this label, since their variables may have different names.
        self.label = f"variables.{zlib.crc32(str([tuple(v.shape) for v in variables]).encode()):x}"
        _all[key] = self

    @classmethod
    def of(cls: type[T], variables: Sequence[Any]) -> T:
        return cast(T, _all.get(tuple(map(id, variables)))) or cls(variables)

    @property
    def variables(self) -> list[Any]:
        return [each for reference in self._references if (each := reference()) is not None]

    @abstractmethod
    def checksums(self, variables: Sequence[Any]) -> list[int]:
        """Numbers below 2**62, each the same wherever its variable has the same bits."""

    @abstractmethod
    def dependent_state(self) -> dict[str, Any]:
        """The other variables that a step changes, by keys that all ranks share."""

    def count_step(self) -> None:
        """Collective."""
        self.steps += 1
        self.check_if_due()

    def is_check_due(self) -> bool:
        return _replicas.is_due(self.steps) and not is_newcomer()

    def must_be_equal(self, variable: Any) -> bool:
        # A script may accumulate many passes before its first update, and broadcast after that.
        is_ready = self.steps != _replicas.FIRST_STEP or id(variable) in _broadcast
        return is_ready and not is_exempt(variable) and not awaits_broadcast

    def check_if_due(self) -> None:
        if not self.is_check_due():
            return
        variables = self.variables
        compared = list(filter(self.must_be_equal, variables))
        sums = dict(zip(map(id, compared), self.checksums(compared)))
        drift.compare(
            self.label,
            [name_of(each) for each in variables],
            [sums.get(id(each)) for each in variables],
            lambda index: variables[index].numpy(),
            lambda index, value: variables[index].assign(value),
        )


def all_groups() -> list[VariableGroup]:
    return list(_all.copy().values())


def restart_counts() -> None:
    for each in all_groups():
        each.steps = 0


_job.before_shutdown.append(restart_counts)
_job.after_sync.append(restart_counts)
