"""Ways to reach the other ranks that only Python has: mpi4py, and torchrun's store.

The runtime itself finds hvdrun, which wins over these, and mpirun and srun.
"""

from __future__ import annotations

import itertools
import os
import sys
import time
from datetime import timedelta
from typing import Any, Callable, NamedTuple


class Peers(NamedTuple):
    rank: int
    size: int
    allgather: Callable[[bytes], bytes]  # Everyone's bytes, joined in rank order.


def find(communicator: Any) -> Peers | None:
    """None leaves the search to the runtime."""
    if os.environ.get("HVDRUN_AGENT"):
        return None
    if communicator is not None:
        return _of_communicator(communicator)
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return _of_torch_store()
    if mpi_world_size() > 1:
        return _of_communicator(sys.modules["mpi4py.MPI"].COMM_WORLD)
    # Scripts and wrappers also set PyTorch's variables under launchers that need no such help.
    other_launcher = any(name in os.environ for name in ("PMI_FD", "PMIX_NAMESPACE"))
    return None if other_launcher else _of_torch_store()


def mpi_world_size() -> int:
    """0 unless the program has started MPI through mpi4py."""
    mpi = sys.modules.get("mpi4py.MPI")
    is_running = mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized()
    return int(mpi.COMM_WORLD.Get_size()) if mpi and is_running else 0


def _of_communicator(communicator: Any) -> Peers:
    if not communicator:
        raise ValueError("init() was given MPI.COMM_NULL, so this process belongs to no job")
    return Peers(
        communicator.Get_rank(),
        communicator.Get_size(),
        lambda mine: b"".join(communicator.allgather(mine)),
    )


_store: Any = None
_rounds = itertools.count()


def _of_torch_store() -> Peers | None:
    names = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    if not all(os.environ.get(name) for name in names) or int(os.environ["WORLD_SIZE"]) < 2:
        return None
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    patience = float(os.environ.get("HOROVOD_START_TIMEOUT") or 0) or 1800
    # torchrun's store outlives a restart of the workers, and so do its keys.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")

    global _store
    if _store is None:
        from torch.distributed.rendezvous import rendezvous

        # Kept for good: rank 0 may be serving it, and others may still be reading.
        meeting = rendezvous("env://", timeout=timedelta(seconds=patience))
        _store = next(meeting)[0]

    def allgather(mine: bytes) -> bytes:
        prefix = f"hvdrun/{attempt}/{next(_rounds)}"
        keys = [f"{prefix}/{other}" for other in range(size)]
        _store.set(keys[rank], mine)
        # The store's own wait would not let Ctrl-C through.
        _store.add(prefix, 1)
        start = time.monotonic()
        while (arrived := _store.add(prefix, 0)) < size:
            waited = time.monotonic() - start
            if waited > patience:
                raise ValueError(
                    f"hvd.init() failed: only {arrived} of {size} ranks called it within "
                    f"{patience:g} s, which is HOROVOD_START_TIMEOUT"
                )
            time.sleep(min(0.001 + waited / 10, 0.2))
        return b"".join(_store.get(key) for key in keys)

    return Peers(rank, size, allgather)
