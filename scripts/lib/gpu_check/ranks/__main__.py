"""One rank of a job: runs the checks that are named, and records the end of each."""

from __future__ import annotations

import argparse
import faulthandler
import gc
import importlib
import os
import signal
import traceback
from pathlib import Path

from gpu_check import records
from gpu_check.checks import CHECKS
from gpu_check.ranks.context import Context, Skip


def _offer_stacks(folder: Path) -> None:
    file = os.open(folder / f"stack.{os.getpid()}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.write(file, f"rank {os.environ['HOROVOD_RANK']}:\n".encode())
    faulthandler.register(signal.SIGUSR1, file, all_threads=True)
    faulthandler.enable()


def _share_gpus() -> None:
    """NCCL refuses two ranks on one GPU unless it takes them to be on different hosts."""
    os.environ["NCCL_HOSTID"] = f"gpu-check-{os.getpid()}"
    os.environ.update(NCCL_NET="Socket", NCCL_IB_DISABLE="1", NCCL_SOCKET_IFNAME="lo")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("checks", nargs="+")
    for flag in ("--cpu", "--small", "--share-gpus"):
        parser.add_argument(flag, action="store_true")
    options = parser.parse_args()
    _offer_stacks(options.folder)
    if options.share_gpus:
        _share_gpus()
    context = Context(options.folder, not options.cpu, options.small, options.share_gpus)
    for check in (check for check in CHECKS if check.name in options.checks):
        module, name = check.function.split(".")
        try:
            function = getattr(importlib.import_module(f"gpu_check.ranks.{module}"), name)
            function(context, *check.arguments)
        except Skip as skip:
            records.write("skipped", str(skip))
        except Exception as error:
            is_finding = isinstance(error, AssertionError) and error.args
            records.write("failed", str(error) if is_finding else traceback.format_exc(-4))
            raise
        gc.collect()  # All ranks drop the check's optimizers and memory at the same point.
        records.write("done")


main()
