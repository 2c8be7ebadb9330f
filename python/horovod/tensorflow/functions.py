"""Broadcasts of variables, and collectives on Python objects.

The functions on objects run at once, in any mode, and add nothing to a graph.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, Callable

import tensorflow as tf

from horovod.common import _objects
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.tensorflow.mpi_ops import broadcast_
from horovod.tensorflow.util import cut_by_size, no_autograph, static_bytes, unwrap_variable

__all__ = [
    "allgather_object",
    "broadcast_global_variables",
    "broadcast_object",
    "broadcast_object_fn",
    "broadcast_variables",
]

# New values arrive beside the old ones, and a model may not fit in memory twice.
_BYTES_AT_ONCE = 64 << 20


@no_autograph
def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    inplace: bool = False,
) -> Any:
    """Gives the variables the values of `root_rank`: at once, or in a graph by the op returned."""
    variables = [unwrap_variable(variable) for variable in variables]
    sizes = [static_bytes(each) if isinstance(each, tf.Variable) else 0 for each in variables]
    done: list[Any] = []
    for run in cut_by_size(enumerate(sizes), _BYTES_AT_ONCE):
        with tf.control_dependencies(done):
            some = [variables[index] for index in run]
            done = broadcast_(some, root_rank, f"variables_{run[0]}", process_set)[:1]
    return tf.group(*done)


def broadcast_global_variables(root_rank: int) -> Any:
    """Returns an op that broadcasts all global variables of the v1 graph."""
    if tf.executing_eagerly():
        raise RuntimeError(
            "eager mode has no list of global variables; "
            "use hvd.broadcast_variables(model.variables, root_rank)"
        )
    return broadcast_variables(tf.compat.v1.global_variables(), root_rank)


# Objects go to the runtime directly, so these need no session and add nothing to a graph.


@no_autograph
def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns the object of `root_rank`, which cloudpickle must be able to serialise."""
    return _objects.broadcast_object(obj, root_rank, name, process_set)


def broadcast_object_fn(
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Callable[[Any], Any]:
    """Returns broadcast_object() as a function of the object alone."""
    return functools.partial(
        broadcast_object, root_rank=root_rank, name=name, process_set=process_set
    )


@no_autograph
def allgather_object(
    obj: Any,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Returns the objects of all members, in rank order."""
    return _objects.allgather_within(process_set, obj, name)
