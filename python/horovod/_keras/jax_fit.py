"""Counts the steps of fit() on JAX, whose compiled step runs no Python and holds no variables."""

from __future__ import annotations

import functools
from typing import Any

import keras

from horovod._keras.distribution import distributions


def extend_keras() -> None:
    # A callback of ours would keep Keras from dispatching the others asynchronously.
    original = keras.callbacks.CallbackList.on_train_batch_end

    @functools.wraps(original)
    def on_train_batch_end(callbacks: Any, *args: Any, **kwargs: Any) -> Any:
        model = getattr(callbacks, "_model", None)
        for distribution in distributions(getattr(model, "optimizer", None)):
            distribution.count_batch(model)
        return original(callbacks, *args, **kwargs)

    keras.callbacks.CallbackList.on_train_batch_end = on_train_batch_end
