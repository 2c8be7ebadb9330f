"""Pickles values that hold Keras's objects. A model goes in Keras's own format."""

from __future__ import annotations

import importlib
import io
import os
import pickle
import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import cloudpickle

from horovod._keras import versions

_PACKAGES = ("keras", "tf_keras")


def module_of(value: Any) -> Any:
    """The module, `keras` or `tf_keras`, from which the value's class derives; or None."""
    version = versions.keras_of(type(value))
    return None if version is None else version.module


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, (list, tuple, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item)
    else:
        yield value


def custom_objects(values: Mapping[str, Any]) -> dict[str, Any]:
    """The given ones, with what else only this process knows: the user's classes and functions."""
    model = values["model"]
    keras = module_of(model)
    parts = [list(model._flatten_layers()), getattr(model, "loss", None), values.get("metrics")]
    for optimizer in (getattr(model, "optimizer", None), values.get("optimizer")):
        optimizer = versions.inner(optimizer)
        parts += [optimizer, getattr(optimizer, "_learning_rate", None)]
    found = dict(keras.utils.get_custom_objects())
    for part in _leaves(parts):
        kind = type(part) if hasattr(part, "get_config") else part
        package = str(getattr(kind, "__module__", "")).partition(".")[0]
        if hasattr(kind, "__name__") and package not in (*_PACKAGES, "horovod"):
            found[keras.utils.get_registered_name(kind)] = kind
    return {**found, **(values.get("custom_objects") or {})}


def save_model(model: Any) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.keras")
        model.save(str(path))
        return path.read_bytes()


def load_model(package: str, data: bytes, custom: dict[str, Any]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.keras")
        path.write_bytes(data)
        # Safe mode would refuse Lambda layers, and guard nothing beside a pickle.
        load = importlib.import_module(package).models.load_model
        with warnings.catch_warnings():
            # Keras says this of any optimizer that had not taken a step when it was saved.
            warnings.filterwarnings("ignore", "Skipping variable loading for optimizer")
            return load(str(path), custom_objects=custom, safe_mode=False)


def _from_config(kind: Any, config: dict[str, Any], package: str, custom: dict[str, Any]) -> Any:
    with importlib.import_module(package).utils.custom_object_scope(custom):
        return kind.from_config(config)


def pack(values: dict[str, Any]) -> bytes:
    model = values.get("model")
    keras = module_of(model)
    custom = custom_objects(values) if keras else dict(values.get("custom_objects") or {})

    def reduce(pickler: Any, value: Any) -> Any:
        module = module_of(value)
        if module is not None and isinstance(value, module.Model):
            return load_model, (module.__name__, save_model(value), custom)
        # Keras 2's variables cannot be pickled.
        if module is not None and _has_variables(module, value):
            return _from_config, (type(value), value.get_config(), module.__name__, custom)
        return cloudpickle.Pickler.reducer_override(pickler, value)

    buffer = io.BytesIO()
    pickle.dump(keras and (keras.__name__, keras.backend.backend()), buffer)
    type("Pickler", (cloudpickle.Pickler,), {"reducer_override": reduce})(buffer).dump(values)
    return buffer.getvalue()


def _has_variables(keras: Any, value: Any) -> bool:
    optimizers = (keras.optimizers.Optimizer, keras.optimizers.legacy.Optimizer)
    return isinstance(value, (keras.metrics.Metric, *optimizers))


def import_keras(data: bytes) -> Any:
    """The Keras of a packed model. Unless this process has one already, on the same back end."""
    origin = pickle.loads(data)
    if origin is None:
        return None
    package, backend = origin
    if package not in sys.modules:
        os.environ["KERAS_BACKEND"] = backend
    return importlib.import_module(package)


def unpack(data: bytes) -> dict[str, Any]:
    import_keras(data)
    buffer = io.BytesIO(data)
    pickle.load(buffer)
    return dict(pickle.load(buffer))
