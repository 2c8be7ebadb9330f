"""Elastic state for Keras, and the callbacks that keep it up to date during fit()."""

from __future__ import annotations

from typing import Any

from horovod._keras import variables
from horovod._keras.callbacks import Logs, Unbound
from horovod._keras.distribution import distributions
from horovod._keras.versions import inner, keras_of
from horovod.common.elastic import ObjectState
from horovod.common.elastic._commits import is_newcomer


class KerasState(ObjectState):
    """A model, its optimizer, and an attribute for each further keyword.

    Commits are kept in host memory. The optimizer, by default the model's, is built for the model's
    trainable variables unless it is built already.
    """

    def __init__(
        self, model: Any, optimizer: Any = None, backend: Any = None, **kwargs: Any
    ) -> None:
        keras = keras_of(type(model))
        if keras is None:
            raise ValueError(f"expected a Keras model, not {model!r}")
        if not model.built:
            raise ValueError("the model must be built first: give it an Input, or call it once")
        super().__init__(**kwargs)
        self._keras = keras
        self.model = model
        self.optimizer = getattr(model, "optimizer", None) if optimizer is None else optimizer
        if not isinstance(self.optimizer, (*keras.optimizer_types, type(None))):
            raise ValueError(f"expected a Keras optimizer, not {self.optimizer!r}")
        self._save_variables()

    def save(self) -> None:
        self._save_variables()
        super().save()

    def restore(self) -> None:
        # On JAX a failed step has consumed the metrics too, and some are younger than the commit.
        self.model.reset_metrics()
        self._keras.write(*self._saved_variables)
        super().restore()

    def sync(self) -> None:
        """Broadcasts from rank 0, except the variables that the optimizer treats as local."""
        optimizer = self._settle()
        self._forget_early_steps()
        variables.broadcast(self._keras, self._shared(optimizer), 0)
        super().sync()
        if not self._in_recovery:
            self._save_verified()

    def _forget_early_steps(self) -> None:
        """A newcomer may have traced them without collectives."""
        if is_newcomer():
            self._keras.backend.forget_steps(self.model)

    def _shared(self, optimizer: Any) -> list[Any]:
        local = [each for part in distributions(optimizer) for each in part.local_variables()]
        return variables.shared_variables(self._keras, self.model, optimizer, local)

    def _committed_arrays(self) -> list[Any]:
        return self._saved_variables[1]

    def _load_committed_arrays(self, arrays: list[Any]) -> None:
        self._forget_early_steps()
        self._save_variables()
        identify = self._keras.backend.identify
        shared = self._shared(self._settle())
        by_variable = dict(zip(map(identify, self._saved_variables[0]), arrays))
        self._keras.write(shared, [by_variable[identify(each)] for each in shared])

    def _save_variables(self) -> None:
        keras, optimizer = self._keras, self._settle()
        listed = variables.assignable(self.model.variables)
        if optimizer is not None:
            listed += [*keras.state(optimizer, listed), *variables.partial_sums(optimizer)]
        listed = list({id(each): each for each in listed}.values())
        self._saved_variables = listed, keras.read(listed)

    def _settle(self) -> Any:
        """Makes all variables exist and hold their current values. Returns the whole optimizer."""
        self._keras.backend.drain()
        # On JAX, fit() keeps the values to itself until it is asked.
        for name in ("state_sync", "jax_state_sync"):
            getattr(self.model, name, lambda: None)()
        compiled = getattr(self.model, "optimizer", None)
        # compile() may have added a LossScaleOptimizer, which has variables of its own.
        optimizer = compiled if inner(compiled) is self.optimizer else self.optimizer
        if optimizer is not None:
            self._keras.build(optimizer, self.model.trainable_variables)
        return optimizer


class CommitStateCallback(Unbound):
    """Commits after every so many batches, and after each epoch. List it after the updates."""

    def __init__(self, state: Any, batches_per_commit: int = 1) -> None:
        super().__init__()
        if not batches_per_commit >= 1:
            raise ValueError(f"batches_per_commit must be positive, not {batches_per_commit}")
        self.state = state
        self.batches_per_commit = batches_per_commit
        self.batches_remaining = batches_per_commit

    def on_train_begin(self, logs: Logs = None) -> None:
        self.batches_remaining = self.batches_per_commit  # A newcomer starts with this count.

    def on_batch_end(self, batch: int, logs: Logs = None) -> None:
        self.batches_remaining -= 1
        if self.batches_remaining <= 0:
            self.batches_remaining = self.batches_per_commit
            self.state.commit()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.state.commit()


class UpdateBatchStateCallback(Unbound):
    """Keeps `state.batch` at the index of the epoch's last finished batch."""

    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state = state
        self.steps_per_epoch: int | None = None

    def on_train_begin(self, logs: Logs = None) -> None:
        self.steps_per_epoch = (self.params or {}).get("steps")

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        if self.steps_per_epoch:
            self.params["steps"] = self.steps_per_epoch - self.state.batch

    def on_batch_end(self, batch: int, logs: Logs = None) -> None:
        self.state.batch = batch

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.state.batch = 0


class UpdateEpochStateCallback(Unbound):
    """Keeps `state.epoch` at the number of finished epochs."""

    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state = state
        self._offset: int | None = None

    def on_train_begin(self, logs: Logs = None) -> None:
        self._offset = None

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        if self._offset is None:
            # With initial_epoch=state.epoch, Keras's index includes the earlier epochs already.
            self._offset = 0 if epoch == self.state.epoch else self.state.epoch

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if self._offset is None:
            self._offset = self.state.epoch
        self.state.epoch = self._offset + epoch + 1
