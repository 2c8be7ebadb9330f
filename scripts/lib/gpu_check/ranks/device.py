"""The start and the end of a check that uses PyTorch."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator

import torch

import horovod.torch as hvd
from gpu_check.ranks.context import Context


@functools.cache
def choose_device(context: Context) -> torch.device:
    if not context.on_gpu:
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["HOROVOD_LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def wait_for_device(context: Context) -> None:
    if context.on_gpu:
        torch.cuda.synchronize()


@contextlib.contextmanager
def on_device(context: Context) -> Iterator[torch.device]:
    """No rank leaves the block before all have passed it, so a late error hits the right check."""
    hvd.init()
    yield choose_device(context)
    wait_for_device(context)
    hvd.barrier()


def occupy_stream(seconds: float) -> None:
    """Queues a kernel that runs for about that long."""
    torch.cuda._sleep(int(seconds * 2e9))  # type: ignore[no-untyped-call]
