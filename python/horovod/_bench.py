"""What each rank of `hvdrun bench` executes."""

from __future__ import annotations

import argparse
import importlib
import json
import os
import re
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any, Callable, NamedTuple

ITEM_BYTES = 4
UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}
SAMPLES = 9

# The share of an operation's bytes that crosses one rank's link, for n ranks. Scaled by it, rates
# compare with the link's speed whatever the operation and the job's size.
BUS_SHARES: dict[str, Callable[[int], float]] = {
    "allreduce": lambda n: 2 * (n - 1) / n,
    "broadcast": lambda n: float(n > 1),
    "allgather": lambda n: (n - 1) / n,
    "reducescatter": lambda n: (n - 1) / n,
    "alltoall": lambda n: (n - 1) / n,
}


class Row(NamedTuple):
    operation: str
    bytes: int
    microseconds: float
    gigabytes_per_second: float
    bus_gigabytes_per_second: float


def byte_count(text: str) -> int:
    match = re.fullmatch(r"(\d+)\s*(?:([KMG])I?)?B?", text.upper())
    if match is None or int(match[1]) == 0:
        raise argparse.ArgumentTypeError(f"expected a size such as 4096, 64K or 1G, not {text!r}")
    return int(match[1]) * UNITS[match[2] or ""]


def size_text(count: int) -> str:
    unit = max((name for name in UNITS if UNITS[name] <= count), key=UNITS.__getitem__)
    return f"{count / UNITS[unit]:.4g} {unit}{'iB' if unit else 'B'}"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="hvdrun bench [OPTIONS] --",
        description="Times collectives on float32 tensors, and checks their results.",
    )
    parser.add_argument("--operations", nargs="+", choices=BUS_SHARES, default=["allreduce"])
    parser.add_argument("--sizes", nargs="+", type=byte_count, help="default: 4 to 64M, by 16")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each row (default 0.5)")
    parser.add_argument("--gpu", action="store_true", help="use PyTorch's tensors on the GPUs")
    parser.add_argument("--json", action="store_true", help="print an object for each row")
    options = parser.parse_args()
    options.sizes = options.sizes or [4 * 16**power for power in range(7)]
    return options


class Bench:
    def __init__(self, gpu: bool) -> None:
        name = "torch" if gpu else "numpy"
        try:
            self.arrays: Any = importlib.import_module(name)
        except ImportError as error:
            sys.exit(f"hvdrun bench needs {name} in {sys.executable} ({error}): pip install {name}")
        self.hvd: Any = importlib.import_module(f"horovod.{name}")
        self.hvd.init()
        self.gpu = gpu
        if not gpu:
            return
        if self.hvd.local_rank() >= self.arrays.cuda.device_count():
            sys.exit(f"PyTorch finds no GPU for local rank {self.hvd.local_rank()}")
        self.arrays.cuda.set_device(self.hvd.local_rank())

    def full(self, count: int, value: float) -> Any:
        place = {"device": "cuda"} if self.gpu else {}
        return self.arrays.full((count,), value, dtype=self.arrays.float32, **place)

    def prepare(self, operation: str, count: int) -> Callable[[], Any]:
        """Returns a call of the operation on `count` elements in all, after checking one."""
        hvd, ranks = self.hvd, self.hvd.size()
        mine = self.full(count // ranks if operation == "allgather" else count, hvd.rank() + 1)
        calls = {
            "allreduce": lambda: hvd.allreduce_(mine, op=hvd.Sum, name="bench"),
            "broadcast": lambda: hvd.broadcast_(mine, ranks - 1, name="bench"),
            "allgather": lambda: hvd.allgather(mine, name="bench"),
            "reducescatter": lambda: hvd.reducescatter(mine, op=hvd.Sum, name="bench"),
            "alltoall": lambda: hvd.alltoall(mine, name="bench"),
        }
        result = calls[operation]()
        if operation in ("allgather", "alltoall"):
            expected = [rank + 1 for rank in range(ranks)]
        else:
            expected = [ranks if operation == "broadcast" else ranks * (ranks + 1) // 2]
        parts = result.reshape(len(expected), -1)
        if not all(bool((part == value).all()) for part, value in zip(parts, expected)):
            sys.exit(f"{operation} of {count} elements gave a wrong result on rank {hvd.rank()}")
        mine[...] = 0  # Sums of sums would overflow.
        return calls[operation]

    def seconds_for(self, call: Callable[[], Any], repeats: int) -> float:
        """For one call, on the slowest rank."""
        self.hvd.barrier()
        began = time.perf_counter()
        for _ in range(repeats):
            call()
        if self.gpu:
            self.arrays.cuda.synchronize()
        return float(max(self.hvd.allgather_object(time.perf_counter() - began))) / repeats

    def rows(self, operation: str, sizes: list[int], seconds: float) -> Iterator[Row]:
        ranks = self.hvd.size()
        step = 1 if operation in ("allreduce", "broadcast") else ranks
        for size in sizes:
            count = -(-size // (ITEM_BYTES * step)) * step
            call = self.prepare(operation, count)
            repeats = max(1, int(seconds / SAMPLES / self.seconds_for(call, 3)))
            taken = statistics.median(self.seconds_for(call, repeats) for _ in range(SAMPLES))
            rate = count * ITEM_BYTES / taken / 1e9
            bus_rate = rate * BUS_SHARES[operation](ranks)
            yield Row(operation, count * ITEM_BYTES, taken * 1e6, rate, bus_rate)


def main() -> None:
    if os.environ.get("HOROVOD_RANK", "0") != "0":
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    options = parse_options()
    bench = Bench(options.gpu)
    ranks = bench.hvd.size()
    hosts = len(set(bench.hvd.allgather_object(os.environ.get("HOROVOD_HOSTNAME"))))
    if not options.json:
        print(
            f"Ranks: {ranks}. Hosts: {hosts}. Tensors: float32, {'GPU' if options.gpu else 'CPU'}."
        )
        if ranks == 1:
            print("One rank sends nothing; give -np or -H for more.")
        print(f"{'OPERATION':<14}{'SIZE':>10}{'TIME (us)':>13}{'GB/s':>10}{'BUS GB/s':>10}")
    for operation in options.operations:
        for row in bench.rows(operation, options.sizes, options.seconds):
            text = f"{operation:<14}{size_text(row.bytes):>10}{row.microseconds:>13.1f}"
            text += f"{row.gigabytes_per_second:>10.3f}{row.bus_gigabytes_per_second:>10.3f}"
            facts = {"ranks": ranks, "hosts": hosts, **row._asdict()}
            print(json.dumps(facts) if options.json else text)


if __name__ == "__main__":
    main()
