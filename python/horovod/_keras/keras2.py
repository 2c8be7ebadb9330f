"""Keras 2, with its two families of optimizers: `legacy`, and the default since 2.11.

As in Horovod, gradients are reduced where they are computed, so a custom `train_step` clips the
reduced ones. apply_gradients() reduces what still needs it.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Callable

import numpy as np
import tensorflow as tf

from horovod._keras import backends
from horovod._keras.synchronizer import CallableList, ComputedGradients, Distributed, synchronizers
from horovod._keras.versions import Keras, inner, slots_by_position

if TYPE_CHECKING:
    _Optimizer = tf.keras.optimizers.Optimizer
else:
    _Optimizer = object

_Pairs = list[tuple[Any, Any]]


def _is_legacy(optimizer: Any) -> bool:
    return hasattr(optimizer, "_create_all_weights")


def _build(optimizer: Any, variables: Sequence[Any]) -> None:
    with tf.init_scope():
        if _is_legacy(optimizer):
            optimizer._create_all_weights(list(variables))
        else:
            optimizer.build(list(variables))
        for synchronizer in synchronizers(optimizer):
            synchronizer.build(optimizer, variables)


def _unzip(grads_and_vars: Iterable[tuple[Any, Any]]) -> tuple[list[Any], list[Any]]:
    pairs = list(grads_and_vars)
    return [gradient for gradient, _ in pairs], [variable for _, variable in pairs]


class _Distributed(Distributed, _Optimizer):  # type: ignore[misc, valid-type]
    def _reduce_computed(self, grads_and_vars: _Pairs) -> _Pairs:
        if self._horovod.accumulates:
            return grads_and_vars
        gradients, variables = _unzip(grads_and_vars)
        reduced = self._horovod.reduce(gradients, variables, from_tape=True)
        if not tf.executing_eagerly():
            graph = tf.compat.v1.get_default_graph()
            self._horovod.computed = ComputedGradients(graph, set(map(id, variables)))
        return list(zip(reduced, variables))

    def _follows_computation(self, variables: list[Any]) -> bool:
        """Whether the graph being traced has just reduced the gradients of these variables.

        Unscaling or clipping hides that from the reducer, which would find out in every step.
        """
        computed, self._horovod.computed = self._horovod.computed, None
        if computed is None or tf.executing_eagerly():
            return False
        graph = tf.compat.v1.get_default_graph()
        # A LossScaleOptimizer applies gradients in a branch.
        while graph is not computed.graph and getattr(graph, "is_control_flow_graph", False):
            graph = graph.outer_graph
        return graph is computed.graph and computed.variable_ids.issuperset(map(id, variables))

    def _propagate_overflow(self, grads_and_vars: Iterable[tuple[Any, Any]]) -> _Pairs:
        """Shows a LossScaleOptimizer an overflow if any rank has one, so that all skip the step.

        It has the inner optimizer aggregate the gradients before it looks at them.
        """
        pairs = list(grads_and_vars)
        present = [index for index, (gradient, _) in enumerate(pairs) if gradient is not None]
        if not present or not getattr(self, "_is_wrapped_by_loss_scale_optimizer", False):
            return pairs
        values = [getattr(pairs[index][0], "values", pairs[index][0]) for index in present]
        finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(each)) for each in values])
        finite = self._horovod.is_finite_on_all_ranks(tf.cast(finite, tf.int32))
        # A sparse gradient can be empty, and then has no room for a NaN.
        index = min(present, key=lambda index: isinstance(pairs[index][0], tf.IndexedSlices))
        gradient, variable = pairs[index]
        nan_if_overflow = tf.cast(tf.where(finite, 0.0, np.nan), gradient.dtype)
        if isinstance(gradient, tf.IndexedSlices):
            row = tf.fill(tf.concat([[1], tf.shape(gradient.values)[1:]], 0), nan_if_overflow)
            extra = tf.cast(tf.logical_not(finite), tf.int32)
            gradient = tf.IndexedSlices(
                tf.concat([gradient.values, row[:extra]], 0),
                tf.pad(gradient.indices, [[0, extra]]),
                gradient.dense_shape,
            )
        else:
            gradient = gradient + nan_if_overflow
        pairs[index] = gradient, variable
        return pairs

    def apply_gradients(self, grads_and_vars: Iterable[Any], *args: Any, **kwargs: Any) -> Any:
        gradients, variables = _unzip(grads_and_vars)
        apply_gradients = super().apply_gradients

        def apply(reduced: list[Any]) -> Any:
            return apply_gradients(list(zip(reduced, variables)), *args, **kwargs)

        with self._horovod.count_step(gradients, variables):
            return self._reduce_and_apply(gradients, variables, apply)

    def _reduce_and_apply(
        self, gradients: list[Any], variables: list[Any], apply: Callable[[list[Any]], Any]
    ) -> Any:
        if self._follows_computation(variables):
            return apply(gradients)
        if not (self._horovod.accumulates and variables):
            return apply(self._horovod.reduce(gradients, variables))
        _build(self, variables)
        operations = self._horovod.accumulate(self, gradients, variables, apply)
        return self.iterations if tf.executing_eagerly() else tf.group(operations)


class _DistributedNew(_Distributed):
    def compute_gradients(self, loss: Any, var_list: Any, tape: Any = None) -> _Pairs:
        return self._reduce_computed(super().compute_gradients(loss, var_list, tape))

    def _compute_gradients(
        self, loss: Any, var_list: Any, grad_loss: Any = None, tape: Any = None
    ) -> _Pairs:
        if grad_loss is not None:
            raise ValueError("only the optimizers in keras.optimizers.legacy take `grad_loss`")
        return self.compute_gradients(loss, var_list, tape)

    def aggregate_gradients(self, grads_and_vars: Iterable[Any]) -> _Pairs:
        return self._propagate_overflow(super().aggregate_gradients(grads_and_vars))


class _DistributedLegacy(_Distributed):
    def compute_gradients(self, loss: Any, var_list: Any, tape: Any = None) -> _Pairs:
        return self._compute_gradients(loss, var_list, tape=tape)

    def _compute_gradients(
        self, loss: Any, var_list: Any, grad_loss: Any = None, tape: Any = None
    ) -> _Pairs:
        return self._reduce_computed(super()._compute_gradients(loss, var_list, grad_loss, tape))

    def get_gradients(self, loss: Any, params: Any) -> list[Any]:
        pairs = list(zip(super().get_gradients(loss, params), tf.nest.flatten(params)))
        return _unzip(self._reduce_computed(pairs))[0]

    def _aggregate_gradients(self, grads_and_vars: Iterable[Any]) -> _Pairs:
        return self._propagate_overflow(super()._aggregate_gradients(grads_and_vars))

    @property
    def variables(self) -> list[Any]:
        return CallableList(super().variables())


class Version(Keras):
    def __init__(self, module: Any) -> None:
        self.module = module
        self.backend = backends.load("tensorflow")
        self.variable_types = (tf.Variable,)
        optimizers = module.optimizers
        self.optimizer_types = (optimizers.Optimizer, optimizers.legacy.Optimizer)

    def mixin(self, base: type) -> type:
        return _DistributedLegacy if _is_legacy(base) else _DistributedNew

    def saved_names(self, base: type) -> tuple[dict[type, str], str | None]:
        names = sys.modules[self.module.utils.get_registered_name.__module__]._GLOBAL_CUSTOM_NAMES
        return names, names.get(base)

    def build(self, optimizer: Any, variables: Sequence[Any]) -> None:
        _build(inner(optimizer), variables)

    def is_built(self, optimizer: Any) -> bool:
        base = inner(optimizer)
        return bool(base._hypers_created if _is_legacy(base) else getattr(base, "_built", False))

    def copy_state(self, optimizer: Any, copy: Any) -> None:
        """Keras 2 does not know the variables that it was built for, so the two share the slots."""
        old, new = inner(optimizer), inner(copy)
        if _is_legacy(old):
            has_state = old._iterations is not None or old._slots or old._deferred_slot_restorations
        else:
            has_state = getattr(old, "_built", False) or old._deferred_dependencies
        if has_state:
            for name, value in vars(old).items():
                # A patched method would step the original, whose gradients are not reduced.
                if name != "_horovod" and not callable(getattr(type(old), name, None)):
                    vars(new)[name] = value
        elif not _is_legacy(old) and tf.executing_eagerly():
            new.iterations.assign(old.iterations)
        if getattr(optimizer, "dynamic", False) and tf.executing_eagerly():
            for name in ("current_loss_scale", "counter"):
                getattr(copy._loss_scale, name).assign(getattr(optimizer._loss_scale, name))

    def trained_variables(self, optimizer: Any) -> list[Any]:
        return []

    def add_zeros(self, optimizer: Any, shape: Any, dtype: Any, name: str) -> Any:
        # Keras initialises the variables that it knows of in a v1 session.
        return self.module.backend.variable(tf.zeros(shape, dtype), dtype, name)

    def state(self, optimizer: Any, weights: Sequence[Any]) -> list[Any]:
        base = inner(optimizer)
        # A legacy optimizer lists its slots as they were made, which loading does in another order.
        variables = [slot for weight in weights for slot in self.slots(base, weight)]
        variables += base.weights if _is_legacy(base) else base.variables
        variables.append(base.learning_rate)
        if getattr(optimizer, "dynamic", False):
            variables += [optimizer._loss_scale.current_loss_scale, optimizer._loss_scale.counter]
        variables += [synchronizer.passes for synchronizer in synchronizers(base)]
        return list(
            {id(each): each for each in variables if isinstance(each, tf.Variable)}.values()
        )

    def slots(self, optimizer: Any, variable: Any) -> list[Any]:
        base = inner(optimizer)
        if not _is_legacy(base):
            return slots_by_position(base, getattr(base, "_index_dict", {}), variable)
        slots = []
        for name in sorted(base.get_slot_names()):
            try:
                slots.append(base.get_slot(variable, name))
            except KeyError:
                continue
        return slots

    def schedule(self, optimizer: Any) -> Any:
        if not _is_legacy(optimizer):
            return super().schedule(optimizer)
        rate = optimizer._hyper.get("learning_rate")
        return rate if callable(rate) else None

    def replace_schedule(self, optimizer: Any, schedule: Any) -> None:
        if _is_legacy(optimizer):
            optimizer._set_hyper("learning_rate", schedule)
        else:
            super().replace_schedule(optimizer, schedule)

    def adopt_schedule(self, optimizer: Any, schedule: Any) -> None:
        if not _is_legacy(optimizer):
            optimizer._build_learning_rate(schedule)  # Makes the variable for the current rate.
        self.replace_schedule(optimizer, schedule)

    def skip_batches(self, fit: dict[str, Any], count: int) -> bool:
        if "data_handler" not in fit:  # The loops of v1 graphs have none.
            return False
        handler = fit["data_handler"]
        handler._initial_step = count - count % int(handler._steps_per_execution)
        for _ in itertools.islice(fit["iterator"], handler._initial_step):
            pass
        return True

    def tensor(self, value: Any) -> Any:
        return tf.convert_to_tensor(value)

    def read(self, variables: Sequence[Any]) -> list[Any]:
        return [np.array(value) for value in self.module.backend.batch_get_value(list(variables))]

    def write(self, variables: Sequence[Any], arrays: Sequence[Any]) -> None:
        self.module.backend.batch_set_value(list(zip(variables, arrays)))
