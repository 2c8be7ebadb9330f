"""Collectives on PyTorch tensors."""

from __future__ import annotations

from typing import Callable

import torch

from horovod.common import _handles, _submit
from horovod.common._basics import *  # noqa: F403
from horovod.common._basics import __all__ as _basic_names
from horovod.common._exports import F, as_function
from horovod.common._messages import Messages
from horovod.common._operation import Average, Sum, set_size
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.torch import _joining
from horovod.torch._autograd import DifferentiableCollectives, DifferentiableRootedCollectives
from horovod.torch._backend import backend, uncompiled

__all__ = [
    "allgather",
    "allgather_async",
    "allreduce",
    "allreduce_",
    "allreduce_async",
    "allreduce_async_",
    "alltoall",
    "alltoall_async",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_async",
    "broadcast_async_",
    "gather",
    "gather_async",
    "grouped_allgather",
    "grouped_allgather_async",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_allreduce_async",
    "grouped_allreduce_async_",
    "grouped_reducescatter",
    "grouped_reducescatter_async",
    "join",
    "poll",
    "recv",
    "recv_async",
    "reduce",
    "reduce_",
    "reduce_async",
    "reduce_async_",
    "reducescatter",
    "reducescatter_async",
    "scatter",
    "scatter_async",
    "send",
    "send_async",
    "sparse_allreduce_async",
    "synchronize",
]
__all__ += _basic_names

# In other types, the ranks' shares would lose more than a dense reduction's one rounding.
_WIDE = torch.float32, torch.float64, torch.complex64, torch.complex128


def _export(method: F) -> F:
    return uncompiled(as_function(method, __name__))


_api = DifferentiableCollectives(backend)
allreduce = _export(_api.allreduce)
allreduce_ = _export(_api.allreduce_)
allreduce_async = _export(_api.allreduce_async)
allreduce_async_ = _export(_api.allreduce_async_)
grouped_allreduce = _export(_api.grouped_allreduce)
grouped_allreduce_ = _export(_api.grouped_allreduce_)
grouped_allreduce_async = _export(_api.grouped_allreduce_async)
grouped_allreduce_async_ = _export(_api.grouped_allreduce_async_)
allgather = _export(_api.allgather)
allgather_async = _export(_api.allgather_async)
grouped_allgather = _export(_api.grouped_allgather)
grouped_allgather_async = _export(_api.grouped_allgather_async)
broadcast = _export(_api.broadcast)
broadcast_ = _export(_api.broadcast_)
broadcast_async = _export(_api.broadcast_async)
broadcast_async_ = _export(_api.broadcast_async_)
alltoall = _export(_api.alltoall)
alltoall_async = _export(_api.alltoall_async)
reducescatter = _export(_api.reducescatter)
reducescatter_async = _export(_api.reducescatter_async)
grouped_reducescatter = _export(_api.grouped_reducescatter)
grouped_reducescatter_async = _export(_api.grouped_reducescatter_async)
barrier = _export(_api.barrier)
poll = uncompiled(_handles.poll)
synchronize = uncompiled(_handles.synchronize)

_rooted_api = DifferentiableRootedCollectives(backend)
reduce = _export(_rooted_api.reduce)
reduce_ = _export(_rooted_api.reduce_)
reduce_async = _export(_rooted_api.reduce_async)
reduce_async_ = _export(_rooted_api.reduce_async_)
gather = _export(_rooted_api.gather)
gather_async = _export(_rooted_api.gather_async)
scatter = _export(_rooted_api.scatter)
scatter_async = _export(_rooted_api.scatter_async)

_message_api = Messages(backend)
send = _export(_message_api.send)
send_async = _export(_message_api.send_async)
recv = _export(_message_api.recv)
recv_async = _export(_message_api.recv_async)


@uncompiled
def join(device: int = -1) -> int:
    """Adds zeros to the others' allreduces until all ranks have joined, and returns the last.

    What a DistributedOptimizer trains is then the same on all ranks again.

    Call it on a rank that has run out of data. A rank that missed steps gets the parameters,
    optimizer state, schedulers, `GradScaler` and buffers of the last rank to join. `Average` still
    divides by all ranks, and the others' collectives of other kinds fail. `device` is the GPU for
    the zeros, and need not exist if no rank uses one.
    """
    steps = _joining.steps_so_far()
    last = _api.join(device)
    _joining.catch_up(last, steps)
    return last


@uncompiled
def sparse_allreduce_async(
    tensor: torch.Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], torch.Tensor]:
    """Starts to sum or average a sparse COO tensor. Call the result to get it.

    The result equals the dense one, and may be uncoalesced.
    """
    if not tensor.is_sparse:
        raise ValueError(f"{name or 'the tensor'} is not a sparse COO tensor; use allreduce()")
    if op not in (Average, Sum):
        raise ValueError(
            f"{name or 'the tensor'} is sparse, so it takes only op=Sum or op=Average; make it "
            "dense with to_dense(), or with sparse_as_dense=True"
        )
    shape, divisor = tensor.shape, set_size(process_set) if op == Average else 1
    indices, values = (
        _submit.allgather(backend, [part], name and f"{name}.{suffix}", process_set, 0)
        for part, suffix in ((tensor._indices().t(), "indices"), (tensor._values(), "values"))
    )

    @uncompiled
    def finish() -> torch.Tensor:
        [all_indices], [all_values] = indices.results(), values.results()
        if all_values.dtype not in _WIDE:
            return _merged(all_indices.t(), all_values, shape, divisor)
        shares = all_values if divisor == 1 else all_values / divisor
        return _sparse_tensor(all_indices.t(), shares, shape)

    return finish


def _merged(
    indices: torch.Tensor, values: torch.Tensor, shape: torch.Size, divisor: int
) -> torch.Tensor:
    """Adds up the values of each index and divides them, in a wider type, as allreduce() does."""

    def add_up(parts: torch.Tensor) -> torch.Tensor:
        return _sparse_tensor(indices, parts, shape).coalesce()

    if values.is_floating_point():
        total = add_up(values.float())
        merged = total._values() / divisor
    else:
        # The sum of the values may overflow, but not that of their quotients.
        quotients = torch.div(values.long(), divisor, rounding_mode="floor")
        total, rest = add_up(quotients), add_up(values.long() - quotients * divisor)._values()
        merged = total._values() + torch.div(rest, divisor, rounding_mode="floor")
        merged += (merged < 0) & (rest % divisor != 0)  # A dense average is rounded towards zero.
    return _sparse_tensor(total._indices(), merged.to(values.dtype), shape)


def _sparse_tensor(indices: torch.Tensor, values: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    # Unless it is told whether to check the indices, a recent PyTorch warns that it does not.
    if hasattr(torch.sparse, "check_sparse_tensor_invariants"):
        return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False)
    return torch.sparse_coo_tensor(indices, values, shape)
