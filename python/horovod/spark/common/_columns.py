"""Turns Arrow columns into NumPy arrays whose first axis is the rows."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any, Callable, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

Array = Any  # np.ndarray, whose type parameters differ between versions.
Batch = dict[str, Array]

# In a Parquet schema: which of its arrays were Spark ML vectors.
_METADATA_KEY = b"hvdrun"
_FORMAT_VERSION = 1
_SPARSE = 0


class Column(NamedTuple):
    kind: str  # "scalar", "array" or "vector"
    dtype: str  # NumPy's name for the elements' type; "object" for all but numbers.
    shape: tuple[int, ...] | None  # Of one row. None if rows differ or are null.

    @property
    def size(self) -> int | None:
        return None if self.shape is None else math.prod(self.shape)


def mark_vectors(schema: Any, names: list[str]) -> Any:
    mark = {"format_version": _FORMAT_VERSION, "vectors": names}
    return schema.with_metadata({_METADATA_KEY: json.dumps(mark)})


def marked_vectors(schema: Any) -> list[str]:
    if _METADATA_KEY not in (schema.metadata or {}):
        return []
    mark = json.loads(schema.metadata[_METADATA_KEY])
    if mark["format_version"] != _FORMAT_VERSION:
        raise ValueError(f"its format version is {mark['format_version']}, not {_FORMAT_VERSION}")
    return list(mark["vectors"])


def _is_list(kind: Any) -> bool:
    checks = (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list)
    return any(check(kind) for check in checks)


def _is_vector(kind: Any) -> bool:
    """Whether this is how Spark stores a vector, dense or sparse."""
    fields = ["type", "size", "indices", "values"]
    return pa.types.is_struct(kind) and [field.name for field in kind] == fields


def _is_number(kind: Any) -> bool:
    return any(
        is_(kind) for is_ in (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean)
    )


def _whole(column: Any) -> Any:
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def _refuse_nulls(name: str, values: Any) -> None:
    if values.null_count:
        raise ValueError(f"column {name!r} has nulls: drop or fill them first")


def _common_length(name: str, lengths: Any) -> int:
    shortest, longest = (bound or 0 for bound in pc.min_max(lengths).as_py().values())
    require_shape(name, (shortest,), (longest,))
    return int(longest)


def require_shape(name: str, shape: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if shape != expected:
        raise ValueError(
            f"the rows of column {name!r} differ in shape: {list(shape)} and {list(expected)}"
        )


def _flattened(name: str, column: Any) -> tuple[Any, tuple[int, ...]]:
    """The elements, or the vectors, and the shape that all rows have."""
    values = _whole(column)
    _refuse_nulls(name, values)
    if _is_vector(values.type):
        kinds, sizes, _, elements = values.flatten()
        lengths = pc.if_else(pc.equal(kinds, _SPARSE), sizes, pc.list_value_length(elements))
        return values, (_common_length(name, lengths),)
    shape = []
    while _is_list(values.type):
        shape.append(_common_length(name, pc.list_value_length(values)))
        values = values.flatten()
        _refuse_nulls(name, values)
    return values, tuple(shape)


def shape_of(name: str, column: Any) -> tuple[int, ...]:
    """Raises ValueError unless all rows have one shape, and no nulls."""
    return _flattened(name, column)[1]


def describe(name: str, sample: Any, was_vector: bool) -> Column:
    element = _whole(sample).type
    if _is_vector(element):
        kind, element = "vector", pa.float64()
    else:
        kind = "vector" if was_vector else "array" if _is_list(element) else "scalar"
    while _is_list(element):
        element = element.value_type
    if pa.types.is_decimal(element):
        element = pa.float64()
    dtype = np.dtype(element.to_pandas_dtype() if _is_number(element) else object).name
    try:
        return Column(kind, dtype, shape_of(name, sample))
    except ValueError:  # A transformation may mend that. Without one, reading reports it.
        return Column(kind, dtype, None)


def _densified(vectors: Any, length: int) -> Array:
    kinds, _, indices, elements = vectors.flatten()
    sparse = kinds.to_numpy() == _SPARSE
    dense = np.zeros((len(vectors), length))
    stored = elements.filter(pa.array(~sparse)).flatten().to_numpy()
    dense[~sparse] = stored.reshape(len(vectors) - sparse.sum(), length)
    indices, elements = indices.filter(pa.array(sparse)), elements.filter(pa.array(sparse))
    rows = np.repeat(np.flatnonzero(sparse), pc.list_value_length(indices).to_numpy())
    dense[rows, indices.flatten().to_numpy()] = elements.flatten().to_numpy()
    return dense


def decode(name: str, column: Any) -> Array:
    values, shape = _flattened(name, column)
    if _is_vector(values.type):
        return _densified(values, *shape)
    if pa.types.is_decimal(values.type):
        values = values.cast(pa.float64())
    return values.to_numpy(zero_copy_only=False).reshape(len(column), *shape)


def from_series(name: str, series: Any) -> Array:
    """Decodes a pandas column, whose cells may be arrays."""
    cells = series.to_numpy()
    if cells.dtype == object and np.ndim(cells[0]) > 0 and np.asarray(cells[0]).dtype != object:
        for cell in cells:
            require_shape(name, np.shape(cell), np.shape(cells[0]))
        return np.stack(cells)
    return decode(name, pa.array(cells, from_pandas=False))


def transformed(table: Any, function: Callable[[Any], Any]) -> Batch | None:
    """Applies a function from pandas DataFrame to DataFrame. None if it leaves no rows."""
    frame = table.to_pandas(ignore_metadata=True)
    for field in table.schema:
        if _is_vector(field.type):
            frame[field.name] = list(decode(field.name, table[field.name]))
    result = function(frame)
    if not isinstance(result, type(frame)):
        raise TypeError(f"transformation_fn must return a pandas DataFrame, not {type(result)}")
    return {name: from_series(name, result[name]) for name in result} if len(result) else None


def rows_in(batch: Mapping[str, Array]) -> int:
    return len(next(iter(batch.values())))


def fitted_shape(name: str, size: int | None, shape: Any, source: str) -> tuple[int, ...]:
    """Makes a shape such as [-1, 8, 8] or [8, 8] one for a batch, and checks it against a row's."""
    sizes = tuple(int(length) for length in shape)
    if size is not None and abs(math.prod(sizes)) != size:
        raise ValueError(
            f"column {name!r} has {size} values in a row, which does not fit the shape "
            f"{list(sizes)} of {source}"
        )
    return sizes if -1 in sizes else (-1, *sizes)
