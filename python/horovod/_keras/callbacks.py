"""The callbacks, as classes that bind() joins with the Callback class of one Keras."""

from __future__ import annotations

import numbers
import warnings
from typing import Any, Callable

import numpy as np

from horovod._keras import variables
from horovod._keras.metrics import MetricsSnapshot
from horovod._keras.options import one_or_many
from horovod._keras.synchronizer import synchronizers
from horovod._keras.versions import Keras, inner
from horovod._variables import registry
from horovod.common import _job
from horovod.common._basics import rank, size
from horovod.common._objects import allgather_object

Logs = Any


class CallbackMixin:
    _base = "Callback"
    _keras: Keras
    model: Any
    params: dict[str, Any]

    @classmethod
    def bind(cls, keras: Keras, module: str) -> Any:
        """Makes the public class, which pickle finds in `module`."""
        bases = (cls, getattr(keras.module.callbacks, cls._base))
        members = {"_keras": keras, "__module__": module, "__doc__": cls.__doc__}
        return type(cls.__name__, bases, members)


class BroadcastGlobalVariablesCallback(CallbackMixin):
    """Gives all ranks the weights and optimizer state of `root_rank`, after the first batch.

    Only then are all variables sure to exist. `local_variables`, those that the optimizer treats as
    local, and their slots are left alone.

    Random seeds stay apart. With a plain optimizer it warns, and fails the tenth batch if the
    weights have drifted apart. `device` has no effect: variables are broadcast through host memory.
    """

    def __init__(self, root_rank: int, device: str = "", local_variables: Any = None) -> None:
        super().__init__()
        self.root_rank = root_rank
        self.device = device
        self.broadcast_done = False
        self._inits = _job.inits
        self._is_plain = False
        self._local: list[Any] = []
        self.register_local_var(local_variables)

    def register_local_var(self, var: Any) -> None:
        """Exempts a variable of the model from the broadcast."""
        message = "a local variable must be a variable"
        for variable in one_or_many(var, self._keras.variable_types, message):
            self._local.append(variable)
            registry.mark_local(self._keras.backend.unwrap(variable))

    def on_train_begin(self, logs: Logs = None) -> None:
        if self._inits != _job.inits:  # An elastic job may have a newcomer, which will broadcast.
            self._inits, self.broadcast_done = _job.inits, False
        registry.awaits_broadcast = not self.broadcast_done
        model = self.model
        steps_itself = type(model).train_step is not self._keras.module.Model.train_step
        is_plain = isinstance(model.optimizer, self._keras.optimizer_types)
        is_plain = is_plain and not steps_itself and not synchronizers(model.optimizer)
        self._is_plain = is_plain and size() > 1
        if self._is_plain:
            warnings.warn(
                "the model's optimizer is not distributed, so every rank trains a model of its "
                "own; use hvd.DistributedOptimizer(), or hvd.load_model() for a saved model",
                stacklevel=2,
            )

    def on_batch_end(self, batch: int, logs: Logs = None) -> None:
        if not self.broadcast_done:
            model = self.model
            keras, weights = self._keras, model.weights
            shared = variables.shared_variables(keras, weights, model.optimizer, self._local)
            variables.broadcast(keras, shared, self.root_rank)
            self.broadcast_done, registry.awaits_broadcast = True, False
        if self._is_plain and not self._keras.backend.builds_v1_graph():
            # Only the weights can tell whether the script keeps them equal by other means.
            self._keras.backend.variable_group(self.model.trainable_weights).count_step()


