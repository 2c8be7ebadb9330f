"""Takes columns to a Keras model, alike in training and in prediction."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from horovod.spark.common._columns import Array, fitted_shape
from horovod.spark.common._model import Predictor
from horovod.spark.keras import _codec


class Ports:
    """A model's inputs or its outputs, matched with columns: by name in a dict, else by order."""

    def __init__(self, model: Any, side: str, columns: list[str]) -> None:
        self._columns, self._side = columns, side
        self._floatx = _codec.module_of(model).backend.floatx()
        tensors = _declared(model, side)
        self.keyed = isinstance(tensors, Mapping)
        self.shapes: list[tuple[int, ...] | None] = [None] * len(columns)
        if tensors is not None:
            self.shapes = [_row_shape(tensor) for tensor in self.in_order(tensors)]

    def in_order(self, values: Any) -> list[Any]:
        if isinstance(values, Mapping):
            if set(values) != set(self._columns):
                raise ValueError(
                    f"the model's {self._side}s are {list(values)}, "
                    f"but the columns are {self._columns}"
                )
            return [values[name] for name in self._columns]
        listed = list(values) if isinstance(values, (list, tuple)) else [values]
        if len(listed) != len(self._columns):
            raise ValueError(
                f"the model has {len(listed)} {self._side}s for the columns {self._columns}"
            )
        return listed

    def arranged(self, columns: Sequence[Array], shapes: Any = None) -> Any:
        """`shapes` replaces the model's."""
        arrays = []
        for name, column, shape in zip(self._columns, columns, shapes or self.shapes):
            array = np.asarray(column)
            size = math.prod(array.shape[1:])
            # A label may differ from its output, as a class does from the scores of all classes.
            if shape is not None and (shapes or self._side == "input" or size == math.prod(shape)):
                source = "label_shapes" if shapes else "the model's input"
                array = array.reshape(fitted_shape(name, size, shape, source))
            elif self._side == "input" and array.ndim == 1:
                array = array[:, None]
            arrays.append(array.astype(self._floatx) if array.dtype.kind in "bf" else array)
        if self.keyed:
            return dict(zip(self._columns, arrays))
        return arrays[0] if len(arrays) == 1 else tuple(arrays)


def _declared(model: Any, side: str) -> Any:
    """The symbolic tensors. A subclass of Model has none."""
    flat = getattr(model, f"{side}s", None)
    if not flat:
        return None
    structure = getattr(model, side, None)
    return structure if isinstance(structure, Mapping) else flat


def _row_shape(tensor: Any) -> tuple[int, ...] | None:
    shape = tuple(tensor.shape)[1:]
    return None if None in shape else shape


def predictor(packed: bytes) -> Predictor:
    keras = _codec.import_keras(packed)
    device = getattr(keras, "device", None) or sys.modules["tensorflow"].device
    with device("cpu:0"):
        values = _codec.unpack(packed)
    model = values["model"]
    inputs = Ports(model, "input", values["feature_columns"])
    outputs = Ports(model, "output", values["label_columns"])

    def predict(features: Sequence[Array]) -> list[Array]:
        with device("cpu:0"):
            return outputs.in_order(model.predict_on_batch(inputs.arranged(features)))

    return predict
