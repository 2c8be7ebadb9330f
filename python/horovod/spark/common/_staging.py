"""Writes a DataFrame to the store as Parquet, and remembers what is there.

The executors write through the store's own file system rather than Hadoop's. So any fsspec URL
works, with the store's credentials, and row groups are small enough to shuffle.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import posixpath
import threading
import uuid
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark import StorageLevel, TaskContext
from pyspark.ml.functions import vector_to_array
from pyspark.ml.linalg import VectorUDT
from pyspark.mllib.linalg import VectorUDT as OldVectorUDT
from pyspark.sql import functions as sql
from pyspark.sql import types

from horovod.spark.common import _columns, _parquet
from horovod.spark.common.store import Store

_ROW_GROUP_BYTES = 8 << 20
_HELD_OUT, _ORDER = "__hvdrun_held_out", "__hvdrun_order"


class Options(NamedTuple):
    """All that decides the files, besides the DataFrame."""

    columns: tuple[str, ...]
    validation: float | str | None
    seed: int
    shuffled_partitions: int | None  # None keeps the DataFrame's order and partitions.
    compress_sparse: bool
    check_shapes: bool


@dataclass
class _Entry:
    """One `dataset_idx` of a store."""

    frame: Any = None  # A weak reference.
    options: Options | None = None
    files: list[list[str]] | None = None
    users: int = 0
    writing: threading.Lock = field(default_factory=threading.Lock)


_entries: dict[str, list[_Entry]] = {}
_lock = threading.Lock()  # CrossValidator fits on several threads.


@contextlib.contextmanager
def staged(frame: Any, store: Store, options: Options) -> Iterator[int]:
    """Gives the `dataset_idx` under which the rows stay until the context ends."""
    with _lock:
        entries = _entries.setdefault(store.get_train_data_path(), [])
        same = [entry for entry in entries if entry.options == options and entry.frame() is frame]
        usable = same or [entry for entry in entries if not entry.users]
        if not usable:
            entries.append(_Entry())
        entry = usable[0] if usable else entries[-1]
        if not same:
            entry.frame, entry.options, entry.files = weakref.ref(frame), options, None
        entry.users += 1
        index = next(i for i, other in enumerate(entries) if other is entry)
    try:
        urls = (store.get_train_data_path(index), store.get_val_data_path(index))
        folders = [store.get_localized_path(url) for url in urls]
        with entry.writing:
            if entry.files != [_parquet.list_files(store.fs, folder) for folder in folders]:
                _write(frame, store, folders, options)
                entry.files = [_parquet.list_files(store.fs, folder) for folder in folders]
            staged_files = entry.files
        yield index
        # A write gives its files new names, so this finds one by another application.
        if staged_files != [_parquet.list_files(store.fs, folder) for folder in folders]:
            raise RuntimeError(
                f"the files in {urls[0]} changed during the fit, so it may have trained on other "
                "rows; give each application that runs at the same time its own store"
            )
    finally:
        with _lock:
            entry.users -= 1


def column(frame: Any, name: str) -> Any:
    """The column of exactly this name, even if it has dots."""
    if name not in frame.columns:
        raise ValueError(f"the DataFrame has no column {name!r}; it has {frame.columns}")
    return frame["`" + name.replace("`", "``") + "`"]


def is_vector(frame: Any, name: str) -> bool:
    return isinstance(frame.schema[name].dataType, (VectorUDT, OldVectorUDT))


def plain_column(frame: Any, name: str, compress_sparse: bool = False) -> Any:
    """The column, as a type that Arrow has."""
    values = column(frame, name)
    if not is_vector(frame, name):
        return values
    if compress_sparse:
        return sql.unwrap_udt(values)
    return sql.when(values.isNotNull(), vector_to_array(values))


def _held_out(frame: Any, options: Options) -> Any:
    if not isinstance(options.validation, str):
        return sql.rand(options.seed) < options.validation
    flags, kind = column(frame, options.validation), frame.schema[options.validation].dataType
    if isinstance(kind, types.NumericType):
        flags = flags > 0
    elif not isinstance(kind, types.BooleanType):
        raise ValueError(
            f"the validation column {options.validation!r} must hold booleans or numbers, "
            f"not {kind.simpleString()}"
        )
    return sql.coalesce(flags, sql.lit(False))


def _write(frame: Any, store: Store, folders: list[str], options: Options) -> None:
    """The old files go last, since the DataFrame may be reading them, or may fail."""
    # Numbered on the way, since mapInArrow() trips over names with dots.
    chosen = [
        plain_column(frame, name, options.compress_sparse).alias(f"_{i}")
        for i, name in enumerate(options.columns)
    ]
    vectors = [name for name in options.columns if is_vector(frame, name)]
    chosen.append(
        sql.xxhash64(sql.monotonically_increasing_id(), sql.lit(options.seed)).alias(_ORDER)
    )
    if options.validation:
        # Evaluated once: a second evaluation might put a row on the other side.
        rows = frame.select(*chosen, _held_out(frame, options).alias(_HELD_OUT))
        rows = rows.persist(StorageLevel.DISK_ONLY)
        parts = [rows.where(~rows[_HELD_OUT]), rows.where(rows[_HELD_OUT])]
    else:
        rows = frame.select(*chosen)
        parts = [rows]
    token = uuid.uuid4().hex
    reports = []
    try:
        for part, folder in zip(parts, folders):
            if options.shuffled_partitions:
                part = part.repartition(options.shuffled_partitions).sortWithinPartitions(_ORDER)
            task = functools.partial(_write_partition, store, folder, token, vectors, options)
            written = part.drop(_ORDER, _HELD_OUT).mapInArrow(task, "report string").collect()
            reports += [json.loads(row.report) for row in written]
        _check(reports, store, folders)
    except BaseException:
        for folder in folders:
            _parquet.remove_files(store.fs, folder, lambda name: token in name)
        raise
    finally:
        if options.validation:
            rows.unpersist()
    # This also removes what failed and speculative attempts of tasks have left.
    good = {report["file"] for report in reports}
    for folder in folders:
        _parquet.remove_files(store.fs, folder, lambda name: name not in good)


def _check(reports: list[dict[str, Any]], store: Store, folders: list[str]) -> None:
    for report in reports:
        if "problem" in report:
            raise ValueError(report["problem"])
    for report in reports:
        for name, shape in report["shapes"].items():
            _columns.require_shape(name, tuple(shape), tuple(reports[0]["shapes"][name]))
    files = (name for folder in folders for name in _parquet.list_files(store.fs, folder))
    unseen = {report["file"] for report in reports} - set(map(posixpath.basename, files))
    if unseen:
        raise ValueError(
            f"the driver cannot see {len(unseen)} of the {len(reports)} files that the executors "
            f"wrote under {store.prefix_path}: a store must be on a file system that they all share"
        )


def _write_partition(
    store: Store,
    folder: str,
    token: str,
    vectors: list[str],
    options: Options,
    batches: Iterator[Any],
) -> Iterator[Any]:
    """Runs on an executor. Bad data is reported, not raised, since a retry would not mend it."""
    tables = (pa.table(batch.columns, list(options.columns)) for batch in batches if len(batch))
    groups = _parquet.gathered(tables, _ROW_GROUP_BYTES)
    first = next(groups, None)
    if first is None:
        return
    task = TaskContext.get()
    name = f"part-{task.partitionId():06d}-{token}-{task.taskAttemptId()}.parquet"
    report: dict[str, Any] = {"file": name, "shapes": {}}
    schema = _columns.mark_vectors(first.schema, vectors)
    store.fs.makedirs(folder, exist_ok=True)
    with store.fs.open(f"{folder}/{name}", "wb") as file, pq.ParquetWriter(file, schema) as writer:
        for group in itertools.chain([first], groups):
            try:
                for label in options.columns if options.check_shapes else ():
                    shape = _columns.shape_of(label, group[label])
                    _columns.require_shape(label, shape, report["shapes"].setdefault(label, shape))
            except ValueError as error:
                report["problem"] = str(error)
                break
            pieces = max(1, round(group.nbytes / _ROW_GROUP_BYTES))
            writer.write_table(group, row_group_size=-(-len(group) // pieces))
    yield pa.RecordBatch.from_pydict({"report": [json.dumps(report)]})
