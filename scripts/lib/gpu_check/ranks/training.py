"""Training on several ranks, against one process on the whole batch."""

from __future__ import annotations

import copy
import os
import signal
from typing import Any

import torch
from torch import Tensor, nn

import horovod.torch as hvd
from gpu_check.ranks.context import WARM_UP_STEPS, Context, note, require
from gpu_check.ranks.device import choose_device, on_device
from gpu_check.ranks.loops import dense_layers

_STEPS = 2 * WARM_UP_STEPS


def _step(model: nn.Module, optimizer: Any, batch: Tensor) -> None:
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()


def _sgd(model: nn.Module) -> torch.optim.SGD:
    return torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)


class _Task:
    """float64 keeps rounding far below the effect of one wrong gradient."""

    def __init__(self, context: Context, device: torch.device) -> None:
        torch.manual_seed(0)
        width, ranks = 16 if context.small else 512, int(os.environ["HOROVOD_SIZE"])
        self.model = dense_layers(width, 4).double().to(device)
        self.batches = torch.randn(_STEPS, ranks, 8, width).double().to(device)
        self._alone = copy.deepcopy(self.model)
        optimizer = _sgd(self._alone)
        for batch in self.batches:
            _step(self._alone, optimizer, batch)

    def distributed_optimizer(self) -> Any:
        return hvd.DistributedOptimizer(_sgd(self.model), self.model.named_parameters())

    def require_same_weights(self) -> None:
        for ours, theirs in zip(self.model.parameters(), self._alone.parameters()):
            require(torch.allclose(ours, theirs, 0, 1e-10), "the weights differ from one process's")


def matches_one_process(context: Context) -> None:
    with on_device(context) as device:
        task = _Task(context, device)
        optimizer = task.distributed_optimizer()
        for batch in task.batches:
            _step(task.model, optimizer, batch[hvd.rank()])
        task.require_same_weights()


def survives_a_kill(context: Context) -> None:
    """The survivors wait for the new worker, so every step has the same ranks and samples."""
    task = _Task(context, choose_device(context))
    hvd.init()
    optimizer = task.distributed_optimizer()
    state = hvd.elastic.TorchState(task.model, optimizer, step=0)
    killed, starts = context.folder / "killed", []

    @hvd.elastic.run
    def train(state: Any) -> None:
        starts.append(state.step)
        while state.step < _STEPS:
            _step(task.model, optimizer, task.batches[state.step, hvd.rank()])
            state.step += 1
            if hvd.rank() == 1 and state.step == WARM_UP_STEPS + 3 and not killed.exists():
                killed.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            if state.step % 6 == 0:
                state.commit()

    train(state)
    require(starts[-1] == WARM_UP_STEPS, f"training started at the steps {starts}")
    task.require_same_weights()
    note(f"after a kill, training went on from step {starts[-1]} to the same weights")
