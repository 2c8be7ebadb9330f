"""Elastic state for Keras, and the callbacks that keep it up to date during fit().

The three callbacks may come in any order. With any of them, a commit also holds the position in the
epoch. The next `fit()` reads the finished batches from its data and drops them, so give it the
whole epoch again. That epoch's logs cover only the rest.

- At the old size, `fit()` resumes after the last committed batch. If you have changed the number of
  steps, it resumes at the first.
- At another size, it resumes at the same fraction of the epoch, rounded down to a batch. If Keras
  does not know the length, each rank's batch size is taken to be unchanged.
- If the data is shuffled anew, as arrays are by default, it takes the right number of steps on
  other rows. Shuffle with a seed made from `state.epoch` to see each row once.
- If the committed batch was the last, or the length is unknown, it runs that batch again and undoes
  its update, since Keras fails in an empty epoch. In a v1 graph it does so for all finished
  batches.
"""

from __future__ import annotations

from typing import Any

from horovod._keras.callbacks import CallbackMixin, Logs
from horovod._keras.handler import KerasHandler
from horovod._keras.resume import Fit, add_position
from horovod._keras.versions import keras_of
from horovod.common.elastic import ObjectState


class KerasState(ObjectState):
    """A model, its optimizer, and an attribute for each further keyword.

    Commits are kept in host memory. The optimizer, by default the model's, is built for the model's
    trainable variables unless it is built already.

    The model must be built. An optimizer in a keyword must be built too, or belong to a compiled
    model there. Models, layers, optimizers, metrics and variables in the keywords are restored in
    place, at any depth. A commit includes the learning rate, the loss scale, and every rank's
    partly accumulated gradients. A sync leaves local variables and metrics alone.

    No step is needed before the state is made, but a script may take one there, in a reset
    callback, or [in both places](horovod.md#run_fn). If the first workers' gradients were not kept,
    a new worker takes that step alone, unless it is in a `tf.function` of your own.
    """

    def __init__(
        self, model: Any, optimizer: Any = None, backend: Any = None, **kwargs: Any
    ) -> None:
        keras = keras_of(type(model))
        if keras is None:
            raise ValueError(f"expected a Keras model, not {model!r}")
        if not model.built:
            raise ValueError("the model must be built first: give it an Input, or call it once")
        self.model = model
        self.optimizer = getattr(model, "optimizer", None) if optimizer is None else optimizer
        if not isinstance(self.optimizer, (*keras.optimizer_types, type(None))):
            raise ValueError(f"expected a Keras optimizer, not {self.optimizer!r}")
        self._handler = KerasHandler(keras, model, self.optimizer)
        super().__init__(**kwargs)

    def sync(self) -> None:
        """Broadcasts from rank 0, except the variables that the optimizer treats as local."""
        super().sync()
        if not self._in_recovery:
            self._save_verified()

    def _own_handlers(self) -> dict[str, KerasHandler]:
        # The script may have assigned others.
        self._handler.value, self._handler.optimizer = self.model, self.optimizer
        return {"model": self._handler}


class _StateCallback(CallbackMixin):
    """Whichever of a state's callbacks comes first updates it for all, so any order is right."""

    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state = state
        self._fit: Fit | None = None
        add_position(state)

    def _progress(self) -> Fit:
        self._fit = Fit.of(self._keras, self.state, getattr(self, "params", None))
        self._fit.callbacks[id(self)] = self
        return self._fit

    def on_train_begin(self, logs: Logs = None) -> None:
        self._progress()

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._progress().begin_epoch(self.model)

    def on_batch_end(self, batch: int, logs: Logs = None) -> None:
        fit = self._progress()
        fit.end_batch(batch)
        for callback in fit.callbacks.values():
            callback._update_batch(batch)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        fit = self._progress()
        fit.end_epoch()
        for callback in fit.callbacks.values():
            callback._update_epoch(epoch)

    def _update_batch(self, batch: int) -> None:
        pass

    def _update_epoch(self, epoch: int) -> None:
        pass


class CommitStateCallback(_StateCallback):
    """Commits after every so many batches, and after each epoch."""

    def __init__(self, state: Any, batches_per_commit: int = 1) -> None:
        super().__init__(state)
        if not batches_per_commit >= 1:
            raise ValueError(f"batches_per_commit must be positive, not {batches_per_commit}")
        self.batches_per_commit = batches_per_commit
        self.batches_remaining = batches_per_commit

    def on_train_begin(self, logs: Logs = None) -> None:
        super().on_train_begin(logs)
        self.batches_remaining = self.batches_per_commit  # A newcomer starts with this count.

    def on_batch_end(self, batch: int, logs: Logs = None) -> None:
        super().on_batch_end(batch, logs)
        self.batches_remaining -= 1
        if self.batches_remaining <= 0:
            self.batches_remaining = self.batches_per_commit
            self.commit()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        super().on_epoch_end(epoch, logs)
        self.commit()

    def commit(self) -> None:
        """Makes every commit, so a subclass can add to it, for example by writing a checkpoint."""
        self.state.commit()


class UpdateBatchStateCallback(_StateCallback):
    """Keeps `state.batch` at the index of the epoch's last finished batch.

    After an epoch it is 0.
    """

    def __init__(self, state: Any) -> None:
        super().__init__(state)
        self.steps_per_epoch: int | None = None

    def on_train_begin(self, logs: Logs = None) -> None:
        super().on_train_begin(logs)
        self.steps_per_epoch = (self.params or {}).get("steps")

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        super().on_epoch_begin(epoch, logs)
        if self.steps_per_epoch:
            self.params["steps"] = self.steps_per_epoch - self.state.batch

    def _update_batch(self, batch: int) -> None:
        self.state.batch = batch

    def _update_epoch(self, epoch: int) -> None:
        self.state.batch = 0


class UpdateEpochStateCallback(_StateCallback):
    """Keeps `state.epoch` at the number of finished epochs."""

    def __init__(self, state: Any) -> None:
        super().__init__(state)
        self._offset: int | None = None

    def on_train_begin(self, logs: Logs = None) -> None:
        super().on_train_begin(logs)
        self._offset = None

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        super().on_epoch_begin(epoch, logs)
        if self._offset is None:
            # With initial_epoch=state.epoch, Keras's index includes the earlier epochs already.
            self._offset = 0 if epoch == self.state.epoch else self.state.epoch

    def _update_epoch(self, epoch: int) -> None:
        if self._offset is None:
            self._offset = self.state.epoch
        self.state.epoch = self._offset + epoch + 1
