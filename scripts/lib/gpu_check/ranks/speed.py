"""hvdrun's speed beside a bare model, DDP and torch.distributed."""

from __future__ import annotations

import atexit
import functools
from collections.abc import Mapping
from functools import partial
from typing import Any, Callable

import torch
import torch.distributed as dist

import horovod.torch as hvd
from gpu_check.ranks.context import Context, note, require, target
from gpu_check.ranks.device import on_device, wait_for_device
from gpu_check.ranks.loops import BARE, DDP, HVDRUN, compiler, make_step
from gpu_check.ranks.timing import Times, describe, figures, time_in_turns


@functools.cache
def _start_torch_distributed(context: Context) -> Any:
    """Returns a group for the CPU."""
    backend, store = "nccl" if context.on_gpu else "gloo", f"file://{context.folder}/store"
    dist.init_process_group(backend, store, rank=hvd.rank(), world_size=hvd.size())
    atexit.register(dist.destroy_process_group)
    return dist.new_group(backend="gloo")


def _time(
    context: Context, actions: Mapping[str, Callable[[], object]], calls: int
) -> dict[str, Times]:
    group = _start_torch_distributed(context)

    def on_any_rank(flag: bool) -> bool:
        """An operation of hvdrun's here would interrupt the order that the timed ones repeat."""
        count = torch.tensor([int(flag)])
        dist.all_reduce(count, group=group)
        return bool(count)

    return time_in_turns(context, actions, calls, partial(wait_for_device, context), on_any_rank)


def allreduce(context: Context) -> None:
    with on_device(context) as device:
        if context.shares_gpus:
            note("These ranks take turns on a GPU and talk over sockets, so trust host times only.")
        for kibibytes in (4,) if context.small else (4, 1024, 65536):
            tensor = torch.zeros(kibibytes * 256, device=device)
            actions: dict[str, Callable[[], object]] = {
                HVDRUN: partial(hvd.allreduce_, tensor, name=f"timed.{kibibytes}", op=hvd.Sum),
                "torch.distributed": partial(dist.all_reduce, tensor),
            }
            times = _time(context, actions, 3 if kibibytes > 1024 else 20)
            note(f"{kibibytes} KiB: {describe(times)}", **{f"{kibibytes} KiB": figures(times)})
            if kibibytes == 4:
                ratio = times[HVDRUN].host / times["torch.distributed"].host
                target(ratio <= 2, f"4 KiB cost the host {ratio:.1f} times as much")


def step(context: Context, loop: str) -> None:
    with on_device(context) as device:
        _start_torch_distributed(context)
        wait_for_device(context)
        steps = {how: make_step(context, device, loop, how) for how in (BARE, HVDRUN, DDP)}
        times = _time(context, steps, 5)
        note(describe(times), **figures(times))
        if loop == "compile":
            note(f"compiled by {compiler(context)}", compiler=compiler(context))
        if loop == "sync-batch-norm" and not context.on_gpu:
            note("On the CPU, DDP has only a local batch norm.")
        else:
            ratio = times[HVDRUN].total / times[DDP].total
            target(ratio <= 1, f"a step takes {ratio:.2f} times as long as DDP's")


def copy_kernel(context: Context) -> None:
    """With one rank, a scaled allreduce is one pass of the kernel: a read and a write."""
    size = 2**12 if context.small else 2**29
    with on_device(context) as device:
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            block = torch.ones(size // dtype.itemsize + 1, dtype=dtype, device=device)
            for case, tensor in ((f"{dtype}", block[:-1]), (f"{dtype}, unaligned", block[1:])):
                scale = partial(hvd.allreduce, tensor, name=case, op=hvd.Sum, prescale_factor=0.5)
                require((scale() == 0.5).all(), f"the result for {case} is wrong")
                times = _time(context, {HVDRUN: scale, "torch.mul": partial(tensor.mul, 0.5)}, 10)
                rates = {name: 2 * size / each.total / 1e6 for name, each in times.items()}
                text = ", ".join(f"{name} {rate:.0f} GB/s" for name, rate in rates.items())
                note(f"{case}: {text}", **{f"{case}, GB/s": rates})
