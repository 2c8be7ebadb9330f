"""Shared memory for large gradients, in which the ranks of a host reduce them without copies.

Autograd makes each gradient in new memory, so moving it costs a copy. The reduction saves most of
that. The gain is that the allocator hands the same few pages to the next gradient, instead of
fetching a whole model's worth from the kernel in every step.

A script must not be able to tell. So only a gradient that nobody has seen yet is moved, and a
buffer is used again only when no tensor is left that refers to it.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import weakref
from typing import Any

import torch
from torch import Tensor

from horovod import _native
from horovod.common.exceptions import HorovodInternalError
from horovod.torch import _engine

# Moving a gradient of fewer bytes costs more than it saves.
_MIN_GRADIENT_BYTES = 256 << 10
# With fewer bytes of gradients in all, the allocator keeps their pages anyway.
_MIN_BLOCK_BYTES = 32 << 20
# Two options from malloc.h, and the highest M_MMAP_THRESHOLD that glibc accepts.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _LARGEST_IN_HEAP = -1, -3, 32 << 20
_MALLOC_VARIABLES = ("TRIM_THRESHOLD", "MMAP_THRESHOLD", "TOP_PAD", "MMAP_MAX")
_kept_bytes = 0


class SharedBuffer:
    """The part of a shared block that is kept for the gradient of one parameter."""

    __slots__ = ("_address", "_block", "_memory", "_memory_type", "_size")

    def __init__(self, block: object, address: int, size: int) -> None:
        self._block, self._address, self._size = block, address, size
        self._memory_type: Any = ctypes.c_char * size
        self._memory: weakref.ref[Any] | None = None  # A tensor's storage keeps it alive.

    def move_gradient(self, param: Tensor) -> None:
        """Moves `param.grad` here if that is safe. To be called straight after an accumulation."""
        if self._memory is not None and self._memory() is not None:
            return
        grad = param.grad
        if grad is None or not _is_plain(grad) or not _is_unseen(param, grad):
            return
        if grad.nbytes != self._size:  # The model has been cast.
            return
        memory = self._memory_type.from_address(self._address)
        memory.block = self._block
        self._memory = weakref.ref(memory)
        # `data` keeps the new gradient from being a view, which autograd's own never is.
        param.grad = torch.frombuffer(memory, dtype=grad.dtype).view(grad.shape).data.copy_(grad)


def _is_plain(tensor: Tensor) -> bool:
    is_dense = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return is_dense and tensor.is_cpu and tensor.is_contiguous()


def _is_unseen(param: Tensor, grad: Tensor) -> bool:
    """Adding to a gradient that was there before raises its version, or else records a graph."""
    return not (grad._version or grad.requires_grad or _engine.has_other_hooks(param))


def build(params: list[Tensor]) -> list[SharedBuffer | None]:
    """A buffer for each parameter that gains by one, all in one block."""
    sizes = [param.nbytes if _gains_by_sharing(param) else 0 for param in params]
    spans = [-(-size // mmap.PAGESIZE) * mmap.PAGESIZE for size in sizes]
    buffers: list[SharedBuffer | None] = [None] * len(params)
    if any(spans):
        _keep_freed_pages(sum(size for size in sizes if size < _LARGEST_IN_HEAP))
    if sum(spans) < _MIN_BLOCK_BYTES:
        return buffers
    # Without the memory or a descriptor for it, gradients are reduced through copies.
    with contextlib.suppress(HorovodInternalError):
        block, address = _native.shared_memory(sum(spans))
        for index, (size, span) in enumerate(zip(sizes, spans)):
            if size:
                buffers[index] = SharedBuffer(block, address, size)
                address += span
    return buffers


def _keep_freed_pages(gradient_bytes: int) -> None:
    """Keeps glibc from returning the pages of freed gradients, only to fetch them again.

    An aligned block often does not fit the hole that its predecessor left, so a pass may spread
    over twice its gradients' size. By itself glibc keeps at most 64 MiB.
    """
    global _kept_bytes
    is_tuned = any(f"MALLOC_{name}_" in os.environ for name in _MALLOC_VARIABLES)
    if is_tuned or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", ""):
        return
    _kept_bytes = max(_kept_bytes, min(2 * gradient_bytes + (64 << 20), 1 << 30))
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_IN_HEAP)
    libc.mallopt(_M_TRIM_THRESHOLD, _kept_bytes)


def _gains_by_sharing(param: Tensor) -> bool:
    return (
        _engine.HAS_ACCUMULATION_HOOKS
        and param.requires_grad
        and _is_plain(param)
        and param.nbytes >= _MIN_GRADIENT_BYTES
    )
