"""The order of streams, and the lifetime of an input."""

from __future__ import annotations

from typing import Any

import torch

import horovod.torch as hvd
from gpu_check.ranks.context import Context, Skip, require
from gpu_check.ranks.device import occupy_stream, on_device


def are_ordered(context: Context) -> None:
    """A slow producer, a consumer on another stream, and an allocator that reuses memory."""
    if not context.on_gpu:
        raise Skip("the CPU has no streams")
    with on_device(context) as device:
        make_stream: Any = torch.cuda.Stream
        producer, consumer = make_stream(), make_stream()
        shape = (2**10 if context.small else 2**20,)
        # The first passes load kernels and fill the allocator's cache, which waits for the device.
        for seconds in (0.05, 0.05, 1):
            with torch.cuda.stream(producer):
                occupy_stream(seconds)
                handle = hvd.allreduce_async(torch.full(shape, 1.0 + hvd.rank(), device=device))
            with torch.cuda.stream(consumer):
                result = hvd.synchronize(handle).clone()
            ran_ahead = not producer.query()
            with torch.cuda.stream(producer):
                overwriting = [torch.full(shape, -1.0, device=device) for _ in range(2)]
            torch.cuda.synchronize()
            require((result == (1 + hvd.size()) / 2).all(), "the streams were not ordered")
            del overwriting
            torch.cuda.synchronize()
        require(ran_ahead, "the host waited for the device")
