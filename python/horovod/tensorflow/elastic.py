"""Elastic training with TensorFlow.

`TensorFlowKerasState(model, optimizer=None, **values)` is Keras's
[`KerasState`](horovod.keras.md#kerasstate). In both states, variables, `tf.Module`s and Keras's
objects in the keywords are restored in place, at any depth. A sync leaves local variables alone. A
commit within `backward_passes_per_step` keeps every rank's passes. For a v1 optimizer with
`op=Adasum` or outside a v1 graph, such a commit is a `ValueError`.

Traced functions stay right after a resize: averages, process sets and batch normalisation look up
the size when they run. A `tf.function` that called `size()`, `rank()` or the like is traced again
after a reset, which `size_op()` and `rank_op()` avoid. A concrete function that holds an old value
raises `ValueError`.
"""

from __future__ import annotations

import importlib
import re
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from horovod.common._exports import F
from horovod.common.elastic import ObjectState, _in_place, run_fn
from horovod.common.exceptions import HorovodInternalError, HorovodMismatchError
from horovod.tensorflow import _accumulation, _handlers, _retracing  # noqa: F401
from horovod.tensorflow.util import unwrap_variable

__all__ = ["ObjectState", "TensorFlowKerasState", "TensorFlowState", "run"]  # noqa: F822

# This matches our kernels' errors, and the text that tf.py_function gives our exceptions.
_OUR_ERROR = re.compile(r"Horovod(\w+ failed|InternalError|MismatchError): (.*)")


def _unwrap_error(error: Exception) -> Exception:
    found = _OUR_ERROR.search(error.message) if isinstance(error, tf.errors.OpError) else None
    if found is None:
        return error
    if isinstance(error, tf.errors.FailedPreconditionError) or found[1] == "MismatchError":
        return HorovodMismatchError(found[2])
    return HorovodInternalError(found[2]) if isinstance(error, tf.errors.UnknownError) else error


def run(func: F) -> F:
    """Makes `func(state, ...)` start again, with the job's state, when ranks come or go.

    It recovers from the `UnknownError` of a collective, and passes on any other.
    """
    return run_fn(func, unwrap=_unwrap_error)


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
        self._are_global = variables is None
        self.variables = [
            unwrap_variable(variable) for variable in (() if variables is None else variables)
        ]
        for variable in self.variables:
            if not isinstance(variable, tf.Variable):
                raise ValueError(f"`variables` must hold variables, not {type(variable).__name__}")
        self._handler = (
            _handlers.VariablesHandler(self, self._listed)
            if session is None
            else _handlers.SessionHandler(session, self._listed)
        )
        super().__init__(**kwargs)

    def restore(self) -> None:
        super().restore()
        _accumulation.restart_eager_counters()

    def sync(self) -> None:
        super().sync()
        _accumulation.restart_eager_counters()
        if not self._in_recovery:
            self._save_verified()

    def _combine_ranks(self) -> None:
        if self.session is None and _accumulation.has_unfinished_eager_step():
            _accumulation.refuse_commit()
        super()._combine_ranks()

    def _own_handlers(self) -> dict[str, _in_place.Handler]:
        return {"variables": self._handler}

    def _listed(self) -> list[Any]:
        if self._are_global:  # The graph may have gained some.
            self.variables = self.session.graph.get_collection(
                tf.compat.v1.GraphKeys.GLOBAL_VARIABLES
            )
        return [unwrap_variable(variable) for variable in self.variables]


def __getattr__(name: str) -> Any:
    """Keras is imported late, since that fixes its back end."""
    if name == "TensorFlowKerasState":
        return importlib.import_module("horovod._keras.elastic").KerasState
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
