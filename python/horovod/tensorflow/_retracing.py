"""Makes TensorFlow trace again what holds the rank or size from before an elastic reset."""

from __future__ import annotations

import gc
import weakref
from typing import Any

import tensorflow as tf
from tensorflow.core.function.polymorphism.function_cache import FunctionCache

from horovod.common import _job
from horovod.tensorflow.util import may_resize

# For each function's graph: what the queries gave while it was traced, by field of _job.Job.
_answers: weakref.WeakKeyDictionary[Any, dict[str, int]] = weakref.WeakKeyDictionary()


def _record(field: str, value: int) -> None:
    if not (tf.inside_function() and may_resize()):
        return
    graph = tf.compat.v1.get_default_graph()
    while getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
    _answers.setdefault(graph, {})[field] = value


def _guard(function: Any, answers: dict[str, int]) -> None:
    """A script may hold the concrete function itself, which nothing can trace again."""
    call = function._call_flat

    def guarded(*args: Any, **kwargs: Any) -> Any:
        for field, traced in answers.items():
            if (now := getattr(_job.require(), field)) != traced:
                raise ValueError(
                    f"this concrete function was traced when {field}() was {traced}, but that is "
                    f"now {now}; call the tf.function, or get_concrete_function() after each reset"
                )
        return call(*args, **kwargs)

    function._call_flat = guarded


def _invalidate_traces() -> None:
    if not _answers:
        return
    kinds = tf.types.experimental.ConcreteFunction, FunctionCache
    objects = [each for each in gc.get_objects() if issubclass(type(each), kinds)]
    functions = [each for each in objects if not isinstance(each, FunctionCache)]
    stale = {
        each.name.decode(): _answers[each.graph] for each in functions if each.graph in _answers
    }
    _answers.clear()
    invalid = set()
    for function in functions:
        # A graph also holds all the functions that it calls, at any depth.
        for name in stale.keys() & {function.name.decode(), *function.graph._functions}:
            _guard(function, stale[name])
            invalid.add(id(function))
    for cache in objects:
        if isinstance(cache, FunctionCache) and not invalid.isdisjoint(map(id, cache.values())):
            cache.clear()


_job.on_query.append(_record)
_job.before_shutdown.append(_invalidate_traces)