class MetricAverageCallback(CallbackMixin):
    """Replaces an epoch's metrics by those of all ranks' rows, for the later callbacks.

    Each number covers the ranks that have it. Keras's own metrics, such as AUC, are computed from
    the ranks' combined state. Counts, such as `TruePositives`, are averaged. Other numbers are
    weighted by the ranks' rows.
    """

    _training: MetricsSnapshot | None = None

    def __init__(self, device: str = "") -> None:
        super().__init__()
        self.device = device

    def on_test_begin(self, logs: Logs = None) -> None:
        # Validation is about to reset the metrics.
        self._training = self._snapshot()

    def _snapshot(self) -> MetricsSnapshot:
        backend = self._keras.backend
        backend.drain()
        # A v1 graph would grow with each result that is computed.
        return MetricsSnapshot(self._keras, None if backend.builds_v1_graph() else self.model)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        latest, training, self._training = self._snapshot(), self._training, None
        has_validated = any(str(key).startswith("val_") for key in logs or {})
        own, sources = {}, {}
        for key, value in (logs or {}).items():
            array = self._keras.read([value])[0] if _is_tensor(value) else _as_array(value)
            if array.dtype.kind in "biuf":
                is_validation = str(key).startswith("val_")
                snapshot = training if training and has_validated and not is_validation else latest
                name = str(key).removeprefix("val_")
                own[key], sources[key] = snapshot.entry(name, array), (snapshot, name)
        # Ranks need not have the same keys: often only one of them validates.
        gathered = allgather_object(own, "metrics")
        for key, (snapshot, name) in sources.items():
            mean = snapshot.combine(name, [each[key] for each in gathered if key in each])
            logs[key] = float(mean) if mean.ndim == 0 else mean


def _as_array(value: Any) -> Any:
    try:
        return np.asarray(value)
    except ValueError:  # Lists of different lengths, which have no average.
        return np.asarray(None)


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "shape") and not isinstance(value, (np.ndarray, np.generic))


class LearningRateScheduleCallback(CallbackMixin):
    """Sets the learning rate to `initial_lr * multiplier(epoch)` from one epoch up to another.

    A number c as `multiplier` stands for `c ** (epoch - start_epoch)`. Without `staircase` the rate
    is set for every batch, and the epoch has a fraction.

    It logs the rate as `lr`. `momentum_correction` scales the velocity of SGD and RMSprop along
    with the rate.
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: int = 0,
        end_epoch: float | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        if initial_lr is None:
            raise ValueError("initial_lr is required")
        self.initial_lr = initial_lr
        self.multiplier: Callable[[float], float] = (
            multiplier if callable(multiplier) else _Power(multiplier, start_epoch)
        )
        self.start_epoch = start_epoch
        self.end_epoch = end_epoch
        self.staircase = staircase
        self.momentum_correction = momentum_correction
        self.steps_per_epoch = self._given_steps = steps_per_epoch
        self.current_epoch = 0
        self._is_first_batch = True  # Its index is not 0 in an epoch that an elastic job resumes.
        self._restore: tuple[list[Any], list[Any]] | None = None

    def on_train_begin(self, logs: Logs = None) -> None:
        optimizer = inner(self.model.optimizer)
        rate = getattr(optimizer, "_learning_rate", optimizer.learning_rate)
        if not isinstance(rate, self._keras.variable_types):
            raise ValueError(
                f"{type(self).__name__} sets the learning rate, so the optimizer must be given a "
                f"number as its learning_rate, not {rate!r}"
            )
        if not self.staircase:
            self.steps_per_epoch = self._given_steps or self._count_steps()

    def _count_steps(self) -> int:
        params = self.params or {}
        if params.get("steps"):
            return int(params["steps"])
        if params.get("samples") and params.get("batch_size"):
            return max(1, int(params["samples"] // params["batch_size"]))
        raise ValueError(
            f"Keras does not know the length of an epoch; pass steps_per_epoch to fit() or to "
            f"{type(self).__name__}"
        )

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self.current_epoch, self._is_first_batch = epoch, True

    def on_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._restore_momentum()  # The last batch may have ended in an exception.
        epoch: float = self.current_epoch
        is_first, self._is_first_batch = self._is_first_batch or batch == 0, False
        if epoch < self.start_epoch or (self.end_epoch is not None and epoch >= self.end_epoch):
            return
        if not self.staircase:
            epoch += batch / (self.steps_per_epoch or 1)
        elif not is_first:
            return
        self._set_rate(self.initial_lr * self.multiplier(epoch))

    def on_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._restore_momentum()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if logs is not None:
            logs["lr"] = self._rate()

    def _rate(self) -> float:
        return float(self._keras.read([inner(self.model.optimizer).learning_rate])[0])

    def _set_rate(self, rate: float) -> None:
        optimizer, old = inner(self.model.optimizer), self._rate()
        optimizer.learning_rate = float(rate)
        new = self._rate()
        if self.momentum_correction and old not in (0, new):
            self._correct_momentum(optimizer, new / old)

    def _correct_momentum(self, optimizer: Any, factor: float) -> None:
        """Keras's velocity includes the learning rate, so it has to change with it."""
        keras, momentum = self._keras, getattr(optimizer, "momentum", None)
        if isinstance(momentum, keras.variable_types):
            self._restore = [momentum], keras.read([momentum])
            keras.write([momentum], [self._restore[1][0] * factor])
        elif isinstance(momentum, numbers.Real) and momentum:
            # A number is compiled into the step. Scaling what it multiplies has the same effect.
            optimizers = keras.module.optimizers
            if isinstance(optimizer, (optimizers.SGD, optimizers.RMSprop)):
                name = "momentums" if isinstance(optimizer, optimizers.SGD) else "_momentums"
                for velocity in getattr(optimizer, name, ()):
                    if velocity is not None:
                        velocity.assign(velocity * factor)

    def _restore_momentum(self) -> None:
        if self._restore is not None:
            self._keras.write(*self._restore)
            self._restore = None


