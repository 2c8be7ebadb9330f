"""What is remembered about each parameter whose gradient is reduced."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from horovod.common._operation import CPU
from horovod.torch._shared_buffers import SharedBuffer


class ReducedGradient:
    """The last reduced gradient of a parameter. Optimizers that share it share this too."""

    __slots__ = ("__weakref__", "current", "grad", "process_set", "terms", "version", "watcher")

    def __init__(self) -> None:
        self.grad: Tensor | None = None
        self.version = 0
        self.current = False  # No step has used it yet.
        self.process_set: int | None = None  # The id of the set that it was reduced over.
        self.terms = 1  # Under Sum, the number of ranks that each hold the whole of it.
        self.watcher: weakref.ref[Any] | None = None  # Whoever has hooks on the parameter.


# By the id of the parameter, which stays alive in each ParamInfo that holds the value.
_reduced_gradients: weakref.WeakValueDictionary[int, ReducedGradient] = (
    weakref.WeakValueDictionary()
)


def watchers_of(params: Iterable[Tensor]) -> set[Any]:
    known = filter(None, map(_reduced_gradients.get, map(id, params)))
    return {watcher() for watcher in {each.watcher for each in known} if watcher} - {None}


class Bucket:
    """Parameters whose gradients travel as one grouped operation."""

    __slots__ = ("device", "infos", "missing", "name", "overlaps", "streams", "waits_before")

    def __init__(self, name: str, infos: list[ParamInfo], device: int, overlaps: bool) -> None:
        self.name = name
        self.infos = infos
        self.device = device
        self.overlaps = overlaps  # It is sent as soon as it is full.
        # Counts down to zero as gradients arrive. Negative when nothing waits for them.
        self.missing = -1
        self.streams: set[int] = set()  # On a GPU, those that produced the gradients.
        # How many GPU operations the last pass had waited for when it sent the bucket, if it did.
        self.waits_before: int | None = None


NO_BUCKET = Bucket("", [], CPU, False)


class ParamInfo:
    """One parameter of one optimizer."""

    def __init__(self, param: Tensor, given_name: str, name: str) -> None:
        self.param = param
        self.given_name = given_name
        self.name = name  # Unique among the optimizers of the process set.
        self.bucket = NO_BUCKET
        self.index = 0  # In the used-parameter mask.
        self.shared_buffer: SharedBuffer | None = None
        self.was_reduced = False
        self.reduced = _reduced_gradients.setdefault(id(param), ReducedGradient())

    def zeros(self) -> Tensor:
        dtype = getattr(self.param, "grad_dtype", None) or self.param.dtype
        return torch.zeros_like(self.param, dtype=dtype)

    def unsum(self) -> None:
        """Turns a summed gradient into this rank's share, so that it can be summed once more."""
        reduced, grad = self.reduced, self.param.grad
        if reduced.terms == 1:
            return
        # After a step, a change in place means that the tensor now holds something else.
        if grad is not None and grad is reduced.grad:  # noqa: SIM102
            if reduced.current or grad._version == reduced.version:
                (grad._values() if grad.is_sparse else grad).data.div_(reduced.terms)
        reduced.terms, reduced.current, reduced.grad = 1, False, None


_storage_users = getattr(torch._C, "_storage_Use_Count", None)
_storage_of = getattr(torch._C, "_storage_address", None)


def sharing_memory(infos: Iterable[ParamInfo]) -> list[ParamInfo]:
    """Those whose gradient's memory may belong to another tensor too; before PyTorch 2.1, all.

    Autograd adopts a view as a gradient without copying it. In `x + position[None]` with a batch of
    one, the gradient of `position` is the very memory that the pass goes on to read as that of `x`.
    """
    return [
        info
        for info in infos
        if (grad := info.param.grad) is not None
        and not grad.is_sparse
        and not (_storage_users and _storage_of and _storage_users(_storage_of(grad)) == 1)
    ]


def _have_distinct_storages(infos: Collection[ParamInfo]) -> bool:
    """Recognises the usual case more quickly than sharing_memory() does."""
    grads = [grad for info in infos if (grad := info.param.grad) is not None and not grad.is_sparse]
    return _storage_of is not None and len(set(map(_storage_of, grads))) == len(grads)


def separate(infos: Collection[ParamInfo]) -> None:
    """Gives gradients that overlap each other their own memory, so they can change in place."""
    if _have_distinct_storages(infos):
        return
    params: list[Any] = [info.param for info in sharing_memory(infos)]
    end = 0
    for param in sorted(params, key=lambda param: param.grad.data_ptr()):
        grad = param.grad
        if grad.data_ptr() < end:
            param.grad = grad.clone()
        else:
            end = grad.data_ptr() + grad.numel() * grad.element_size()
