"""After a join(), gives the ranks that joined early all that the steps which they missed changed.

That is an optimizer's parameters and state, its schedulers and GradScaler, and the buffers of the
modules that it trains. An optimizer does not know those, so they are found through gc.
"""

from __future__ import annotations

import gc
import numbers
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer, lr_scheduler

from horovod.common import _job
from horovod.common._objects import allgather_object, broadcast_object
from horovod.torch import _drift
from horovod.torch.functions import broadcast_optimizer_state, broadcast_parameters

T = TypeVar("T")

_SCHEDULER: Any = getattr(lr_scheduler, "LRScheduler", None) or lr_scheduler._LRScheduler
_SCALER: Any = getattr(getattr(torch, "amp", None), "GradScaler", None) or torch.cuda.amp.GradScaler
_SOUGHT = _SCHEDULER, _SCALER, torch.nn.Module


class Reducer(Protocol):
    def named_parameters(self) -> dict[str, Tensor]: ...


class Progress:
    """How far one optimizer of the global set has come in this sync epoch."""

    def __init__(self, optimizer: Optimizer, reducer: Reducer, shares_state: bool) -> None:
        self.optimizer, self.reducer = weakref.ref(optimizer), reducer
        self.shares_state = shares_state
        self.scaler: weakref.ref[Any] | None = None
        self._steps, self._sync_epoch = 0, _job.sync_epoch
        _all.add(self)

    @property
    def steps(self) -> int:
        return self._steps if self._sync_epoch == _job.sync_epoch else 0

    @steps.setter
    def steps(self, steps: int) -> None:
        self._steps, self._sync_epoch = steps, _job.sync_epoch


_all: weakref.WeakSet[Progress] = weakref.WeakSet()


def catch_up(last_joined: int, steps: dict[Progress, int]) -> None:
    """Collective. `steps` is what steps_so_far() gave before the join."""
    alive = {each: optimizer for each in steps if (optimizer := each.optimizer()) is not None}
    own = _unique((min(each.reducer.named_parameters()), each) for each in alive)
    counts = allgather_object({label: steps[own[label]] for label in own}, "join.steps")
    for label in sorted(set(own).intersection(*counts)):
        if len({theirs[label] for theirs in counts}) > 1:
            _copy_from(last_joined, alive[own[label]], own[label])


def steps_so_far() -> dict[Progress, int]:
    return {progress: progress.steps for progress in _all}


def _copy_from(root: int, optimizer: Optimizer, progress: Progress) -> None:
    named = progress.reducer.named_parameters()
    params = {name: named[name] for name in sorted(named) if not _drift.is_exempt(named[name])}
    trained = broadcast_object(
        [n for n, p in params.items() if p.requires_grad], root, "join.names"
    )
    broadcast_parameters({name: params[name].detach() for name in trained}, root)
    is_root = _job.require().rank == root
    if isinstance(optimizer, torch.optim.LBFGS):
        state = broadcast_object(optimizer.state_dict() if is_root else None, root, "join.state")
        optimizer.load_state_dict(state)
    elif progress.shares_state:
        broadcast_optimizer_state(optimizer, root)

    objects = [each for each in gc.get_objects() if issubclass(type(each), _SOUGHT)]
    holders = _unique(_schedulers(objects, optimizer))
    buffers = _unique(_buffers(objects, {id(param): name for name, param in params.items()}))
    scaler = progress.scaler and progress.scaler()
    own = {
        "schedulers": {key: _numbers_of(scheduler) for key, scheduler in holders.items()},
        "buffers": {key: buffer.cpu() for key, buffer in buffers.items()} if is_root else {},
        "scaler": scaler and scaler.state_dict(),
    }
    theirs = broadcast_object(own if is_root else None, root, "join.rest")
    for key in holders.keys() & theirs["schedulers"].keys():
        vars(holders[key]).update(theirs["schedulers"][key])
    for key in buffers.keys() & theirs["buffers"].keys():
        if buffers[key].shape == theirs["buffers"][key].shape:
            buffers[key].data.copy_(theirs["buffers"][key])
    # A rank that had no batch at all has not shown its scaler.
    scalers = [scaler] if scaler else [each for each in objects if isinstance(each, _SCALER)]
    if theirs["scaler"] and len(scalers) == 1:
        scalers[0].load_state_dict(theirs["scaler"])


def _unique(pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
    """Leaves out keys that repeat, whose values could not be matched between ranks."""
    listed = list(pairs)
    uses = Counter(key for key, _ in listed)
    return {key: value for key, value in listed if uses[key] == 1}


def _schedulers(objects: list[Any], optimizer: Optimizer) -> Iterator[tuple[str, Any]]:
    def with_parts(key: str, scheduler: Any) -> Iterator[tuple[str, Any]]:
        yield key, scheduler
        for index, part in enumerate(getattr(scheduler, "_schedulers", ())):
            yield from with_parts(f"{key}.{index}", part)

    own = [
        each
        for each in objects
        if isinstance(each, _SCHEDULER)
        and getattr(vars(each).get("optimizer"), "param_groups", None) is optimizer.param_groups
    ]
    parts = {id(part) for each in own for part in getattr(each, "_schedulers", ())}
    for scheduler in own:
        if id(scheduler) not in parts:
            yield from with_parts(type(scheduler).__qualname__, scheduler)


def _numbers_of(scheduler: Any) -> dict[str, Any]:
    def is_numeric(value: Any) -> bool:
        if isinstance(value, list):
            return all(map(is_numeric, value))
        return isinstance(value, numbers.Real)

    return {name: value for name, value in vars(scheduler).items() if is_numeric(value)}


def _buffers(objects: list[Any], names: dict[int, str]) -> Iterator[tuple[str, Tensor]]:
    """Each by its path from the smallest module around it that has a trained parameter."""
    paths: dict[int, list[tuple[int, str]]] = {}
    buffers = {}
    for module in objects:
        if isinstance(module, torch.nn.Module) and "_modules" in vars(module):
            anchor = next(filter(None, (names.get(id(p)) for p in module.parameters())), None)
            for name, buffer in module.named_buffers() if anchor else ():
                paths.setdefault(id(buffer), []).append((name.count("."), f"{anchor}/{name}"))
                buffers[id(buffer)] = buffer
    return ((min(paths[key])[1], buffer) for key, buffer in buffers.items())
