"""DistributedOptimizer, and its forms for tf.compat.v1.train.Optimizer."""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from horovod._counts import positive_integer
from horovod.common._arguments import check_adasum, check_predivide
from horovod.common._operation import Adasum, Average
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.tensorflow._accumulation import Accumulator
from horovod.tensorflow._reduction import GradientReducer
from horovod.tensorflow.compression import Compression
from horovod.tensorflow.util import no_autograph, without

Pairs = list[tuple[Any, Any]]


class _Wrapper(tf.compat.v1.train.Optimizer):  # type: ignore[misc]
    def __init__(
        self, optimizer: Any, name: str, use_locking: bool, reducer: GradientReducer, passes: int
    ) -> None:
        super().__init__(use_locking, name)
        self._optimizer = optimizer
        self._track_trackable(optimizer, "optimizer")
        self._reducer = reducer
        self._passes = passes
        self._accumulator = Accumulator(passes, reducer)

    def register_local_var(self, var: Any) -> None:
        """Marks a variable as this rank's own, so that its gradient is not reduced."""
        self._reducer.register_local(var)

    def get_slot(self, *args: Any, **kwargs: Any) -> Any:
        return self._optimizer.get_slot(*args, **kwargs)

    def get_slot_names(self) -> Any:
        return self._optimizer.get_slot_names()

    def variables(self) -> Any:
        return self._optimizer.variables()


class _ReducingOptimizer(_Wrapper):
    """Reduces gradients as it computes them."""

    def __init__(self, *arguments: Any, average_passes: bool) -> None:
        super().__init__(*arguments)
        self._average_passes = average_passes

    def compute_gradients(self, *args: Any, **kwargs: Any) -> Pairs:
        return self._reduce(self._optimizer.compute_gradients(*args, **kwargs))

    @no_autograph
    def _reduce(self, pairs: Pairs) -> Pairs:
        gradients, variables = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        with self._reducer.count_step(gradients, variables):
            if self._passes == 1:
                return list(zip(self._reducer.reduce(gradients, variables), variables))
            results = iter(self._accumulate([pair for pair in pairs if pair[0] is not None]))
        return [(None if gradient is None else next(results), each) for gradient, each in pairs]

    def _accumulate(self, pairs: Pairs) -> list[Any]:
        """Returns the local sums, which the last pass of a step also reduces."""
        for gradient, variable in pairs:
            if isinstance(gradient, tf.IndexedSlices) and not self._reducer.sparse_as_dense:
                raise ValueError(
                    f"the gradient of {variable.name} is sparse; "
                    "with backward_passes_per_step > 1, pass sparse_as_dense=True"
                )
        gradients = [tf.convert_to_tensor(gradient) for gradient, _ in pairs]
        variables = [variable for _, variable in pairs]
        buffers = [self._accumulator.buffer_for(variable) for variable in variables]
        is_first, is_last = self._accumulator.advance()
        sums = tf.cond(
            is_first,
            lambda: gradients,
            lambda: [buffer + gradient for buffer, gradient in zip(buffers, gradients)],
        )

        def finish() -> list[Any]:
            reduced = self._reducer.reduce(sums, variables)
            return [each / self._passes for each in reduced] if self._average_passes else reduced

        with tf.control_dependencies([each.assign(total) for each, total in zip(buffers, sums)]):
            return list(tf.cond(tf.identity(is_last), finish, lambda: sums))

    @no_autograph
    def apply_gradients(
        self, grads_and_vars: Iterable[Any], global_step: Any = None, name: str | None = None
    ) -> Any:
        pairs = list(grads_and_vars)
        if self._passes == 1:
            return self._optimizer.apply_gradients(pairs, global_step, name)

        def apply() -> Any:
            return _after([self._optimizer.apply_gradients(pairs, global_step)])

        def skip() -> Any:
            return _after([] if global_step is None else [global_step.assign_add(1)])

        with tf.control_dependencies([gradient for gradient, _ in pairs if gradient is not None]):
            return tf.group(tf.cond(self._accumulator.is_complete(), apply, skip), name=name)


