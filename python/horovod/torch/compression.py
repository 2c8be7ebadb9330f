"""Ways to shrink tensors while they are reduced."""

from __future__ import annotations

from typing import Any

import torch

from horovod.common import _compression
from horovod.common._compression import Compressor, NoneCompressor

__all__ = ["BF16Compressor", "Compression", "Compressor", "FP16Compressor", "NoneCompressor"]


class _CastingCompressor(Compressor):
    @staticmethod
    def decompress(tensor: torch.Tensor, ctx: Any) -> torch.Tensor:
        return tensor.to(dtype=ctx)


class FP16Compressor(_CastingCompressor):
    """Sends floating-point tensors as float16."""

    @staticmethod
    def compress(tensor: torch.Tensor) -> tuple[torch.Tensor, Any]:
        return tensor.half() if tensor.is_floating_point() else tensor, tensor.dtype


class BF16Compressor(_CastingCompressor):
    """Sends floating-point tensors as bfloat16, which has the range of float32."""

    @staticmethod
    def compress(tensor: torch.Tensor) -> tuple[torch.Tensor, Any]:
        return tensor.bfloat16() if tensor.is_floating_point() else tensor, tensor.dtype


class Compression(_compression.Compression):
    """The choices for a `compression` argument: `none`, `fp16` and `bf16`."""

    fp16 = FP16Compressor
    bf16 = BF16Compressor
