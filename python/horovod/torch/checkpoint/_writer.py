from __future__ import annotations

import dataclasses
import os
import pickle
from typing import Any

from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, StorageMeta
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from torch.futures import Future

from horovod.common._snapshots import agent, series
from horovod.common._snapshots.parts import Piece, padding, size_of
from horovod.torch.checkpoint import _records


def _cached(rank: int) -> SavePlan:
    """A planner that caches would have the rank use its last plan, and so the last save's place."""
    cached = list(SavePlanner._cached_global_plan.values())
    if len(cached) != 1:
        raise ValueError("with SnapshotWriter, only one class of planner may cache its plans")
    return cached[0][rank]


class SnapshotWriter(StorageWriter):
    """Adds a snapshot to the series in `path` at each save. All hosts must share that directory.

    - Under hvdrun the save returns once the state is in the agents' memory.
    - Without an agent, as under torchrun or plain `python`, each save goes straight to disk.
    - `checkpoint_id=PATH` in `dcp.save` writes that one checkpoint to `PATH` before it returns, as
      `FileSystemWriter` does, and never removes it. It also becomes the newest of the series.
    - With a new directory at each save, each gets its snapshot, under `latest`. A save then waits
      until the last but one is on disk.

    `async_save` and cached plans work. `use_collectives=False` is an error, since no rank would
    know when the snapshot is whole. The oldest PyTorch tried is 2.4. Before 2.5 each tensor goes
    through `torch.save`, which is slower.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = series.absolute(path)
        self._next_target: str | None = None
        self._target: str | None = None
        self._save: series.Save | None = None

    def flush(self) -> None:
        """Returns when the newest snapshot is on disk, or raises OSError. One rank may call it.

        Call it before the script itself reads the directory.
        """
        series.flush(self.path)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        # Code that passes a writer's own path as the id means the series.
        target = series.absolute(checkpoint_id) if checkpoint_id else None
        self._next_target = None if target == self.path else target

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._target, self._next_target = self._next_target, None
        if not kwargs.get("use_collectives", True):
            raise ValueError(
                "SnapshotWriter needs use_collectives=True, to know when all ranks have saved"
            )

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return dataclasses.replace(plan, storage_data=agent.is_available())

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        plans = [
            each if getattr(each, "usable", True) else _cached(r) for r, each in enumerate(plans)
        ]
        in_memory = all(plan.storage_data for plan in plans)
        self._save = series.Save.begin(self.path, in_memory, self._target)
        return [
            dataclasses.replace(plan, storage_data=(self._save, f"__{rank}_0.distcp"))
            for rank, plan in enumerate(plans)
        ]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        save, name = plan.storage_data
        pieces: list[Piece] = []
        places, offset = [], 0
        for item in plan.items:
            record, layout = _records.pieces_of(planner.resolve_data(item))
            size = sum(map(size_of, record))
            corner = None if item.index.offset is None else tuple(item.index.offset)
            index = item.index.fqn, corner, item.index.index
            places.append((index, offset, size, layout))
            pieces += [*record, gap := padding(offset + size)]
            offset += size + len(gap)
        receipt = save.write(name, pieces)
        # Only finish() sees the results, and plain tuples are much quicker to gather.
        future: Future[list[WriteResult]] = Future()
        future.set_result([WriteResult(MetadataIndex(name), offset, (receipt, places))])
        return future

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        assert self._save is not None
        parts = [result.storage_data for [result] in results]
        # All ranks are sent the original, which should not grow.
        metadata = dataclasses.replace(metadata, storage_data={})
        for receipt, places in parts:
            for index, offset, size, layout in places:
                place = filesystem._StorageInfo(receipt.name, offset, size)
                setattr(place, _records.LAYOUT, layout)
                metadata.storage_data[MetadataIndex(*index)] = place
        metadata.storage_meta = StorageMeta(self._target or self.path, self._save.id)
        metadata.version = getattr(filesystem, "CURRENT_DCP_VERSION", None)
        receipts = [receipt for receipt, _ in parts]
        self._save.finish(_records.METADATA, [pickle.dumps(metadata)], receipts)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return "://" not in os.fspath(checkpoint_id)
