"""Child processes of a rank, which inherit its variables and so may take themselves for it.

The runtime refuses a child while its parent has the rank. This module covers the two other cases.
"""

from __future__ import annotations

import contextlib
import os
import sys
import time
import zlib
from array import array

from horovod import _native
from horovod.common import _job, _peers
from horovod.common._objects import start_maximum
from horovod.common.exceptions import HorovodInternalError
from horovod.common.process_sets import global_process_set

# Holds this rank's topology while it is in a job, for the children that import its script.
_TOPOLOGY = "HVDRUN_PLACE"
# Holds the id of the first process of this rank that imported Horovod, and _rank_key() there.
_FIRST_PROCESS = "HVDRUN_FIRST_PROCESS"
_RANK_VARIABLES = ("HVDRUN_WORKER", "RANK", "WORLD_SIZE", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID")
# All ranks leave the rendezvous together, so this only has to outlast one allreduce.
_OTHER_CHILDREN_TIMEOUT = 10


def export_topology() -> None:
    """Lets children see this process's rank if it shares a job with others, and not otherwise."""
    if _job.current is not None and (_job.current.size > 1 or _job.membership().is_elastic):
        os.environ[_TOPOLOGY] = " ".join(str(int(number)) for number in _native.topology())
    else:
        os.environ.pop(_TOPOLOGY, None)


def adopt_parents_topology() -> bool:
    """Returns whether this is a `multiprocessing` child that imports the script of a rank again.

    From Python 3.14 a data loader's processes do. They get rank() and the like, but cannot join.
    """
    module = sys.modules.get("multiprocessing")
    is_importing = module is not None and hasattr(module.current_process(), "_inheriting")
    if not is_importing or _TOPOLOGY not in os.environ:
        return False
    *numbers, is_homogeneous = map(int, os.environ[_TOPOLOGY].split())
    _job.current = _job.Job._make([*numbers, bool(is_homogeneous), False, False])
    global_process_set.ranks = list(range(_job.current.size))
    return True


def _rank_key() -> str:
    """Changes when a launcher gives a process another rank. It is "0" without any launcher."""
    values = " ".join(os.environ.get(name, "") for name in _RANK_VARIABLES)
    return str(zlib.crc32(os.fsencode(values.strip())))


def _first_process() -> int | None:
    pid, _, key = os.environ.get(_FIRST_PROCESS, "").partition(" ")
    return int(pid) if key == _rank_key() else None


def refuse_lone_child() -> None:
    """Ends a job in which some ranks are children that have called init() before their parents.

    Such a child runs another program than the other ranks. If all ranks are children, as when a
    script runs each trial in a process, they belong together.
    """
    parent, job = _first_process(), _job.require()
    if parent in (None, os.getpid()) or job.size == 1:
        return
    # If the job has failed already, the script's next collective reports that.
    with contextlib.suppress(HorovodInternalError):
        operation = start_maximum(array("B", [0]), "init.in_child", global_process_set, flags=0)
        deadline = time.monotonic() + _OTHER_CHILDREN_TIMEOUT
        while not operation.poll():
            if time.monotonic() > deadline:
                message = (
                    f"process {os.getpid()} has taken rank {job.rank} from its parent {parent} by "
                    "calling init() first, and other ranks are not such children. Do not call "
                    "init() in a rank's child, or give the child a job of its own: "
                    "hvdrun -np 1 -H localhost COMMAND"
                )
                _native.fail_job(message.encode())
                raise ValueError(f"hvd.init() failed: {message}")
            time.sleep(0.002)
        operation.wait()


_peers.drop_ranks_that_change()  # This changes the key, so it comes first.
if _rank_key() != "0" and _first_process() is None:
    os.environ[_FIRST_PROCESS] = f"{os.getpid()} {_rank_key()}"
