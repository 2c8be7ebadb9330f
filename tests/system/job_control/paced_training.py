"""Trains with Horovod, elastic Horovod or DDP, and obeys files in its directory.

`slow.HOST` or `slow.RANK` has the seconds that each step takes longer there. A rank waits for as
long as `stall.RANK` exists, and kills itself for `kill.RANK`. `save` asks for a checkpoint.
"""

import os
import signal
import sys
import time
from pathlib import Path

import torch


def load_batch(rank):
    time.sleep(0.05)
    for name in (rank, os.environ["HOROVOD_HOSTNAME"]):
        if (path := Path(f"slow.{name}")).exists():
            time.sleep(float(path.read_text() or 0))  # line: slow
    while Path(f"stall.{rank}").exists():
        time.sleep(0.05)  # line: stall
    if (path := Path(f"kill.{rank}")).exists():
        path.unlink()
        os.kill(os.getpid(), signal.SIGKILL)
    return torch.ones(4)


def train(model, optimizer, rank, end_step=lambda: None):
    print("training", flush=True)
    while True:
        optimizer.zero_grad()
        model(load_batch(rank)).sum().backward()
        optimizer.step()
        end_step()
        if rank == 0 and Path("save").exists():
            torch.save(model.state_dict(), "model.pt")
            Path("save").unlink()


torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
if sys.argv[1] == "ddp":
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
    train(model, optimizer, torch.distributed.get_rank())
else:
    import horovod.torch as hvd

    hvd.init()
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    if sys.argv[1] == "horovod":
        train(model, optimizer, hvd.rank())
    run = hvd.elastic.run(lambda state: train(model, optimizer, hvd.rank(), state.commit))
    run(hvd.elastic.TorchState(model, optimizer))
