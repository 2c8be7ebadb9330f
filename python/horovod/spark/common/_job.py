"""What the driver tells its workers, and the parts of training that need no framework."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import multiprocessing
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from horovod.spark.common._parquet import Dataset
from horovod.spark.common.datamodule import DataModule
from horovod.spark.common.store import RemoteStore

CHECKPOINT_VERSION = 1


@dataclass
class Progress:
    """What a checkpoint holds beside the model and the optimizer."""

    seed: int
    rows: int = 0  # Trained on so far by all ranks, in all fits of this run.
    epoch: int = 0  # Completed in the latest fit, to which the next two belong as well.
    history: list[dict[str, Any]] = field(default_factory=list)
    finished: bool = False

    def record(self) -> dict[str, Any]:
        return {"format_version": CHECKPOINT_VERSION, "progress": dataclasses.asdict(self)}

    @classmethod
    def resumed(cls, record: Mapping[str, Any]) -> Progress:
        """An interrupted fit goes on. After a finished one, a new one begins."""
        require_version(record["format_version"], CHECKPOINT_VERSION)
        saved = cls(**record["progress"])
        return cls(saved.seed, saved.rows) if saved.finished else saved


def require_version(found: object, known: int) -> None:
    if found != known:
        raise ValueError(
            f"its format version is {found!r}, and this hvdrun reads version {known}; "
            "a newer hvdrun may have written it"
        )


@dataclass
class Job:
    options: dict[str, Any]  # The estimator's parameters by name, but for those in `objects`.
    objects: bytes  # The model and its like, packed in the framework's way.
    progress: Progress
    store: RemoteStore
    storage_options: dict[str, Any]
    train: Dataset
    validation: Dataset | None
    steps: int  # In an epoch, on every rank.


class Worker:
    """One rank's view of a job."""

    def __init__(self, job: Job, rank: int, size: int) -> None:
        self.job, self.rank, self.size = job, rank, size
        self.options, self.progress = job.options, job.progress
        self.epochs = range(job.progress.epoch, job.options["epochs"])
        self.validation_batch_size = self.options["val_batch_size"] or self.options["batch_size"]
        self.validation_steps = 0
        if job.validation is not None:
            # Validation needs no collective until its end, so ranks may differ in this.
            one_pass = math.ceil(len(job.validation.share(rank, size)) / self.validation_batch_size)
            self.validation_steps = self.options["validation_steps_per_epoch"] or one_pass
        if self.options["mp_start_method"]:
            multiprocessing.set_start_method(self.options["mp_start_method"], force=True)

    def seed(self) -> int:
        """For the framework's generators: different on each rank, and at each point of the run."""
        entropy = [self.progress.seed, self.rank, self.progress.rows]
        return int(np.random.SeedSequence(entropy).generate_state(1)[0] >> 1)

    @staticmethod
    def column(batch: Mapping[str, Any], name: str) -> Any:
        if name not in batch:
            raise ValueError(f"a batch has no column {name!r}; it has {list(batch)}")
        return batch[name]

    def data_module(self, default: type[DataModule]) -> DataModule:
        job, options = self.job, self.options
        module: type[DataModule] = options["data_module"] or default
        urls = (job.store.train_data_path, job.store.val_data_path)
        return module(
            train_dir=urls[0],
            val_dir=urls[1],
            num_train_epochs=len(self.epochs),
            has_val=job.validation is not None,
            train_batch_size=options["batch_size"],
            val_batch_size=self.validation_batch_size,
            shuffle=options["shuffle"],
            transform_fn=options["transformation_fn"],
            inmemory_cache_all=options["inmemory_cache_all"],
            cur_shard=self.rank,
            shard_count=self.size,
            schema_fields=list(job.train.columns),
            storage_options=job.storage_options,
            steps_per_epoch_train=job.steps,
            steps_per_epoch_val=self.validation_steps,
            verbose=options["verbose"],
            random_seed=self.progress.seed,
            start_row=self.progress.rows // self.size,
            _datasets=dict(zip(urls, (job.train, job.validation))),
            **{name: options[name] for name in _FOR_DATA_MODULES},
        )

    def finish_epoch(self, results: dict[str, Any]) -> None:
        self.progress.epoch += 1
        self.progress.rows += self.job.steps * self.options["batch_size"] * self.size
        self.progress.history.append(results)

    @contextlib.contextmanager
    def output_folder(self) -> Iterator[Path]:
        with self.job.store.get_local_output_dir() as folder:
            yield Path(folder)

    @property
    def saves(self) -> bool:
        return self.rank == 0 and self.job.store.saving_runs

    def save(self, folder: Path, checkpoint: bytes) -> None:
        """Puts the checkpoint in the store, with whatever else is new in `folder`."""
        (folder / self.job.store.checkpoint_filename).write_bytes(checkpoint)
        self.job.store.sync(str(folder))


_FOR_DATA_MODULES = (
    "feature_cols",
    "label_cols",
    "sample_weight_col",
    "continuous_cols",
    "categorical_cols",
    "train_reader_num_workers",
    "val_reader_num_workers",
    "reader_pool_type",
)


def gpu_index(local_rank: int) -> int:
    from horovod.spark.task import get_available_devices

    assigned = get_available_devices()
    if assigned and os.environ.get("HOROVOD_SPARK_USE_LOCAL_RANK_GPU_INDEX", "0") == "0":
        return int(assigned[0])
    return local_rank
