"""The Adasum variant of the optimizer, which combines the ranks' updates instead of gradients."""

from __future__ import annotations

import math
from array import array
from typing import Any, Callable

import torch
from torch import Tensor

from horovod.common import _job
from horovod.common._objects import start_maximum
from horovod.common._operation import WAIT_FOLLOWS
from horovod.common._parameters import wait_for_all
from horovod.torch._exchange import Options, Transfer
from horovod.torch._optimizer_groups import group_of
from horovod.torch._param_info import ParamInfo


class UpdateCombiner:
    def __init__(self, named: list[tuple[str, Tensor]], options: Options) -> None:
        self._options = options
        self._infos: dict[int, ParamInfo] = {}
        self.track(named)
        self.label = min(info.name for info in self._infos.values())
        for _, param in named:
            if param.requires_grad:
                param.grad = torch.zeros_like(param)

    def named_parameters(self) -> dict[str, Tensor]:
        return {info.name: info.param for info in self._infos.values()}

    def tracks(self, params: list[Tensor]) -> bool:
        return self._infos.keys() == set(map(id, params))

    def track(self, named: list[tuple[str, Tensor]]) -> None:
        ordered = sorted(named, key=lambda pair: pair[0])
        self._infos = {
            id(p): self._infos.get(id(p)) or self._new_info(p, name) for name, p in ordered
        }

    def _new_info(self, param: Tensor, name: str) -> ParamInfo:
        # A newcomer to an elastic job cannot know how many optimizers have had the name before.
        if _job.flag("HOROVOD_ELASTIC"):
            return ParamInfo(param, name, name)
        return ParamInfo(param, name, group_of(self._options.process_set).name_for(name))

    def _anywhere(self, flags: list[bool], what: str) -> array[int]:
        merged = array("B", flags)
        start_maximum(merged, f"{self.label}.{what}", self._options.process_set).wait()
        return merged

    def step(self, local_step: Callable[[], Any]) -> None:
        """Sets each parameter to its old value plus the Adasum of what `local_step` adds to it."""
        infos = list(self._infos.values())
        used = self._anywhere([info.param.grad is not None for info in infos], "used_parameters")
        infos = [info for info, anywhere in zip(infos, used) if anywhere]
        starts = [info.param.detach().clone() for info in infos]
        local_step()
        with torch.no_grad():
            transfers = []
            for info, start in zip(infos, starts):
                update = info.param - start
                info.param.copy_(start)  # So that a failure below leaves the replicas alike.
                transfers.append(Transfer([update], info.name, WAIT_FOLLOWS, self._options))
            for info, [update] in zip(infos, wait_for_all([t.results for t in transfers])):
                info.param.add_(update)

    def share_overflow(self) -> None:
        """Makes a gradient infinite on every rank if any is not finite on some rank."""
        grads = [info.param.grad for info in self._infos.values() if info.param.grad is not None]
        values = [grad._values() if grad.is_sparse else grad for grad in grads]
        finite = all([torch.isfinite(value).all() for value in values])  # noqa: C419
        if self._anywhere([not finite], "overflow")[0]:
            for value in values:
                value.data.fill_(math.inf)
