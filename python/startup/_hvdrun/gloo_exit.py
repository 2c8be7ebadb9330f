"""Keeps a Gloo group that outlives the script from hanging or aborting Python's finalisation.

A collective's caller goes on before Gloo's thread has dropped its tensors, for which that thread
needs the GIL. Once finalisation has begun it never gets it, and the group's destructor joins it.
"""

from __future__ import annotations

import contextlib
import os
import time

_TIMEOUT = 1.0


def await_idle_threads() -> None:
    deadline = time.monotonic() + _TIMEOUT
    before, now = None, _threads()
    while now and (now != before or b"R" in {state for state, _ in now}):
        if time.monotonic() > deadline:
            return
        time.sleep(0.001)  # It wakes a thread that waits for the GIL.
        before, now = now, _threads()


def _threads() -> list[tuple[bytes, bytes]]:
    """The state of each of Gloo's working threads, and how often it has gone to sleep."""
    found = []
    for thread in sorted(os.listdir("/proc/self/task")):
        with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/status", "rb") as file:
            fields = dict(line.partition(b":\t")[::2] for line in file.read().splitlines())
            if fields[b"Name"] == b"pt_gloo_runloop":
                found.append((fields[b"State"][:1], fields.get(b"voluntary_ctxt_switches", b"")))
    return found
