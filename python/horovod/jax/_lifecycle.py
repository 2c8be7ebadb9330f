"""Keeps JAX's queue of dispatched work, and its caches, in step with the job."""

from __future__ import annotations

import warnings

import jax

from horovod.common import _job, process_sets
from horovod.common.exceptions import HorovodInternalError
from horovod.jax import _errors, _lowering


def remove_process_set(process_set: process_sets.ProcessSet) -> bool:
    """Unregisters a set. Every rank of the job calls this. False if there was none to remove."""
    _errors.drain()
    removed = process_sets.remove_process_set(process_set)
    if removed:
        jax.clear_caches()  # Traces hold its id, which another set may get.
    return removed


def _before_commit() -> bool:
    """No kind of state may commit arrays that are yet to fail."""
    _errors.drain()
    return "cuda" in _lowering.native_platforms


def _before_shutdown() -> None:
    try:
        _errors.drain()
    except Exception as error:
        # A lost peer has been reported already, and is often the reason for this shutdown.
        if type(error) is not HorovodInternalError:
            warnings.warn(f"a jitted function failed before shutdown(): {error}", stacklevel=1)
    # Traces hold the rank, the size and the ids of process sets.
    jax.clear_caches()


_job.gpu_waits.append(_before_commit)
_job.before_shutdown.append(_before_shutdown)
