"""Lets Keras's own training step on PyTorch reduce gradients during its backward pass.

Any other step may run passes that only some ranks run, or change gradients in a way that leaves no
trace, as through `.data`. So its gradients leave only when they reach apply().
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, Callable

import keras

from horovod._keras.on_torch import BucketReducer
from horovod._keras.synchronizer import Distributed, Synchronizer
from horovod._keras.versions import inner


def _reducer_of(optimizer: Any) -> tuple[Synchronizer, BucketReducer] | None:
    """Returns None unless one distributed optimizer reduces the gradients of every pass."""
    target = inner(optimizer)
    if not isinstance(target, Distributed) or target._horovod.accumulates:
        return None
    reducer = target._horovod.reducer
    assert isinstance(reducer, BucketReducer)
    return target._horovod, reducer


def _runs_plain_step(model: Any) -> bool:
    """A compiled step has one backward pass, which gives all the gradients at its end."""
    is_compiled = model.jit_compile and not model.run_eagerly
    return not is_compiled and getattr(model.train_step, "__func__", None) is keras.Model.train_step


def _overlap_in(make_train_function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(make_train_function)
    def make(model: Any, *args: Any, **kwargs: Any) -> Any:
        before = model.train_function
        result = make_train_function(model, *args, **kwargs)
        is_new = model.train_function is not before
        if is_new and _reducer_of(getattr(model, "optimizer", None)) and _runs_plain_step(model):
            model.train_function = functools.partial(_train, model, model.train_function)
        return result

    return make


def _train(model: Any, train_function: Callable[[Any], Any], data: Any) -> Any:
    found = _reducer_of(model.optimizer)  # The script may have assigned another.
    with found[1].overlapping(model) if found else contextlib.nullcontext():
        return train_function(data)


def _reduce_before_unscaling(apply: Callable[..., Any]) -> Callable[..., Any]:
    """The buckets that have left hold the scaled gradients."""

    @functools.wraps(apply)
    def method(scaler: Any, grads: Sequence[Any], trainable_variables: Any = None) -> Any:
        found = _reducer_of(scaler)
        if not found or not found[1].is_overlapping():
            return apply(scaler, grads, trainable_variables)
        synchronizer = found[0]
        reduced = synchronizer.reduce(grads, trainable_variables)
        synchronizer.is_reduced = True
        try:
            return apply(scaler, reduced, trainable_variables)
        finally:
            synchronizer.is_reduced = False

    return method


def extend_keras() -> None:
    scaler = keras.optimizers.LossScaleOptimizer
    scaler.apply = _reduce_before_unscaling(scaler.apply)
    keras.Model.make_train_function = _overlap_in(keras.Model.make_train_function)
