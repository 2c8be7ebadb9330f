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
from horovod.torch._slots import Slot
from horovod.torch._teams import team_of


class UpdateCombiner:
    def __init__(self, named: list[tuple[str, Tensor]], options: Options) -> None:
        self._options = options
        self._slots: dict[int, Slot] = {}
        self.track(named)
        self.label = min(slot.name for slot in self._slots.values())
        for _, param in named:
            if param.requires_grad:
                param.grad = torch.zeros_like(param)

    def named_parameters(self) -> dict[str, Tensor]:
        return {slot.name: slot.param for slot in self._slots.values()}

    def tracks(self, params: list[Tensor]) -> bool:
        return self._slots.keys() == set(map(id, params))

    def track(self, named: list[tuple[str, Tensor]]) -> None:
        ordered = sorted(named, key=lambda pair: pair[0])
        self._slots = {
            id(p): self._slots.get(id(p)) or self._new_slot(p, name) for name, p in ordered
        }

    def _new_slot(self, param: Tensor, name: str) -> Slot:
        # A newcomer to an elastic job cannot know how many optimizers have had the name before.
        if _job.flag("HOROVOD_ELASTIC"):
            return Slot(param, name, name)
        return Slot(param, name, team_of(self._options.process_set).name_for(name))

    def _anywhere(self, flags: list[bool], what: str) -> array[int]:
        merged = array("B", flags)
        start_maximum(merged, f"{self.label}.{what}", self._options.process_set).wait()
        return merged

    def step(self, local_step: Callable[[], Any]) -> None:
        """Sets each parameter to its old value plus the Adasum of what `local_step` adds to it."""
        slots = list(self._slots.values())
        used = self._anywhere([slot.param.grad is not None for slot in slots], "census")
        slots = [slot for slot, anywhere in zip(slots, used) if anywhere]
        starts = [slot.param.detach().clone() for slot in slots]
        local_step()
        with torch.no_grad():
            transfers = []
            for slot, start in zip(slots, starts):
                update = slot.param - start
                slot.param.copy_(start)  # So that a failure below leaves the replicas alike.
                transfers.append(Transfer([update], slot.name, WAIT_FOLLOWS, self._options))
            for slot, [update] in zip(slots, wait_for_all([t.results for t in transfers])):
                slot.param.add_(update)

    def share_overflow(self) -> None:
        """Makes a gradient infinite on every rank if any is not finite on some rank."""
        grads = [s.param.grad for s in self._slots.values() if s.param.grad is not None]
        values = [grad._values() if grad.is_sparse else grad for grad in grads]
        finite = all([torch.isfinite(value).all() for value in values])  # noqa: C419
        if self._anywhere([not finite], "overflow")[0]:
            for value in values:
                value.data.fill_(math.inf)
