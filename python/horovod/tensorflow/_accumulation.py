"""What a v1 optimizer keeps over the k passes that make one step."""

from __future__ import annotations

import weakref
from typing import Any, NoReturn

import tensorflow as tf

from horovod.tensorflow._reduction import GradientReducer

# A v1 graph outlives the optimizer that built it, so it keeps its accumulators in this attribute.
_ACCUMULATORS = "_horovod_accumulators"
_eager_counters: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class Accumulator:
    """Holds a count of passes, and a buffer for each trained variable.

    These are in no collection and initialise themselves, so scripts and checkpoints never see them.
    """

    def __init__(self, passes: int, reducer: GradientReducer) -> None:
        self._passes, self.reducer = passes, reducer
        self._counter: Any = None
        # Each trained variable with its buffer, by its id. The reference keeps that id unique.
        self._buffers: dict[int, tuple[Any, Any]] = {}

    def advance(self) -> tuple[Any, Any]:
        """Counts a pass. Returns whether it is the first of its step, and whether the last."""
        if self._counter is None:
            self._counter = _make_counter(self)
        counter = self._counter
        done = tf.cond(
            tf.raw_ops.VarIsInitializedOp(resource=counter.handle),
            counter.read_value,
            lambda: tf.zeros([], tf.int64),
        )
        with tf.control_dependencies([counter.assign((done + 1) % self._passes)]):
            return tf.equal(done, 0), tf.equal(done, self._passes - 1)

    def is_complete(self) -> Any:
        """Whether the latest pass was the last of its step."""
        if self._counter is None:
            raise ValueError(
                "with backward_passes_per_step, use this optimizer's compute_gradients"
            )
        return tf.equal(self._counter.read_value(), 0)

    def buffer_for(self, variable: Any) -> Any:
        """A variable of the same shape, which each first pass must assign before it is read."""
        if id(variable) not in self._buffers:
            like = _hidden_variable(variable.shape, variable.dtype.base_dtype, variable.device)
            self._buffers[id(variable)] = variable, like
        return self._buffers[id(variable)][1]

    def variables(self) -> list[Any]:
        """The counter, and then the sums of the variables that the ranks share."""
        kept = self._buffers.values()
        return [self._counter, *(like for each, like in kept if not self.reducer.is_local(each))]


def _hidden_variable(shape: Any, dtype: Any, device: str) -> Any:
    with tf.init_scope(), tf.device(device):
        return tf.compat.v1.Variable(
            tf.zeros(shape, dtype), False, collections=[], name="horovod_cycle", use_resource=True
        )


def _make_counter(accumulator: Accumulator) -> Any:
    counter = _hidden_variable([], tf.int64, "")
    if tf.compat.v1.executing_eagerly_outside_functions():
        _eager_counters[id(counter)] = counter
    else:
        setattr(counter.graph, _ACCUMULATORS, [*accumulators_of(counter.graph), accumulator])
    return counter


def accumulators_of(graph: Any) -> list[Accumulator]:
    return list(getattr(graph, _ACCUMULATORS, ()))


def refuse_commit() -> NoReturn:
    raise ValueError(
        "a commit cannot keep the unfinished passes of a v1 optimizer with op=Adasum or outside a "
        "v1 graph; commit after a pass that steps"
    )


def has_unfinished_eager_step() -> bool:
    return any(counter.numpy() for counter in list(_eager_counters.values()))


def restart_eager_counters() -> None:
    """No state holds these counters, and after a reset all ranks must reduce on the same pass."""
    for counter in list(_eager_counters.values()):
        counter.assign(0)
