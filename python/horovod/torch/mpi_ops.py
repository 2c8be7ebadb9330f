"""Collectives on PyTorch tensors."""

from __future__ import annotations

from typing import Callable

import torch

from horovod.common import _handles, _submit
from horovod.common._basics import *  # noqa: F403
from horovod.common._operation import Average, set_size
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.torch._autograd import DifferentiableCollectives
from horovod.torch._backend import F, backend, uncompiled


def _export(function: F) -> F:
    """Makes a function of this module, which pickle can then find by name."""
    exported = uncompiled(function)
    exported.__module__, exported.__qualname__ = __name__, function.__name__
    return exported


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
join = _export(_api.join)
barrier = _export(_api.barrier)
poll = _export(_handles.poll)
synchronize = _export(_handles.synchronize)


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
