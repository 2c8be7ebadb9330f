"""Collectives on bytes and on Python objects, which need no framework."""

from __future__ import annotations

import itertools
import pickle
from array import array
from typing import Any

import cloudpickle

from horovod import _native
from horovod.common import _job
from horovod.common._operation import (
    ALLGATHER,
    ALLREDUCE,
    BROADCAST,
    CPU,
    DTYPE_CODES,
    WAIT_FOLLOWS,
    Input,
    Max,
    Sum,
    set_id,
)
from horovod.common.process_sets import ProcessSet, global_process_set

_DTYPES = {"B": DTYPE_CODES["uint8"], "q": DTYPE_CODES["int64"]}
# Sent in place of a size, so that the other ranks raise too instead of waiting.
_UNPICKLABLE = -1


def _start(
    kind: int,
    values: array[int],
    output: array[int] | None,
    name: str,
    process_set: ProcessSet,
    *options: Any,
    flags: int = WAIT_FOLLOWS,
) -> _native.Operation:
    inputs: list[Input] = [
        (values, values.buffer_info()[0], (len(values),), _DTYPES[values.typecode], CPU)
    ]
    outputs = None
    if output is not None:
        outputs = [(output, output.buffer_info()[0], len(output) * output.itemsize)]
    return _native.submit(kind, inputs, outputs, name, set_id(process_set), flags, CPU, 0, *options)


def start_maximum(
    values: array[int], name: str, process_set: ProcessSet, flags: int = WAIT_FOLLOWS
) -> _native.Operation:
    """Replaces each value with its maximum over the members."""
    return _start(ALLREDUCE, values, None, name, process_set, Max, flags=flags)


def broadcast_in_place(values: array[int], name: str) -> None:
    """Replaces the values with those of rank 0."""
    _start(BROADCAST, values, None, name, global_process_set, Sum, 1.0, 1.0, 0).wait()


def _pickle(obj: object) -> tuple[array[int], int, Exception | None]:
    try:
        data = array("B", cloudpickle.dumps(obj))
    except Exception as error:
        return array("B"), _UNPICKLABLE, error
    return data, len(data), None


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns the object of `root_rank`, which cloudpickle must be able to serialise."""
    name = name or "object"
    is_root = _job.current is not None and _job.current.rank == root_rank
    data, length, error = _pickle(obj) if is_root else (array("B"), 0, None)
    size = array("q", [length])
    _start(BROADCAST, size, None, f"{name}.sz", process_set, Sum, 1.0, 1.0, root_rank).wait()
    if size[0] == _UNPICKLABLE:
        raise error or pickle.PicklingError(f"rank {root_rank} could not pickle {name!r}")
    own = data
    if not is_root or size[0] != length:
        data = array("B", [0]) * size[0]
    elif _job.may_replay:
        data = own[:]
    _start(BROADCAST, data, None, f"{name}.t", process_set, Sum, 1.0, 1.0, root_rank).wait()
    return obj if is_root and (data is own or data == own) else pickle.loads(data)


def allgather_object(obj: Any, name: str | None = None) -> list[Any]:
    """Returns the objects of all ranks, in rank order."""
    return allgather_within(global_process_set, obj, name)


def allgather_within(process_set: ProcessSet, obj: Any, name: str | None) -> list[Any]:
    name = name or "object"
    data, length, error = _pickle(obj)
    sizes = array("q", [0]) * len(process_set.ranks or ())
    _start(ALLGATHER, array("q", [length]), sizes, f"{name}.sz", process_set).wait()
    if _UNPICKLABLE in sizes:
        culprit = (process_set.ranks or ())[sizes.index(_UNPICKLABLE)]
        raise error or pickle.PicklingError(f"rank {culprit} could not pickle {name!r}")
    gathered = array("B", [0]) * sum(sizes)
    _start(ALLGATHER, data, gathered, f"{name}.t", process_set).wait()
    view = memoryview(gathered)
    ends = itertools.accumulate(sizes)
    return [pickle.loads(view[end - size : end]) for size, end in zip(sizes, ends)]
