"""A plain torch.distributed script that hangs is explained from PyTorch's flight recorder."""

from __future__ import annotations

import json
import os
import subprocess
import time

import torch
import torch.distributed as dist

from gpu_check.ranks.context import Context, note, require
from gpu_check.ranks.device import choose_device

_TIMEOUT = 40


def _await_report(call: str) -> str:
    command = [os.environ["GPU_CHECK_HVDRUN"], "status", "--json", os.environ["HVDRUN_JOB_ID"]]
    deadline = time.monotonic() + _TIMEOUT
    while time.monotonic() < deadline:
        if (report := json.loads(subprocess.check_output(command))["stall"]) and call in report:
            return str(report)
    raise AssertionError(f"no report of {call!r} in {_TIMEOUT} s; the last was {report}")


def late_rank(context: Context) -> None:
    """Rank 0 comes to each all_reduce only once it has read the report on itself.

    NCCL connects in the first, which its recorder therefore lacks.
    """
    device = choose_device(context)
    dist.init_process_group("nccl" if context.on_gpu else "gloo")
    for call in ("all_reduce", "all_reduce #2"):
        ones = torch.ones(1000, device=device)
        report = _await_report(call) if dist.get_rank() == 0 else ""
        dist.all_reduce(ones)
        require(int(ones[0]) == dist.get_world_size(), "the sum after the report is wrong")
        if dist.get_rank() == 0:
            first_lines = " ".join(report.splitlines()[:2])
            require(call in first_lines, f"the call is not named: {report}")
            require("rank 0 on localhost: busy" in first_lines, f"another rank is blamed: {report}")
            require("in _await_report" in first_lines, f"the line is not named: {report}")
            note(first_lines)
    dist.destroy_process_group()
