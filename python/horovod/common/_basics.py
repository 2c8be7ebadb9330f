"""The names that every framework module exports: joining the job, and questions about it.

The questions about ranks and sizes raise `ValueError` outside `init()` and `shutdown()`. They work
in a forked child, such as a `DataLoader` worker, but collectives do not.
"""

from __future__ import annotations

import atexit
import os
import threading
import warnings
from collections.abc import Iterable
from typing import Any

from horovod import _native
from horovod.common import _children, _gpu_libraries, _handles, _job, _peers, _prologue
from horovod.common import process_sets as _sets
from horovod.common._objects import allgather_object
from horovod.common._operation import Adasum, Average, Max, Min, Product, Sum
from horovod.common.exceptions import HorovodInternalError, HorovodMismatchError
from horovod.common.process_sets import (
    ProcessSet,
    add_process_set,
    global_process_set,
    remove_process_set,
)

__all__ = [
    "Adasum",
    "Average",
    "HorovodInternalError",
    "HorovodMismatchError",
    "Max",
    "Min",
    "ProcessSet",
    "Product",
    "Sum",
    "add_process_set",
    "ccl_built",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "global_process_set",
    "gloo_built",
    "gloo_enabled",
    "init",
    "is_homogeneous",
    "is_initialized",
    "local_rank",
    "local_size",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "rank",
    "remove_process_set",
    "rocm_built",
    "shutdown",
    "size",
    "start_timeline",
    "stop_timeline",
]

_NOT_AN_MPI_JOB = "MPI does not know this job's other ranks. To use MPI too, start with mpirun"

# Reentrant, because a signal handler may call shutdown() while init() waits.
_lifecycle = threading.RLock()
# The process that last called init(). A child forked from it must leave the job alone.
_member_pid: int | None = None


def init(comm: Any = None, process_sets: Iterable[ProcessSet] | str | None = None) -> None:
    """Joins the job, and returns when every rank has. Without a launcher the job has one rank.

    `process_sets` is a list of sets to register, the same on every rank, or "dynamic" to allow
    add_process_set() and remove_process_set(). An mpi4py communicator as `comm` makes the job of
    its members, if MPI knows the other ranks.

    It may be called again, also after `shutdown()`. A failure is a `ValueError`.
    """
    communicator = comm if _sets._is_communicator(comm) else None
    static_sets = _static_sets(process_sets)
    if _children.adopt_parents_topology():
        return
    _peers.drop_ranks_that_change()
    with _lifecycle:
        try:
            if _job.current is None:
                _join_job(communicator)
            _sets._register_static(_with_ranks(static_sets))
        except HorovodInternalError as error:
            raise ValueError(f"hvd.init() failed: {error}") from error
    _check_comm(comm)


def _check_comm(comm: Any) -> None:
    """Training on more ranks than `comm` asks for would mix jobs that are meant to be apart."""
    if not _sets._is_communicator(comm):
        if comm and sorted(comm) != global_process_set.ranks:
            raise ValueError(
                f"init() cannot make a job of the ranks {list(comm)} out of {size()}. Call "
                f"init(process_sets=[part]) with part = ProcessSet({list(comm)}), and give "
                "process_set=part to the collectives and the optimizer"
            )
    elif comm.Get_size() != size():
        if not _peers.is_mpi_world(comm):
            raise ValueError(f"init() cannot use this communicator: {_NOT_AN_MPI_JOB}")
        warnings.warn(f"init() takes the launcher's ranks: {_NOT_AN_MPI_JOB}", stacklevel=3)


def _static_sets(process_sets: Iterable[ProcessSet] | str | None) -> list[ProcessSet]:
    if isinstance(process_sets, str) and process_sets.lower() == "dynamic":
        os.environ["HOROVOD_DYNAMIC_PROCESS_SETS"] = "1"
        if _job.current is not None:
            _job.current = _job.current._replace(dynamic_process_sets=True)
        return []
    sets = []
    for process_set in process_sets or ():
        if not isinstance(process_set, ProcessSet):
            raise ValueError(
                f'process_sets must be "dynamic" or a list of ProcessSet, not {process_sets!r}'
            )
        sets.append(process_set)
    return sets


def _with_ranks(sets: list[ProcessSet]) -> list[ProcessSet]:
    """Finds the ranks of sets given as communicators, and adds the ones that only others are in.

    After `comm.Split`, ranks hold different communicators in the same place of the list.
    """
    result = []
    for process_set in sets:
        communicator = process_set.mpi_comm
        if communicator is None:
            result.append(process_set)
            continue
        if _peers.mpi_world_size() < size():
            raise ValueError(f"a ProcessSet cannot use this communicator: {_NOT_AN_MPI_JOB}")
        process_set.ranks = sorted(communicator.allgather(rank())) if communicator else []
        for ranks in sorted(set(allgather_object(tuple(process_set.ranks), "process_set")) - {()}):
            result.append(process_set if list(ranks) == process_set.ranks else ProcessSet(ranks))
    return result


