"""The collectives, with the arguments of Horovod's MXNet module.

Each has ended when it returns, so `priority`, a hint to MXNet's scheduler, has no effect.

They take dense `mx.nd` and `mx.np` arrays, and mean what [PyTorch's](horovod.torch.md#collectives)
do. Ranks must make their calls in one order, and a reduction does not overlap the backward pass, as
it does in Horovod. GPU arrays go to NCCL on CUDA's default stream.

Errors are `MXNetError` as well as `HorovodInternalError` or `ValueError`. As in Horovod, operations
have no gradients, and there is no Adasum, `join` or elastic state.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from horovod.common._collectives import Collectives, choose_op
from horovod.common._operation import Adasum, Average, Sum
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.mxnet._backend import backend, mxnet_errors

__all__ = [
    "allgather",
    "allreduce",
    "allreduce_",
    "alltoall",
    "broadcast",
    "broadcast_",
    "grouped_allgather",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_reducescatter",
    "reducescatter",
]

_api = Collectives(backend)


def _reduction(op: int, prescale: float, postscale: float, process_set: ProcessSet) -> Any:
    if op == Adasum:
        raise AssertionError("horovod.mxnet does not support Adasum")
    return {
        "op": op,
        "prescale_factor": prescale,
        "postscale_factor": postscale,
        "process_set": process_set,
    }


def _scattering(op: int, prescale: float, postscale: float, process_set: ProcessSet) -> Any:
    if op not in (Average, Sum):
        raise AssertionError(f"reducescatter's op must be Average or Sum, not {op!r}")
    return _reduction(op, prescale, postscale, process_set)


@mxnet_errors()
def allreduce(
    tensor: Any,
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: int | None = None,
) -> Any:
    """Returns the reduction of all members' arrays, by default their average."""
    spec = _reduction(choose_op(average, op), prescale_factor, postscale_factor, process_set)
    return _api.allreduce(tensor, name=name, **spec)


@mxnet_errors()
def allreduce_(
    tensor: Any,
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: int | None = None,
) -> Any:
    """allreduce() in place."""
    spec = _reduction(choose_op(average, op), prescale_factor, postscale_factor, process_set)
    return _api.allreduce_(tensor, name=name, **spec)


@mxnet_errors()
def grouped_allreduce(
    tensors: Sequence[Any],
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: int | None = None,
) -> list[Any]:
    """Reduces several arrays as one operation."""
    spec = _reduction(choose_op(average, op), prescale_factor, postscale_factor, process_set)
    return list(_api.grouped_allreduce(tensors, name=name, **spec))


@mxnet_errors()
def grouped_allreduce_(
    tensors: Sequence[Any],
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: int | None = None,
) -> list[Any]:
    """grouped_allreduce() in place."""
    spec = _reduction(choose_op(average, op), prescale_factor, postscale_factor, process_set)
    return list(_api.grouped_allreduce_(tensors, name=name, **spec))


@mxnet_errors()
def allgather(
    tensor: Any,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Concatenates all members' arrays on dimension 0, which may differ between them."""
    return _api.allgather(tensor, name, process_set)


@mxnet_errors()
def grouped_allgather(
    tensors: Sequence[Any],
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Gathers several arrays as one operation."""
    return list(_api.grouped_allgather(tensors, name, process_set))


@mxnet_errors()
def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns the array of `root_rank`, which is a rank of the job even within a set."""
    return _api.broadcast(tensor, root_rank, name, process_set)


@mxnet_errors()
def broadcast_(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """broadcast() in place."""
    return _api.broadcast_(tensor, root_rank, name, process_set)


@mxnet_errors()
def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Sends `splits[j]` rows to member j. With `splits` it also returns the counts received."""
    return _api.alltoall(tensor, splits, name, process_set)


@mxnet_errors()
def reducescatter(
    tensor: Any,
    op: int = Average,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Any:
    """Reduces all members' arrays, and returns this member's share of the rows."""
    spec = _scattering(op, prescale_factor, postscale_factor, process_set)
    return _api.reducescatter(tensor, name=name, **spec)


@mxnet_errors()
def grouped_reducescatter(
    tensors: Sequence[Any],
    op: int = Average,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Any]:
    """Reduces and scatters several arrays as one operation."""
    spec = _scattering(op, prescale_factor, postscale_factor, process_set)
    return list(_api.grouped_reducescatter(tensors, name=name, **spec))