class _Power:
    """A function that, unlike a lambda, can be pickled with its callback."""

    def __init__(self, base: float, start: int) -> None:
        self._base, self._start = base, start

    def __call__(self, epoch: float) -> float:
        return float(self._base ** (epoch - self._start))


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the learning rate from `initial_lr / size()` to `initial_lr`, batch by batch."""

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: float = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        super().__init__(
            initial_lr,
            self._warmup_factor,
            0,
            warmup_epochs,
            False,
            momentum_correction,
            steps_per_epoch,
        )
        self.warmup_epochs = warmup_epochs
        self.verbose = verbose

    def _warmup_factor(self, epoch: float) -> float:
        progress = min(1.0, (epoch + 1 / (self.steps_per_epoch or 1)) / self.warmup_epochs)
        return (1 + progress * (size() - 1)) / size()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if epoch < self.warmup_epochs <= epoch + 1:
            # With steps_per_execution, no callback runs before the last batch.
            if self._rate() < np.float32(self.initial_lr):
                self._set_rate(self.initial_lr)
                self._restore_momentum()
            if self.verbose and rank() == 0:
                print(f"\nEpoch {epoch + 1}: warmup ends at a learning rate of {self._rate():g}.")
        super().on_epoch_end(epoch, logs)


class BestModelCheckpoint(CallbackMixin):
    """A ModelCheckpoint that keeps the best model. Set `filepath` before training."""

    _base = "ModelCheckpoint"
    filepath: Any

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: int | str = "epoch",
    ) -> None:
        checkpoint: Any = super()
        checkpoint.__init__(
            "unset.weights.h5" if save_weights_only else "unset.keras",  # Keras 3 checks the name.
            monitor=monitor,
            verbose=verbose,
            save_best_only=True,
            save_weights_only=save_weights_only,
            mode=mode,
            save_freq=save_freq,
        )
        self.filepath = None

    def on_train_begin(self, logs: Logs = None) -> None:
        if self.filepath is None:
            raise ValueError("set the `filepath` of a BestModelCheckpoint before training")
        checkpoint: Any = super()
        checkpoint.on_train_begin(logs)
