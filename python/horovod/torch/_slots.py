"""What is remembered about each parameter whose gradient is reduced."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from horovod.common._operation import CPU
from horovod.torch._homes import Home


class Stamp:
    """The last reduced gradient of a parameter. Optimizers that share it share this too."""

    __slots__ = ("__weakref__", "current", "grad", "process_set", "terms", "version", "watcher")

    def __init__(self) -> None:
        self.grad: Tensor | None = None
        self.version = 0
        self.current = False  # No step has used it yet.
        self.process_set: int | None = None  # The id of the set that it was reduced over.
        self.terms = 1  # Under Sum, the number of ranks that each hold the whole of it.
        self.watcher: weakref.ref[Any] | None = None  # Whoever has hooks on the parameter.


# By the id of the parameter, which stays alive in the slots that hold the stamp.
_stamps: weakref.WeakValueDictionary[int, Stamp] = weakref.WeakValueDictionary()


def watchers_of(params: Iterable[Tensor]) -> set[Any]:
    stamps = filter(None, map(_stamps.get, map(id, params)))
    return {watcher() for watcher in {stamp.watcher for stamp in stamps} if watcher} - {None}


class Bucket:
    """Parameters whose gradients travel as one grouped operation."""

    __slots__ = ("device", "missing", "name", "overlaps", "slots", "streams", "waits_before")

    def __init__(self, name: str, slots: list[Slot], device: int, overlaps: bool) -> None:
        self.name = name
        self.slots = slots
        self.device = device
        self.overlaps = overlaps  # It is sent as soon as it is full.
        # Counts down to zero as gradients arrive. Negative when nothing waits for them.
        self.missing = -1
        self.streams: set[int] = set()  # On a GPU, those that produced the gradients.
        # How many GPU operations the last pass had waited for when it sent the bucket, if it did.
        self.waits_before: int | None = None


NO_BUCKET = Bucket("", [], CPU, False)


class Slot:
    """One parameter of one optimizer."""

    __slots__ = ("bucket", "given_name", "home", "name", "param", "place", "stamp", "was_reduced")

    def __init__(self, param: Tensor, given_name: str, name: str) -> None:
        self.param = param
        self.given_name = given_name
        self.name = name  # Unique among the optimizers of the process set.
        self.bucket = NO_BUCKET
        self.place = 0  # In the census.
        self.home: Home | None = None
        self.was_reduced = False
        self.stamp = _stamps.setdefault(id(param), Stamp())

    def zeros(self) -> Tensor:
        dtype = getattr(self.param, "grad_dtype", None) or self.param.dtype
        return torch.zeros_like(self.param, dtype=dtype)

    def unsum(self) -> None:
        """Turns a summed gradient into this rank's share, so that it can be summed once more."""
        stamp, grad = self.stamp, self.param.grad
        if stamp.terms == 1:
            return
        # After a step, a change in place means that the tensor now holds something else.
        if grad is not None and grad is stamp.grad:  # noqa: SIM102
            if stamp.current or grad._version == stamp.version:
                (grad._values() if grad.is_sparse else grad).data.div_(stamp.terms)
        stamp.terms, stamp.current, stamp.grad = 1, False, None


_storage_users = getattr(torch._C, "_storage_Use_Count", None)
_storage_of = getattr(torch._C, "_storage_address", None)


def sharing_memory(slots: Iterable[Slot]) -> list[Slot]:
    """Those whose gradient's memory may belong to another tensor too; before PyTorch 2.1, all.

    Autograd adopts a view as a gradient without copying it. In `x + position[None]` with a batch of
    one, the gradient of `position` is the very memory that the pass goes on to read as that of `x`.
    """
    return [
        slot
        for slot in slots
        if (grad := slot.param.grad) is not None
        and not grad.is_sparse
        and not (_storage_users and _storage_of and _storage_users(_storage_of(grad)) == 1)
    ]


def _have_distinct_storages(slots: Collection[Slot]) -> bool:
    """The usual case, which is quicker to recognise."""
    grads = [grad for slot in slots if (grad := slot.param.grad) is not None and not grad.is_sparse]
    return _storage_of is not None and len(set(map(_storage_of, grads))) == len(grads)


def separate(slots: Collection[Slot]) -> None:
    """Gives gradients that overlap each other their own memory, so they can change in place."""
    if _have_distinct_storages(slots):
        return
    params: list[Any] = [slot.param for slot in sharing_memory(slots)]
    end = 0
    for param in sorted(params, key=lambda param: param.grad.data_ptr()):
        grad = param.grad
        if grad.data_ptr() < end:
            param.grad = grad.clone()
        else:
            end = grad.data_ptr() + grad.numel() * grad.element_size()
