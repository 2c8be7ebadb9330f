"""The gradients of the ops. Their scaling is Horovod's, which is not always the adjoint."""

from __future__ import annotations

from typing import Any, Callable

import tensorflow as tf

from horovod.common._operation import Average, Sum
from horovod.tensorflow import _nodes


class _Backward:
    """Runs collectives on behalf of the gradient of one op."""

    def __init__(self, op: Any, grouped: bool) -> None:
        self.op = op
        self.ranks = op.get_attr("process_set_ranks") or ()
        self._prefix = "HorovodGrouped" if grouped else "Horovod"

    def run(self, kind: str, tensors: list[Any], **arguments: Any) -> list[Any]:
        ignore_name_scope = bool(self.op.get_attr("ignore_name_scope"))
        return _nodes.collective(
            self._prefix + kind, tensors, None, self.ranks, ignore_name_scope, **arguments
        )

    def group_rank(self) -> Any:
        rank = _nodes.query("HorovodRank")
        return tf.reduce_sum(tf.cast(self.ranks < rank, tf.int32)) if self.ranks else rank


def _allreduce(backward: _Backward, grads: list[Any]) -> list[Any]:
    names = ("reduce_op", "prescale_factor", "postscale_factor")
    return backward.run("Allreduce", grads, **{name: backward.op.get_attr(name) for name in names})


def _allgather(backward: _Backward, grads: list[Any]) -> list[Any]:
    rows = [tf.shape(tensor, tf.int64)[:1] for tensor in backward.op.inputs[: len(grads)]]
    everyone = backward.run("Allgather", rows)
    means = backward.run("Allreduce", grads, reduce_op=Average)
    group_rank = backward.group_rank()
    starts = [tf.reduce_sum(counts[:group_rank]) for counts in everyone]
    return [mean[start : start + own[0]] for mean, start, own in zip(means, starts, rows)]


def _broadcast(backward: _Backward, grads: list[Any]) -> list[Any]:
    is_root = tf.equal(_nodes.query("HorovodRank"), backward.op.get_attr("root_rank"))
    means = backward.run("Allreduce", grads, reduce_op=Average)
    return [tf.where(is_root, mean, tf.zeros_like(mean)) for mean in means]


def _reducescatter(backward: _Backward, grads: list[Any]) -> list[Any]:
    op = backward.op
    scale = op.get_attr("prescale_factor") * op.get_attr("postscale_factor")
    if scale != 1:
        grads = [grad * scale for grad in grads]
    if op.get_attr("reduce_op") == Sum:
        size = _nodes.size_of(backward.ranks)
        grads = [grad * tf.cast(size, grad.dtype) for grad in grads]
    return backward.run("Allgather", grads)


def _alltoall(backward: _Backward, grads: list[Any]) -> list[Any]:
    op = backward.op
    returned, _ = backward.run("Alltoall", grads, splits=[tf.cast(op.outputs[1], tf.int64)])
    shape = tf.shape(op.inputs[0], tf.int64)
    unsent = tf.concat([shape[:1] - tf.shape(returned, tf.int64)[:1], shape[1:]], 0)
    return [tf.concat([returned, tf.zeros(unsent, returned.dtype)], 0)]


def _register(op_type: str, rule: Callable[[_Backward, list[Any]], list[Any]]) -> None:
    grouped = "Grouped" in op_type

    def gradient(op: Any, *grads: Any) -> list[Any]:
        # Every member takes part, whichever of the results a rank has used.
        dense = [
            tf.zeros_like(op.outputs[index]) if grad is None else tf.convert_to_tensor(grad)
            for index, grad in enumerate(grads if grouped else grads[:1])
        ]
        results = rule(_Backward(op, grouped), dense)
        if not tf.executing_eagerly():
            for result, tensor in zip(results, op.inputs):
                result.set_shape(tensor.shape)
        return results + [None] * (len(op.inputs) - len(results))

    tf.RegisterGradient(op_type)(gradient)


def register() -> None:
    for prefix in ("Horovod", "HorovodGrouped"):
        _register(prefix + "Allreduce", _allreduce)
        _register(prefix + "Allgather", _allgather)
        _register(prefix + "Broadcast", _broadcast)
        _register(prefix + "Reducescatter", _reducescatter)
    _register("HorovodAlltoall", _alltoall)
    for name in ("Join", "Size", "LocalSize", "Rank", "LocalRank", "ProcessSetIncluded"):
        tf.no_gradient("Horovod" + name)
