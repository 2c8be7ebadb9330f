"""The allreduce cases of collectives.c, on PyTorch's Gloo. PyTorch adds microseconds to a call.

Usage: collectives_gloo.py STORE_FILE RANKS allreduce:BYTES...

Start it under hvdrun, once on each host. It forks that host's RANKS, which spares them an import.
"""

from __future__ import annotations

import multiprocessing
import os
import statistics
import sys
import time

import torch
import torch.distributed as dist

WARM_UP = 1
SAMPLES = 5


def slowest(seconds: float) -> float:
    value = torch.tensor([seconds])
    dist.all_reduce(value, dist.ReduceOp.MAX)
    return float(value)


def measure(count: int) -> float:
    rank, size = dist.get_rank(), dist.get_world_size()
    calls = 2 if count > 100_000 or size > 4 else 16
    pattern = (torch.arange(count, dtype=torch.int32) % 7 + 1).float()
    expected = pattern * ((size + 1) / 2 * size**calls)
    data = torch.empty(count)
    times = []
    for _ in range(WARM_UP + SAMPLES):
        torch.mul(pattern, rank + 1, out=data)
        slowest(0)  # Lines the ranks up.
        begin = time.perf_counter()
        for _ in range(calls):
            dist.all_reduce(data)
        times.append(slowest((time.perf_counter() - begin) / calls))
        if not data.div_(expected).sub_(1).abs_().max() < 1e-4:
            sys.exit("wrong result")
    return 1e6 * statistics.median(times[WARM_UP:])


def work(store: str, rank: int, size: int, cases: list[str]) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
    for case in cases:
        microseconds = measure(int(case.partition("allreduce:")[2]) // 4)
        if rank == 0:
            print(f"{case} {microseconds:.3f}", flush=True)
    dist.destroy_process_group()


def main() -> None:
    store, each, cases = sys.argv[1], int(sys.argv[2]), sys.argv[3:]
    first, size = (each * int(os.environ[f"HOROVOD_{name}"]) for name in ("RANK", "SIZE"))
    forks = multiprocessing.get_context("fork")
    ranks = [forks.Process(target=work, args=(store, first + i, size, cases)) for i in range(each)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    sys.exit(any(rank.exitcode for rank in ranks))


if __name__ == "__main__":
    main()
