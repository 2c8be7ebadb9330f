"""Streams a rank's shard as batches, in memory that does not depend on the shard's size."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable, TypeVar

import numpy as np

from horovod.spark.common import _columns, _parquet, _sorted
from horovod.spark.common._columns import Batch, rows_in
from horovod.spark.common._parquet import Dataset

T = TypeVar("T")

# Shuffling mixes the rows within so many bytes, drawn from row groups in a random order.
WINDOW_BYTES = 32 << 20


class Shard:
    def __init__(
        self,
        dataset: Dataset,
        rank: int,
        size: int,
        transformation: Callable[[Any], Any] | None,
        keep_in_memory: bool,
    ) -> None:
        self._dataset, self._rank, self._transformation = dataset, rank, transformation
        self._source: Dataset | _sorted.RandomShare = dataset
        self._pieces: list[Any] = dataset.pieces_of(dataset.share(rank, size))
        self._rows = len(dataset.share(rank, size))
        if dataset.is_sorted:
            self._source = share = _sorted.RandomShare(dataset, rank, size, WINDOW_BYTES)
            self._pieces, self._rows = share.pieces, share.rows
        self._kept: dict[Any, list[Any]] | None = {} if keep_in_memory else None

    def once(self, batch_size: int) -> Iterator[Batch]:
        """Every row in order. The last batch may be short."""
        return rebatched(_ahead(self._pass(None)), batch_size)

    def for_ever(self, batch_size: int, seed: int | None, start: int) -> Iterator[Batch]:
        """Full batches from pass after pass, leaving out the first `start` rows.

        Each pass has an order of its own, which depends only on the seed, the rank and the pass's
        number, so a run can go on where it stopped. Without a seed, nothing is shuffled.
        """
        first, skipped = divmod(start, max(self._rows, 1))
        numbers = itertools.count(first)

        def next_pass() -> Iterator[Batch]:
            return self._pass(None if seed is None else [seed, self._rank, next(numbers)])

        chunks = endless(next_pass, f"rank {self._rank}'s share of {self._dataset.path}")
        return rebatched(_ahead(_without_first(skipped, chunks)), batch_size)

    def _read(self, piece: Any) -> Iterable[Any]:
        if self._kept is None:
            return self._source.read(piece)
        if piece not in self._kept:
            self._kept[piece] = list(self._source.read(piece))
        return self._kept[piece]

    def _windows(self, seed: list[int] | None) -> Iterator[Any]:
        if seed is None:
            for piece in self._pieces:
                yield from self._read(piece)
            return
        random = np.random.default_rng(seed)
        pieces = [self._pieces[i] for i in random.permutation(len(self._pieces))]
        tables = (table for piece in pieces for table in self._read(piece))
        for window in _parquet.gathered(tables, WINDOW_BYTES):
            yield window.take(random.permutation(len(window)))

    def _pass(self, seed: list[int] | None) -> Iterator[Batch]:
        # Decoding comes last and in small chunks, because it inflates sparse vectors.
        rows = max(1, _parquet.CHUNK_BYTES // self._dataset.dense_row_bytes)
        for window in _ahead(self._windows(seed)):
            for start in range(0, len(window), rows):
                chunk = self._decoded(window.slice(start, rows))
                if chunk is not None:
                    yield chunk

    def _decoded(self, table: Any) -> Batch | None:
        if self._transformation is not None:
            return _columns.transformed(table, self._transformation)
        chunk = {name: _columns.decode(name, table[name]) for name in table.column_names}
        for name, column in self._dataset.columns.items():
            if column.shape is not None:
                _columns.require_shape(name, chunk[name].shape[1:], column.shape)
        return chunk


def endless(source: Callable[[], Iterable[T]], what: str) -> Iterator[T]:
    """Starts again whenever the items run out, so that all ranks can take the same steps."""
    while True:
        empty = True
        for item in source():
            empty = False
            yield item
        if empty:
            raise ValueError(f"{what} gives no rows")


def _ahead(items: Iterator[T]) -> Iterator[T]:
    """Makes the next item, which is never None, on a thread while the caller uses this one."""
    pool = ThreadPoolExecutor(1, "hvdrun-reader")
    try:
        coming = pool.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield item
    finally:
        pool.shutdown(wait=False)  # The garbage collector may run this on that very thread.


def _sliced(batch: Batch, start: int, stop: int | None = None) -> Batch:
    return {name: values[start:stop] for name, values in batch.items()}


def _without_first(rows: int, chunks: Iterator[Batch]) -> Iterator[Batch]:
    for chunk in chunks:
        if rows < rows_in(chunk):
            yield _sliced(chunk, rows)
        rows = max(0, rows - rows_in(chunk))


def joined(parts: list[Batch]) -> Batch:
    """Always a copy, which frameworks may write to, unlike Arrow's memory."""
    for name, values in parts[0].items():
        for part in parts[1:]:
            _columns.require_shape(name, part[name].shape[1:], values.shape[1:])
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def rebatched(chunks: Iterable[Batch], size: int) -> Iterator[Batch]:
    parts: list[Batch] = []
    missing = size
    for chunk in chunks:
        start, rows = 0, rows_in(chunk)
        while rows - start >= missing:
            yield joined([*parts, _sliced(chunk, start, start + missing)])
            parts, start, missing = [], start + missing, size
        if start < rows:
            parts.append(_sliced(chunk, start))
            missing -= rows - start
    if parts:
        yield joined(parts)
