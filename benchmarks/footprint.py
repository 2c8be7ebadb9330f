"""Measures what a rank costs its host: processor time while it is idle, and shared memory.

Usage: hvdrun -np N python footprint.py IDLE_SECONDS MIB

It runs each kind of collective on an eighth of MIB, and then on all of it. Rank 0 prints a JSON
object with the most that any rank found.
"""

from __future__ import annotations

import json
import os
import re
import resource
import shutil
import sys
import time
from pathlib import Path

# Or NumPy's own threads, which spin for a while after they start, would be counted.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np

import horovod.numpy as hvd


def shared_mib(field: str) -> float:
    """The sum of a field of smaps over the runtime's segments."""
    pattern = rf"/memfd:hvdrun \(deleted\)\n(?:.*\n)*?{field}: +(\d+) kB"
    return sum(map(int, re.findall(pattern, Path("/proc/self/smaps").read_text()))) / 1024


def exercise(mib: int) -> float:
    data = np.ones(mib << 18, np.float32)
    right = [
        hvd.allreduce(data, op=hvd.Sum).min() == hvd.size(),
        hvd.reducescatter(data, op=hvd.Sum).min() == hvd.size(),
        hvd.broadcast(data, 0).min() == 1,
        hvd.allgather(data[: len(data) // hvd.size()]).min() == 1,
        np.min(hvd.alltoall(data)) == 1,
    ]
    if not all(right):
        sys.exit("wrong result")
    return shared_mib("Rss")


def idle(seconds: float) -> tuple[float, int]:
    """The share of a core that this process takes, and how often any of its threads wakes."""
    hvd.barrier()
    time.sleep(0.2)
    sleeps, began = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw, time.process_time()
    time.sleep(seconds)
    share = (time.process_time() - began) / seconds
    return share, resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - sleeps - 1


def main() -> None:
    seconds, mib = float(sys.argv[1]), int(sys.argv[2])
    hvd.init()
    in_use = [exercise(mib // 8), exercise(mib)]
    share, wake_ups = idle(seconds)
    everyones = hvd.allgather_object(
        {
            "idle_share": share,
            "wake_ups": wake_ups,
            "shared_mib": in_use,
            "mapped_mib": shared_mib("Size"),
            "dev_shm_bytes": shutil.disk_usage("/dev/shm").used,
        }
    )
    if hvd.rank() == 0:
        print(json.dumps({key: max(found[key] for found in everyones) for key in everyones[0]}))


if __name__ == "__main__":
    main()
