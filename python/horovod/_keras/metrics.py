"""Combines the ranks' metrics into those of all their rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from horovod._keras.versions import Keras

# These grow with the number of rows, so they are averaged as they are.
_COUNTS = ("Sum", "TruePositives", "TrueNegatives", "FalsePositives", "FalseNegatives")


class LogEntry(NamedTuple):
    """One entry of a rank's logs."""

    value: Any
    weight: float
    # The variables of the metric that gave the value, if they add up over batches.
    state: list[Any] | None


def _leaves(holder: Any) -> Iterator[Any]:
    for metric in getattr(holder, "metrics", ()):
        if any(part is not metric for part in getattr(metric, "metrics", ())):
            yield from (_leaves(metric) if metric is not holder else ())
        else:
            yield metric


class MetricsSnapshot:
    """The state of a model's metrics at the end of its training or validation."""

    def __init__(self, keras: Keras, model: Any) -> None:
        self._keras = keras
        self._metrics = {metric.name: metric for metric in _leaves(model)}
        self._states = {name: keras.read(each.variables) for name, each in self._metrics.items()}
        # Keras weights each batch's loss by its number of rows.
        count = getattr(self._metrics.get("loss"), "count", None)
        self._rows = 1.0 if count is None else float(keras.read([count])[0])

    def entry(self, name: str, value: Any) -> LogEntry:
        metric, kinds = self._metrics.get(name), self._keras.module.metrics
        if isinstance(metric, tuple(getattr(kinds, kind) for kind in _COUNTS)):
            return LogEntry(value, 1.0, None)
        # The state of a user's metric may be a maximum, and a callback may have changed the value.
        if metric is not None and _is_built_in(metric):
            own = self._result(name, self._states[name])
            if own.shape == value.shape and np.allclose(own, value, 1e-6, 0, equal_nan=True):
                return LogEntry(value, self._rows, self._states[name])
        return LogEntry(value, self._rows, None)

    def combine(self, name: str, entries: Sequence[LogEntry]) -> Any:
        states = [entry.state for entry in entries if entry.state is not None]
        if len(states) == len(entries):
            return self._result(name, [sum(parts) for parts in zip(*states)])
        counted = [entry for entry in entries if entry.weight > 0]
        values = np.array([entry.value for entry in counted or entries], np.float64)
        return np.average(values, 0, [entry.weight for entry in counted] or None)

    def _result(self, name: str, state: list[Any]) -> Any:
        keras, metric = self._keras, self._metrics[name]
        before = keras.read(metric.variables)
        keras.write(metric.variables, state)
        try:
            result = metric.result()
            return np.asarray(None) if isinstance(result, dict) else keras.read([result])[0]
        finally:
            keras.write(metric.variables, before)


def _is_built_in(metric: Any) -> bool:
    owner = next(kind for kind in type(metric).__mro__ if "update_state" in vars(kind))
    return owner.__module__.partition(".")[0] in ("keras", "tf_keras")
