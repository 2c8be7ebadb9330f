"""The ranks of recovery.py: `recovery_worker.py hvdrun|torchrun|commit FOLDER`."""

from __future__ import annotations

import copy
import json
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any, Callable

import torch
from torch import nn

FOLDER = Path(sys.argv[2])
STEPS = os.open(FOLDER / "steps", os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def make(width: int = 256, layers: int = 3) -> tuple[nn.Module, torch.optim.Optimizer]:
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
    return model, torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)


def take_step(model: nn.Module, optimizer: torch.optim.Optimizer, width: int = 256) -> None:
    optimizer.zero_grad()
    model(torch.randn(32, width)).square().mean().backward()
    optimizer.step()


def report(generation: int, rank: int, size: int, step: int) -> None:
    line = json.dumps([time.monotonic(), os.getpid(), generation, rank, size, step])
    os.write(STEPS, f"{line}\n".encode())


def under_hvdrun() -> None:
    import horovod.torch as hvd

    @hvd.elastic.run
    def train(state: hvd.elastic.TorchState) -> None:
        state.generation += 1
        while True:
            take_step(state.model, state.optimizer)
            state.step += 1
            state.commit()
            report(state.generation, hvd.rank(), hvd.size(), state.step)

    hvd.init()
    model, optimizer = make()
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    train(hvd.elastic.TorchState(model, optimizer, step=0, generation=0))


def under_torchrun() -> None:
    import torch.distributed as dist
    from torch._C._distributed_c10d import PrefixStore
    from torch.distributed.rendezvous import rendezvous

    generation = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    # torchrun's store outlives a restart, and Gloo would find the dead ranks' addresses in it.
    store, rank, size = next(rendezvous("env://"))
    store = PrefixStore(f"{generation}", store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    (model, optimizer), step, checkpoint = make(), 0, FOLDER / "checkpoint"
    if checkpoint.exists():
        weights, moments, step = torch.load(checkpoint)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    replica = nn.parallel.DistributedDataParallel(model)
    while True:
        take_step(replica, optimizer)
        step += 1
        if rank == 0:
            torch.save((model.state_dict(), optimizer.state_dict(), step), FOLDER / "new")
            (FOLDER / "new").rename(checkpoint)
        report(generation, rank, size, step)


def medians(calls: list[Callable[[], Any]], rounds: int) -> list[float]:
    """The calls take turns in runs, since the first of a run may find memory that another freed."""
    import horovod.torch as hvd

    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, taken in zip(calls, times):
            call()
            for _ in range(4):
                hvd.barrier()
                start = time.perf_counter()
                call()
                taken.append(time.perf_counter() - start)
    # A commit lasts as long as the slowest rank's copy.
    slowest = hvd.allreduce(torch.tensor(times), op=hvd.Max)
    return [statistics.median(taken) for taken in slowest.tolist()]


def time_commit(width: int, layers: int, rounds: int) -> list[float]:
    import horovod.torch as hvd

    model, optimizer = make(width, layers)
    take_step(model, optimizer, width)
    state, number = hvd.elastic.TorchState(model, optimizer, step=0), torch.zeros(1)
    kept: dict[str, Any] = {}
    calls: list[Callable[[], Any]] = [
        state.commit,
        state._save_whole,
        lambda: hvd.allreduce_(number),
        lambda: kept.update(old=copy.deepcopy((model.state_dict(), optimizer.state_dict()))),
    ]
    return [2 * 4 * sum(param.numel() for param in model.parameters()), *medians(calls, rounds)]


def time_commits() -> None:
    import horovod.torch as hvd

    hvd.init()
    rows = [time_commit(256, 3, 50), time_commit(1024, 12, 4)]
    if hvd.rank() == 0:
        (FOLDER / "commits").write_text(json.dumps(rows))


if __name__ == "__main__":
    {"hvdrun": under_hvdrun, "torchrun": under_torchrun, "commit": time_commits}[sys.argv[1]]()
