"""Lets hvdrun's agent ask for this process's Python stack when the job stalls."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal

_SIGNAL = signal.SIGRTMIN + 9  # kStackSignal in proto/flight_recorder.h.


def register_handler() -> None:
    """The handler runs in C, so it answers even while a thread holds the GIL."""
    # Removed, so that this happens once, and never in a child process.
    path = os.environ.pop("HVDRUN_STACK", None)
    if path is None or signal.getsignal(_SIGNAL) != signal.SIG_DFL:
        return
    # A worker in a container may not see the agent's files. It then only goes without stacks.
    with contextlib.suppress(OSError):
        file = os.open(path, os.O_WRONLY | os.O_APPEND)
        # Only the interrupted thread: walking the frames of one that is running can crash.
        faulthandler.register(_SIGNAL, file, all_threads=False)
        os.write(file, b"\n")
