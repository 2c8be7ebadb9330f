"""`horovod.data` loaders that make batches of tensors from a Petastorm reader."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from horovod.data import AsyncDataLoaderMixin, BaseDataLoader
from horovod.spark.common._batches import rebatched
from horovod.spark.common._columns import Batch, rows_in
from horovod.spark.torch._tensors import tensors

__all__ = ["PytorchAsyncDataLoader", "PytorchDataLoader"]


@dataclass(eq=False, repr=False)
class PytorchDataLoader(BaseDataLoader):
    """`reader` gives named tuples: of columns if its `batched_output` is true, else of one row."""

    reader: Any
    batch_size: int
    shuffling_queue_capacity: int
    name: str = ""
    limit_step_per_epoch: int = -1
    verbose: bool = False
    _batches: Iterator[Batch] | None = field(default=None, init=False)

    def __len__(self) -> int:
        """0 if an epoch is however much the reader gives."""
        return max(self.limit_step_per_epoch, 0)

    def _chunks(self) -> Iterator[Batch]:
        if getattr(self.reader, "last_row_consumed", False):
            self.reader.reset()
        batched = getattr(self.reader, "batched_output", True)
        for item in self.reader:
            yield {n: np.asarray(v if batched else [v]) for n, v in item._asdict().items()}

    def _shuffled(self) -> Iterator[Batch]:
        for window in rebatched(self._chunks(), self.shuffling_queue_capacity):
            order = np.random.permutation(rows_in(window))
            yield {name: values[order] for name, values in window.items()}

    def _iterate(self) -> Iterator[dict[str, Any]]:
        # An epoch that ends at the limit leaves the rest for the next, and loses no rows.
        limit = len(self) or None
        if self._batches is None:
            chunks = self._shuffled() if self.shuffling_queue_capacity > 0 else self._chunks()
            self._batches = rebatched(chunks, self.batch_size)
        yield from map(tensors, itertools.islice(self._batches, limit))
        following = next(self._batches, None)
        self._batches = None if following is None else itertools.chain([following], self._batches)


class PytorchAsyncDataLoader(AsyncDataLoaderMixin, PytorchDataLoader):
    """Reads ahead on a thread."""
