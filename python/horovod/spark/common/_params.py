"""The parameters that both estimators and both models have, with their checks."""

from __future__ import annotations

import copy
import numbers
import os
import warnings
from typing import Any, Callable, TypeVar

from pyspark.ml.param import Param, Params

from horovod.spark.common.datamodule import DataModule
from horovod.spark.common.store import Store

Check = Callable[[str, Any], Any]  # Gets a name and a value, and returns the value to keep.
_Self = TypeVar("_Self", bound="Options")


class Option(Param):
    """A Spark ML parameter that gives its class a getter and a setter, named after it or `stem`.

    None stands for the default.
    """

    def __init__(
        self, doc: str, default: Any = None, check: Check | None = None, stem: str | None = None
    ) -> None:
        super().__init__(Params._dummy(), "", doc)
        self.default, self._check, self._stem = default, check, stem

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name
        check = self._check
        if check is not None:
            self.typeConverter = lambda value: None if value is None else check(name, value)

        def getter(instance: Options) -> Any:
            return instance._value(name)

        def setter(instance: Options, value: Any) -> Any:
            return instance._set(**{name: value})

        stem = self._stem or name.title().replace("_", "")
        for accessor, function in ((f"get{stem}", getter), (f"set{stem}", setter)):
            function.__name__ = function.__qualname__ = accessor
            function.__doc__ = self.doc
            if accessor not in vars(owner):
                setattr(owner, accessor, function)


class Options(Params):
    def __init__(self, **values: Any) -> None:
        super().__init__()
        self._setDefault(**{param.name: copy.copy(param.default) for param in self.params})
        self.setParams(**values)

    def setParams(self: _Self, **values: Any) -> _Self:
        for name in values:
            if not self.hasParam(name):
                raise TypeError(f"{type(self).__name__} has no parameter {name!r}")
        self._set(**values)
        return self

    def _value(self, name: str) -> Any:
        value = self.getOrDefault(name)
        return self._defaultParamMap[self.getParam(name)] if value is None else value

    def _require(self, *names: str) -> None:
        for name in names:
            if self._value(name) is None:
                raise ValueError(f"{type(self).__name__} needs the parameter `{name}`")


def at_least(minimum: int) -> Check:
    def check(name: str, value: Any) -> int:
        if isinstance(value, bool) or not isinstance(value, numbers.Real) or value % 1 != 0:
            raise TypeError(f"{name} must be an integer, not {value!r}")
        if value < minimum:
            raise ValueError(f"{name} must be at least {minimum}, not {value}")
        return int(float(value)) if not isinstance(value, numbers.Integral) else int(value)

    return check


def one_of(*choices: str) -> Check:
    def check(name: str, value: Any) -> Any:
        if value not in choices:
            raise ValueError(f"{name} must be one of {choices}, not {value!r}")
        return value

    return check


def listed(name: str, value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple)) else [value]


def column_names(name: str, value: Any) -> list[str]:
    names = listed(name, value)
    if not names or not all(isinstance(item, str) for item in names):
        raise TypeError(f"{name} must be a list of column names, not {value!r}")
    return names


def shapes(name: str, value: Any) -> list[list[int]]:
    try:
        return [[at_least(-1)(name, length) for length in shape] for shape in value]
    except TypeError:
        raise TypeError(
            f"{name} must hold a shape for each column, as in [[-1, 8, 8]], not {value!r}"
        ) from None


def function(name: str, value: Any) -> Any:
    if not callable(value):
        raise TypeError(f"{name} must be a function, not {value!r}")
    return value


def _store(name: str, value: Any) -> Store:
    store = Store.create(value) if isinstance(value, (str, os.PathLike)) else value
    if not isinstance(store, Store):
        raise TypeError(f"{name} must be a Store or a path, not {value!r}")
    return store


def _validation(name: str, value: Any) -> float | str:
    if isinstance(value, str):
        return value
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < 1:
        raise ValueError(f"{name} must be a column's name or a fraction in [0, 1), not {value!r}")
    return float(value)


def _data_module(name: str, value: Any) -> Any:
    if not (isinstance(value, type) and issubclass(value, DataModule)):
        raise TypeError(f"{name} must be a subclass of DataModule, not {value!r}")
    return value


def _deprecated_buffer(name: str, value: Any) -> Any:
    warnings.warn(f"{name} is deprecated and has no effect; see `shuffle`", FutureWarning, 5)
    return value


