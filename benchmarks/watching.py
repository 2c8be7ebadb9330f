"""Times what hvdrun's watching takes from a job: the processor time of all that watches.

Two ranks train with DDP, or with Horovod, while `hvdrun status --watch` runs. A difference this
small would be lost in the noise of timing steps, so the watchers' own time is counted instead.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from recovery_training import make, take_step
from tables import print_table

SECONDS = 30


def cpu_seconds(process: int, thread: int | str = "*") -> float:
    files = Path(f"/proc/{process}/task").glob(f"{thread}/schedstat")
    return sum(int(file.read_text().split()[0]) for file in files) / 1e9


def train(way: str) -> None:
    model: torch.nn.Module
    model, optimizer = make(512, 4)
    if way == "DDP":
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    else:
        import horovod.torch as hvd

        hvd.init()
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    take_step(model, optimizer, torch.randn(32, 512))
    print(os.environ["HVDRUN_PYTHON_STATE"], flush=True)
    while True:
        take_step(model, optimizer, torch.randn(32, 512))


def measure(way: str) -> list[str]:
    command = ["hvdrun", "-np=2", "--no-prefix", sys.executable, __file__, way]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as job:
        assert job.stdout is not None
        path = Path(job.stdout.readline().strip())
        with subprocess.Popen(["hvdrun", "status", "--watch"], stdout=subprocess.DEVNULL):
            time.sleep(3)
            state = json.loads(path.read_text())
            subreaper = Path(*path.parts[:3], "stat")
            agent = int(subreaper.read_text().rpartition(")")[2].split()[1])
            watchers = [(state["pid"], state["monitor"]), (agent,), (job.pid,)]
            before = [cpu_seconds(*each) for each in watchers]
            time.sleep(SECONDS)
            used = [cpu_seconds(*each) - start for each, start in zip(watchers, before)]
            job.terminate()
    return [way, *(f"{seconds / SECONDS:.2%}" for seconds in used)]


if __name__ == "__main__":
    if sys.argv[1:]:
        train(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(HVDRUN_STATE_DIR=folder, OMP_NUM_THREADS="1")
        heading = ["Share of a core", "Our thread in a rank", "The host's agent", "The launcher"]
        print_table(heading, [measure("DDP"), measure("Horovod")])
