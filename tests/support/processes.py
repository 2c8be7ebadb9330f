"""The machine's processes, as /proc shows them."""

import contextlib
import os
from pathlib import Path


def find_processes(look):
    """What `look` says of each process's folder in /proc, by its id, unless that is false."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        # A process may end meanwhile, or be another user's.
        with contextlib.suppress(OSError):
            if answer := look(folder):
                found[int(folder.name)] = answer
    return found


def signal_processes(pids, number):
    """Skips those that have ended since they were listed.

    One process's death ends others, and some are short-lived, as when a fork server tries imports.
    """
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def is_sshd(process):
    return (process / "comm").read_text().startswith("sshd")


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
