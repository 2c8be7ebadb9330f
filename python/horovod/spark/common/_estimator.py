"""The driver's side of fit(), for any framework."""

from __future__ import annotations

import abc
import dataclasses
import secrets
import time
from collections.abc import Mapping
from typing import Any, Callable, ClassVar

from pyspark.ml import Estimator

from horovod.spark.common import _parquet, _sorted, _staging
from horovod.spark.common._columns import Column, fitted_shape
from horovod.spark.common._job import Job, Progress
from horovod.spark.common._params import EstimatorOptions
from horovod.spark.common._parquet import Dataset
from horovod.spark.common._persistence import Persistent
from horovod.spark.common.backend import Backend, SparkBackend
from horovod.spark.common.datamodule import ParquetDataModule
from horovod.spark.common.store import Store


class HorovodEstimator(EstimatorOptions, Estimator, Persistent):
    """What `TorchEstimator` and `KerasEstimator` share.

    Each parameter is a keyword argument, and has a getter and a setter such as `getBatchSize` and
    `setBatchSize`. `model`, `feature_cols`, `label_cols` and `store` are required. If a worker
    fails, `fit` raises a `RuntimeError` that holds its traceback.

    **Data.** `fit` writes the columns that it needs to the store as Parquet. They may be numbers,
    booleans, arrays and Spark ML vectors. A null, or rows of different shapes, is a `ValueError`.
    Another `fit` on the same DataFrame object reuses the files. A different one replaces them,
    unless a fit of the same application is still reading them. Applications that run at the same
    time need different stores: a fit whose files another has replaced raises a `RuntimeError`.

    **Shares.** Workers divide the rows, not the files, so their shares differ by one row at most.
    Each takes the same number of steps, and starts its share again when it runs out. A worker reads
    ahead on threads. It shuffles the order of its row groups in each pass, and the rows within
    windows of 32 MiB, so its memory does not depend on the size of the data or of a row group.
    Shares are consecutive rows, unless `shuffle` is on and a sample shows that the files are sorted
    by label. Then each worker first reads all the files once, and copies a random share to its
    `TMPDIR`.

    **GPUs.** A worker takes its task's first GPU. It takes the one of its local rank if Spark
    assigned none, or if `HOROVOD_SPARK_USE_LOCAL_RANK_GPU_INDEX=1`. Either number counts within
    `CUDA_VISIBLE_DEVICES`, and one beyond it is an error.

    **Checkpoints.** Rank 0 replaces the checkpoint after each epoch, and a failure while it writes
    leaves the previous one. A `fit` with the same `run_id` starts from the checkpoint's weights,
    optimizer state, learning rate and place in the data. The number of workers may differ. After an
    interrupted fit it trains the rest of `epochs`, and returns the whole history. After a finished
    one it trains `epochs` more. The state of Keras callbacks, such as the patience of
    `EarlyStopping`, starts afresh.

    **Saving.** Estimators and models have Spark's `save` and `load`, alone or in a pipeline. The
    store and the back end are not saved, so set them again. The saved metadata has
    `hvdrunFormatVersion`. A checkpoint or a saved stage of an unknown version is a `ValueError`.
    """

    _run_prefix: ClassVar[str]
    # The parameters that reach the workers only through _starting_point().
    _framework_options: ClassVar[tuple[str, ...]]
    # Runs on every rank, and returns the packed result on rank 0.
    _train: Callable[[Job], bytes | None]

    @abc.abstractmethod
    def _check_options(self) -> None:
        """Raises for what is wrong whatever the data."""

    @abc.abstractmethod
    def _check_columns(self, columns: Mapping[str, Column]) -> None:
        """Raises if the model cannot take the features."""

    @abc.abstractmethod
    def _default_steps(self, rows: int, rows_in_a_step: int) -> int: ...

    @abc.abstractmethod
    def _starting_point(self) -> dict[str, Any]:
        """Copies of the framework's objects, ready to train."""

    @abc.abstractmethod
    def _resume(self, objects: dict[str, Any], checkpoint: bytes) -> Progress | None:
        """Brings `objects` to the checkpoint's state."""

    @abc.abstractmethod
    def _model_from(self, result: dict[str, Any], **common: Any) -> Any: ...

    def _worker_environment(self) -> dict[str, str]:
        return {}

    def fit_on_parquet(self, params: Any = None, dataset_idx: int | None = None) -> Any:
        """Trains on the Parquet files that are already at the store's data paths.

        Those are `store.get_train_data_path()`, and `get_val_data_path()` if `validation` is set.
        `dataset_idx=0` selects what `fit` last wrote.
        """
        if isinstance(params, (list, tuple)):
            return [self.fit_on_parquet(each, dataset_idx) for each in params]
        estimator = self.copy(params) if params else self
        return estimator._fit_stored(estimator._checked_backend(), dataset_idx)

    def _fit(self, dataset: Any) -> Any:
        backend, value = self._checked_backend(), self._value
        partitions = backend.num_processes() * value("partitions_per_process")
        options = _staging.Options(
            columns=tuple(self._columns()),
            validation=value("validation"),
            # Never random, or a resumed run would train on what it validated on before.
            seed=value("random_seed") or 0,
            shuffled_partitions=partitions if value("shuffle") else None,
            compress_sparse=bool(value("compress_sparse_cols")),
            check_shapes=self._trains_on_stored_rows(),
        )
        with _staging.staged(dataset, value("store"), options) as index:
            return self._fit_stored(backend, index)

    def _columns(self) -> list[str]:
        weights = self._value("sample_weight_col")
        names = [*self._value("feature_cols"), *self._value("label_cols")]
        return list(dict.fromkeys([*names, weights] if weights else names))

    def _trains_on_stored_rows(self) -> bool:
        """Whether the columns reach the model as they are, so that the driver can check them."""
        module = self._value("data_module")
        ours = module is None or (
            issubclass(module, ParquetDataModule) and module.__module__.startswith("horovod.")
        )
        return ours and self._value("transformation_fn") is None

    def _require_one_for_each(self, name: str, columns: str) -> None:
        values, names = self._value(name), self._value(columns)
        if isinstance(values, (list, tuple)) and len(values) != len(names):
            raise ValueError(f"{name} has {len(values)} entries, but {columns} has {len(names)}")

    def _checked_backend(self) -> Backend:
        self._require("model", "store", "feature_cols", "label_cols")
        backend, num_proc = self._value("backend"), self._value("num_proc")
        if backend is not None and num_proc is not None:
            raise ValueError("pass `num_proc` or `backend`, not both")
        self._require_one_for_each("label_shapes", "label_cols")
        self._require_one_for_each("loss_weights", "label_cols")
        self._check_options()
        return backend or SparkBackend(num_proc, verbose=self._value("verbose"))

    def _dataset(self, url: str, purpose: str, workers: int) -> Dataset:
        store: Store = self._value("store")
        dataset = _parquet.scan(store.fs, store.get_localized_path(url), self._columns())
        if not dataset.rows:
            raise ValueError(f"the {purpose} set is empty: there are no rows at {url}")
        if dataset.rows < workers:
            raise ValueError(
                f"the {purpose} set has fewer rows ({dataset.rows}) than there are workers "
                f"({workers})"
            )
        return dataset

    def _check_data(self, train: Dataset, validation: Dataset | None) -> None:
        columns, weights = train.columns, self._value("sample_weight_col")
        for name, column in (validation.columns if validation else {}).items():
            if (
                None not in (column.shape, columns[name].shape)
                and column.shape != columns[name].shape
            ):
                raise ValueError(
                    f"column {name!r} has the shape {columns[name].shape} in the training set, "
                    f"but {column.shape} in the validation set"
                )
        for name, shape in zip(self._value("label_cols"), self._value("label_shapes") or ()):
            fitted_shape(name, columns[name].size, shape, "label_shapes")
        if weights and (
            columns[weights].size not in (1, None) or columns[weights].dtype == "object"
        ):
            raise ValueError(f"the sample weights {weights!r} must be one number for each row")
        self._check_columns(columns)

    def _progress(self, objects: dict[str, Any], run_id: str) -> Progress:
        store: Store = self._value("store")
        folder, progress = store.get_checkpoint_path(run_id), None
        path = f"{folder}/{store.get_checkpoint_filename()}"
        if folder is not None and store.exists(path):
            checkpoint = store.read(path)
            try:
                progress = self._resume(objects, checkpoint)
            except Exception as error:  # Frameworks raise all kinds for a damaged file.
                raise ValueError(
                    f"cannot resume from {path}: {error}\nChoose another run_id to start afresh."
                ) from error
            if self._value("verbose"):
                print(f"Resuming from {path}", flush=True)
        progress, seed = progress or Progress(secrets.randbits(32)), self._value("random_seed")
        if seed is not None:
            progress.seed = seed
        return progress

    def _fit_stored(self, backend: Backend, index: int | None) -> Any:
        value, workers = self._value, backend.num_processes()
        store: Store = value("store")
        # With the time alone, fits that start together would resume each other.
        run_id = value("run_id") or f"{self._run_prefix}_{int(time.time())}_{secrets.token_hex(4)}"
        remote = store.to_remote(run_id, index)
        train = self._dataset(remote.train_data_path, "training", workers)
        validation = None
        if value("validation"):
            validation = self._dataset(remote.val_data_path, "validation", workers)
        if self._trains_on_stored_rows():
            self._check_data(train, validation)
        if value("shuffle") and _sorted.is_sorted_by(train, value("label_cols")):
            train = dataclasses.replace(train, is_sorted=True)
            if value("verbose"):
                print("The files are sorted by label: each worker copies a random share of them")

        objects = self._starting_point()
        progress = self._progress(objects, run_id)
        private = {"store", "backend", *self._framework_options}
        options = {p.name: value(p.name) for p in self.params if p.name not in private}
        steps = value("train_steps_per_epoch") or self._default_steps(
            train.rows, value("batch_size") * workers
        )
        packed = self._packer.pack(objects)
        job = Job(
            options, packed, progress, remote, store.storage_options, train, validation, steps
        )
        results = backend.run(self._train, args=(job,), env=self._worker_environment())

        known = self._columns() if self._trains_on_stored_rows() else value("label_cols")
        return self._model_from(
            self._packer.unpack(results[0]),
            run_id=run_id,
            feature_columns=value("feature_cols"),
            label_columns=value("label_cols"),
            batch_size=value("val_batch_size") or value("batch_size"),
            _metadata={name: train.columns[name]._asdict() for name in known},
        )
