"""Broadcasts a model's tensors."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Callable

from horovod.common import _submit
from horovod.common._operation import WAIT_FOLLOWS, Backend, T
from horovod.common.exceptions import HorovodMismatchError
from horovod.common.process_sets import global_process_set


def wait_for_all(waits: Iterable[Callable[[], T]]) -> list[T]:
    """Lets every operation end before it raises a mismatch, so that their names are free again."""
    results, mismatches = [], []
    for wait in waits:
        try:
            results.append(wait())
        except HorovodMismatchError as error:
            mismatches.append(error)
    if mismatches:
        raise mismatches[0]
    return results


def broadcast_parameters(
    backend: Backend[T], tensor_type: type[T], params: Any, root_rank: int
) -> None:
    if isinstance(params, Mapping):
        params = params.items()
    if not isinstance(params, Iterable) or isinstance(params, (tensor_type, str)):
        raise ValueError(f"params must be a dict or a list of tensors, not {type(params).__name__}")
    entries = [entry if isinstance(entry, tuple) else (None, entry) for entry in params]
    for entry in entries:
        if len(entry) != 2 or not isinstance(entry[1], tensor_type):
            raise ValueError(f"params must hold tensors or (name, tensor) pairs, not {entry!r}")
    operations = []
    for key, tensor in entries:
        name = None if key is None else str(key)
        operations.append(
            _submit.broadcast(
                backend, [tensor], True, name, global_process_set, WAIT_FOLLOWS, root_rank
            )
        )
    wait_for_all(pending.results for pending in operations)
