"""Finds the rows of a Parquet data set, divides them among ranks, and reads them in pieces."""

from __future__ import annotations

import contextlib
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from horovod.spark.common import _columns
from horovod.spark.common._columns import Column

# About how much is read, or decoded, at a time.
CHUNK_BYTES = 1 << 20
_SAMPLE_ROWS = 16


class Piece(NamedTuple):
    """The rows from `start` to `stop` of a row group."""

    file: str
    group: int
    start: int
    stop: int


@dataclass(frozen=True)
class Dataset:
    """An index of the files. It holds none of their rows."""

    fs: Any
    path: str
    pieces: list[Piece]
    columns: dict[str, Column]
    stored_row_bytes: int  # In Arrow's form, where a sparse vector is small.
    is_sorted: bool = False  # Neighbouring rows tend to have the same labels.

    @property
    def rows(self) -> int:
        return sum(piece.stop for piece in self.pieces)

    @property
    def dense_row_bytes(self) -> int:
        elements = sum(column.size or 1 for column in self.columns.values())
        return max(self.stored_row_bytes, 8 * elements)

    def share(self, rank: int, size: int) -> range:
        """A rank's rows. Shares differ by one row at most, whatever the sizes of the files."""
        rows = self.rows
        return range(rows * rank // size, rows * (rank + 1) // size)

    def pieces_of(self, rows: range) -> list[Piece]:
        pieces, offset = [], 0
        for piece in self.pieces:
            start, stop = max(rows.start - offset, 0), min(rows.stop - offset, piece.stop)
            if start < stop:
                pieces.append(piece._replace(start=start, stop=stop))
            offset += piece.stop
        return pieces

    def read(self, piece: Piece) -> Iterator[Any]:
        """Gives small tables, even if the row group is huge."""
        rows = max(1, CHUNK_BYTES // self.stored_row_bytes)
        return _read(self.fs, piece, list(self.columns), rows)


def list_files(fs: Any, path: str) -> list[str]:
    """Leaves out what Spark and Hadoop hide, such as _SUCCESS and checksums."""

    def hidden(name: str) -> bool:
        parts = name.strip("/").removeprefix(path.strip("/")).split("/")
        return any(part.startswith((".", "_")) for part in parts)

    fs.invalidate_cache()
    return sorted(name for name in fs.find(path) if not hidden(name))


def arrow_dataset(fs: Any, path: str) -> Any:
    if not list_files(fs, path):
        raise FileNotFoundError(f"there are no Parquet files at {path}")
    return pq.ParquetDataset(path, filesystem=fs)


@contextlib.contextmanager
def _opened(fs: Any, name: str) -> Iterator[Any]:
    with fs.open(name, "rb") as file:
        try:
            # Without these two options, PyArrow reads a whole row group at once.
            yield pq.ParquetFile(file, buffer_size=CHUNK_BYTES, pre_buffer=False)
        except (OSError, ValueError, pa.ArrowException) as error:
            problem = OSError if getattr(error, "errno", None) else ValueError
            raise problem(f"cannot read the Parquet file {name}: {error}") from error


def _read(fs: Any, piece: Piece, names: list[str], rows: int) -> Iterator[Any]:
    with _opened(fs, piece.file) as file:
        offset = 0
        for batch in file.iter_batches(rows, [piece.group], names, use_threads=False):
            start, stop = max(piece.start - offset, 0), min(piece.stop - offset, len(batch))
            if start < stop:
                yield pa.Table.from_batches([batch.slice(start, stop - start)]).select(names)
            offset += len(batch)
            if offset >= piece.stop:
                return
        raise ValueError(f"row group {piece.group} has {offset} rows instead of {piece.stop}")


def scan(fs: Any, path: str, names: Sequence[str] | None) -> Dataset:
    """Reads the footers, and a few rows for the shapes of the columns `names` (None for all)."""

    def footer(name: str) -> tuple[list[Piece], list[str], list[str]]:
        with _opened(fs, name) as file:
            schema = file.schema_arrow
            missing = [column for column in names or () if column not in schema.names]
            if missing:
                raise ValueError(f"it lacks the columns {missing}; it has {schema.names}")
            counts = (file.metadata.row_group(i).num_rows for i in range(file.num_row_groups))
            pieces = [Piece(name, i, 0, count) for i, count in enumerate(counts) if count]
            return pieces, list(names or schema.names), _columns.marked_vectors(schema)

    with ThreadPoolExecutor(8) as pool:
        footers = [found for found in pool.map(footer, list_files(fs, path)) if found[0]]
    if not footers:
        return Dataset(fs, path, [], {}, 1)
    (first, *_), names, vectors = footers[0]
    first = first._replace(stop=min(first.stop, _SAMPLE_ROWS))
    sample = pa.concat_tables(list(_read(fs, first, names, _SAMPLE_ROWS)))
    columns = {name: _columns.describe(name, sample[name], name in vectors) for name in names}
    pieces = [piece for found in footers for piece in found[0]]
    return Dataset(fs, path, pieces, columns, max(1, sample.nbytes // len(sample)))


def gathered(tables: Iterable[Any], size: int) -> Iterator[Any]:
    """Joins consecutive tables into ones of about `size` bytes."""
    held: list[Any] = []
    total = 0
    for table in tables:
        # Files may differ in details, such as whether a column could hold nulls.
        if held and (total >= size or not table.schema.equals(held[0].schema)):
            yield pa.concat_tables(held)
            held, total = [], 0
        held.append(table)
        total += table.nbytes
    if held:
        yield pa.concat_tables(held)


def remove_files(fs: Any, path: str, is_unwanted: Any) -> None:
    """Deletes the files under `path` for whose names `is_unwanted` is true."""
    fs.invalidate_cache()
    for name in fs.find(path):
        if is_unwanted(posixpath.basename(name)):
            fs.rm_file(name)
