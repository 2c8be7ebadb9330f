"""Ways to shrink gradients while they are reduced."""

from __future__ import annotations

from typing import Any

import numpy as np

from horovod.common import _compression
from horovod.common._compression import Compressor, NoneCompressor

__all__ = ["Compression", "Compressor", "FP16Compressor", "NoneCompressor"]


class FP16Compressor(Compressor):
    """Sends floating-point arrays as float16."""

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        is_float = np.dtype(tensor.dtype).kind == "f"
        return tensor.astype("float16", copy=False) if is_float else tensor, tensor.dtype

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tensor.astype(ctx, copy=False)


class Compression(_compression.Compression):
    """The choices for a `compression` argument: `none` and `fp16`."""

    fp16 = FP16Compressor
