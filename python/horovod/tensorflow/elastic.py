"""Elastic training with TensorFlow."""

from __future__ import annotations

import importlib
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from horovod import numpy as _arrays
from horovod.common.elastic import ObjectState, run_fn
from horovod.common.exceptions import HorovodInternalError, HorovodMismatchError
from horovod.tensorflow import _cycle
from horovod.tensorflow.functions import broadcast_variables
from horovod.tensorflow.util import F, native

__all__ = ["ObjectState", "TensorFlowKerasState", "TensorFlowState", "run"]  # noqa: F822

# What our kernels say, and what tf.py_function makes of an exception of ours.
_OURS = re.compile(r"Horovod(\w+ failed|InternalError|MismatchError): (.*)")


def _unwrap(error: Exception) -> Exception:
    found = _OURS.search(error.message) if isinstance(error, tf.errors.OpError) else None
    if found is None:
        return error
    if isinstance(error, tf.errors.FailedPreconditionError) or found[1] == "MismatchError":
        return HorovodMismatchError(found[2])
    return HorovodInternalError(found[2]) if isinstance(error, tf.errors.UnknownError) else error


def run(func: F) -> F:
    """Makes `func(state, ...)` start again, with the job's state, when ranks come or go."""
    return run_fn(func, unwrap=_unwrap)


class TensorFlowState(ObjectState):
    """Keeps a list of variables, by default the v1 graph's global ones, and any keywords.

    In a graph it adds no nodes, so that graph may have been finalised.
    """

    def __init__(
        self, variables: Iterable[Any] | None = None, session: Any = None, **kwargs: Any
    ) -> None:
        eager = tf.executing_eagerly() and session is None
        if variables is None and eager:
            raise ValueError("eager mode has no list of global variables, so pass `variables`")
        session = None if eager else session or tf.compat.v1.get_default_session()
        if session is None and not eager:
            raise ValueError("in a graph, TensorFlowState needs `session` or a default session")
        self.session: Any = session
        if variables is None:
            variables = self.session.graph.get_collection(tf.compat.v1.GraphKeys.GLOBAL_VARIABLES)
        self.variables = [native(variable) for variable in variables]
        for variable in self.variables:
            if not isinstance(variable, tf.Variable):
                raise ValueError(f"`variables` must hold variables, not {type(variable).__name__}")
        self._saved_values = self._read()
        super().__init__(**kwargs)

    def save(self) -> None:
        self._saved_values = self._read()
        super().save()

    def restore(self) -> None:
        self._write(self._saved_values)
        _cycle.restart_all(self.session)
        super().restore()

    def sync(self) -> None:
        if self.session is None:
            broadcast_variables(self.variables, 0)
        else:
            values = [np.require(value, requirements=["C", "W"]) for value in self._read()]
            _arrays.broadcast_parameters({f"state.{i}": each for i, each in enumerate(values)}, 0)
            self._write(values)
        _cycle.restart_all(self.session)
        super().sync()
        if not self._in_recovery:
            self._save_verified()

    def _committed_arrays(self) -> list[Any]:
        return self._saved_values

    def _load_committed_arrays(self, arrays: list[Any]) -> None:
        self._write(arrays)

    def _read(self) -> list[Any]:
        """Copies to the host, whose memory is less scarce than a GPU's."""
        if self.session is None:
            return [variable.numpy() for variable in self.variables]
        return list(self.session.run(self.variables)) if self.variables else []

    def _write(self, values: list[Any]) -> None:
        for variable, value in zip(self.variables, values):
            if self.session is None:
                variable.assign(value)
            else:
                # One by one, since variables may share the tensor that initialises them.
                assign = variable.initializer
                self.session.run(assign, {assign.inputs[1]: value})


def __getattr__(name: str) -> Any:
    """Keras is imported late, since that fixes its back end."""
    if name == "TensorFlowKerasState":
        return importlib.import_module("horovod._keras.elastic").KerasState
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
