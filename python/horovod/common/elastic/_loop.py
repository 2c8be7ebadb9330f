"""Runs a training function again after each failure or change of hosts."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Iterator
from typing import Any, Callable, cast

from horovod import _native
from horovod.common import _basics, _job, _objects, _prologue, process_sets
from horovod.common._exports import F
from horovod.common.elastic import _commits, _durable, _preview
from horovod.common.elastic._state import State
from horovod.common.exceptions import (
    HorovodInternalError,
    HorovodMismatchError,
    HostsUpdatedInterrupt,
)

# In an elastic job the launcher decides when to give up. Elsewhere nothing replaces a rank.
_STATIC_RETRIES = 5


def _reinitialise() -> None:
    _basics.shutdown()
    _basics.init()


def _identity(error: Exception) -> Exception:
    return error


def run_fn(
    func: F,
    reset: Callable[[], None] = _reinitialise,
    *,
    unwrap: Callable[[Exception], Exception] = _identity,
) -> F:
    """Wraps `func(state, ...)` so that it starts again, with the job's state, after each reset.

    `reset` calls shutdown() and init(). `unwrap` turns the exception by which a framework reports a
    failed collective into ours, and returns any other as it is.

    Each framework's `elastic.run` is this decorator. It also works in a static job and without a
    launcher, where it gives up after five retries.

    A script may call collectives before the decorated function, and in reset callbacks. When new
    workers join:

    - For a collective before the function, a newcomer gets the result that the job's first workers
      got, so all hold the same value. A sum is therefore that of the first size.
    - If a callback has a collective, the newcomers run the callbacks too, so it spans all ranks.
      They first get the last commit's values and models. Optimizers may follow only in the sync.
    - With collectives in both places, as in scripts for Horovod, the newcomers' calls meet the
      callbacks' for as long as they agree in order, name and shapes. Their inputs are those of a
      script that has just started. Name the calls that are not meant to meet.

    Each worker keeps those first results in host memory: up to 50,000 of them, and
    `HVDRUN_REPLAY_LIMIT_MB` MiB, by default 1,024. The decorator does what `broadcast_parameters`
    would, so a script can save that copy by dropping the call.

    The job fails, and names the operation, if:

    - a newcomer's call meets none in a callback, and its result was not kept. Only those of
      allreduce, broadcast and barrier are, since the others depend on who the ranks are;
    - a collective in either place uses a process set during a reset. Sets may be added and removed
      there;
    - either place has a `send` or a `recv` while a newcomer joins;
    - a callback with a collective is not registered on the newcomers when they call the function.
    """

    @functools.wraps(func)
    def run(state: State, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(state, State):
            raise TypeError(
                f"an elastic function's first argument is its State, not {type(state).__name__}"
            )
        is_elastic = _job.membership().is_elastic
        _durable.attach(state)
        needs_sync, is_survivor, failures = True, False, 0
        while True:
            try:
                with _acknowledging_failures(unwrap):
                    show_state = functools.partial(_preview.show, state)
                    _prologue.enter_run(state.on_reset, is_survivor, show_state)
                    process_sets._resume(_share_sets)
                    if needs_sync:
                        _synchronise(state)
                    return func(state, *args, **kwargs)
            except Exception as error:
                cause = unwrap(error)
                if isinstance(cause, HorovodMismatchError):
                    _fail_job(cause)
                    raise
                if isinstance(cause, HostsUpdatedInterrupt):
                    _rejoin(reset, None)
                    needs_sync = not cause.skip_sync
                elif isinstance(cause, HorovodInternalError):
                    failures += 1
                    if not is_elastic and failures > _STATIC_RETRIES:
                        raise
                    _report(cause)
                    _rejoin(reset, state)
                    needs_sync = True
                else:
                    raise
            is_survivor = True
            needs_sync = needs_sync or (is_elastic and _job.membership().synchronise)

    return cast(F, run)


@contextlib.contextmanager
def _acknowledging_failures(unwrap: Callable[[Exception], Exception]) -> Iterator[None]:
    """Keeps a GPU failure that a framework has reported from also interrupting the recovery."""
    try:
        yield
    except Exception as error:
        if isinstance(unwrap(error), HorovodInternalError):
            _native.acknowledge_failure()
        raise


def _share_sets(sets: Any) -> Any:
    return _objects.broadcast_object(sets, 0, "elastic.process_sets")


def _report(cause: Exception) -> None:
    """The launcher knows of deaths and lost hosts, but not of errors such as NCCL's."""
    if _job.current is not None and _job.current.rank == 0:
        logging.getLogger("horovod").warning("Going back to the last commit: %s", cause)


def _fail_job(cause: Exception) -> None:
    if _basics.is_initialized():
        _native.fail_job(str(cause).encode(errors="replace").replace(b"\0", b" "))


def _synchronise(state: State) -> None:
    """Until the last line, every rank's saved state is still the commit that its number names."""
    membership = _job.membership()
    if membership.is_elastic and membership.commit == 0 and _commits.newest == 0:
        # Should this sync fail, the next one must start from all that the script has set up.
        state._save_whole()
    has_resumed_at_new_size = state._durable is not None and state._durable.resume(state)
    state._in_recovery = True
    try:
        state.sync()
    finally:
        state._in_recovery = False
    if has_resumed_at_new_size:  # Only now do all ranks have a state for the callbacks to adapt.
        for callback in state._reset_callbacks:
            callback()
    state._save_verified()
    _commits.adopt()
    state._last_sync, state._saves_since_sync = _commits.newest, 0


def _rejoin(reset: Callable[[], None], to_restore: State | None) -> None:
    # A newcomer has nothing to go back to, and the next sync overwrites what this one left.
    is_newcomer = _commits.is_newcomer()
    _prologue.before_rejoining(is_newcomer)
    _native.prepare_to_rejoin(_commits.newest, to_restore is None)
    process_sets._postpone()
    if to_restore is not None:
        _basics._disconnect()
        if not is_newcomer:
            to_restore.restore()
    reset()
