"""Small things that several modules need to know about TensorFlow. None of them is public."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any, cast

import tensorflow as tf

from horovod.common import _job
from horovod.common._exports import F

__all__: list[str] = []


# The results of a reduction have this attribute, whose value is their process set's ranks.
REDUCED = "_horovod_reduced_over"


def no_autograph(function: F) -> F:
    """Keeps AutoGraph from rewriting the function and its callees, which is slow and needless."""
    return cast(F, tf.autograph.experimental.do_not_convert(function))


def without(arguments: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name not in names}


def on_device(device: str) -> Any:
    return tf.device(device) if device else contextlib.nullcontext()


def may_resize() -> bool:
    """Whether what is being traced may also run in a job of another size."""
    return not tf.executing_eagerly() and _job.flag("HOROVOD_ELASTIC")


def unwrap_variable(variable: Any) -> Any:
    """The tf.Variable inside a variable of Keras 3. Anything else is returned as it is."""
    inner = None if isinstance(variable, tf.Variable) else getattr(variable, "_value", None)
    return inner if isinstance(inner, tf.Variable) else variable


def static_bytes(value: Any) -> int:
    """The size of a variable or tensor, or 0 if that is known only at run time."""
    return int((value.shape.num_elements() or 0) * value.dtype.size)


def cut_by_size(sizes: Iterable[tuple[int, int]], limit: int) -> list[list[int]]:
    """Cuts (index, bytes) pairs into runs of indices, each of one item or at most `limit` bytes."""
    runs: list[list[int]] = []
    room = 0
    for index, size in sizes:
        if not runs or size > room:
            runs.append([])
            room = limit
        runs[-1].append(index)
        room -= size
    return runs
