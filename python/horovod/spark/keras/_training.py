"""What each of KerasEstimator's workers runs."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import horovod.numpy as hvd
from horovod._keras import distribute_in_place
from horovod._keras.callbacks import BroadcastGlobalVariablesCallback, MetricAverageCallback
from horovod._keras.versions import inner, keras_of
from horovod.spark.common._job import Job, Worker, gpu_index
from horovod.spark.keras import _checkpoint, _codec
from horovod.spark.keras._arrays import Ports
from horovod.spark.keras._feed import feed
from horovod.spark.keras.datamodule import PetastormDataModule


def train(job: Job) -> bytes | None:
    hvd.init()
    worker = Worker(job, hvd.rank(), hvd.size())
    _choose_gpu(job.options["use_gpu"])
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(worker.output_folder())
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        trainer = _Trainer(worker, folder, scratch)
        trainer.fit(stack.enter_context(worker.data_module(PetastormDataModule)))
        return trainer.finish() if worker.rank == 0 else None


def _choose_gpu(use_gpu: bool) -> None:
    """The one way that works for all back ends. None of them has looked for GPUs yet."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not use_gpu or visible in ("", "-1"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        return
    index = gpu_index(hvd.local_rank())
    if visible is not None and index > visible.count(","):
        raise ValueError(
            f"this worker's GPU is number {index}, but CUDA_VISIBLE_DEVICES is {visible!r}. Start "
            "fewer workers on each host, set HOROVOD_SPARK_USE_LOCAL_RANK_GPU_INDEX=1 to number "
            "GPUs by local rank, or pass use_gpu=False"
        )
    chosen = str(index) if visible is None else visible.split(",")[index]
    os.environ["CUDA_VISIBLE_DEVICES"] = chosen


class _Rate:
    """Multiplies an optimizer's learning rate, which may be a schedule."""

    def __init__(self, keras: Any, optimizer: Any, factor: int) -> None:
        self._optimizer, self._factor = inner(optimizer), factor
        rate = getattr(self._optimizer, "_learning_rate", None)
        rate = self._optimizer.learning_rate if rate is None else rate
        self._schedule = None
        if not isinstance(rate, keras.optimizers.schedules.LearningRateSchedule):
            self.set(self.get() * factor)
            return
        # The same name, so that a saved model has the plain schedule.
        self._schedule, self._plain = rate, type(rate)
        plain_call = self._plain.__call__
        members = {
            "__call__": lambda schedule, step: plain_call(schedule, step) * factor,
            "__module__": self._plain.__module__,
        }
        rate.__class__ = type(self._plain.__name__, (self._plain,), members)

    def get(self) -> float:
        return float(self._optimizer.learning_rate.numpy())

    def set(self, value: float) -> None:
        self._optimizer.learning_rate.assign(value)

    @contextlib.contextmanager
    def of_one_worker(self) -> Iterator[None]:
        """For saving, so that any number of workers can go on from there."""
        if self._schedule is not None:
            scaled, self._schedule.__class__ = type(self._schedule), self._plain
            yield
            self._schedule.__class__ = scaled
        else:
            with self.kept():
                self.set(self.get() / self._factor)
                yield

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        before = None if self._schedule is not None else self.get()
        yield
        if before is not None:
            self.set(before)


