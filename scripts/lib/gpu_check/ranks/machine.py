"""Says what the figures were measured on."""

from __future__ import annotations

import os
import platform

import torch

import horovod.torch as hvd
from gpu_check.ranks.context import Context, note


def describe(context: Context) -> None:
    count = torch.cuda.device_count() if context.on_gpu else 0
    gpus = [torch.cuda.get_device_name(index) for index in range(count)]
    note(", ".join(gpus) or "the CPU, which says nothing about GPUs", gpus=gpus)
    versions = {
        "Python": platform.python_version(),
        "PyTorch": torch.__version__,
        "CUDA": torch.version.cuda,
        "NCCL": hvd.nccl_built(),
        "Linux": platform.release(),
        "cores": len(os.sched_getaffinity(0)),
    }
    note(", ".join(f"{name} {version}" for name, version in versions.items()), **versions)
