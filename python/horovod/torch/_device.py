"""Everything that the adapter knows about GPUs.

Callers look these functions up in the module at each call, so a test can replace them and pass off
host memory as a GPU's.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Callable

import torch

from horovod.common._operation import CPU

_HAS_IS_CPU = hasattr(torch.Tensor, "is_cpu")


def ordinal(tensor: torch.Tensor) -> int:
    """The CUDA device that holds the tensor, or CPU."""
    if tensor.is_cpu if _HAS_IS_CPU else tensor.device.type == "cpu":
        return CPU
    if not tensor.is_cuda or torch.version.hip:
        raise ValueError(f"tensors must be on the CPU or an NVIDIA GPU, not on {tensor.device}")
    return tensor.get_device()


def current_stream(device: int) -> int:
    """The CUstream on which PyTorch now queues this thread's work for the device."""
    # The public route builds a Stream object, which takes several microseconds.
    raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    if raw_stream is not None and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return int(raw_stream(device))
    return int(torch.cuda.current_stream(device).cuda_stream)


def record_use(tensor: torch.Tensor, device: int) -> None:
    """Tells the caching allocator that the device's current stream uses the tensor."""
    tensor.record_stream(torch.cuda.current_stream(device))


def keep_stream(device: int) -> Callable[[], AbstractContextManager[Any]]:
    return partial(torch.cuda.stream, torch.cuda.current_stream(device))


class Download:
    """A small tensor on its way to the host, which does not wait for it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        self._copy.copy_(tensor, non_blocking=True)
        self._event: Any = torch.cuda.current_stream(tensor.device).record_event()

    def has_arrived(self) -> bool:
        return bool(self._event.query())

    def values(self) -> list[int]:
        self._event.synchronize()
        return self._copy.tolist()


def wait_for_gpus() -> bool:
    """Waits for all that this process has queued on its GPUs, and says whether it uses any."""
    if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return False
    # Synchronising any other GPU would take memory on it for a context.
    has_context = getattr(torch._C, "_cuda_hasPrimaryContext", None)
    for device in range(torch.cuda.device_count()):
        if has_context(device) if has_context else device == torch.cuda.current_device():
            torch.cuda.synchronize(device)
    return True
