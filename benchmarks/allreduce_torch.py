"""Times a blocking, in-place float32 sum from PyTorch, by the method of allreduce.c.

Usage: hvdrun -np N python allreduce_torch.py hvdrun|gloo STORE_FILE BYTES...
"""

from __future__ import annotations

import os
import statistics
import sys
import time
from typing import Callable

import torch
import torch.distributed as dist

import horovod.torch as hvd

WARM_UP = 3
RANK, SIZE = int(os.environ["HOROVOD_RANK"]), int(os.environ["HOROVOD_SIZE"])


def start(library: str, store: str) -> Callable[[torch.Tensor], object]:
    if library == "gloo":
        dist.init_process_group("gloo", f"file://{store}", rank=RANK, world_size=SIZE)
        return dist.all_reduce
    hvd.init()
    return lambda tensor: hvd.allreduce_(tensor, name="data", op=hvd.Sum)


def measure(add_up: Callable[[torch.Tensor], object], count: int) -> float:
    calls = 2 if count > 100_000 else 16
    pattern = (torch.arange(count) % 7 + 1).float()
    data = torch.empty(count)
    times = []
    for _ in range(WARM_UP + (9 if count > 4_000_000 else 31)):
        torch.mul(pattern, RANK + 1, out=data)
        by_rank = torch.zeros(SIZE)
        add_up(by_rank)  # Lines the ranks up.
        begin = time.perf_counter()
        for _ in range(calls):
            add_up(data)
        by_rank[RANK] = (time.perf_counter() - begin) / calls * 1e6
        add_up(by_rank)
        times.append(float(by_rank.max()))
        if not torch.allclose(data, pattern * ((SIZE + 1) / 2 * SIZE**calls), rtol=1e-4):
            sys.exit("wrong result")
    return statistics.median(times[WARM_UP:])


def main() -> None:
    library, store, *sizes = sys.argv[1:]
    torch.set_num_threads(1)
    add_up = start(library, store)
    for size in sizes:
        microseconds = measure(add_up, int(size) // 4)
        if RANK == 0:
            print(size, microseconds)
    if library == "gloo":
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
