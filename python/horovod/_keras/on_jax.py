"""Keras 3's JAX back end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

import jax
import keras
from keras.src.backend.common.stateless_scope import in_stateless_scope

import horovod.jax
from horovod._keras import dependent_state
from horovod._keras.backends import Backend
from horovod._keras.call_stack import keras_frame
from horovod._variables.registry import VariableGroup, is_exempt
from horovod.jax import _errors, _replicas


@jax.jit
def _add_up_bits(arrays: list[Any]) -> Any:
    def bits(array: Any) -> Any:
        real = jax.numpy.stack([array.real, array.imag]) if array.dtype.kind == "c" else array
        return jax.lax.bitcast_convert_type(real, f"uint{8 * min(real.dtype.itemsize, 4)}")

    return jax.numpy.array([bits(array).sum(dtype="uint32") for array in arrays], "uint32")


class _VariableGroup(VariableGroup):
    def checksums(self, variables: Sequence[Any]) -> list[int]:
        _errors.drain()
        return list(_add_up_bits([variable.value for variable in variables]).tolist())

    def dependent_state(self) -> dict[str, Any]:
        return dependent_state.find(self)


class _Jax(Backend):
    hvd = horovod.jax
    math = jax.numpy
    group_type = _VariableGroup

    def allreduce(self, tensors: list[Any], **options: Any) -> list[Any]:
        dense = [None if tensor is None else self.dense(tensor, True) for tensor in tensors]
        return list(horovod.jax.allreduce(dense, **options))

    def cond(
        self, condition: Any, then: Callable[[], Any], other: Callable[[], Any], changing: list[Any]
    ) -> Any:
        if not isinstance(condition, jax.core.Tracer):
            return then() if condition else other()

        # A traced branch can have no effect but its result, so each returns what it would assign.
        def assignments(branch: Callable[[], Any], values: list[Any]) -> list[Any]:
            with keras.StatelessScope(state_mapping=list(zip(changing, values))) as scope:
                branch()
            return [scope.get_current_value(variable) for variable in changing]

        results = jax.lax.cond(
            condition,
            lambda values: assignments(then, values),
            lambda values: assignments(other, values),
            [variable.value for variable in changing],
        )
        for variable, result in zip(changing, results):
            variable.assign(result)
        return None

    def count_step(self, variables: Sequence[Any]) -> list[Any]:
        if not in_stateless_scope():
            self.variable_group(variables).count_step()
        elif keras_frame("fit", "train_on_batch") is None:  # jax_fit.py counts the steps of these.
            _replicas.count_step([(v.path, v.value) for v in variables if not is_exempt(v)])
        return []

    def mark_broadcast(self, variables: Sequence[Any]) -> None:
        super().mark_broadcast(variables)
        _replicas.mark_up_to_date()

    def dense(self, gradient: Any, sparse_as_dense: bool) -> Any:
        return gradient.todense() if hasattr(gradient, "todense") else gradient

    def clear_traces(self, model: Any) -> None:
        super().clear_traces(model)
        jax.clear_caches()

    def update_fit_state(self, model: Any) -> None:
        # If the data has run out, fit() assigns these to the variables again.
        kinds = list(model._jax_state)
        model._jax_state = dict(zip(kinds, model._get_jax_state(**dict.fromkeys(kinds, True))))

    def drain(self) -> None:
        _errors.drain()


backend = _Jax()
