"""Compares the ranks' parameters now and then. See horovod.common._replicas."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Callable

import torch
from torch import Tensor

from horovod.common import _replicas, _submit
from horovod.common._operation import BLOCKING, CPU, Max
from horovod.common.process_sets import global_process_set
from horovod.torch import _device
from horovod.torch._backend import backend
from horovod.torch._edits import checksum, total_on_gpu
from horovod.torch._param_info import ParamInfo

# A GPU's checksum is read this many steps after it was queued, so that the host need not wait.
_DELAY = 4
# By id: parameters that an optimizer of another process set trains, and that differ on purpose.
_exempt: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def exempt(params: Iterable[Tensor]) -> None:
    _exempt.update({id(param): param for param in params})


def is_exempt(param: Tensor) -> bool:
    return id(param) in _exempt


def _queue_checksum(params: list[Tensor]) -> Callable[[], int]:
    if not params or any(_device.ordinal(param) == CPU for param in params):
        value = checksum(params)
        return lambda: value
    download = _device.Download(total_on_gpu(params, params[0])[None])
    return lambda: download.values()[0] % (1 << 62)


class DriftCheck:
    """For an optimizer of the global set. All ranks call before_step() alike."""

    def __init__(self, infos: Sequence[ParamInfo], label: str) -> None:
        self._infos, self._label = infos, label
        self._steps = 0
        self._checksum: Callable[[], int] | None = None

    def before_step(self) -> None:
        self._steps += 1
        if _replicas.is_due(self._steps + _DELAY):
            self._checksum = _queue_checksum(
                [info.param for info in self._infos if _is_shared(info)]
            )
        if not _replicas.is_due(self._steps) or self._checksum is None:
            return
        if _replicas.differing([self._checksum()], self._label):
            self._examine()

    def _examine(self) -> None:
        sums = [checksum([info.param]) if _is_shared(info) else None for info in self._infos]
        for index in _replicas.differing(sums, self._label):
            info, param = self._infos[index], self._infos[index].param.data
            values = torch.view_as_real(param) if param.is_complex() else param
            extremes, name = torch.stack([values, -values]), f"{info.name}.extremes"
            _submit.allreduce(
                backend, [extremes], True, name, global_process_set, BLOCKING, Max
            ).results()
            spread, magnitude = float(extremes.sum(0).max()), float(extremes.abs().max())
            if not _replicas.is_rounding(spread, magnitude, torch.finfo(values.dtype).eps):
                raise _replicas.drift(info.given_name, sums[index] or 0, spread, self._label)
            values.copy_(extremes[0])


def _is_shared(info: ParamInfo) -> bool:
    """A parameter that no rank trains may hold anything."""
    return info.was_reduced and not is_exempt(info.param)
