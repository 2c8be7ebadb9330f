"""What an elastic job keeps through a reset."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Callable

from horovod.common import _basics, _job, _objects
from horovod.common.elastic import _commits
from horovod.common.exceptions import HostsUpdatedInterrupt


class State:
    """Subclasses say how to save, restore and synchronise what they hold."""

    # True while run() synchronises the state as it stands. It saves the outcome itself.
    _in_recovery = False

    def __init__(
        self,
        bcast_object: Callable[..., Any] = _objects.broadcast_object,
        get_rank: Callable[[], int] = _basics.rank,
    ) -> None:
        self._bcast_object = bcast_object
        self._rank = get_rank
        self._reset_callbacks: list[Callable[[], Any]] = []
        self._notices: list[int] = []

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], Any]]) -> None:
        """Adds functions to call after each reset, once rank and size have their new values."""
        self._reset_callbacks.extend(callbacks)

    def on_reset(self) -> None:
        """Called on the survivors of a reset, before the state is synchronised."""
        self._notices.clear()
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def on_hosts_updated(self, timestamp: float, update_res: int) -> None:
        """Asks for a reset at the next check: 1 means hosts were removed, 2 added, 3 both."""
        self._notices.append(int(update_res))

    def commit(self) -> None:
        """Saves the state, and then lets hosts come and go. All ranks call this."""
        if _commits.wait_for_gpus():
            changes = self._agree_on_changes()
            self._save_whole()
            _commits.advance()
            _interrupt_for(changes)
        else:
            # In this order, a commit that has returned on one rank is held by all.
            self._save_whole()
            _commits.advance()
            self.check_host_updates()

    def check_host_updates(self) -> None:
        """Raises HostsUpdatedInterrupt on all ranks if hosts are waiting to come or go."""
        _interrupt_for(self._agree_on_changes())

    def save(self) -> None:
        """Keeps a copy of the state in memory."""
        raise NotImplementedError

    def restore(self) -> None:
        """Goes back to the saved copy."""
        raise NotImplementedError

    def sync(self) -> None:
        """Gives every rank the state of rank 0."""
        raise NotImplementedError

    def reset(self) -> None:
        """Adapts the state to a new rank and size."""

    def _agree_on_changes(self) -> int:
        changes = _job.membership().changes
        while self._notices:
            changes |= self._notices.pop()
        return _commits.vote(changes)

    def _savers(self) -> list[object]:
        """The objects in whose attributes save() keeps its copies."""
        return [self]

    def _save_whole(self) -> None:
        """A save() that raises leaves the old copies, provided that it only assigns attributes."""
        before = [(vars(saver), dict(vars(saver))) for saver in self._savers()]
        try:
            self.save()
        except BaseException:
            for attributes, old in before:
                attributes.update(old)
            raise

    def _save_verified(self) -> None:
        """Saves what a sync has delivered. All ranks call this."""
        _commits.verify()
        self._save_whole()


def _interrupt_for(changes: int) -> None:
    if changes:
        # The state will go on as it stands, so it must be sound.
        _commits.verify()
        raise HostsUpdatedInterrupt(skip_sync=changes == _commits.REMOVED)


class ObjectState(State):
    """Makes an attribute of each keyword. The values must be able to be copied and pickled."""

    def __init__(
        self,
        bcast_object: Callable[..., Any] = _objects.broadcast_object,
        get_rank: Callable[[], int] = _basics.rank,
        **kwargs: Any,
    ) -> None:
        super().__init__(bcast_object, get_rank)
        self._saved_state = self._copies(kwargs)
        self._assign(kwargs)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...

    def save(self) -> None:
        self._saved_state = self._copies(self._current())

    def restore(self) -> None:
        self._assign(self._copies(self._saved_state))

    def sync(self) -> None:
        """Assigns rank 0's saved values or, in a recovery, its current ones."""
        if self._in_recovery:
            values = self._broadcast(self._current())
            if self._rank() != 0:
                self._assign(values)
        else:
            self._saved_state = self._broadcast(self._saved_state)
            ObjectState.restore(self)

    def _current(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._saved_state}

    def _assign(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            setattr(self, name, value)

    def _broadcast(self, values: dict[str, Any]) -> dict[str, Any]:
        return dict(self._bcast_object(values))

    def _copy(self, value: Any) -> Any:
        return copy.deepcopy(value)

    def _copies(self, values: dict[str, Any]) -> dict[str, Any]:
        copies = {}
        for name, value in values.items():
            try:
                copies[name] = self._copy(value)
            except TypeError as error:
                raise TypeError(f"the state's {name!r} cannot be copied: {error}") from error
        return copies
