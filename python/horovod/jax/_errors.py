"""Failures of compiled collectives, which JAX reports late and as its own exceptions."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

import jax
from jax._src import dispatch

from horovod.common.exceptions import HorovodInternalError, HorovodMismatchError

# The native handler writes this, and so does JAX for an exception in a callback.
_OUR_ERROR = re.compile(r"Horovod(Internal|Mismatch)Error: (.*)")


def unwrap(error: Exception) -> Exception:
    """The exception that an eager collective would raise, or `error` if it is not about one."""
    for member in getattr(error, "exceptions", ()):
        if isinstance(found := unwrap(member), HorovodInternalError):
            return found
    # Depending on the version and the path of dispatch, JAX raises a RuntimeError or a ValueError.
    match = _OUR_ERROR.search(str(error)) if isinstance(error, (RuntimeError, ValueError)) else None
    if match is None or isinstance(error, HorovodInternalError):
        return error
    return (HorovodMismatchError if match[1] == "Mismatch" else HorovodInternalError)(match[2])


@contextlib.contextmanager
def translated() -> Iterator[None]:
    """Raises what unwrap() makes of an exception."""
    try:
        yield
    except Exception as error:
        cause = unwrap(error)
        if cause is error:
            raise
        raise cause from error


def drain() -> None:
    """Waits for the collectives that this thread has dispatched, and raises their failure."""
    with translated():
        try:
            jax.effects_barrier()
        except Exception:
            # Older versions keep the failed token, which would fail every later call.
            dispatch.runtime_tokens.clear()
            raise
