"""The integer handles of asynchronous operations."""

from __future__ import annotations

import itertools
from typing import Any, Callable

from horovod.common._operation import Pending
from horovod.common.exceptions import HorovodInternalError

# Each operation, and the function that turns its results into what synchronize() returns.
_pending: dict[int, tuple[Pending[Any], Callable[[list[Any]], Any]]] = {}
_numbers = itertools.count(1)


def add(pending: Pending[Any], present: Callable[[list[Any]], Any]) -> int:
    handle = next(_numbers)
    _pending[handle] = pending, present
    return handle


def poll(handle: int) -> bool:
    """Whether synchronize(handle) would return, or raise, at once."""
    entry = _pending.get(handle)
    if entry is None:
        raise ValueError(f"handle {handle} does not exist, or has been synchronized")
    return entry[0].operation.poll()


def synchronize(handle: int) -> Any:
    """Waits for an asynchronous operation and returns its result. None for an unknown handle."""
    entry = _pending.get(handle)
    if entry is None:
        return None
    pending, present = entry
    # A wait that a signal handler interrupts leaves the handle valid.
    try:
        results = pending.results()
    except (HorovodInternalError, ValueError):
        _pending.pop(handle, None)
        raise
    _pending.pop(handle, None)
    return present(results)


def forget_all() -> None:
    global _numbers
    _pending.clear()
    _numbers = itertools.count(1)
