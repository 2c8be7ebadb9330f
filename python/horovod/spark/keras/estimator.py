"""KerasEstimator and KerasModel."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from horovod._keras.versions import inner
from horovod.spark.common import _params
from horovod.spark.common._columns import Column, fitted_shape
from horovod.spark.common._estimator import HorovodEstimator
from horovod.spark.common._job import Progress
from horovod.spark.common._model import HorovodModel
from horovod.spark.common._params import Option
from horovod.spark.keras import _arrays, _checkpoint, _codec, _training

__all__ = ["KerasEstimator", "KerasModel"]


class KerasModel(HorovodModel):
    """A trained Keras model, as a Spark ML transformer."""

    custom_objects = Option("the classes and functions that loading the model needs", {})

    _packer = _codec
    _predictor = staticmethod(_arrays.predictor)

    def _prediction_values(self) -> dict[str, Any]:
        names = ("model", "custom_objects", "feature_columns", "label_columns")
        return {name: self._value(name) for name in names}


class KerasEstimator(HorovodEstimator):
    """Trains a Keras model on a DataFrame.

    Features are reshaped to the model's inputs. Inputs and outputs are matched with the columns in
    order, or by name if they are dicts. The model must be one that Keras can save. A compiled model
    supplies whichever of `optimizer`, `loss`, `loss_weights` and `metrics` you leave out. It has
    the parameters of `HorovodEstimator`, and those in the table.

    - `callbacks` run on every worker, and see the metrics of all workers' rows. If one stops
      training at the end of an epoch, all workers stop.
    - The result has the weights that `checkpoint_callback` saved last, as by
      `hvd.callbacks.BestModelCheckpoint()`. The estimator sets its path.
    - Your own layers, losses, optimizers and schedules are found without `custom_objects`.

    The model's `getHistory()` is Keras's dict of lists. The checkpoint is a `.keras` archive, whose
    extra member `hvdrun.json` has `progress` and `format_version`.
    """

    custom_objects = Option("the classes and functions that loading the model needs", {})
    checkpoint_callback = Option("a ModelCheckpoint that chooses the weights to return")
    backend_env = Option("variables for the workers", {"LIBHDFS_OPTS": "-Xms2048m -Xmx2048m"})
    tensorflow_dataset_prefetch_buffer_size = Option("has no effect", 0, _params.at_least(-1))

    _packer = _codec
    _run_prefix = "keras"
    _train = staticmethod(_training.train)
    _framework_options = (
        "model",
        "optimizer",
        "loss",
        "metrics",
        "callbacks",
        "checkpoint_callback",
        "custom_objects",
    )

    def _worker_environment(self) -> dict[str, str]:
        # A transformation or a data module may import Keras before the model is unpacked.
        backend = _codec.module_of(self._value("model")).backend.backend()
        return {"KERAS_BACKEND": backend, **self._value("backend_env")}

    def _check_options(self) -> None:
        model, selector = self._value("model"), self._value("checkpoint_callback")
        keras = _codec.module_of(model)
        if keras is None or not isinstance(model, keras.Model):
            raise ValueError(f"model must be a Keras model, not {type(model)}")
        if self._value("optimizer") is None and getattr(model, "optimizer", None) is None:
            raise ValueError("pass an `optimizer`, or compile the model with one")
        if self._value("loss") is None and not getattr(model, "loss", None):
            raise ValueError("pass a `loss`, or compile the model with one")
        if selector is not None and not isinstance(selector, keras.callbacks.ModelCheckpoint):
            raise ValueError(f"checkpoint_callback must be a ModelCheckpoint, not {type(selector)}")
        _arrays.Ports(model, "input", self._value("feature_cols"))
        _arrays.Ports(model, "output", self._value("label_cols"))

    def _check_columns(self, columns: Mapping[str, Column]) -> None:
        names = self._value("feature_cols")
        for name, shape in zip(names, _arrays.Ports(self._value("model"), "input", names).shapes):
            if shape is not None:
                fitted_shape(name, columns[name].size, shape, "the model's input")

    def _default_steps(self, rows: int, rows_in_a_step: int) -> int:
        return -(-rows // rows_in_a_step)

    def _starting_point(self) -> dict[str, Any]:
        values = {name: self._value(name) for name in self._framework_options}
        if values["optimizer"] is getattr(values["model"], "optimizer", None):
            values["optimizer"] = None  # It goes with the model, which keeps its state.
        objects = _codec.unpack(_codec.pack(values))
        model, custom = objects["model"], _codec.custom_objects(objects)
        keras = _codec.module_of(model)
        arguments: dict[str, Any] = {}
        if getattr(model, "optimizer", None) is not None:
            config = model.get_compile_config()
            compiled = keras.utils.deserialize_keras_object(config, custom, safe_mode=False)
            arguments.update(compiled, optimizer=model.optimizer)
        given = {
            "optimizer": objects.pop("optimizer"),
            "loss": _named(objects.pop("loss"), "loss", custom),
            "metrics": _named(objects.pop("metrics"), "metric", custom) or None,
            "loss_weights": self._value("loss_weights"),
        }
        arguments.update({name: value for name, value in given.items() if value is not None})
        model.compile(**arguments)
        return {
            **objects,
            "custom_objects": _codec.custom_objects({**objects, "custom_objects": custom}),
        }

    def _resume(self, objects: dict[str, Any], checkpoint: bytes) -> Progress:
        progress, objects["selection"] = _checkpoint.read(checkpoint)
        model = objects["model"]
        package = _codec.module_of(model).__name__
        saved = _codec.load_model(package, checkpoint, objects["custom_objects"])
        theirs, ours = ([tuple(w.shape) for w in each.weights] for each in (saved, model))
        if ours and ours != theirs:
            raise ValueError(f"its weights have the shapes {theirs}, but the model's have {ours}")
        was, kind = (type(inner(each.optimizer)).__name__ for each in (saved, model))
        if was != kind:
            raise ValueError(f"its optimizer is {was}, not {kind}")
        if not ours:  # Not built yet, so there is nothing to assign to.
            objects["model"] = saved
            return progress
        # Only the state is the checkpoint's: the loss, the metrics and the layers are the user's.
        model.set_weights(saved.get_weights())
        _copy_state(saved.optimizer, model)
        return progress

    def _model_from(self, result: dict[str, Any], **common: Any) -> KerasModel:
        return KerasModel(**result, **common)


def _copy_state(source: Any, model: Any) -> None:
    def variables(optimizer: Any) -> list[Any]:
        return list(optimizer.variables() if callable(optimizer.variables) else optimizer.variables)

    if not hasattr(model.optimizer, "build"):  # Keras 2 saves no state for its legacy optimizers.
        return
    if not getattr(model.optimizer, "built", False):
        model.optimizer.build(model.trainable_variables)
    ours, theirs = variables(model.optimizer), variables(source)
    if [tuple(v.shape) for v in ours] != [tuple(v.shape) for v in theirs]:
        raise ValueError("its optimizer has other settings, or trains other weights")
    for variable, value in zip(ours, theirs):
        variable.assign(value.numpy())


def _named(value: Any, stem: str, custom: dict[str, Any]) -> Any:
    """Names lambdas and partial functions, which Keras cannot save whole, and lists them."""
    if isinstance(value, (list, tuple)):
        return [_named(item, stem, custom) for item in value]
    if isinstance(value, Mapping):
        return {key: _named(item, stem, custom) for key, item in value.items()}
    is_nameless = getattr(value, "__name__", "<lambda>") == "<lambda>"
    if not (callable(value) and is_nameless) or hasattr(value, "get_config"):
        return value

    def function(y_true: Any, y_pred: Any) -> Any:
        return value(y_true, y_pred)

    function.__name__ = f"{stem}_{sum(name.startswith(f'{stem}_') for name in custom)}"
    custom[function.__name__] = function
    return function
