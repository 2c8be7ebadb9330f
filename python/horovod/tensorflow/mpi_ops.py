"""The collectives and the run-time queries, for eager mode, tf.function and v1 graphs.

The collectives are native ops, which never take the GIL. They take any numeric or boolean dtype,
and mean what [PyTorch's](horovod.torch.md#collectives) do, gradients included. `broadcast_` and
`join` have no gradient.

**In a `tf.function` or a v1 graph**, collectives match by the node's name with its scopes, which by
default is like `HorovodAllreduce_<input's name>`. Their order is free. Independent ones overlap,
and none holds a thread while it waits, so one inter-op thread is enough. A `tf.function` runs each
of its collectives even if the result is unused. If ranks trace different graphs, give each
collective a `name` with `ignore_name_scope=True`, and pass `use_generic_names=True` to the tape.

**In eager mode**, they match by `name`, or without one by their number. The order must be the same
on all ranks, since each call waits.

Waiting without a thread needs a TensorFlow whose C API has asynchronous kernels, built with GNU's
C++ library, as the tested releases on PyPI are. That is checked at import. Otherwise, or with
`HVDRUN_TENSORFLOW_BLOCKING=1`, a collective holds its thread. Ranks must then trace collectives in
one order, and a v1 graph needs control dependencies between them, or an inter-op thread for each
that can be ready at once. A violation stalls, and is reported by name.

Errors are those of `tf.errors`:

- `FailedPreconditionError`: ranks disagree, `init()` was not called, or `allgather` got a scalar.
- `InvalidArgumentError`: bad splits, root or process set, a name that is in flight, or
  `reducescatter` got a scalar.
- `AbortedError`: `reducescatter` got an op other than `Sum` and `Average`.
- `UnknownError`: a rank is lost, or the job was stopped.

**On GPUs**, a collective waits for all the work that is queued in its GPU's context when TensorFlow
starts it, because TensorFlow's C API does not reveal the stream of its own GPUs. With a driver for
CUDA 12.5 or later the device waits, through `cuCtxRecordEvent`, and TensorFlow goes on queueing the
backward pass. With an older one, a thread of TensorFlow's waits in `cuCtxSynchronize` for each
bucket, and `groups=1` makes that one wait for each step. The ops that use a result start once the
GPU has finished it, so TensorFlow's stream never waits for a collective. The results of `allgather`
and `alltoall` come from TensorFlow's allocator once the ranks have agreed on their size, which
takes a second wait of the same kind.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from horovod._variables import registry, summed
from horovod.common._arguments import check_adasum
from horovod.common._basics import *  # noqa: F403
from horovod.common._basics import __all__ as _basic_names
from horovod.common._collectives import choose_op
from horovod.common._operation import Average
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.tensorflow import _gradients, _nodes, _replicas, _sparse
from horovod.tensorflow.compression import Compression
from horovod.tensorflow.util import REDUCED, no_autograph, on_device, unwrap_variable

__all__ = [
    "allgather",
    "allreduce",
    "alltoall",
    "broadcast",
    "broadcast_",
    "grouped_allgather",
    "grouped_allreduce",
    "grouped_reducescatter",
    "join",
    "local_rank_op",
    "local_size_op",
    "process_set_included_op",
    "rank_op",
    "reducescatter",
    "size_op",
]
__all__ += _basic_names

_gradients.register()


class _ReduceSpec(NamedTuple):
    op: int
    prescale: float
    postscale: float
    name: str | None
    process_set: ProcessSet
    ignore_name_scope: bool = False


def _reduce(
    op_type: str, tensors: Sequence[Any], device: str, compression: Any, spec: _ReduceSpec
) -> list[Any]:
    check_adasum(spec.op, spec.process_set)
    with on_device(device):
        pairs = [compression.compress(unwrap_variable(tensor)) for tensor in tensors]
        results = _nodes.collective(
            op_type,
            [tensor for tensor, _ in pairs],
            spec.name,
            _nodes.ranks_of(spec.process_set),
            spec.ignore_name_scope,
            reduce_op=spec.op,
            prescale_factor=float(spec.prescale),
            postscale_factor=float(spec.postscale),
        )
        return [compression.decompress(result, ctx) for result, (_, ctx) in zip(results, pairs)]


def _reduce_slices(slices: list[Any], device: str, spec: _ReduceSpec) -> list[Any]:
    if spec.prescale != 1 or spec.postscale != 1:
        raise NotImplementedError("IndexedSlices take no prescale_factor or postscale_factor")
    ranks = _nodes.ranks_of(spec.process_set)
    with on_device(device):
        return _sparse.allreduce(slices, spec.op, spec.name, ranks, spec.ignore_name_scope)


def _size(tensor: Any) -> int | None:
    return None if isinstance(tensor, tf.IndexedSlices) else tensor.shape.num_elements()


def _mark_reduced(results: list[Any], op: int, process_set: ProcessSet) -> list[Any]:
    """An optimizer that is given these does not reduce them again."""
    summed.record(op, process_set.process_set_id, map(_size, results))
    ranks = _nodes.ranks_of(process_set)
    for result in results:
        setattr(result, REDUCED, ranks)
    return results


@no_autograph
def allreduce(
    tensor: Any,
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
) -> Any:
    """Returns the reduction of all members' tensors or IndexedSlices, by default their average.

    `tf.IndexedSlices` are gathered, and give what the dense tensors would: in integer and 16-bit
    types the rows of each index are merged. They take `Sum` or `Average`, and no scale factor.
    `compression` is `Compression.none`, `.fp16` or `.bf16`.
    """
    op = choose_op(average, op)
    spec = _ReduceSpec(op, prescale_factor, postscale_factor, name, process_set, ignore_name_scope)
    if isinstance(tensor, tf.IndexedSlices):
        results = _reduce_slices([tensor], device_sparse, spec)
    else:
        results = _reduce("HorovodAllreduce", [tensor], device_dense, compression, spec)
    return _mark_reduced(results, op, process_set)[0]


@no_autograph
def grouped_allreduce(
    tensors: Iterable[Any],
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    name: str | None = None,
) -> list[Any]:
    """Reduces several tensors as one operation, and any IndexedSlices among them as another."""
    op = choose_op(average, op)
    spec = _ReduceSpec(op, prescale_factor, postscale_factor, name, process_set, ignore_name_scope)
    tensors = list(tensors)
    slices = [tensor for tensor in tensors if isinstance(tensor, tf.IndexedSlices)]
    dense = [tensor for tensor in tensors if not isinstance(tensor, tf.IndexedSlices)]
    if slices:
        slices = _reduce_slices(slices, device_sparse, spec)
    if dense:
        dense = _reduce("HorovodGroupedAllreduce", dense, device_dense, compression, spec)
    results = (
        iter(_mark_reduced(dense, op, process_set)),
        iter(_mark_reduced(slices, op, process_set)),
    )
    return [next(results[isinstance(tensor, tf.IndexedSlices)]) for tensor in tensors]


@no_autograph
def allgather(
    tensor: Any,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Concatenates all members' tensors on dimension 0, which may differ between them."""
    ranks = _nodes.ranks_of(process_set)
    return _nodes.collective("HorovodAllgather", [tensor], name, ranks, ignore_name_scope)[0]


