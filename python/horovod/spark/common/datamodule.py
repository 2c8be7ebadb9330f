"""How an estimator's workers get their batches."""

from __future__ import annotations

import abc
import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Callable, TypeVar

from horovod.spark.common import _parquet
from horovod.spark.common._batches import Shard
from horovod.spark.common.store import Store

__all__ = ["DataModule", "ParquetDataModule"]

_Self = TypeVar("_Self", bound="DataModule")


class DataModule(abc.ABC):
    """Each worker makes one, and trains inside it as a context.

    `train_data()` and `val_data()` give dicts by column, or for Keras also the tuples that `fit`
    takes. The estimator's `continuous_cols` and `categorical_cols` are in `self.kwargs`.
    """

    def __init__(
        self,
        train_dir: str,
        val_dir: str | None,
        num_train_epochs: int = 1,
        has_val: bool = True,
        train_batch_size: int = 32,
        val_batch_size: int = 32,
        shuffle: bool = True,
        transform_fn: Callable[[Any], Any] | None = None,
        inmemory_cache_all: bool = False,
        cur_shard: int = 0,
        shard_count: int = 1,
        schema_fields: Sequence[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        steps_per_epoch_train: int = 1,
        steps_per_epoch_val: int = 1,
        verbose: bool = True,
        **kwargs: Any,
    ) -> None:
        self.train_dir = train_dir
        self.val_dir = val_dir
        self.num_train_epochs = num_train_epochs
        self.has_val = has_val
        self.train_batch_size = train_batch_size
        self.val_batch_size = val_batch_size
        self.shuffle = shuffle
        self.transform_fn = transform_fn
        self.inmemory_cache_all = inmemory_cache_all
        self.cur_shard = cur_shard
        self.shard_count = shard_count
        self.schema_fields = schema_fields
        self.storage_options = storage_options
        self.steps_per_epoch_train = steps_per_epoch_train
        self.steps_per_epoch_val = steps_per_epoch_val
        self.verbose = verbose
        self.kwargs = kwargs

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *error: object) -> None:
        return None

    @abc.abstractmethod
    def train_data(self) -> Iterable[Any]:
        """This worker's training batches. It is called again if they run out."""

    @abc.abstractmethod
    def val_data(self) -> Iterable[Any]:
        """This worker's validation batches. It is called again for each epoch."""


class ParquetDataModule(DataModule):
    """Streams Parquet with PyArrow. A batch is a dict of NumPy arrays by column."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        seed = self.kwargs.get("random_seed")
        self._seed = secrets.randbits(32) if seed is None else seed
        self._shards: dict[str, Shard] = {}

    def _shard(self, url: str) -> Shard:
        if url not in self._shards:
            # An estimator passes on its index, so that not every rank reads every footer.
            dataset = self.kwargs.get("_datasets", {}).get(url)
            if dataset is None:
                store = Store.create(url, storage_options=self.storage_options)
                dataset = _parquet.scan(store.fs, store.get_localized_path(url), self.schema_fields)
            place = (self.cur_shard, self.shard_count)
            self._shards[url] = Shard(dataset, *place, self.transform_fn, self.inmemory_cache_all)
        return self._shards[url]

    def train_data(self) -> Iterable[Any]:
        """Full batches without end."""
        seed, start = self._seed if self.shuffle else None, self.kwargs.get("start_row", 0)
        return self._shard(self.train_dir).for_ever(self.train_batch_size, seed, start)

    def val_data(self) -> Iterable[Any]:
        """Every row of the shard, once."""
        if not self.has_val or self.val_dir is None:
            return ()
        return self._shard(self.val_dir).once(self.val_batch_size)
