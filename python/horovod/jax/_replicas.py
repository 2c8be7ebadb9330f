"""Notices when the ranks' parameters differ. Arrays are immutable, so it cannot make them equal.

Each optimizer step takes a small sample of every array. A native counter says when to compare them.
"""

from __future__ import annotations

import atexit
import ctypes
import sys
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import core
from jax.interpreters import ad, batching

from horovod._variables import drift
from horovod._variables.step_counter import StepCounter
from horovod.common import _job, _replicas
from horovod.common._objects import allgather_object
from horovod.common.elastic._commits import is_newcomer
from horovod.common.exceptions import HorovodMismatchError
from horovod.jax import _errors, _lowering
from horovod.jax._library import library

# The elements of each array that are compared. Each may cost every step a cache miss.
_SAMPLES = 128
# From hvd_status.
_OK, _MISMATCH, _ABORTED = 0, 4, 5


class _Leaf(NamedTuple):
    name: str
    samples: int
    dtype: Any


class _Model(StepCounter):
    """All pytrees of parameters with one list of shapes, from which the key is made."""

    library = library

    def __init__(self, key: int) -> None:
        self.key, self.steps = key, 0
        self.leaves: list[_Leaf] = []

    def count_step(self, samples: Any) -> tuple[()]:
        self.steps += 1
        self.check_if_due(samples)
        return ()

    def check_if_due(self, samples: Any) -> None:
        if not _replicas.is_due(self.steps) or is_newcomer():
            return
        ends = np.cumsum([leaf.samples for leaf in self.leaves])
        # Under vmap there is a row of samples for each element of the batch.
        columns = np.split(np.asarray(samples).reshape(-1, ends[-1]), ends[:-1], axis=1)
        arrays = [each.astype(leaf.dtype) for each, leaf in zip(columns, self.leaves)]
        names = [leaf.name for leaf in self.leaves]
        drift.compare_samples(f"parameters.{self.key:x}", names, arrays, self.steps)
        mark_up_to_date()


_models: dict[int, _Model] = {}
# Whether this rank has missed steps in a join(), and received no parameters since.
_is_out_of_date = False


def _model(key: int) -> _Model:
    if key not in _models:
        _models[key] = _Model(key)
    return _models[key]


def _sampled(size: int) -> range:
    return range(0, size, drift.sample_stride(size, _SAMPLES))


@jax.jit
def _take_samples(arrays: list[Any]) -> Any:
    parts = [jax.lax.slice(a.ravel(), [0], [a.size], [_sampled(a.size).step]) for a in arrays]
    return jax.lax.stop_gradient(jnp.concatenate([part.real.astype("float32") for part in parts]))


def _is_weight(leaf: Any) -> bool:
    return jnp.issubdtype(getattr(leaf, "dtype", object), jnp.inexact) and leaf.size > 0


def count_step(parameters: Sequence[tuple[str, Any]]) -> None:
    """Collective, and it can be traced. It takes names with their values before the step."""
    named = [(name, leaf) for name, leaf in parameters if _is_weight(leaf)]
    if not named or _job.require().size == 1:
        return
    model = _model(zlib.crc32(str([leaf.shape for _, leaf in named]).encode()) >> 1)
    model.leaves = [
        _Leaf(name, len(_sampled(leaf.size)), leaf.dtype if leaf.dtype.itemsize < 4 else np.float32)
        for name, leaf in named
    ]
    _primitive.bind(_take_samples([leaf for _, leaf in named]), key=model.key)


def _run(samples: Any, *, key: int) -> tuple[()]:
    _errors.drain()
    return _models[key].count_step(samples)


def _emit_native(ctx: Any, token: Any, operands: Any, key: int) -> tuple[Any, Any]:
    schedule = {"period": _replicas.PERIOD, "first_step": _replicas.FIRST_STEP}
    part = _lowering.COUNT_STEP
    return _lowering.call_handler(ctx, token, operands, False, part=part, counter=key, **schedule)


def _emit_callback(ctx: Any, token: Any, operands: Any, key: int) -> tuple[Any, Any]:
    return _lowering.call_python(ctx, token, operands, _models[key].count_step)


def _batch(arrays: Any, axes: Any, *, key: int) -> tuple[Any, list[Any]]:
    return _primitive.bind(jnp.moveaxis(arrays[0], axes[0], 0).ravel(), key=key), []


_primitive: Any = core.Primitive("horovod_count_step")
_primitive.multiple_results = True
_primitive.def_impl(_run)
_primitive.def_effectful_abstract_eval(lambda samples, key: ([], {_lowering.EFFECT}))
ad.primitive_jvps[_primitive] = lambda primals, _, key: (_primitive.bind(*primals, key=key), [])
batching.primitive_batchers[_primitive] = _batch
_lowering.register(_primitive, _emit_native, _emit_callback)


def _check_for_handler(key: int, samples: Any, count: int, message: int, capacity: int) -> int:
    """The Check of python/xla/replica_check.cpp."""
    try:
        _models[key].check_if_due(np.ctypeslib.as_array(samples, [count]))
    except Exception as error:
        text = str(error).encode(errors="replace")[:capacity]
        ctypes.memmove(message, text, len(text))
        return _MISMATCH if isinstance(error, HorovodMismatchError) else _ABORTED
    return _OK


def mark_up_to_date() -> None:
    global _is_out_of_date
    _is_out_of_date = False


def _restart_counts() -> None:
    for model in _models.values():
        model.steps = 0


def _after_join() -> None:
    global _is_out_of_date
    own = {key: model.steps for key, model in _models.items() if model.steps}
    counts = allgather_object(own, "join.jax_steps")
    for key in set().union(*counts):
        steps = [theirs.get(key, 0) for theirs in counts]
        if min(steps) < max(steps):
            _model(key).steps = _replicas.FIRST_STEP - 1  # The next step compares the replicas.
        if own.get(key, 0) < max(steps) and _replicas.is_due(_replicas.FIRST_STEP):
            _is_out_of_date = True


@atexit.register
def _fail_if_out_of_date() -> None:
    """The rank may have saved or evaluated its old parameters, which no later step has shown."""
    if _is_out_of_date:
        print(
            "HorovodMismatchError: this rank missed steps in join(), and kept its old parameters. "
            "Take the newest: params, opt_state = hvd.broadcast_parameters((params, opt_state), "
            "hvd.join()). If they are meant to differ, set HVDRUN_CHECK_REPLICAS=0",
            file=sys.stderr,
        )
        # An exit handler of Python's cannot set the status. This one runs after all of those.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(1), None)


_Floats, _Size = ctypes.POINTER(ctypes.c_float), ctypes.c_size_t
_Check = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int32, _Floats, _Size, ctypes.c_void_p, _Size)
_native_check = _Check(_check_for_handler)
library.hvd_xla_set_replica_check(_native_check)
_job.after_join.append(_after_join)
_job.after_sync += [_restart_counts, mark_up_to_date]
_job.before_shutdown.append(_restart_counts)
