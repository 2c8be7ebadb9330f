"""TorchEstimator and TorchModel."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import torch

from horovod.spark.common import _params
from horovod.spark.common._columns import Column, fitted_shape
from horovod.spark.common._estimator import HorovodEstimator
from horovod.spark.common._job import Progress
from horovod.spark.common._model import HorovodModel
from horovod.spark.common._params import Option
from horovod.spark.torch import _codec, _tensors, _training

__all__ = ["TorchEstimator", "TorchModel"]


def _functions(name: str, value: Any) -> list[Any]:
    return [_params.function(name, item) for item in _params.listed(name, value)]


class TorchModel(HorovodModel):
    """A trained `torch.nn.Module`, as a Spark ML transformer."""

    optimizer = Option("the optimizer as training left it")
    input_shapes = Option("the shape of each input", check=_params.shapes)
    loss = Option("the loss of each label")
    loss_constructors = Option("what made the loss of each label")

    _packer = _codec
    _predictor = staticmethod(_tensors.predictor)

    def _prediction_values(self) -> dict[str, Any]:
        return {name: self._value(name) for name in ("model", "feature_columns", "input_shapes")}


class TorchEstimator(HorovodEstimator):
    """Trains a `torch.nn.Module` on a DataFrame.

    Features are cast to float, reshaped to `input_shapes` and passed in order. The model returns a
    tensor for each label. Integer labels become int64. It has the parameters of `HorovodEstimator`,
    and those in the table.

    - With sample weights, `loss` must take `reduction="none"`, or have a `reduction` attribute.
      `loss_weights` are 1 / labels each by default.
    - `metrics` are lists of `f(output, label)`. A list has one function for all labels, or one for
      each.
    - `train_minibatch_fn(model, optimizer, transform_outputs, loss_fn, inputs, labels,
      sample_weights, backward_passes_per_step, batch_idx)` takes the step, and returns `(outputs,
      loss)`.

    The model's `getHistory()` has an entry for each epoch, whose figures are means over all
    workers' rows: `{"epoch": 0, "train": {"loss": 0.9, "all_metrics": [{"group_0_digit": 0.8}]},
    "validation": {...}}`.

    The checkpoint is a file for `torch.load`, with the keys `model`, `optimizer`,
    `optimizer_class`, `progress` and `format_version`.
    """

    loss = Option("f(output, label), or one for each label", check=_functions)
    loss_constructors = Option("functions that make the losses on the workers", check=_functions)
    input_shapes = Option("the shape of each input", check=_params.shapes)
    train_minibatch_fn = Option("replaces the training step", check=_params.function)
    backward_passes_per_step = Option(
        "batches whose gradients are averaged for one step", 1, _params.positive
    )

    _packer = _codec
    _run_prefix = "pytorch"
    _train = staticmethod(_training.train)
    _framework_options = (
        "model",
        "optimizer",
        "loss",
        "loss_constructors",
        "metrics",
        "train_minibatch_fn",
        "callbacks",
    )

    def _check_options(self) -> None:
        self._require("optimizer")
        for name, kind in (("model", torch.nn.Module), ("optimizer", torch.optim.Optimizer)):
            if not isinstance(self._value(name), kind):
                raise ValueError(f"{name} must be a {kind.__name__}, not {type(self._value(name))}")
        if any(map(torch.nn.parameter.is_lazy, self._value("model").parameters())):
            raise ValueError("the model has lazy parameters: call it once before fit()")
        given = [name for name in ("loss", "loss_constructors") if self._value(name)]
        if len(given) != 1:
            raise ValueError("pass either `loss` or `loss_constructors`")
        if len(self._value(given[0])) > 1:
            self._require_one_for_each(given[0], "label_cols")
        self._require_one_for_each("input_shapes", "feature_cols")
        self._metric_groups()
        if self._value("callbacks"):
            warnings.warn("TorchEstimator never calls `callbacks`", stacklevel=2)

    def _metric_groups(self) -> list[list[Any]]:
        """Each with a function for each label."""
        count = len(self._value("label_cols"))
        groups = [
            _functions("metrics", each) for each in _params.listed("", self._value("metrics"))
        ]
        for group in groups:
            if len(group) not in (1, count):
                raise ValueError(f"a list in `metrics` has {len(group)} entries for {count} labels")
        return [group * count if len(group) == 1 else group for group in groups]

    def _check_columns(self, columns: Mapping[str, Column]) -> None:
        for name, column in columns.items():
            if column.dtype == "object":
                raise ValueError(f"column {name!r} does not hold numbers")
        for name, shape in zip(self._value("feature_cols"), self._value("input_shapes") or ()):
            fitted_shape(name, columns[name].size, shape, "input_shapes")

    def _default_steps(self, rows: int, rows_in_a_step: int) -> int:
        return max(1, rows // rows_in_a_step)

    def _starting_point(self) -> dict[str, Any]:
        values = {name: self._value(name) for name in self._framework_options}
        values.update(metrics=self._metric_groups(), callbacks=None)
        objects = _codec.unpack(_codec.pack(values))
        _codec.attach(objects["optimizer"], objects["model"])
        return objects

    def _resume(self, objects: dict[str, Any], checkpoint: bytes) -> Progress | None:
        saved = _codec.load(checkpoint)
        # Horovod's checkpoints have only the other two keys.
        progress = Progress.resumed(saved) if "format_version" in saved else None
        kind = type(objects["optimizer"]).__name__
        if saved.get("optimizer_class", kind) != kind:
            raise ValueError(f"its optimizer is {saved['optimizer_class']}, not {kind}")
        objects["model"].load_state_dict(saved["model"])
        objects["optimizer"].load_state_dict(saved["optimizer"])
        return progress

    def _model_from(self, result: dict[str, Any], **common: Any) -> TorchModel:
        kept = {name: self._value(name) for name in ("input_shapes", "loss", "loss_constructors")}
        return TorchModel(**result, **kept, **common)
