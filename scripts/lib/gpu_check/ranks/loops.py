"""The training loops that are measured, each on a bare model, with hvdrun, and with DDP."""

from __future__ import annotations

import contextlib
import os
import shutil
import types
from typing import Any, Callable

import torch
from torch import Tensor, nn

import horovod.torch as hvd
from gpu_check.ranks.context import Context

BARE, HVDRUN, DDP = "bare", "hvdrun", "DDP"
_ACCUMULATED_PASSES = 3


def dense_layers(width: int, depth: int) -> nn.Sequential:
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth)))


def _convolutions(context: Context, wrapper: str) -> tuple[nn.Sequential, Tensor]:
    # PyTorch's SyncBatchNorm has no code for the CPU.
    norms = {HVDRUN: hvd.SyncBatchNorm, DDP: nn.SyncBatchNorm if context.on_gpu else nn.BatchNorm2d}
    norm = norms.get(wrapper, nn.BatchNorm2d)
    width, depth, rows, side = (4, 2, 2, 4) if context.small else (128, 8, 64, 28)
    blocks = [
        nn.Sequential(nn.Conv2d(width, width, 3, padding=1), norm(width), nn.ReLU())
        for _ in range(depth)
    ]
    return nn.Sequential(*blocks), torch.randn(rows, width, side, side)


def _dense(context: Context) -> tuple[nn.Sequential, Tensor]:
    """The large one has 50 MB of gradients, which are several of DDP's buckets."""
    width, depth, rows = (16, 3, 4) if context.small else (1024, 12, 2048)
    return dense_layers(width, depth), torch.randn(rows, width)


class _Network(nn.Module):
    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        self.layers = layers

    def forward(self, batch: Tensor) -> Any:
        return self.layers(batch)


def _with_own_code(layers: nn.Module) -> nn.Module:
    """torch.compile caches by code object, and would give one wrapper the graph of another."""
    forward = types.FunctionType(_Network.forward.__code__.replace(), globals())
    network: nn.Module = type("Network", (_Network,), {"forward": forward})(layers)
    return network


def compiler(context: Context) -> str:
    """Inductor needs a C compiler, and on the CPU it would take most of the budget."""
    has_compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return "inductor" if context.on_gpu and has_compiler else "aot_eager"


def make_step(
    context: Context, device: torch.device, loop: str, wrapper: str, first: nn.Module | None = None
) -> Callable[[], None]:
    """One step of that loop. `first` goes before the layers, and ends the backward pass."""
    torch.manual_seed(0)
    layers, batch = (
        _convolutions(context, wrapper) if loop == "sync-batch-norm" else _dense(context)
    )
    model: Any = _with_own_code(nn.Sequential(first, layers) if first else layers).to(device)
    batch = batch.to(device).requires_grad_(first is not None)
    parameters = list(model.parameters())
    passes = _ACCUMULATED_PASSES if loop == "accumulation" else 1
    optimizer: Any = torch.optim.SGD(parameters, 1e-3, momentum=0.9)
    locally: Any = contextlib.nullcontext
    if wrapper == HVDRUN:
        groups = 3 if context.small else None  # A small model would fit into one bucket.
        optimizer = hvd.DistributedOptimizer(
            optimizer, model.named_parameters(), backward_passes_per_step=passes, groups=groups
        )
    elif wrapper == DDP:
        model = nn.parallel.DistributedDataParallel(model)
        locally = model.no_sync
    if loop == "compile":
        model = torch.compile(model, backend=compiler(context))
    scaler = torch.amp.GradScaler(device.type, enabled=loop == "amp")

    def backward() -> None:
        with torch.autocast(device.type, torch.float16, enabled=loop == "amp"):
            loss = model(batch).float().square().mean()
        scaler.scale(loss).backward()

    def step() -> None:
        optimizer.zero_grad()
        for _ in range(passes - 1):
            with locally():
                backward()
        backward()
        if loop == "clipping":
            nn.utils.clip_grad_norm_(parameters, 1e-3)
        scaler.step(optimizer)
        scaler.update()

    return step
