"""Collectives on PyTorch tensors."""

from __future__ import annotations

from typing import Callable

import torch

from horovod.common import _handles, _submit
from horovod.common._basics import *  # noqa: F403
from horovod.common._operation import Average, set_size
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.torch import _joining
from horovod.torch._autograd import DifferentiableCollectives
from horovod.torch._backend import backend, uncompiled

_api = DifferentiableCollectives(backend)
allreduce = uncompiled(_api.allreduce)
allreduce_ = uncompiled(_api.allreduce_)
allreduce_async = uncompiled(_api.allreduce_async)
allreduce_async_ = uncompiled(_api.allreduce_async_)
grouped_allreduce = uncompiled(_api.grouped_allreduce)
grouped_allreduce_ = uncompiled(_api.grouped_allreduce_)
grouped_allreduce_async = uncompiled(_api.grouped_allreduce_async)
grouped_allreduce_async_ = uncompiled(_api.grouped_allreduce_async_)
allgather = uncompiled(_api.allgather)
allgather_async = uncompiled(_api.allgather_async)
grouped_allgather = uncompiled(_api.grouped_allgather)
grouped_allgather_async = uncompiled(_api.grouped_allgather_async)
broadcast = uncompiled(_api.broadcast)
broadcast_ = uncompiled(_api.broadcast_)
broadcast_async = uncompiled(_api.broadcast_async)
broadcast_async_ = uncompiled(_api.broadcast_async_)
alltoall = uncompiled(_api.alltoall)
alltoall_async = uncompiled(_api.alltoall_async)
reducescatter = uncompiled(_api.reducescatter)
reducescatter_async = uncompiled(_api.reducescatter_async)
grouped_reducescatter = uncompiled(_api.grouped_reducescatter)
grouped_reducescatter_async = uncompiled(_api.grouped_reducescatter_async)
barrier = uncompiled(_api.barrier)
poll = uncompiled(_handles.poll)
synchronize = uncompiled(_handles.synchronize)


@uncompiled
def join(device: int = -1) -> int:
    """Adds zeros to the others' allreduces until all ranks have joined, and returns the last.

    What a DistributedOptimizer trains is then the same on all ranks again.
    """
    steps = _joining.steps_so_far()
    last = _api.join(device)
    _joining.catch_up(last, steps)
    return last


@uncompiled
def sparse_allreduce_async(
    tensor: torch.Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], torch.Tensor]:
    """Starts to sum or average a sparse COO tensor. Call the result to get it, uncoalesced."""
    if not tensor.is_sparse:
        raise ValueError(f"{name or 'the tensor'} is not a sparse COO tensor; use allreduce()")
    shape, size = tensor.shape, set_size(process_set)
    indices, values = (
        _submit.allgather(backend, [part], name and f"{name}.{suffix}", process_set, 0)
        for part, suffix in ((tensor._indices().t(), "indices"), (tensor._values(), "values"))
    )

    @uncompiled
    def finish() -> torch.Tensor:
        [all_indices], [all_values] = indices.results(), values.results()
        if op == Average:
            all_values = all_values / size
        return _sparse_tensor(all_indices.t(), all_values, shape)

    return finish


def _sparse_tensor(indices: torch.Tensor, values: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    # Unless it is told whether to check the indices, a recent PyTorch warns that it does not.
    if hasattr(torch.sparse, "check_sparse_tensor_invariants"):
        return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False)
    return torch.sparse_coo_tensor(indices, values, shape)
