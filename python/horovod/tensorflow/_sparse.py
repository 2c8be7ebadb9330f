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
    size = tf.cast(_nodes.size_of(ranks), tensor.dtype)
    return tf.truncatediv(tensor, size) if tensor.dtype.is_integer else tensor / size


def allreduce(
    slices: list[Any], op: int, name: str | None, ranks: _nodes.Ranks, ignore_name_scope: bool
) -> list[Any]:
    if op not in (Sum, Average):
        raise NotImplementedError(
            "IndexedSlices take only op=Sum or op=Average. Make them dense with "
            "tf.convert_to_tensor, or with sparse_as_dense=True"
        )
    if op == Average:
        slices = [divide_by_size(each, ranks) for each in slices]
    parts = [part for each in slices for part in (each.values, each.indices)]
    gathered = _nodes.collective("HorovodGroupedAllgather", parts, name, ranks, ignore_name_scope)
    return [
        tf.IndexedSlices(values, indices, each.dense_shape)
        for each, values, indices in zip(slices, gathered[::2], gathered[1::2])
    ]
