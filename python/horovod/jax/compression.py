"""Ways to shrink arrays while they are reduced."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp

from horovod.common import _compression
from horovod.common._compression import Compressor, NoneCompressor

__all__ = ["BF16Compressor", "Compression", "Compressor", "FP16Compressor", "NoneCompressor"]


class _CastingCompressor(Compressor):
    _dtype: Any

    @classmethod
    def compress(cls, tensor: Any) -> tuple[Any, Any]:
        is_float = jnp.issubdtype(tensor.dtype, jnp.floating)
        return tensor.astype(cls._dtype) if is_float else tensor, tensor.dtype

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tensor.astype(ctx)


class FP16Compressor(_CastingCompressor):
    """Sends floating-point arrays as float16."""

    _dtype = jnp.float16


class BF16Compressor(_CastingCompressor):
    """Sends floating-point arrays as bfloat16, which has the range of float32."""

    _dtype = jnp.bfloat16


class Compression(_compression.Compression):
    """The choices for a `compression` argument: `none`, `fp16` and `bf16`."""

    fp16 = FP16Compressor
    bf16 = BF16Compressor
