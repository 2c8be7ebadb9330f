"""Shuffles Parquet files whose rows are sorted by label.

A rank's share is usually a run of consecutive rows, shuffled a window at a time. In sorted files
that would give each rank and each batch a single class.
"""

from __future__ import annotations

import dataclasses
import os
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from horovod.spark.common import _columns, _parquet
from horovod.spark.common._parquet import Dataset

# The labels of so many runs of rows are compared, spread from the first row to the last.
_RUNS, _MIN_RUN_ROWS, _MAX_RUN_ROWS = 32, 16, 256
# The part of the labels' variance that may lie between the runs. In random order it is about
# 1 / the rows of a run, and in sorted order nearly 1.
_MAX_VARIANCE_BETWEEN_RUNS = 0.25
# A shuffled window then mixes rows from so many places of the files.
_PIECES_PER_WINDOW = 64


def is_sorted_by(dataset: Dataset, labels: Sequence[str]) -> bool:
    """Whether neighbouring rows have far more alike labels than rows in random order would."""
    runs = min(_RUNS, dataset.rows // _MIN_RUN_ROWS)
    if runs < 2:
        return False
    length = min(_MAX_RUN_ROWS, dataset.rows // runs)
    starts = np.linspace(0, dataset.rows - length, runs).astype(int).tolist()
    pieces = [p for start in starts for p in dataset.pieces_of(range(start, start + length))]
    for name in labels:
        column = dataclasses.replace(dataset, columns={name: dataset.columns[name]})
        tables = (table for piece in pieces for table in column.read(piece))
        try:
            values = np.concatenate([_summary(name, table[name]) for table in tables])
        except ValueError:  # Nulls or ragged rows, which a transformation may mend.
            continue
        if values.dtype == object:
            values = np.unique(values.astype(str), return_inverse=True)[1]
        by_run = values.reshape(runs, length, -1).astype(float)
        if by_run.mean(1).var(0).sum() > _MAX_VARIANCE_BETWEEN_RUNS * by_run.var((0, 1)).sum():
            return True
    return False


def _summary(name: str, column: Any) -> Any:
    """At most 64 values of each row, since a label may be a whole image."""
    values = _columns.decode(name, column).reshape(len(column), -1)
    if values.dtype == object or values.shape[1] <= 64:
        return values
    return np.stack([part.mean(1) for part in np.array_split(values, 64, axis=1)], 1)


class RandomShare:
    """A rank's part of every stretch of the files, copied to a temporary file in small pieces.

    The ranks' shares are disjoint, cover all rows, and differ by one row at most.
    """

    def __init__(self, dataset: Dataset, rank: int, size: int, window_bytes: int) -> None:
        # The file has no name, so a worker that is killed leaves nothing on the disk.
        self._file = file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        self.pieces: list[range] = []  # The bytes of each in the file.
        self.rows = 0
        piece_bytes = window_bytes // _PIECES_PER_WINDOW
        for table in _parquet.gathered(_own_rows(dataset, rank, size), piece_bytes):
            step = max(1, len(table) * piece_bytes // max(1, table.nbytes))
            for row in range(0, len(table), step):
                start = file.tell()
                with pa.ipc.new_stream(file, table.schema) as writer:
                    writer.write_table(table.slice(row, step).combine_chunks())
                self.pieces.append(range(start, file.tell()))
            self.rows += len(table)
        file.flush()

    def read(self, piece: range) -> list[Any]:
        data = os.pread(self._file.fileno(), len(piece), piece.start)
        return [pa.ipc.open_stream(data).read_all()]


def _own_rows(dataset: Dataset, rank: int, size: int) -> Iterator[Any]:
    random, first = np.random.default_rng(0), 0  # All ranks must draw the same owners.
    for piece in dataset.pieces:
        for table in dataset.read(piece):
            owners = random.permutation(np.arange(first, first + len(table)) % size)
            first += len(table)
            yield table.filter(pa.array(owners == rank))
