"""Finds out whether a script has changed its gradients alike on all ranks, as clipping does.

The ranks compare checksums in the control allreduce before a step, and reduce again if those
differ. Reading a checksum makes the host wait for its GPU. So once an edit has been alike a few
times, the GPUs compare the checksums, and the host learns of a difference later, as an error.

A change through `grad.data` leaves no trace. So the first comparisons cover all gradients, and
later ones a sample of those on the CPU. After any difference, all are compared again.
"""

from __future__ import annotations

import ctypes
import weakref
import zlib
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from horovod import _native
from horovod.common import _job, _submit
from horovod.common._operation import BLOCKING, CPU, Max
from horovod.common.exceptions import HorovodMismatchError
from horovod.common.process_sets import ProcessSet
from horovod.torch import _device, _saving
from horovod.torch._backend import backend
from horovod.torch._param_info import ParamInfo

_MATCHES_FOR_TRUST = 3
_FULL_COMPARISONS = 6
_SAMPLED_TENSORS, _SAMPLED_BYTES = 8, 4096
# Tensors of fewer elements are joined to save operations, which on a GPU cost more than copies.
_SMALL_ON_CPU, _SMALL_ON_GPU, _JOINED = 1 << 14, 1 << 22, 1 << 23
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def _joined(gradients: Iterable[Tensor]) -> Iterator[Tensor]:
    flatten: Any = torch._utils._flatten_dense_tensors
    small: dict[Any, list[Tensor]] = {}
    sizes: Counter[Any] = Counter()
    for grad in gradients:
        values = grad._values() if grad.is_sparse else grad
        device, size = _device.ordinal(values), values.numel()
        if size > (_SMALL_ON_CPU if device == CPU else _SMALL_ON_GPU):
            yield values
            continue
        kind = device, values.dtype
        small.setdefault(kind, []).append(values)
        sizes[kind] += size
        if sizes[kind] >= _JOINED:
            del sizes[kind]
            yield flatten(small.pop(kind))
    yield from map(flatten, small.values())


def _sums(gradients: Iterable[Tensor]) -> list[Tensor]:
    """For each device a vector, which is the same wherever the tensors have the same bits."""
    sums: dict[torch.device, list[Tensor]] = {}
    for part in _joined(gradients):
        real = torch.view_as_real(part.detach()) if part.is_complex() else part.detach()
        integer = _INTEGERS[real.element_size()]
        # Integer sums wrap, and so do not depend on the order of the terms.
        sums.setdefault(part.device, []).append(real.view(integer).sum(dtype=integer).long())
    return [torch.stack(same) for same in sums.values()]


def total_on_gpu(tensors: Iterable[Tensor], like: Tensor) -> Tensor:
    """Like checksum(), but a scalar on the GPU of `like`, for which the host does not wait."""
    total = like.new_zeros((), dtype=torch.int64)
    for sums in _sums(tensors):
        total += sums.sum().to(total.device)
    return total


def checksum(gradients: Iterable[Tensor]) -> int:
    """A non-negative number that is the same wherever the tensors have the same bits."""
    return hash(tuple(tuple(sums.tolist()) for sums in _sums(gradients))) % (1 << 62)


class Edits:
    """What one optimizer has learnt about its script's edits, in this sync epoch."""

    def __init__(self, label: str, process_set: ProcessSet) -> None:
        self._label, self._process_set = label, process_set
        self._inits = _job.inits
        self._matches: Counter[Hashable] = Counter()
        self._have_differed = False
        self.comparisons = 0
        self._unread: dict[_device.Download, None] = {}
        _all_edits.add(self)

    def fingerprint(self, infos: Sequence[ParamInfo], changed: Collection[Tensor]) -> int:
        """The checksum that ranks compare, given the gradients that are known to have changed."""
        if self._is_thorough():
            return checksum(grad for info in infos if (grad := info.param.grad) is not None)
        value = checksum(changed) if changed else 0
        first = self.comparisons * _SAMPLED_TENSORS
        for index in range(first, first + min(len(infos), _SAMPLED_TENSORS)):
            grad = infos[index % len(infos)].param.grad
            is_dense = grad is not None and not grad.is_sparse and grad.is_contiguous()
            if grad is not None and is_dense and grad.numel() and _device.ordinal(grad) == CPU:
                size = min(grad.numel() * grad.element_size(), _SAMPLED_BYTES)
                value ^= zlib.crc32(ctypes.string_at(grad.data_ptr(), size), index - first)
        return value

    def _is_thorough(self) -> bool:
        return self._have_differed or self.comparisons < _FULL_COMPARISONS

    def is_trusted(self, edit: Hashable) -> bool:
        return not self._is_thorough() and self._matches[edit] >= _MATCHES_FOR_TRUST

    def note_alike(self, edit: Hashable) -> None:
        self._matches[edit] += 1

    def distrust(self) -> None:
        self._have_differed = True

    def compare_on_gpu(self, gradients: list[Tensor], like: Tensor) -> None:
        """Collective. `like` is any tensor on a GPU."""
        total = total_on_gpu(gradients, like)
        # With its complement, the maximum over the ranks tells whether all have the same.
        extremes, name = torch.stack([total, ~total]), f"{self._label}.edits"
        _submit.allreduce(backend, [extremes], True, name, self._process_set, BLOCKING, Max).wait()
        self._unread[_device.Download(extremes)] = None

    def check(self, wait: bool = False) -> None:
        """Raises if a comparison has found a difference."""
        # A thread that saves a checkpoint may come here beside the one that trains.
        for download in self._unread.copy():
            if not (wait or download.has_arrived()):
                return
            highest, complement = download.values()
            if highest != ~complement:
                _native.check_results()  # An operation that has failed leaves anything there.
                raise HorovodMismatchError(
                    f"the ranks changed the gradients of the optimizer of {self._label!r} in "
                    "different ways before a recent step(), after many steps in which they had "
                    "changed them alike, so their weights now differ. With HVDRUN_LAUNCH_AHEAD=0 "
                    "every step compares first, and averages such gradients again"
                )
            self._unread.pop(download, None)


_all_edits: weakref.WeakSet[Edits] = weakref.WeakSet()


def check_all() -> None:
    for edits in list(_all_edits):
        if _job.current is not None and edits._inits == _job.inits:
            edits.check(wait=True)


_saving.checks.append(check_all)
