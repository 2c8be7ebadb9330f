"""Batch normalisation over the batches of all ranks."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from horovod.common import _job
from horovod.common._operation import Sum
from horovod.tensorflow.mpi_ops import allreduce
from horovod.tensorflow.util import may_resize, no_autograph

__all__ = ["SyncBatchNormalization"]


class SyncBatchNormalization(tf.keras.layers.BatchNormalization):  # type: ignore[misc]
    """In training, normalises with the mean and variance of all ranks' batches together.

    It is Keras's `BatchNormalization` otherwise. Batches may differ in size, be empty or have
    masks.
    """

    def __init__(self, fused: bool | None = False, **kwargs: Any) -> None:
        if fused is None or fused:
            raise ValueError("SyncBatchNormalization needs fused=False")
        if (backend := tf.keras.backend.backend()) != "tensorflow":
            raise ValueError(f"SyncBatchNormalization needs Keras on TensorFlow, not on {backend}")
        super().__init__(**kwargs)
        # The fused kernel of Keras 2 would bypass _moments().
        self.fused = False
        # Makes Keras 3 leave XLA off where its compile() has the choice.
        self.supports_jit = False

    @no_autograph
    def _moments(self, inputs: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        mean, variance = super()._moments(inputs, *args, **kwargs)
        if not may_resize() and _job.require().size == 1:
            return mean, variance
        # In float32, the last subtraction would lose a variance that is small beside its mean.
        own_mean, own_variance = tf.cast(mean, tf.float64), tf.cast(variance, tf.float64)
        own = tf.stack([tf.ones_like(own_mean), own_mean, own_variance + tf.square(own_mean)])
        # The mask is the second argument in Keras 3, and a keyword in Keras 2.
        mask = args[0] if len(args) == 1 and "keep_dims" not in kwargs else kwargs.get("mask")
        if mask is None:
            count = tf.cast(tf.size(inputs, tf.int64) // tf.size(mean, tf.int64), tf.float64)
        else:
            count = tf.reduce_sum(tf.cast(mask, tf.float64))
        # The moments of an empty batch are NaN.
        own = tf.where(count > 0, own, tf.zeros_like(own)) * count
        total, *sums = tf.unstack(allreduce(own, op=Sum, name="moments"), 3)
        all_mean, all_square = (tf.math.divide_no_nan(each, total) for each in sums)
        all_variance = tf.maximum(all_square - tf.square(all_mean), 0)
        return tf.cast(all_mean, mean.dtype), tf.cast(all_variance, variance.dtype)


tf.keras.utils.register_keras_serializable("horovod")(SyncBatchNormalization)