def _join_job(communicator: Any) -> None:
    global _member_pid
    _native.init(_peers.find(communicator), threading.current_thread() is threading.main_thread())
    if _member_pid is None:
        atexit.register(shutdown)
    _member_pid = os.getpid()
    _job.start_afresh()
    _job.current = _job.Job(
        *_native.topology(),
        dynamic_process_sets=_job.flag("HOROVOD_DYNAMIC_PROCESS_SETS"),
        timeline_enabled=bool(os.environ.get("HOROVOD_TIMELINE")),
    )
    global_process_set.ranks = list(range(size()))
    _children.refuse_lone_child()
    _children.export_topology()
    if _job.membership().is_elastic:
        _export_rank_variables(_job.current)
        _prologue.begin()


def _export_rank_variables(job: _job.Job) -> None:
    """Updates the variables that the launcher set for an earlier generation."""
    for name in ("rank", "size", "local_size", "cross_rank", "cross_size"):
        os.environ[f"HOROVOD_{name.upper()}"] = str(getattr(job, name))


def _disconnect() -> None:
    """Ends all operations, so that none touches its buffers again. rank() and size() go on."""
    for drain in _job.before_shutdown:
        drain()
    _native.shutdown()
    _prologue.end()


def shutdown() -> None:
    """Leaves the job, as exiting does. Operations that still need this rank fail on all ranks."""
    # Checked before taking the lock, which another thread may hold in an init() that never ends.
    if _job.current is None or _member_pid != os.getpid():
        return
    with _lifecycle:
        if _job.current is not None:
            try:
                _disconnect()
            finally:
                _job.current = None
                _children.export_topology()
                _handles.forget_all()
                _sets._forget_all()


def is_initialized() -> bool:
    """Whether init() has been called, and shutdown() has not been since."""
    return _job.current is not None


def rank() -> int:
    """This process's number in the job."""
    return _job.query("rank")


def size() -> int:
    """The number of ranks in the job."""
    return _job.query("size")


def local_rank() -> int:
    """This process's number among the ranks of its host."""
    return _job.query("local_rank")


def local_size() -> int:
    """The number of ranks on this host."""
    return _job.query("local_size")


def cross_rank() -> int:
    """This host's number among the hosts that have this local rank."""
    return _job.query("cross_rank")


def cross_size() -> int:
    """The number of hosts that have this local rank."""
    return _job.query("cross_size")


def is_homogeneous() -> bool:
    """Whether all hosts have the same number of ranks."""
    return _job.require().is_homogeneous


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Makes rank 0 write a Chrome trace of its operations, which Perfetto opens at any time.

    It needs `HOROVOD_TIMELINE=DYNAMIC`. `HOROVOD_TIMELINE=trace.json` records the whole run
    instead. Each operation has a span `NEGOTIATE_<OP>`, in which it waits for the other ranks, and
    a span `<OP>`. A cycle is one round in which the ranks match their operations.
    """
    if not _job.require().timeline_enabled:
        raise ValueError("start_timeline() needs HOROVOD_TIMELINE=DYNAMIC to be set before init()")
    _native.start_timeline(os.fsencode(file_path), mark_cycles)


def stop_timeline() -> None:
    """Returns once the trace is complete and closed."""
    _job.require()
    _native.stop_timeline()


def gloo_built() -> bool:
    """True: scripts ask this to learn whether the built-in controller exists."""
    return True


def gloo_enabled() -> bool:
    """True from the first init(): scripts ask this to learn whether they run without MPI."""
    return _member_pid is not None


def nccl_built() -> int:
    """The version code of the NCCL that GPU operations would use, or 0."""
    return _gpu_libraries.nccl_version()


def cuda_built() -> bool:
    """Whether operations on CUDA tensors can run here."""
    return _gpu_libraries.has_gpu()


def mpi_built() -> bool:
    """False: the runtime has its own transports."""
    return False


def mpi_enabled() -> bool:
    """False: the runtime has its own transports."""
    return False


def mpi_threads_supported() -> bool:
    """Raises ValueError, as Horovod does without MPI."""
    raise ValueError("mpi_threads_supported() needs MPI, which hvdrun does not use")


def ddl_built() -> bool:
    """False: IBM's DDL is not supported."""
    return False


def ccl_built() -> bool:
    """False: Intel's oneCCL is not supported."""
    return False


def rocm_built() -> bool:
    """False: ROCm is not supported."""
    return False
