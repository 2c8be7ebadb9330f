"""Broadcasts of models, optimizers and objects."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from horovod.common import _job, _objects, _parameters
from horovod.common.exceptions import HorovodMismatchError
from horovod.torch._backend import backend, uncompiled

__all__ = [
    "allgather_object",
    "broadcast_object",
    "broadcast_optimizer_state",
    "broadcast_parameters",
]

allgather_object = uncompiled(_objects.allgather_object)
broadcast_object = uncompiled(_objects.broadcast_object)


@uncompiled
def broadcast_parameters(params: Any, root_rank: int) -> None:
    """Overwrites tensors with those of `root_rank`.

    `params` is a dict such as `model.state_dict()`, or an iterable of tensors or of (name, tensor).
    """
    _parameters.broadcast_parameters(backend, torch.Tensor, params, root_rank)


class _Placeholder(NamedTuple):
    """Stands for a tensor in the outline of an optimizer's state."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # Fused optimizers assume that state is laid out like its parameter.
    dtype: torch.dtype
    on_cpu: bool
    sparse: torch.Tensor | None  # Has no fixed size to broadcast into, so it travels here.


def _outline(value: Any, tensors: list[torch.Tensor]) -> Any:
    """Copies `value` with placeholders for its tensors, and appends the dense ones to `tensors`."""
    if isinstance(value, torch.Tensor):
        if not value.is_sparse:
            tensors.append(value)
        sparse = value.cpu() if value.is_sparse else None
        strides = () if value.is_sparse else torch.empty_like(value, device="meta").stride()
        on_cpu = value.device.type == "cpu"
        return _Placeholder(tuple(value.shape), strides, value.dtype, on_cpu, sparse)
    if type(value) is dict:
        return {key: _outline(item, tensors) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_outline(item, tensors) for item in value)
    return value


def _fill(outline: Any, old: Any, device: torch.device, tensors: list[torch.Tensor]) -> Any:
    """The reverse of _outline(). It reuses the tensors of `old` that have the right form."""
    if isinstance(outline, _Placeholder):
        device = torch.device("cpu") if outline.on_cpu else device
        if outline.sparse is not None:
            return outline.sparse.to(device)
        form = (outline.shape, outline.dtype, device, torch.strided)
        fits = torch.is_tensor(old) and (old.shape, old.dtype, old.device, old.layout) == form
        if not fits or old.stride() != outline.strides:
            old = torch.empty_strided(
                outline.shape, outline.strides, dtype=outline.dtype, device=device
            )
        tensors.append(old)
        return old
    if type(outline) is dict:
        olds = old if isinstance(old, dict) else {}
        return {key: _fill(item, olds.get(key), device, tensors) for key, item in outline.items()}
    if type(outline) in (list, tuple):
        olds = dict(enumerate(old)) if isinstance(old, (list, tuple)) else {}
        items = (_fill(item, olds.get(i), device, tensors) for i, item in enumerate(outline))
        return type(outline)(items)
    return outline


def _require_same_groups(optimizer: torch.optim.Optimizer, root_rank: int) -> None:
    sizes = allgather_object([len(g["params"]) for g in optimizer.param_groups], "optimizer.groups")
    for rank, theirs in enumerate(sizes):
        if theirs != sizes[root_rank]:
            raise HorovodMismatchError(
                f"broadcast_optimizer_state: the parameter groups hold {sizes[root_rank]} "
                f"parameters on rank {root_rank}, but {theirs} on rank {rank}"
            )


def _options(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "params"}


@uncompiled
def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer, root_rank: int, model: torch.nn.Module | None = None
) -> None:
    """Gives every rank the state and the options of the optimizer on `root_rank`.

    It takes no step: a rank that lacks state makes it from the root's description. `model` is
    therefore not needed.

    It is enough that the root has loaded a checkpoint. LBFGS is a `ValueError`.
    """
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError("cannot broadcast the state of torch.optim.LBFGS")
    job = _job.require()
    if not 0 <= root_rank < job.size:
        raise ValueError(f"root_rank {root_rank} is not a rank of this job of {job.size}")
    _require_same_groups(optimizer, root_rank)
    params = [param for group in optimizer.param_groups for param in group["params"]]
    tensors: list[torch.Tensor] = []
    outline = None
    if job.rank == root_rank:
        states = [optimizer.state.get(param) for param in params]
        shared = {key: value for key, value in optimizer.state.items() if not torch.is_tensor(key)}
        options = [_options(group) for group in optimizer.param_groups]
        outline = _outline((states, shared, options), tensors)
    states, shared, options = broadcast_object(outline, root_rank, "optimizer.outline")
    if job.rank != root_rank:
        state, device = optimizer.state, params[0].device
        for param, wanted in zip(params, states):
            old = state.pop(param, None)
            if wanted is not None:
                state[param] = _fill(wanted, old, param.device, tensors)
        state.update(_fill(shared, state, device, tensors))
        for group, wanted in zip(optimizer.param_groups, options):
            group.update(_fill(wanted, group, device, tensors))
    broadcast_parameters({f"optimizer.{i}": tensor for i, tensor in enumerate(tensors)}, root_rank)
