"""What an elastic job keeps through a reset.

In a reset each survivor runs `restore()` (after a failure only), `shutdown()`, `init()`, `reset()`
and the reset callbacks. Then all ranks run `sync()`, save the result, and call the decorated
function again. If workers have only left in good order, all states are still equal, and nothing is
sent.

Rank 0 sends the state, and is the most senior worker with the newest commit. If only departing
workers have the state, one stays for another generation to hand it over. A host that is cut off
hands nothing over: what it alone has saved is a `commit()` that returned on no rank.

Plain values, such as a counter, a running sum or a random key, are rank 0's after a reset. The
exception is a value that a survivor has changed inside the decorated function, and not in a reset
callback. That stays the survivor's own, unless it has missed rank 0's last commit. What a lost
worker alone had is lost, so allreduce a sum before the commit if it must be exact. A process set's
parameters come from a member, and Adasum's moments stay with each rank.
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Callable

from horovod.common import _basics, _job, _objects
from horovod.common.elastic import _commits, _in_place, _layout, _per_rank
from horovod.common.exceptions import HorovodMismatchError, HostsUpdatedInterrupt

if TYPE_CHECKING:
    from horovod.common.elastic._durable import DurableCommits

# No keyword can have this name.
_MARKS = "objects in place"


class State:
    """Subclasses say how to save, restore and synchronise what they hold."""

    # True while run() synchronises the state as it stands. It saves the outcome itself.
    _in_recovery = False
    # Ranks on which both are equal have saved their states at the same point of the script.
    _last_sync = _saves_since_sync = 0
    _durable: DurableCommits | None = None  # With --snapshot-dir.
    # The attributes that save() has assigned so far, which is where a subclass keeps its copies.
    _saved_names: frozenset[str] = frozenset()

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
        """Adds functions to call after each reset, once rank and size have their new values.

        They take no arguments. They run on the survivors only, and the new workers then get their
        state, unless they [call collectives](#run_fn).
        """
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
        """Saves the state, and then lets hosts come and go. All ranks call this.

        It adds one small allreduce to the copy. Within an accumulation it reduces the gradients so
        far, and keeps them with the optimizer, so no rank's samples are lost.

        On CPUs, a commit that has returned on one rank is held by all. A GPU operation can fail
        after its wait has returned, so on GPUs a commit waits for the device, has all ranks confirm
        the step, and only then copies. A `TorchState`'s copy stays on the GPU, and while it is made
        there are two.
        """
        self._combine_ranks()
        if _commits.wait_for_gpus():
            changes = self._agree_on_changes()
            self._save_commit()
            _interrupt_for(changes)
        else:
            # In this order, a commit that has returned on one rank is held by all.
            self._save_commit()
            self.check_host_updates()

    def check_host_updates(self) -> None:
        """Raises HostsUpdatedInterrupt on all ranks if hosts are waiting to come or go.

        It is `commit()` without the copy, for use between costly commits.
        """
        self._combine_ranks()
        _interrupt_for(self._agree_on_changes())

    def save(self) -> None:
        """Keeps a copy of the state in memory.

        If it raises, the previous commit stays whole. For that, and for snapshots, a subclass must
        assign new copies to attributes, and change no old copy.
        """
        raise NotImplementedError

    def restore(self) -> None:
        """Goes back to the saved copy."""
        raise NotImplementedError

    def sync(self) -> None:
        """Gives every rank the state of rank 0."""
        raise NotImplementedError

    def reset(self) -> None:
        """Adapts the state to a new rank and size."""

    def _combine_ranks(self) -> None:
        """Collective: makes what rightly differs between ranks, such as partial sums, the same."""

    def _agree_on_changes(self) -> int:
        changes = _job.membership().changes
        while self._notices:
            changes |= self._notices.pop()
        return _commits.agree_on_changes(changes)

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
        attributes, old = before[0]
        assigned = {k for k, value in attributes.items() if k not in old or old[k] is not value}
        self._saved_names |= assigned

    def _save_commit(self) -> None:
        self._save_whole()
        _commits.advance()
        if self._durable is not None:
            self._durable.store(self)

    def _layout(self) -> _layout.Layout:
        """What a snapshot must agree in, as of the last save."""
        return _layout.of_values(self._export())

    def _objects_in_place(self) -> dict[str, Any]:
        return {}

    def _export(self) -> dict[str, Any]:
        """The saved copy, for a snapshot."""
        return {name: vars(self)[name] for name in self._saved_names}

    def _import(self, exported: dict[str, Any]) -> None:
        """Replaces the saved copy, for restore() to go back to."""
        vars(self).update(exported)
        self._saved_names |= exported.keys()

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
    """Makes an attribute of each keyword. The values must be able to be copied and pickled.

    Models and the like, at any depth in them, are restored in place. With `run_fn` and
    `horovod.numpy` it needs no framework.
    """

    def __init__(
        self,
        bcast_object: Callable[..., Any] = _objects.broadcast_object,
        get_rank: Callable[[], int] = _basics.rank,
        **kwargs: Any,
    ) -> None:
        super().__init__(bcast_object, get_rank)
        self._nested: dict[str, _in_place.Handler] = {}  # As of the last save.
        self._synced: _per_rank.Checksums = {}  # Of each value when it last came from rank 0.
        self._before_callbacks: _per_rank.Checksums = {}
        self._nested = self._find_nested(kwargs)
        self._saved_state = self._copies(kwargs)
        self._assign(kwargs)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...

    def save(self) -> None:
        values = self._current()
        self._nested = self._find_nested(values)
        self._saved_state = self._copies(values)
        for handler in self._all_handlers().values():
            handler.save()
        self._saves_since_sync += 1

    def restore(self) -> None:
        for handler in self._all_handlers().values():
            handler.restore()
        self._assign(self._copies(self._saved_state))

    def sync(self) -> None:
        """Assigns rank 0's saved values or, in a recovery, its current ones."""
        if self._in_recovery:
            own, values = self._own_names(), self._current()
            values = self._sync(values, self._find_nested(values))
            shared = {name: value for name, value in values.items() if name not in own}
            if self._rank() != 0:
                self._assign(shared)
            self._synced.update(self._checksums({name: getattr(self, name) for name in shared}))
        else:
            self._saved_state = self._sync(self._saved_state, self._nested)
            self._assign(self._copies(self._saved_state))

    def on_reset(self) -> None:
        self._reset_handlers(self._all_handlers(self._find_nested(self._current())).values())
        self._before_callbacks = self._checksums(self._current())
        super().on_reset()

    def _own_names(self) -> set[str]:
        """Collective. A rank that has missed rank 0's last commit has only outdated values."""
        position = self._last_sync, self._saves_since_sync
        is_level = _objects.broadcast_object(position, 0, "elastic.position") == position
        if not is_level or not self._last_sync or not self._before_callbacks:
            return set()
        now = self._checksums(self._current())
        return _per_rank.own_names(self._synced, self._before_callbacks, now)

    def _checksums(self, values: dict[str, Any]) -> _per_rank.Checksums:
        in_place = {id(handler.value) for handler in self._find_nested(values).values()}
        return _per_rank.checksums(values, in_place)

    def _combine_ranks(self) -> None:
        for _, handler in sorted(self._all_handlers().items()):
            getattr(handler, "_combine_ranks", lambda: None)()

    def _reset_handlers(self, handlers: Collection[_in_place.Handler]) -> None:
        for handler in handlers:
            handler._on_reset()

    def _own_handlers(self) -> Mapping[str, _in_place.Handler]:
        """Those of attributes that a subclass keeps out of `_saved_state`."""
        return {}

    def _find_nested(self, values: dict[str, Any]) -> dict[str, _in_place.Handler]:
        known = {id(handler.value): handler for handler in self._all_handlers().values()}
        return _in_place.find(values, known) if _in_place.finders else {}

    def _all_handlers(
        self, nested: dict[str, _in_place.Handler] | None = None
    ) -> dict[str, _in_place.Handler]:
        """Each handler once, by its first path."""
        handlers = dict(self._own_handlers())
        own = set(map(id, handlers.values()))
        nested = self._nested if nested is None else nested
        return handlers | {path: each for path, each in nested.items() if id(each) not in own}

    def _sync(self, values: dict[str, Any], nested: dict[str, _in_place.Handler]) -> dict[str, Any]:
        """Synchronises all handlers, and returns rank 0's values around this rank's objects."""
        handlers = self._all_handlers(nested)
        paths = sorted(handlers | nested)
        if paths != (wanted := _objects.broadcast_object(paths, 0, "elastic.names")):
            raise HorovodMismatchError(
                f"the state of rank 0 restores {wanted} in place, but that of rank "
                f"{_basics.rank()} {paths}; give every rank's state the same keywords"
            )
        for path in sorted(handlers):
            handlers[path].sync()
        if not nested:
            return self._broadcast(values)
        # Each object travels as a list of its path, which keeps its identity through pickling.
        marks = {id(handler.value): [path] for path, handler in nested.items()}
        values = {name: self._copy(value, dict(marks)) for name, value in values.items()}
        values = self._broadcast({**values, _MARKS: list(marks.values())})
        objects = {id(mark): nested[mark[0]].value for mark in values[_MARKS]}
        return {k: self._copy(value, dict(objects)) for k, value in values.items() if k != _MARKS}

    def _savers(self) -> list[object]:
        return [self, *self._all_handlers().values()]

    def _layout(self) -> _layout.Layout:
        objects = self._objects_in_place()
        layout = {name: "a value" for name in self._saved_state if not name.startswith("_horovod")}
        layout |= _layout.of_values(self._saved_state, set(map(id, objects.values())))
        for path, handler in self._all_handlers().items():
            layout[path] = "restored in place"
            layout |= {path + step: text for step, text in handler._layout().items()}
        return layout

    def _objects_in_place(self) -> dict[str, Any]:
        return {path: handler.value for path, handler in self._all_handlers().items()}

    def _export(self) -> dict[str, Any]:
        own = ("_nested", "_saved_state", "_saves_since_sync", *self._own_handlers())
        return {
            "values": self._saved_state,
            "handlers": {path: each._export() for path, each in self._all_handlers().items()},
            "attributes": {k: value for k, value in super()._export().items() if k not in own},
        }

    def _import(self, exported: dict[str, Any]) -> None:
        handlers = self._all_handlers()
        if added := exported["handlers"].keys() - handlers.keys():
            raise ValueError(
                f"the state has got its {min(added)!r} only in training; add it before"
            )
        for path, saved in exported["handlers"].items():
            handlers[path]._import(saved)
        self._saved_state = exported["values"]
        super()._import(exported["attributes"])

    def _current(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._saved_state}

    def _assign(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            setattr(self, name, value)

    def _broadcast(self, values: dict[str, Any]) -> dict[str, Any]:
        return dict(self._bcast_object(values))

    def _copy(self, value: Any, replacements: dict[int, Any]) -> Any:
        """A deep copy, but for the objects whose ids `replacements` has."""
        return copy.deepcopy(value, replacements)

    def _copies(self, values: dict[str, Any]) -> dict[str, Any]:
        kept = {id(handler.value): handler.value for handler in self._nested.values()}
        copies = {}
        for name, value in values.items():
            try:
                copies[name] = self._copy(value, dict(kept))
            except TypeError as error:
                raise TypeError(f"the state's {name!r} cannot be copied: {error}") from error
        return copies
