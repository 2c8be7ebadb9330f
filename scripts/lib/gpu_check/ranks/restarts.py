"""A plain DDP script is restarted warm, and each forked worker starts CUDA and NCCL for itself.

The check starts this module as a job of its own, because all other checks share their first lines.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from gpu_check.ranks.context import Context, note, require

_RANKS, _STEPS, _FATAL_STEP = 2, 6, 3


def warm_restart(context: Context) -> None:
    command = [os.environ["GPU_CHECK_HVDRUN"], "-H", f"localhost:{_RANKS}", "--restarts", "1"]
    command += ["--verbose", sys.executable, "-m", __name__, str(context.folder)]
    device = "cuda" if context.on_gpu else "cpu"
    job = subprocess.run([*command, device], capture_output=True, errors="replace", check=False)
    print(job.stdout, job.stderr)
    require(job.returncode == 0, f"the job has failed: {job.stderr[-1000:]}")
    reasons = [line for line in job.stderr.splitlines() if ", because " in line]
    require(job.stderr.count("starts warm") == _RANKS, f"a worker has started cold: {reasons}")
    require("torch is not preloaded" not in job.stderr, f"they had to import PyTorch: {reasons}")
    seconds = float((context.folder / "recovery").read_text())
    note(
        " ".join([f"from SIGKILL to the next step in {seconds:.2f} s.", *reasons]), seconds=seconds
    )


def _train(folder: Path, kind: str) -> None:
    rank, device = int(os.environ["RANK"]), torch.device(kind)
    if kind == "cuda":
        if torch.cuda.device_count() < _RANKS:
            os.environ.update(NCCL_HOSTID=f"gpu-check-{os.getpid()}", NCCL_NET="Socket")
            os.environ.update(NCCL_IB_DISABLE="1", NCCL_SOCKET_IFNAME="lo")
        torch.cuda.set_device(device := torch.device(kind, rank % torch.cuda.device_count()))
    dist.init_process_group("nccl" if kind == "cuda" else "gloo")
    model = torch.nn.Linear(1, 1, bias=False, device=device)
    is_first = os.environ["HVDRUN_ATTEMPT"] == "1"
    model.load_state_dict(
        {"weight": torch.zeros(1, 1)} if is_first else torch.load(folder / "saved")
    )
    replica = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    for step in range(0 if is_first else _FATAL_STEP, _STEPS):
        if is_first and step == _FATAL_STEP and rank == 0:
            torch.save({"weight": model.weight.detach().cpu()}, folder / "saved")
            (folder / "killed").write_text(str(time.time()))
            os.kill(os.getpid(), signal.SIGKILL)
        optimizer.zero_grad()
        replica(torch.full((1,), 2.0 * rank + 1, device=device)).sum().backward()
        optimizer.step()
        require(model.weight.item() == -_RANKS * (step + 1), f"step {step} has a wrong weight")
        if step == _FATAL_STEP and rank == 0:
            killed = float((folder / "killed").read_text())
            (folder / "recovery").write_text(str(time.time() - killed))
    dist.destroy_process_group()


if __name__ == "__main__":
    _train(Path(sys.argv[1]), sys.argv[2])