class _Trainer:
    def __init__(self, worker: Worker, folder: Path, scratch: Path) -> None:
        self._worker, self._folder, options = worker, folder, worker.options
        self._keras = _codec.import_keras(worker.job.objects)
        # First, since layers draw the seeds of their dropout while they are loaded.
        self._keras.utils.set_random_seed(worker.seed())
        self._objects = _codec.unpack(worker.job.objects)
        self._model = self._objects["model"]
        self._inputs = Ports(self._model, "input", options["feature_cols"])
        self._outputs = Ports(self._model, "output", options["label_cols"])
        self._rate = _Rate(self._keras, self._model.optimizer, worker.size)
        compression = options["gradient_compression"]
        distribute_in_place(self._model, **({"compression": compression} if compression else {}))

        self._selector = self._objects["checkpoint_callback"] if worker.rank == 0 else None
        if self._selector is not None:
            suffix = "weights.h5" if self._selector.save_weights_only else "keras"
            self._selected = scratch / f"selected.{suffix}"
            self._selector.filepath = str(self._selected)
            if self._objects.get("selection"):
                data, self._selector.best = self._objects["selection"]
                self._selected.write_bytes(data)

    def _prepared(self, batch: Mapping[str, Any]) -> tuple[Any, ...]:
        options, column = self._worker.options, self._worker.column
        features = [column(batch, name) for name in options["feature_cols"]]
        labels = [column(batch, name) for name in options["label_cols"]]
        pair = (
            self._inputs.arranged(features),
            self._outputs.arranged(labels, options["label_shapes"]),
        )
        if not options["sample_weight_col"]:
            return pair
        weights = column(batch, options["sample_weight_col"])
        return (*pair, np.asarray(weights, self._keras.backend.floatx()).reshape(-1))

    def _callbacks(self) -> list[Any]:
        keras, worker = self._keras, self._worker
        version = keras_of(type(self._model))
        assert version is not None
        broadcast, average = (
            kind.bind(version, __name__)
            for kind in (BroadcastGlobalVariablesCallback, MetricAverageCallback)
        )
        callbacks = [broadcast(0), average()]
        boards: list[Any] = []
        for callback in self._objects["callbacks"]:
            is_board = isinstance(callback, keras.callbacks.TensorBoard)
            (boards if is_board and worker.job.store.saving_runs else callbacks).append(callback)
        if self._selector is not None:
            callbacks.append(self._selector)
        if worker.saves:
            logs = str(self._folder / worker.job.store.logs_subdir)
            if not boards and self._can_write_summaries():
                boards = [keras.callbacks.TensorBoard(logs, write_graph=False)]
            for board in boards:
                board.log_dir = logs
            callbacks += boards
        return [*callbacks, keras.callbacks.LambdaCallback(on_epoch_end=self._end_epoch)]

    def _can_write_summaries(self) -> bool:
        on_tensorflow = self._keras.backend.backend() == "tensorflow"
        return on_tensorflow and importlib.util.find_spec("tensorboard") is not None

    def _end_epoch(self, epoch: int, logs: dict[str, Any]) -> None:
        worker = self._worker
        worker.finish_epoch({name: np.asarray(value).tolist() for name, value in logs.items()})
        # A callback that stops one rank alone, as by the clock, would leave the others waiting.
        wishes = hvd.allgather_object(bool(self._model.stop_training), "estimator.stop")
        self._model.stop_training = any(wishes)
        if worker.saves and epoch != worker.epochs[-1] and not any(wishes):
            self._save(self._selection())

    def _selection(self) -> _checkpoint.Selection | None:
        if self._selector is None or not self._selected.exists():
            return None
        best = self._selector.best
        return _checkpoint.Selection(self._selected.read_bytes(), best and float(best))

    def _save(self, selection: _checkpoint.Selection | None) -> None:
        with self._rate.of_one_worker():
            data = _checkpoint.write(self._model, self._worker.progress, selection)
        self._worker.save(self._folder, data)

    def fit(self, data: Any) -> None:
        worker, steps = self._worker, self._worker.job.steps
        if not worker.epochs:
            return

        def batches(method: str, count: int) -> Any:
            what = f"the data module's {method}()"
            return feed(self._keras, getattr(data, method), self._prepared, count, what)

        validates = worker.job.validation is not None
        self._model.fit(
            batches("train_data", steps * len(worker.epochs)),
            steps_per_epoch=steps,
            validation_data=batches("val_data", worker.validation_steps) if validates else None,
            validation_steps=worker.validation_steps if validates else None,
            initial_epoch=worker.epochs.start,
            epochs=worker.epochs.stop,
            shuffle=False,
            callbacks=self._callbacks(),
            verbose=2 if worker.rank == 0 and worker.options["verbose"] else 0,
        )

    def finish(self) -> bytes:
        progress = self._worker.progress
        if self._selector is not None and self._selected.exists():
            with self._rate.kept():
                self._model.load_weights(str(self._selected))
        progress.finished = True
        if self._worker.saves:
            self._save(None)
        history: dict[str, list[Any]] = {}
        for epoch in progress.history:
            for name, value in epoch.items():
                history.setdefault(name, []).append(value)
        custom = self._objects["custom_objects"]
        with self._rate.of_one_worker():
            return _codec.pack({"model": self._model, "history": history, "custom_objects": custom})