class _AdasumOptimizer(_Wrapper):
    """Steps on local gradients, and combines the ranks' changes to the variables."""

    _SLOT = "delta_start"

    def compute_gradients(self, *args: Any, **kwargs: Any) -> Any:
        return self._optimizer.compute_gradients(*args, **kwargs)

    def get_slot(self, var: Any, name: str) -> Any:
        owner = tf.compat.v1.train.Optimizer if name == self._SLOT else _Wrapper
        return owner.get_slot(self, var, name)

    def get_slot_names(self) -> Any:
        return sorted([*super().get_slot_names(), *self._slots])

    def variables(self) -> Any:
        return [*super().variables(), *self._slots.get(self._SLOT, {}).values()]

    @no_autograph
    def apply_gradients(
        self, grads_and_vars: Iterable[Any], global_step: Any = None, name: str | None = None
    ) -> Any:
        pairs = list(grads_and_vars)
        variables = [
            variable
            for gradient, variable in pairs
            if gradient is not None and not self._reducer.is_local(variable)
        ]
        with tf.init_scope():
            starts = [self._zeros_slot(each, self._SLOT, self.get_name()) for each in variables]

        def remember() -> Any:
            return _after([start.assign(each) for start, each in zip(starts, variables)])

        def combine() -> Any:
            origins = [start.read_value() for start in starts]
            deltas = [each.read_value() - origin for each, origin in zip(variables, origins)]
            moves = zip(variables, origins, self._reducer.reduce(deltas, starts))
            return _after([each.assign(origin + delta) for each, origin, delta in moves])

        is_first, is_last = self._accumulator.advance()
        with tf.control_dependencies([tf.cond(is_first, remember, lambda: _after([]))]):
            step = self._optimizer.apply_gradients(pairs, global_step)
        with tf.control_dependencies([_after([step])]):
            return tf.group(tf.cond(tf.identity(is_last), combine, lambda: _after([])), name=name)


def _after(effects: list[Any]) -> Any:
    """A tensor that depends on these, as a branch of tf.cond must return."""
    with tf.control_dependencies([effect for effect in effects if effect is not None]):
        return tf.identity(True)


@no_autograph
def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: int | Sequence[Sequence[Any]] | None = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Returns an optimizer like `optimizer`, of tf.compat.v1 or Keras, that keeps ranks in step.

    A Keras optimizer is wrapped [as in `horovod.keras`](horovod.keras.md#distributedoptimizer). A
    `tf.compat.v1.train.Optimizer` reduces in `compute_gradients`, and so in `minimize`. With
    `op=Adasum` it combines the ranks' steps in `apply_gradients` instead. The arguments are those
    of `DistributedGradientTape`, and `register_local_var(variable)` marks a local variable.

    `backward_passes_per_step=k` sums k passes, and then reduces and applies them.
    `average_aggregated_gradients` divides by k. `global_step` counts every pass. The sums need no
    initialiser, and are not in checkpoints.
    """
    reduction = without(
        locals(), "optimizer", "name", "use_locking", "average_aggregated_gradients"
    )
    passes = positive_integer("backward_passes_per_step", reduction.pop("backward_passes_per_step"))
    if not isinstance(optimizer, tf.compat.v1.train.Optimizer):
        if op == Adasum:
            raise ValueError("op=Adasum needs an optimizer of tf.compat.v1.train")
        check_predivide(gradient_predivide_factor, op)  # Keras's module would ignore the factor.
        return importlib.import_module("horovod.tensorflow.keras").DistributedOptimizer(
            optimizer,
            name=name,
            backward_passes_per_step=passes,
            average_aggregated_gradients=average_aggregated_gradients,
            **reduction,
        )

    name = name or f"Distributed{'Delta' if op == Adasum else ''}{type(optimizer).__name__}"
    arguments = optimizer, name, use_locking, GradientReducer(name, **reduction), passes
    if op == Adasum:
        check_adasum(op, process_set)
        if average_aggregated_gradients:
            raise ValueError("op=Adasum accumulates no gradients, so there are none to average")
        return _AdasumOptimizer(*arguments)
    if passes > 1 and tf.executing_eagerly():
        raise ValueError(
            "a v1 optimizer takes backward_passes_per_step > 1 only in a graph; use one of Keras"
        )
    return _ReducingOptimizer(*arguments, average_passes=average_aggregated_gradients)
