"""What the ranks see when one of them dies, or departs from the order of operations."""

from __future__ import annotations

import io
import os
import signal
import time
from typing import Callable

import torch
from torch import Tensor

import horovod.torch as hvd
from gpu_check.ranks.context import WARM_UP_STEPS, Context, note, require
from gpu_check.ranks.device import choose_device, occupy_stream, on_device, wait_for_device
from horovod.common.exceptions import HorovodInternalError, HorovodMismatchError


def departure_from_order(context: Context) -> None:
    hvd.init()
    ones = torch.ones(1000, device=choose_device(context))
    for _ in range(WARM_UP_STEPS):
        hvd.allreduce(ones, name="repeated", op=hvd.Sum)
    try:
        hvd.allreduce(ones[: 500 if hvd.rank() == 1 else 1000], name="repeated", op=hvd.Sum)
        wait_for_device(context)
        hvd.barrier()
    except HorovodMismatchError as error:
        require("repeated" in str(error), f"the error does not name the operation: {error}")
        note(str(error))
    else:
        raise AssertionError("a rank changed the shape, and there was no error")
    hvd.shutdown()
    with on_device(context):
        require((hvd.allreduce(ones, op=hvd.Sum) == hvd.size()).all(), "the next sum is wrong")


def _reduce_until_rank_1_dies(context: Context, use: Callable[[Tensor], object]) -> None:
    """Gives `use` each result, which is to be the number of ranks in every element."""
    # hvdrun ends the other ranks a second after one has died.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    hvd.init()
    rank = hvd.rank()
    ones = torch.ones(2**10 if context.small else 2**22, device=choose_device(context))
    started = time.monotonic()
    try:
        for step in range(2 * WARM_UP_STEPS):
            dies = rank == 1 and step == WARM_UP_STEPS
            if step <= WARM_UP_STEPS:
                started = time.monotonic()
            if dies and context.on_gpu:
                occupy_stream(10)  # Its part is queued but never runs, so the others wait in NCCL.
            total = hvd.allreduce(ones, name="repeated", op=hvd.Sum)
            if dies:
                time.sleep(0.2)  # The others have then had their results handed to them.
                os.kill(os.getpid(), signal.SIGKILL)
            use(total)
    except HorovodInternalError as error:
        seconds = time.monotonic() - started
        hvd.shutdown()
        require("rank 1" in str(error), f"the error does not name the dead rank: {error}")
        require(int(ones[:5].sum()) == 5, "the device no longer works")
        note(f"rank {rank} recovered; after {seconds:.2f} s it got: {error}", seconds=seconds)
    else:
        raise AssertionError("rank 1 died, and there was no error")


def killed_rank(context: Context) -> None:
    _reduce_until_rank_1_dies(context, lambda _: wait_for_device(context))


def checkpoint(context: Context) -> None:
    """The script saves each result without a barrier, so torch.save must refuse a spoilt one."""
    saved = []

    def save(total: Tensor) -> None:
        file = io.BytesIO()
        torch.save(total.clone(), file)
        saved.append(file.getvalue())

    _reduce_until_rank_1_dies(context, save)
    last = torch.load(io.BytesIO(saved[-1]), map_location="cpu")
    require((last == int(os.environ["HOROVOD_SIZE"])).all(), "the last checkpoint holds garbage")
