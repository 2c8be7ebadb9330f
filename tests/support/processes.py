"""The machine's processes, as /proc shows them."""

import contextlib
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


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
