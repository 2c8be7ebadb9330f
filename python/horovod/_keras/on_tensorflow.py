"""Keras 2, and Keras 3's TensorFlow back end."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any, Callable

import tensorflow as tf

import horovod.tensorflow
from horovod._keras.backends import Backend, Reducer
from horovod._keras.options import Options
from horovod.common.process_sets import global_process_set
from horovod.tensorflow import _replicas
from horovod.tensorflow._reduction import GradientReducer
from horovod.tensorflow.util import unwrap_variable


class _TensorFlow(Backend):
    hvd = horovod.tensorflow
    math = tf
    group_type = _replicas.VariableGroup

    def reducer(self, options: Options) -> Reducer:
        parameters = inspect.signature(GradientReducer).parameters.keys() - {"num_groups"}
        return GradientReducer(**{name: getattr(options, name) for name in parameters})

    def allreduce(self, tensors: list[Any], **options: Any) -> list[Any]:
        return list(horovod.tensorflow.grouped_allreduce(tensors, **options))

    def cond(
        self, condition: Any, then: Callable[[], Any], other: Callable[[], Any], changing: list[Any]
    ) -> Any:
        def run(branch: Callable[[], Any]) -> Any:
            # A v1 graph runs only what a result depends on.
            with self.after([branch()]):
                return tf.identity(condition)

        return tf.cond(condition, lambda: run(then), lambda: run(other))

    def count_step(self, variables: Sequence[Any]) -> list[Any]:
        return _replicas.count_step(variables, global_process_set)

    def stepped_variables(self, gradients: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        return [each for gradient, each in zip(gradients, variables) if gradient is not None]

    def unwrap(self, variable: Any) -> Any:
        return unwrap_variable(variable)

    def dense(self, gradient: Any, sparse_as_dense: bool) -> Any:
        if not isinstance(gradient, tf.IndexedSlices):
            return gradient
        if not sparse_as_dense:
            raise ValueError(
                "backward_passes_per_step > 1 sums gradients in dense variables, and this model "
                "has a sparse gradient (IndexedSlices); pass sparse_as_dense=True to allow that"
            )
        return tf.convert_to_tensor(gradient)

    def identify(self, variable: Any) -> Any:
        return (variable if isinstance(variable, tf.Variable) else variable.value)._unique_id

    def builds_v1_graph(self) -> bool:
        return not tf.compat.v1.executing_eagerly_outside_functions()


backend = _TensorFlow()
