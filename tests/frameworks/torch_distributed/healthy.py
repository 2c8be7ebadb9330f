"""A job that is often slow on all ranks, and never stalled. Its argument is the seconds to run.

    hvdrun -np 3 --stall-check-warning-time-seconds 5 healthy.py 3600

Each phase lasts twice the stall warning time.
"""

import ctypes
import os
import signal
import subprocess
import sys
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
LONG = 2 * int(os.environ["HOROVOD_STALL_CHECK_TIME_SECONDS"])
tensor = torch.ones(3)


class SlowRows(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        time.sleep(LONG if index == 1 else 0)
        return tensor


def long_backward(model):
    loss = model(tensor).sum()
    loss.register_hook(lambda _: time.sleep(LONG))
    loss.backward()


def straggle(model):
    for _ in range(LONG * 4):
        time.sleep(0.25 if RANK == 0 else 0)
        model(tensor).sum().backward()


def receive_that_is_posted_early(model):
    work = dist.irecv(torch.ones(3), (RANK + 1) % SIZE)
    straggle(model)
    dist.isend(tensor, (RANK - 1) % SIZE).wait()
    work.wait()


def collective_beside_the_steps(model):
    """As in an asynchronous checkpoint with one slow writer."""
    group = dist.new_group()
    work = dist.barrier(group, async_op=True) if RANK else None
    straggle(model)
    (work or dist.barrier(group, async_op=True)).wait()


def child_process(_):
    subprocess.Popen(["sleep", str(LONG)])
    os.wait()


def suspend(_):
    waker = subprocess.Popen(["sh", "-c", f"sleep {LONG}; kill -CONT {os.getpid()}"])
    os.kill(os.getpid(), signal.SIGSTOP)
    waker.wait()


def main():
    open(f"ready.{RANK}", "w").close()
    while not all(os.path.exists(f"ready.{rank}") for rank in range(SIZE)):
        time.sleep(0.01)
    dist.init_process_group("gloo")
    model = DistributedDataParallel(torch.nn.Linear(3, 1))
    rows = torch.utils.data.DataLoader(SlowRows())
    phases = [
        lambda _: time.sleep(LONG),  # An evaluation.
        lambda _: ctypes.PyDLL(None).sleep(LONG),  # A checkpoint, which keeps the GIL.
        lambda _: list(rows),
        long_backward,
        receive_that_is_posted_early,
        collective_beside_the_steps,
        child_process,
        suspend,
    ]
    end, rounds, goes_on = time.monotonic() + float(sys.argv[1]), 0, torch.ones(1)
    while goes_on.item():
        for phase in phases:
            phase(model)
            dist.barrier()
        rounds += 1
        goes_on[0] = time.monotonic() < end
        dist.broadcast(goes_on, 0)
    print(rounds, "round" if rounds == 1 else "rounds")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
