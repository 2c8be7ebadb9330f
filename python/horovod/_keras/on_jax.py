"""Keras 3's JAX back end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

import jax
import keras

import horovod.jax
from horovod._keras import replicas
from horovod._keras.backends import Backend, F
from horovod._variables.trained import Trained
from horovod.jax import _errors, elastic


@jax.jit
def _add_up_bits(arrays: list[Any]) -> Any:
    def bits(array: Any) -> Any:
        real = jax.numpy.stack([array.real, array.imag]) if array.dtype.kind == "c" else array
        return jax.lax.bitcast_convert_type(real, f"uint{8 * min(real.dtype.itemsize, 4)}")

    return jax.numpy.array([bits(array).sum(dtype="uint32") for array in arrays], "uint32")


class _Trained(Trained):
    def checksums(self, variables: Sequence[Any]) -> list[int]:
        _errors.drain()
        return list(_add_up_bits([variable.value for variable in variables]).tolist())

    def companions(self) -> dict[str, Any]:
        return replicas.companions(self)


class _Jax(Backend):
    hvd = horovod.jax
    math = jax.numpy

    def elastic_run(self, func: F) -> F:
        return elastic.run(func)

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

    def group(self, variables: Sequence[Any]) -> Trained:
        return _Trained.of(variables)

    def dense(self, gradient: Any, sparse_as_dense: bool) -> Any:
        return gradient.todense() if hasattr(gradient, "todense") else gradient

    def forget_steps(self, model: Any) -> None:
        super().forget_steps(model)
        jax.clear_caches()

    def drain(self) -> None:
        _errors.drain()


backend = _Jax()
