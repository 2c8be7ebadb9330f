"""Counts the steps of fit() and train_on_batch() on JAX, whose compiled step runs no Python."""

from __future__ import annotations

import functools
from typing import Any

import keras

from horovod._keras.synchronizer import synchronizers


def _count_batch(model: Any) -> None:
    for synchronizer in synchronizers(getattr(model, "optimizer", None)):
        synchronizer.count_batch(model)


def extend_keras() -> None:
    # A callback of ours would keep Keras from dispatching the others asynchronously.
    end_batch = keras.callbacks.CallbackList.on_train_batch_end
    train = keras.Model.train_on_batch

    @functools.wraps(end_batch)
    def on_train_batch_end(callbacks: Any, *args: Any, **kwargs: Any) -> Any:
        _count_batch(getattr(callbacks, "_model", None))
        return end_batch(callbacks, *args, **kwargs)

    @functools.wraps(train)
    def train_on_batch(model: Any, *args: Any, **kwargs: Any) -> Any:
        logs = train(model, *args, **kwargs)
        _count_batch(model)
        return logs

    keras.callbacks.CallbackList.on_train_batch_end = on_train_batch_end
    keras.Model.train_on_batch = train_on_batch
