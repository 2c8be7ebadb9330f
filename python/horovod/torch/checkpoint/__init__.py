"""Storage for torch.distributed.checkpoint, in the memory of hvdrun's agents and on disk.

It needs no hvd.init(), and works under any launcher. docs/guides/snapshots.md describes it.
"""

from horovod.common import _job, _peers
from horovod.torch.checkpoint._reader import SnapshotReader
from horovod.torch.checkpoint._writer import SnapshotWriter

__all__ = ["SnapshotReader", "SnapshotWriter"]

if _job.current is None:
    _peers.restore_dropped_ranks()
