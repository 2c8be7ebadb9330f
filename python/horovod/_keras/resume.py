"""Lets fit() go on in the middle of an epoch, from the batch that an elastic state has reached."""

from __future__ import annotations

import math
import weakref
from typing import Any, NamedTuple

from horovod._keras import variables
from horovod._keras.call_stack import keras_frame
from horovod._keras.synchronizer import sync_jax_state
from horovod._keras.versions import Keras
from horovod.common import _job
from horovod.common.elastic import ObjectState

# A state has this attribute: a Position, or None between epochs.
_POSITION = "_horovod_fit_position"
# By the ids of the state and of `params`, a dict that Keras makes anew for each call.
_running: weakref.WeakValueDictionary[tuple[int, int], Fit] = weakref.WeakValueDictionary()


class Position(NamedTuple):
    epoch: Any  # The state's, if it has one.
    batches: int  # Those of the epoch that are finished.
    steps: int | None  # The length of the epoch, if Keras knows it.
    job_size: int


def add_position(state: Any) -> None:
    """Makes the state commit and synchronise its position. A sync may have delivered one."""
    position = vars(state).setdefault(_POSITION, None)
    if isinstance(state, ObjectState):
        state._saved_state.setdefault(_POSITION, position)


def _finished_batches(state: Any, steps: int | None) -> float:
    """How many of this rank's batches are done. A resize has changed what a batch is worth."""
    old, size = getattr(state, _POSITION, None), _job.require().size
    if old is None or old.epoch != getattr(state, "epoch", None):
        return 0
    if old.steps is None or steps is None:
        return int((old.batches - 1) * old.job_size // size + 1)
    if size == old.job_size and steps != old.steps:
        return 0  # The script has chosen other data, such as the rest of the epoch.
    return math.inf if old.batches >= old.steps else int(old.batches * steps // old.steps)


class Fit:
    """The progress of one fit() call. All elastic callbacks of a state report to the same one."""

    def __init__(self, keras: Keras, state: Any, params: dict[str, Any] | None) -> None:
        self._keras, self._state, self._params = keras, state, params
        self._steps: int | None = (params or {}).get("steps")
        self.callbacks: dict[int, Any] = {}  # By id.
        self._model: Any = None  # It is set when an epoch is resumed.
        # The batches of this epoch that an earlier call has trained on.
        self._finished: float = 0
        self._snapshot: tuple[list[Any], list[Any]] | None = None

    @classmethod
    def of(cls, keras: Keras, state: Any, params: dict[str, Any] | None) -> Fit:
        key = id(state), id(params)
        return _running.get(key) or _running.setdefault(key, cls(keras, state, params))

    def begin_epoch(self, model: Any) -> None:
        if self._model is None and getattr(self._state, _POSITION, None) is not None:
            self._model = model
            self._finished = _finished_batches(self._state, self._steps)
            if self._finished:
                self._skip_finished_batches()

    def _skip_finished_batches(self) -> None:
        """Keras fails in an epoch without a batch. So if the last finished batch may also be the
        epoch's last, it runs again, and end_batch() undoes its update."""
        keras, model, frame = self._keras, self._model, keras_frame("fit")
        count = self._finished - 1 if self._steps is None else min(self._finished, self._steps - 1)
        has_skipped = frame is not None and keras.skip_batches(frame.f_locals, int(count))
        if count < self._finished or not has_skipped:
            keras.build(model.optimizer, model.trainable_variables)
            weights = variables.assignable(model.weights)
            changing = [*weights, *keras.state(model.optimizer, weights)]
            changing += variables.partial_sums(model.optimizer)
            self._snapshot = changing, keras.read(changing)

    def end_batch(self, batch: int) -> None:
        if batch >= self._finished:
            state, size = self._state, _job.require().size
            position = Position(getattr(state, "epoch", None), batch + 1, self._steps, size)
            setattr(state, _POSITION, position)
        elif self._snapshot is not None:
            self._keras.backend.drain()
            sync_jax_state(self._model)
            self._keras.write(*self._snapshot)
            self._keras.backend.update_fit_state(self._model)

    def end_epoch(self) -> None:
        self._finished, self._snapshot = 0, None
        setattr(self._state, _POSITION, None)