@no_autograph
def grouped_allgather(
    tensors: Iterable[Any],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Gathers several tensors as one operation."""
    tensors, ranks = list(tensors), _nodes.ranks_of(process_set)
    if not tensors:
        return []
    return _nodes.collective("HorovodGroupedAllgather", tensors, name, ranks, ignore_name_scope)


@no_autograph
def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns the tensor of `root_rank`, which is a rank of the job even within a set."""
    ranks = _nodes.ranks_of(process_set)
    return _nodes.collective(
        "HorovodBroadcast", [tensor], name, ranks, ignore_name_scope, root_rank=root_rank
    )[0]


@no_autograph
def broadcast_(
    variables: Iterable[Any],
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Overwrites the variables with those of `root_rank`, and returns their new values."""
    variables = [unwrap_variable(variable) for variable in variables]
    for variable in variables:
        if not isinstance(variable, tf.Variable):
            raise ValueError(f"only variables can be overwritten, not {type(variable).__name__}")
    if not variables:
        return []
    if process_set is global_process_set:
        registry.mark_broadcast(variables)
    values = _nodes.collective(
        "HorovodGroupedBroadcast",
        variables,
        name,
        _nodes.ranks_of(process_set),
        root_rank=root_rank,
    )
    assignments = [
        variable.assign(value, read_value=False) for variable, value in zip(variables, values)
    ]
    if tf.executing_eagerly():
        return values
    with tf.control_dependencies(assignments):
        return list(tf.identity_n(values))


@no_autograph
def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Sends `splits[j]` rows to member j. With `splits` it also returns the counts received."""
    rows = []
    if splits is not None:
        splits = tf.convert_to_tensor(splits, dtype_hint=tf.int32)
        if not splits.dtype.is_integer:
            raise TypeError(f"splits must be integers, not {splits.dtype.name}")
        rows = [tf.cast(splits, tf.int64)]
    ranks = _nodes.ranks_of(process_set)
    output, received_splits = _nodes.collective(
        "HorovodAlltoall", [tensor], name, ranks, ignore_name_scope, splits=rows
    )
    return output if splits is None else (output, received_splits)


@no_autograph
def reducescatter(
    tensor: Any,
    device_dense: str = "",
    compression: Any = Compression.none,
    op: int = Average,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Any:
    """Reduces all members' tensors, and returns this member's share of the rows."""
    spec = _ReduceSpec(op, prescale_factor, postscale_factor, name, process_set, ignore_name_scope)
    return _reduce("HorovodReducescatter", [tensor], device_dense, compression, spec)[0]


@no_autograph
def grouped_reducescatter(
    tensors: Iterable[Any],
    device_dense: str = "",
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Any]:
    """Reduces and scatters several tensors as one operation."""
    tensors = list(tensors)
    if not tensors:
        return []
    spec = _ReduceSpec(op, prescale_factor, postscale_factor, None, process_set)
    return _reduce("HorovodGroupedReducescatter", tensors, device_dense, compression, spec)


@no_autograph
def join(device: int = -1) -> Any:
    """Takes part in the others' allreduces until all ranks have joined; returns the last.

    What a distributed tape or optimizer trains is then the same on all ranks again. `device` has no
    effect, since TensorFlow places the op.

    A rank that missed steps gets the variables, the optimizer state and the moving statistics of
    one that missed none. The join fails if it cannot find those variables: in a v1 graph if it was
    created before the training op, and elsewhere if a rank joins before its first step.
    """
    return _replicas.after_join(_nodes.join())


def _query_set(op_type: str, process_set_id: int, name: str | None) -> Any:
    if process_set_id is None:
        raise ValueError("the process set is not registered, so it has no id")
    ranks = _nodes.ranks_of_id(process_set_id)
    return _nodes.query(op_type, name, process_set_id=process_set_id, process_set_ranks=ranks)


@no_autograph
def size_op(process_set_id: int = 0, name: str | None = None) -> Any:
    """The size of a process set when the op runs, which follows an elastic job's resets."""
    return _query_set("HorovodSize", process_set_id, name)


@no_autograph
def process_set_included_op(process_set_id: int = 0, name: str | None = None) -> Any:
    """1 if this rank is a member when the op runs, else 0; -1 before init(), -3 for no such set."""
    return _query_set("HorovodProcessSetIncluded", process_set_id, name)


@no_autograph
def local_size_op(name: str | None = None) -> Any:
    """local_size() when the op runs."""
    return _nodes.query("HorovodLocalSize", name)


@no_autograph
def rank_op(name: str | None = None) -> Any:
    """rank() when the op runs."""
    return _nodes.query("HorovodRank", name)


@no_autograph
def local_rank_op(name: str | None = None) -> Any:
    """local_rank() when the op runs."""
    return _nodes.query("HorovodLocalRank", name)
