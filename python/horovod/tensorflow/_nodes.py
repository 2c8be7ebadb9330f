"""Runs one native op, or adds it to the graph that is being built."""

from __future__ import annotations

import functools
import re
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from horovod.common import process_sets
from horovod.common._operation import set_id
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.tensorflow._library import ASYNCHRONOUS, ops
from horovod.tensorflow.util import unwrap_variable

# A process set, as graphs keep it: by its ranks, or () for all. Ids change in an elastic reset.
Ranks = Sequence[int]

_NOT_UNDER_XLA = (
    "{} cannot be compiled by XLA. Remove jit_compile=True from the tf.function (or the Keras "
    "compile()) around it. To keep XLA, compile an inner function that returns the local "
    "gradients, and call the collective, the distributed tape or the optimizer outside that"
)

# The functions that have a join. Their later collectives must stay behind it.
_joining: weakref.WeakSet[Any] = weakref.WeakSet()


def ranks_of(process_set: ProcessSet) -> Ranks:
    if process_set is global_process_set:
        return ()
    set_id(process_set)  # Raises unless the set is registered.
    return tuple(process_set.ranks or ())


def ranks_of_id(process_set_id: int) -> Ranks:
    """Returns () for an id that is not in use, which is then looked up when the graph runs."""
    for ranks, equal_sets in process_sets._registered.items():
        if process_set_id and equal_sets[0].process_set_id == process_set_id:
            return ranks
    return ()


@functools.cache
def _function(op_type: str) -> Any:
    return getattr(ops, re.sub(r"(?<!^)([A-Z])", r"_\1", op_type).lower())


@functools.lru_cache(maxsize=4096)
def _key(name: str) -> Any:
    with tf.device("/cpu:0"):
        return tf.constant(np.frombuffer(name.encode(), np.uint8))


def _default_name(op_type: str, tensors: Sequence[Any]) -> str:
    ends = [tensors[0], tensors[-1]] if "Grouped" in op_type else tensors
    # Eager tensors and Python's values have no name that would be the same on all ranks.
    names = [getattr(tensor, "name", None) for tensor in ends]
    return re.sub(r"[^A-Za-z0-9_]", "_", "_".join([op_type, *filter(None, names)]))


def is_under_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def _refuse_xla(op_type: str) -> None:
    if is_under_xla():
        raise ValueError(_NOT_UNDER_XLA.format(op_type))


def _free_from_program_order(op: Any) -> None:
    """A tf.function runs stateful ops one by one. That would stop collectives from overlapping,
    and deadlock ranks that trace them in different orders. The op is still sure to run."""
    manager = getattr(op.graph, "experimental_acd_manager", None)
    if ASYNCHRONOUS and manager is not None and op.graph not in _joining:
        manager.run_independently(op)


def collective(
    op_type: str,
    tensors: Sequence[Any],
    name: str | None,
    ranks: Ranks,
    ignore_name_scope: bool = False,
    **arguments: Any,
) -> list[Any]:
    """Returns a result for each tensor, and after an alltoall's also the received splits."""
    grouped = "Grouped" in op_type
    inputs = [tf.convert_to_tensor(unwrap_variable(tensor)) for tensor in tensors]
    arguments.update(tensors=inputs if grouped else inputs[0], process_set_ranks=ranks)
    eager = tf.executing_eagerly()
    if eager:
        arguments.update(keys=[_key(name or "")])
    else:
        _refuse_xla(op_type)
        name = re.sub(r"[^A-Za-z0-9_./-]", "_", name) if name else _default_name(op_type, tensors)
        arguments.update(keys=[], name=name, ignore_name_scope=ignore_name_scope)
    results = _function(op_type)(**arguments)
    results = list(results) if isinstance(results, (list, tuple)) else [results]
    if not eager:
        _free_from_program_order(results[0].op)
        _set_shapes(op_type, inputs, results)
    return results


def _set_shapes(op_type: str, inputs: list[Any], results: list[Any]) -> None:
    keeps_rows = op_type.endswith(("Allreduce", "Broadcast"))
    for tensor, result in zip(inputs, results):
        if keeps_rows:
            result.set_shape(tensor.shape)
        elif tensor.shape.rank:
            result.set_shape([None, *tensor.shape[1:]])
    for received_splits in results[len(inputs) :]:
        received_splits.set_shape([None])


def query(op_type: str, name: str | None = None, **attributes: Any) -> Any:
    if tf.executing_eagerly():
        return _function(op_type)(**attributes)
    _refuse_xla(op_type)
    result = _function(op_type)(name=name, **attributes)
    result.set_shape([])
    _free_from_program_order(result.op)
    return result


def size_of(ranks: Ranks) -> Any:
    return query("HorovodSize", process_set_ranks=ranks)


def join() -> Any:
    if tf.executing_eagerly():
        return ops.horovod_join()
    _refuse_xla("HorovodJoin")
    graph = tf.compat.v1.get_default_graph()
    earlier = []
    # All of a function's stateful ops run, whereas a session runs only what it is asked for.
    if graph.building_function:
        earlier = [op for op in graph.get_operations() if op.op_def.is_stateful]
        _joining.add(graph)
    with tf.control_dependencies(earlier):
        result = ops.horovod_join()
    result.set_shape([])
    return result
