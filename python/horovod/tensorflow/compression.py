"""Ways to shrink tensors while they are reduced."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from horovod.common import _compression
from horovod.common._compression import Compressor, NoneCompressor

__all__ = ["BF16Compressor", "Compression", "Compressor", "FP16Compressor", "NoneCompressor"]


class _CastingCompressor(Compressor):
    _dtype: Any

    @classmethod
    def compress(cls, tensor: Any) -> tuple[Any, Any]:
        tensor = tf.convert_to_tensor(tensor)
        return tf.cast(tensor, cls._dtype) if tensor.dtype.is_floating else tensor, tensor.dtype

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tf.cast(tensor, ctx)


class FP16Compressor(_CastingCompressor):
    """Sends floating-point tensors as float16."""

    _dtype = tf.float16


class BF16Compressor(_CastingCompressor):
    """Sends floating-point tensors as bfloat16, which has the range of float32."""

    _dtype = tf.bfloat16


class Compression(_compression.Compression):
    """The choices for a `compression` argument: `none`, `fp16` and `bf16`."""

    fp16 = FP16Compressor
    bf16 = BF16Compressor