def _unsupported_fields(name: str, value: Any) -> Any:
    if value:
        raise NotImplementedError(
            f"Petastorm's {name} is not supported: a batch has the columns, types and shapes that "
            "transformation_fn returns, so make the change there"
        )
    return value


positive = at_least(1)


class EstimatorOptions(Options):
    model = Option("the model to train, which fit() leaves unchanged")
    optimizer = Option(
        "the optimizer, whose rate is multiplied by the number of workers until the fit ends"
    )
    loss = Option("the loss, or one for each label")
    loss_weights = Option("the weight of each label's loss")
    metrics = Option("what to measure beside the loss", [])
    callbacks = Option("Keras callbacks", [], listed)
    gradient_compression = Option("a member of hvd.Compression")

    store = Option("where data, checkpoints and logs go", check=_store)
    backend = Option("what starts the workers")
    num_proc = Option(
        "the number of workers without a backend; Spark's default parallelism by default",
        check=positive,
    )
    run_id = Option("the run's folder; a checkpoint there is resumed", check=lambda _, v: str(v))
    use_gpu = Option("whether to train on GPUs, if there are any", True)
    mp_start_method = Option(
        "how workers start processes", check=one_of("fork", "spawn", "forkserver")
    )
    verbose = Option("0 for silence, otherwise a line for each epoch", 1)

    feature_cols = Option("the model's inputs", check=column_names)
    label_cols = Option("the targets of the model's outputs", check=column_names)
    label_shapes = Option("the shape of each label; that of its output by default", check=shapes)
    sample_weight_col = Option("the column that weighs each row's loss")
    validation = Option(
        "a fraction of the rows, or a column that is true or positive for them", check=_validation
    )

    epochs = Option("how many epochs to train", 1, at_least(0))
    batch_size = Option("rows in a step, on each worker", 32, positive)
    val_batch_size = Option("rows in a step of validation; batch_size by default", check=positive)
    train_steps_per_epoch = Option(
        "steps in an epoch; one pass by default, which Keras rounds up and PyTorch down",
        check=positive,
    )
    validation_steps_per_epoch = Option("steps of validation; one pass by default", check=positive)
    shuffle = Option("whether to shuffle the training rows", True)
    random_seed = Option(
        "seeds the shuffling, the framework and the split, which is fixed even without it",
        check=at_least(0),
    )

    partitions_per_process = Option(
        "Parquet files for each worker, if the rows are shuffled", 10, positive
    )
    compress_sparse_cols = Option(
        "whether sparse vectors stay sparse until they are in a batch", False
    )
    inmemory_cache_all = Option(
        "whether workers keep their rows in memory after the first pass",
        False,
        stem="InMemoryCacheAll",
    )
    transformation_fn = Option(
        "maps a pandas DataFrame of rows as read; it may decode, pad or drop rows", check=function
    )
    data_module = Option("a DataModule class that replaces the reader", check=_data_module)
    continuous_cols = Option("passed to the data module")
    categorical_cols = Option("passed to the data module")

    # Petastorm's.
    train_reader_num_workers = Option("has no effect", 2, at_least(0), "TrainReaderNumWorker")
    val_reader_num_workers = Option("has no effect", 2, at_least(0), "ValReaderNumWorker")
    reader_pool_type = Option("has no effect", "thread", one_of("thread", "process", "dummy"))
    shuffle_buffer_size = Option("has no effect", None, _deprecated_buffer, "ShufflingBufferSize")
    transformation_edit_fields = Option(
        "is not supported; use transformation_fn", check=_unsupported_fields
    )
    transformation_removed_fields = Option(
        "is not supported; use transformation_fn", check=_unsupported_fields
    )


class ModelOptions(Options):
    model = Option("the trained model")
    history = Option("the loss and metrics of each epoch")
    run_id = Option("the run that trained the model")
    feature_columns = Option("the model's inputs", check=column_names)
    label_columns = Option("the labels that the model predicts", check=column_names)
    outputCols = Option("a column for each label", check=column_names, stem="OutputCols")
    batch_size = Option("rows in a call of the model", 256, positive)
    _metadata = Option("the types and shapes of the columns in training", {})

    def getOutputCols(self) -> list[str]:
        labels = self._value("label_columns") or ()
        return self._value("outputCols") or [f"{label}__output" for label in labels]

    def setLabelColoumns(self: _Self, value: list[str]) -> _Self:
        """Horovod's spelling of setLabelColumns."""
        return self.setParams(label_columns=value)
