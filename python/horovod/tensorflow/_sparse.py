"""Reduces tf.IndexedSlices, by gathering them: equal indices add up when the slices are used."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from horovod.common._operation import Average, Sum
from horovod.tensorflow import _nodes


def divide_by_size(tensor: Any, ranks: _nodes.Ranks) -> Any:
    """Divides a tensor or slices by the number of members at the time that it runs."""
    if isinstance(tensor, tf.IndexedSlices):
        values = divide_by_size(tensor.values, ranks)
        return tf.IndexedSlices(values, tensor.indices, tensor.dense_shape)
    return tensor / tf.cast(_nodes.size_of(ranks), tensor.dtype)


def _is_narrow(dtype: Any) -> bool:
    """Whether shares of this type would lose more than the dense reduction's one rounding."""
    return bool(dtype.is_integer or dtype in (tf.float16, tf.bfloat16))


def _merge(slices: Any, divisor: Any) -> Any:
    """Adds up the rows of each index and divides them, in a wider type."""
    indices, segments = tf.unique(slices.indices)
    dtype = slices.values.dtype

    def add_up(values: Any) -> Any:
        return tf.math.unsorted_segment_sum(values, segments, tf.size(indices))

    wide = tf.uint64 if dtype == tf.uint64 else tf.int64 if dtype.is_integer else tf.float32
    values, divisor = tf.cast(slices.values, wide), tf.cast(divisor, wide)
    if dtype.is_integer:
        # The sum of the values may overflow, but not that of their quotients.
        quotients = values // divisor
        rest = add_up(values - quotients * divisor)
        merged = add_up(quotients) + rest // divisor
        if not dtype.is_unsigned:  # A dense average is rounded towards zero.
            merged += tf.cast((merged < 0) & tf.not_equal(rest % divisor, 0), wide)
    else:
        merged = add_up(values) / divisor
    return tf.IndexedSlices(tf.cast(merged, dtype), indices, slices.dense_shape)


def allreduce(
    slices: list[Any], op: int, name: str | None, ranks: _nodes.Ranks, ignore_name_scope: bool
) -> list[Any]:
    if op not in (Sum, Average):
        raise NotImplementedError(
            "IndexedSlices take only op=Sum or op=Average. Make them dense with "
            "tf.convert_to_tensor, or with sparse_as_dense=True"
        )
    if op == Average:
        slices = [s if _is_narrow(s.dtype) else divide_by_size(s, ranks) for s in slices]
    parts = [part for each in slices for part in (each.values, each.indices)]
    gathered = _nodes.collective("HorovodGroupedAllgather", parts, name, ranks, ignore_name_scope)
    results = [
        tf.IndexedSlices(values, indices, each.dense_shape)
        for each, values, indices in zip(slices, gathered[::2], gathered[1::2])
    ]
    return [
        _merge(each, _nodes.size_of(ranks) if op == Average else 1)
        if _is_narrow(each.dtype)
        else each
        for each in results
    ]
