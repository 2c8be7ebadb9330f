"""A gallery of hangs in plain torch.distributed. The argument names one, and the last rank errs.

A comment `# line: NAME` marks the line that the report must name.
"""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time

import lazy_nccl
import numpy
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
LAST = SIZE - 1
IS_GUILTY = RANK == LAST
tensor = torch.ones(3)


def busy():
    while IS_GUILTY and not os.path.exists("go"):
        time.sleep(0.5)  # line: busy
    dist.all_reduce(tensor)


def skips_backward():
    model = DistributedDataParallel(torch.nn.Linear(3, 1))
    for step in range(4):
        if IS_GUILTY and step == 3:
            time.sleep(600)  # line: skips_backward
        model(tensor).sum().backward()


def other_call():
    if IS_GUILTY:
        dist.barrier()  # line: other_call
    else:
        dist.all_reduce(tensor)


def after_a_mismatch():
    with contextlib.suppress(RuntimeError):  # Only our back end raises this.
        other_call()
    busy()


def other_root():
    if IS_GUILTY:
        dist.broadcast(tensor, 0)  # line: other_root
    else:
        dist.broadcast(tensor, LAST)


def fewer_batches():
    model = DistributedDataParallel(torch.nn.Linear(3, 1))
    for batch in [tensor] * (3 if IS_GUILTY else 4):
        model(batch).sum().backward()
    dist.barrier()  # line: fewer_batches


def saves_early():
    for _ in range(3 if IS_GUILTY else 4):
        dist.all_reduce(tensor)
    time.sleep(600)  # line: saves_early


def no_init():
    if IS_GUILTY:
        time.sleep(600)  # line: no_init


def stuck_import():
    if IS_GUILTY:
        import slow_module  # noqa: F401


def stopped():
    if IS_GUILTY:
        os.kill(os.getpid(), signal.SIGSTOP)  # line: stopped
    dist.all_reduce(tensor)


def holds_gil():
    if IS_GUILTY:
        ctypes.PyDLL(None).sleep(600)  # line: holds_gil
    dist.all_reduce(tensor)


def deadlock():
    lock = threading.Lock()
    with lock:
        if IS_GUILTY:
            lock.acquire()  # line: deadlock
    dist.all_reduce(tensor)


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        if index == 2:
            time.sleep(600)  # line: loader's process
        return tensor


def start_loader():
    """Returns once both processes are up."""
    rows = iter(torch.utils.data.DataLoader(Rows(), num_workers=2) if IS_GUILTY else range(4))
    next(rows), next(rows)
    return rows


def loader():
    for _ in rows:  # line: loader
        dist.all_reduce(tensor)


def subgroups():
    first, second = dist.new_group([0, 1]), dist.new_group([1, 2])
    if IS_GUILTY:
        time.sleep(600)  # line: subgroups
    dist.all_reduce(tensor, group=second if RANK == 1 else first)


def pipeline():
    if IS_GUILTY:
        time.sleep(600)  # line: pipeline
    dist.recv(tensor, RANK + 1)


def asynchronous_receive():
    if IS_GUILTY:
        time.sleep(600)  # line: asynchronous_receive
    work = dist.irecv(tensor, LAST)
    work.wait()


def receive_cycle():
    dist.recv(tensor, (RANK + 1) % SIZE)  # line: receive_cycle


def group_order():
    groups = [dist.new_group([0, 1]), dist.new_group([0, 1])]
    dist.all_reduce(tensor, group=groups[RANK])  # line: group_order


def no_new_group():
    if IS_GUILTY:
        time.sleep(600)  # line: no_new_group
    dist.new_group(list(numpy.arange(SIZE)))


def second_world():
    dist.barrier()
    dist.destroy_process_group()
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=RANK, world_size=SIZE)
    if IS_GUILTY:
        time.sleep(600)  # line: second_world
    dist.all_reduce(tensor)


def functional_cycle():
    from torch.distributed._functional_collectives import all_reduce

    groups = [dist.new_group([0, 1]), dist.new_group([0, 1])]
    # The first call imports for seconds after it has begun, and a rank is then rightly called busy.
    all_reduce(tensor, "sum", dist.group.WORLD).sum().item()
    dist.barrier()
    if "LAZY_NCCL" in os.environ:
        lazy_nccl.never_connect_operators()
    all_reduce(tensor, "sum", groups[RANK]).sum().item()  # line: functional_cycle


def raises_and_lingers():
    if IS_GUILTY:
        threading.Thread(target=time.sleep, args=(600,)).start()
        raise ValueError("a bad batch")
    dist.all_reduce(tensor)


if __name__ == "__main__":
    hang = globals()[sys.argv[1]]
    rows = start_loader() if hang is loader else None
    # Slow imports must not pass for the hang.
    open(f"ready.{RANK}", "w").close()
    while not all(os.path.exists(f"ready.{rank}") for rank in range(SIZE)):
        time.sleep(0.01)
    if hang in (no_init, stuck_import):
        hang()
    if "LAZY_NCCL" in os.environ:
        lazy_nccl.add_recorder()
    dist.init_process_group("gloo")
    dist.all_reduce(tensor)
    if "LAZY_NCCL" in os.environ:
        lazy_nccl.never_connect()
    hang()
    dist.destroy_process_group()
