"""SyncBatchNorm, against PyTorch's BatchNorm on the combined batch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

import horovod.torch as hvd
from gpu_check.ranks.context import WARM_UP_STEPS, Context, note, require
from gpu_check.ranks.device import on_device

_CHANNELS = 6


def _run(layer: Any, inputs: Tensor, grad: Tensor) -> dict[str, Tensor]:
    layer.zero_grad()
    inputs = inputs.detach().requires_grad_()
    with torch.autocast(inputs.device.type, torch.float16, inputs.dtype == torch.float16):
        output = layer(inputs)
    output.backward(grad)
    assert inputs.grad is not None
    return {
        "output": output.detach(),
        "input gradient": inputs.grad,
        "weight gradient": layer.weight.grad,
        "bias gradient": layer.bias.grad,
        "running mean": layer.running_mean,
        "running variance": layer.running_var,
    }


def _compare(case: str, device: torch.device) -> None:
    rows = [0 if rank == 0 and "empty" in case else 3 + rank for rank in range(hvd.size())]
    mine = slice(sum(rows[: hvd.rank()]), sum(rows[: hvd.rank() + 1]))
    dtype, tolerance = (torch.float16, 1e-2) if "autocast" in case else (torch.float32, 2e-4)
    layout = torch.channels_last if "channels_last" in case else torch.contiguous_format
    torch.manual_seed(0)
    theirs, ours = nn.BatchNorm2d(_CHANNELS).to(device), hvd.SyncBatchNorm(_CHANNELS).to(device)
    for parameter in theirs.parameters():
        parameter.data.copy_(torch.rand(_CHANNELS) + 0.5)
    ours.load_state_dict(theirs.state_dict())
    for step in range(WARM_UP_STEPS):
        # The mean differs from row to row, so no rank's own statistics are near the combined ones.
        values = torch.randn(2, sum(rows), _CHANNELS, 5, 4)
        values[0] += torch.arange(sum(rows)).view(-1, 1, 1, 1)
        inputs, grad = (part.to(device, dtype).contiguous(memory_format=layout) for part in values)
        wanted, got = _run(theirs, inputs, grad), _run(ours, inputs[mine], grad[mine])
        for name in ("output", "input gradient"):
            wanted[name] = wanted[name][mine]
        for name in ("weight gradient", "bias gradient"):
            got[name] = hvd.allreduce(got[name], name=name, op=hvd.Sum)
        require(got["output"].is_contiguous(memory_format=layout), f"{case}: the layout changed")
        for name, value in got.items():
            what = f"{case}, step {step}: the {name}"
            require(value.dtype == wanted[name].dtype, f"{what} is of {value.dtype}")
            require(value.shape == wanted[name].shape, f"{what} has the shape {value.shape}")
            require(torch.allclose(value, wanted[name], tolerance, tolerance), f"{what} is wrong")


def matches_combined_batch(context: Context) -> None:
    cases = [
        "float32",
        "autocast",
        "channels_last",
        "autocast and channels_last",
        "an empty batch",
    ]
    with on_device(context) as device:
        for case in cases:
            _compare(case, device)
    note(f"outputs, gradients and statistics match for {', '.join(cases)}")
