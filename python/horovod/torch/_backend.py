"""How the core reaches PyTorch tensors."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Callable, cast

import torch

from horovod import _native
from horovod.common._exports import F
from horovod.common._operation import CPU, DTYPE_CODES, Backend, How, Input, Output, Started
from horovod.torch import _device, _saving

_CODES = {getattr(torch, name): code for name, code in DTYPE_CODES.items() if hasattr(torch, name)}
# From PyTorch 1.10 a view can stand for the conjugate or the negative of what its memory holds.
_HAS_LAZY_VIEWS = hasattr(torch.Tensor, "is_neg")
_FIRST_COMPLEX = DTYPE_CODES["complex64"]
_STRIDED = torch.strided
# Other subclasses may override what the shortcut bypasses.
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_shortcut = None
if _exchange_api := getattr(torch.Tensor, "__dlpack_c_exchange_api__", None):  # From PyTorch 2.10.
    _shortcut = _native.allreduce_shortcut(
        _exchange_api, _PLAIN_TYPES, torch.Tensor.is_neg, torch.empty_like
    )


class TorchBackend(Backend[torch.Tensor]):
    def __init__(self) -> None:
        self.gpu_wait_hooks: list[Callable[[], None]] = []

    def describe(self, tensor: torch.Tensor, name: str | None, in_place: bool) -> Input:
        if not isinstance(tensor, torch.Tensor):
            raise ValueError(f"{name or 'the input'} is a {type(tensor).__name__}, not a tensor")
        code = _CODES.get(tensor.dtype)
        if code is None:
            raise ValueError(f"{name or 'the tensor'} has the unsupported dtype {tensor.dtype}")
        if tensor.layout is not _STRIDED:
            raise ValueError(
                f"{name or 'the tensor'} has the layout {tensor.layout}; "
                "use to_dense() or sparse_allreduce_async()"
            )
        if not tensor.is_contiguous() or (
            _HAS_LAZY_VIEWS and (tensor.is_neg() or (code >= _FIRST_COMPLEX and tensor.is_conj()))
        ):
            if in_place and any(
                n > 1 and not step for n, step in zip(tensor.shape, tensor.stride())
            ):
                raise ValueError(f"{name or 'the tensor'} is expanded, and cannot change in place")
            tensor = tensor.new_empty(tensor.shape).copy_(tensor.detach())
        return tensor, tensor.data_ptr(), tensor.shape, code, _device.ordinal(tensor)

    def try_allreduce(self, tensors: Sequence[torch.Tensor], how: How) -> Started | None:
        if _shortcut and type(tensors[0]) in _PLAIN_TYPES and _device.ordinal(tensors[0]) == CPU:
            return _shortcut(tensors, how)
        return None

    def allocate(self, like: torch.Tensor, shape: tuple[int, ...]) -> Output:
        tensor = like.new_empty(size=shape)  # Twice as quick with the keyword.
        return tensor, tensor.data_ptr(), tensor.numel() * tensor.element_size()

    def write_back(self, tensor: torch.Tensor, copy: torch.Tensor) -> None:
        # Unseen by autograd, like the runtime's own writes to a contiguous tensor.
        tensor.data.copy_(copy)

    def read_splits(self, splits: Any) -> Any:
        if not isinstance(splits, torch.Tensor):
            return splits
        if splits.dtype != torch.int32:
            raise ValueError(f"the splits of an alltoall must be int32, not {splits.dtype}")
        return splits.tolist()

    def make_splits(self, rows: list[int], like: Any) -> torch.Tensor:
        device = like.device if isinstance(like, torch.Tensor) else "cpu"
        return torch.tensor(rows, dtype=torch.int32, device=device)

    def current_stream(self, device: int) -> int:
        return _device.current_stream(device)

    def record_use(self, tensors: list[torch.Tensor], device: int) -> None:
        for tensor in tensors:
            _device.record_use(tensor, device)

    def keep_stream(self, device: int) -> Callable[[], AbstractContextManager[Any]]:
        return _device.keep_stream(device)

    def before_gpu_wait(self) -> None:
        _saving.guard_save()
        for hook in self.gpu_wait_hooks:
            hook()


backend = TorchBackend()


_frames = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)


def uncompiled(function: F) -> F:
    """Keeps torch.compile out of `function`, whose raw addresses would not survive tracing.

    Unlike torch.compiler.disable, this neither imports the compiler nor slows eager calls much.
    """
    if _frames is not None and hasattr(_frames, "set_code_exec_strategy"):
        plain, skip = getattr(function, "__func__", function), _frames._FrameAction.SKIP
        _frames.set_code_exec_strategy(plain.__code__, _frames._FrameExecStrategy(skip, skip))
        vars(plain)["_torchdynamo_disable"] = True
        return function
    if not hasattr(torch, "_disable_dynamo"):
        return function
    # It sets an attribute on what it wraps, which a bound method would refuse.
    disabled = torch._disable_dynamo(lambda *args, **kwargs: function(*args, **kwargs))

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (disabled if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return cast(F, call)
