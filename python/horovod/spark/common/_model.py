"""transform(), for any framework.

Only the features go to Python, in Arrow batches. The other columns never leave the JVM.
"""

from __future__ import annotations

import abc
import functools
import typing
from collections.abc import Iterator, Sequence
from typing import Any, Callable

import numpy as np
import pandas as pd
from pyspark.ml import Model
from pyspark.ml.functions import array_to_vector
from pyspark.sql import functions as sql

from horovod.spark.common import _columns, _staging
from horovod.spark.common._columns import Array, Column
from horovod.spark.common._params import ModelOptions
from horovod.spark.common._persistence import Persistent

# Maps a batch of each feature to a batch of each output.
Predictor = Callable[[Sequence[Array]], Sequence[Array]]

_SQL_TYPES = {
    "int8": "tinyint",
    "int16": "smallint",
    "int32": "int",
    "int64": "bigint",
    "uint8": "smallint",
    "uint16": "int",
    "uint32": "bigint",
    "uint64": "bigint",
    "float32": "float",
}


class HorovodModel(ModelOptions, Model, Persistent):
    """What `fit` returns: a Spark ML transformer.

    `transform` runs the model on the executors' CPUs, in batches of the model's `batch_size`, which
    starts as the estimator's. It adds `<label>__output` for each label, and `setOutputCols` changes
    the names. It does not apply `transformation_fn`.

    For a label that is a number or a boolean, the output has the same type, rounded if need be. For
    an array it is a flat array of the same element type. It is a dense vector for a vector, and for
    a label that is smaller or larger than the model's output, as a class is.
    """

    # Unpacks _prediction_values(). It runs on executors, and on the driver for the outputs' sizes.
    _predictor: Callable[[bytes], Predictor]

    @abc.abstractmethod
    def _prediction_values(self) -> dict[str, Any]: ...

    def _transform(self, dataset: Any) -> Any:
        self._require("model", "feature_columns", "label_columns")
        features, labels = self._value("feature_columns"), self._value("label_columns")
        outputs = self.getOutputCols()
        if len(outputs) != len(labels):
            raise ValueError(f"there are {len(outputs)} output columns for {len(labels)} labels")
        for name in outputs:
            if name in dataset.columns or outputs.count(name) > 1:
                raise ValueError(f"the output column {name!r} exists already; see setOutputCols")
        inputs = [_input(dataset, name).alias(f"_{i}") for i, name in enumerate(features)]
        load = functools.partial(self._predictor, self._packer.pack(self._prediction_values()))
        sizes = self._output_sizes(load, dataset, inputs)
        predict = _prediction_udf(load, features, len(labels), self._value("batch_size"))

        both = "__hvdrun_predictions"
        result = dataset.withColumn(both, predict(sql.struct(*inputs)))
        for i, (label, name, size) in enumerate(zip(labels, outputs, sizes)):
            result = result.withColumn(
                name, _typed(result[both][f"_{i}"], size, self._known(label))
            )
        return result.drop(both)

    def _known(self, name: str) -> Column | None:
        known = self._value("_metadata").get(name)
        return None if known is None else Column(**known)

    def _output_sizes(
        self, load: Callable[[], Predictor], dataset: Any, inputs: list[Any]
    ) -> list[int]:
        """Tries the model on one row, since Spark must know the outputs' types beforehand."""
        features, labels = self._value("feature_columns"), self._value("label_columns")
        sample = [
            np.zeros((1, *column.shape), column.dtype)
            for column in map(self._known, features)
            if column and column.shape is not None and column.dtype != "object"
        ]
        if len(sample) < len(features):
            row = dataset.select(*inputs).head()
            if row is None:
                return [(column and column.size) or 1 for column in map(self._known, labels)]
            sample = [_columns.from_series(n, pd.Series([cell])) for n, cell in zip(features, row)]
        outputs = load()(sample)
        if len(outputs) != len(labels):
            raise ValueError(f"the model has {len(outputs)} outputs for {len(labels)} labels")
        return [int(np.size(output)) for output in outputs]


def _input(dataset: Any, name: str) -> Any:
    """pandas would turn a null into NaN, and the model that into a prediction."""
    values = _staging.plain_column(dataset, name)
    complaint = sql.raise_error(f"column {name!r} has nulls: drop or fill them first")
    return sql.when(_staging.column(dataset, name).isNull(), complaint).otherwise(values)


def _typed(values: Any, size: int, label: Column | None) -> Any:
    """Gives an output, which is an array of doubles, the type of its label if it has its size."""
    label = label or Column("scalar", "float64", ())
    if label.kind == "vector" or size != label.size:
        return array_to_vector(values)

    def element(value: Any) -> Any:
        if label.dtype == "bool":
            return sql.when(~sql.isnan(value), value > 0.5)
        if "int" in label.dtype:
            value = sql.when(~sql.isnan(value), sql.bround(value))
        return value.cast(_SQL_TYPES.get(label.dtype, "double"))

    return element(values[0]) if label.kind == "scalar" else sql.transform(values, element)


def _prediction_udf(
    load: Callable[[], Predictor], features: list[str], outputs: int, batch_size: int
) -> Any:
    def predict(frames: Iterator[Any]) -> Iterator[Any]:
        predictor = None
        for frame in frames:
            cells: dict[str, list[Array]] = {f"_{i}": [] for i in range(outputs)}
            for start in range(0, len(frame), batch_size):
                predictor = predictor or load()
                rows = frame.iloc[start : start + batch_size]
                batch = [_columns.from_series(n, rows[f"_{i}"]) for i, n in enumerate(features)]
                for column, output in zip(cells.values(), predictor(batch)):
                    column.extend(np.asarray(output, np.float64).reshape(len(rows), -1))
            yield pd.DataFrame({name: pd.Series(cells[name], dtype=object) for name in cells})

    # Spark picks the kind of UDF by these.
    frames = typing.Iterator[pd.DataFrame]
    predict.__annotations__ = {"frames": frames, "return": frames}
    return sql.pandas_udf(predict, ", ".join(f"_{i} array<double>" for i in range(outputs)))
