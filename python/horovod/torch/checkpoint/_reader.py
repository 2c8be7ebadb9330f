"""All ranks must load the same snapshot, yet each checks only the bytes that it needs.

So each plans for the newest that it can see, and tells the coordinator which ones it could load.
The coordinator chooses one that all can, and a rank that has planned for another plans again.
"""

from __future__ import annotations

import dataclasses
import io
import logging
import os
import pickle
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from horovod.common._snapshots import directory, series
from horovod.common._snapshots.parts import DamagedError, Range, Snapshot, read_whole
from horovod.torch import _tensor_bytes
from horovod.torch.checkpoint import _records

_log = logging.getLogger("horovod")


class _Offer(NamedTuple):
    ids: list[str]  # Of the snapshots that a rank could load, the newest first.
    damage: list[tuple[int, str]]


class SnapshotReader(StorageReader):
    """Loads the newest whole snapshot of the series in `path`, at any world size.

    A `checkpoint_id`, or a `path` that is itself one checkpoint, loads exactly that one.

    A directory that `FileSystemWriter` has written is loaded until it has a snapshot. If a file is
    damaged or missing, a warning names it and all ranks load the previous snapshot. If every
    snapshot is damaged, an error names the files, and the job does not start afresh.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = series.absolute(path)
        self._next_source: str | None = None
        self._source = self.path
        self._found = series.Found([], [])
        self._metadata = Metadata({})
        self._plain: FileSystemReader | None = None  # For a checkpoint that is not ours.

    def exists(self) -> bool:
        """Whether there is anything to load, in memory or on disk. It is not collective.

        Raises OSError if all that there is, is damaged.
        """
        found = self._find(self.path)
        if found.damage and not found.snapshots:
            raise series.unusable(self.path, found.damage)
        return bool(found.snapshots) or _is_plain_checkpoint(self.path)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self._next_source = series.absolute(checkpoint_id) if checkpoint_id else None

    def read_metadata(self) -> Metadata:
        self._source, self._next_source = self._next_source or self.path, None
        self._found, self._plain = self._find(self._source), None
        while self._found.snapshots:
            try:
                return self._read_metadata(self._found.snapshots[0])
            except DamagedError as error:
                self._give_up_newest(error)
        if self._found.damage:
            raise series.unusable(self._source, self._found.damage)
        if not _is_plain_checkpoint(self._source):
            raise FileNotFoundError(f"there is no snapshot in {self._source}; ask exists() first")
        self._plain = FileSystemReader(self._source)
        return self._plain.read_metadata()

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        self._metadata = metadata
        if self._plain is not None:
            self._plain.set_up_storage_reader(metadata, is_coordinator)

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        if self._plain is not None:
            return dataclasses.replace(plan, storage_data=_Offer([""], []))
        self._planned = self._found.snapshots[0]
        try:
            for name, items in self._by_file(plan).items():
                self._planned.verify(name, self._ranges(items))
        except DamagedError as error:
            self._give_up_newest(error)
        offer = _Offer([each.id for each in self._found.snapshots], self._found.damage)
        return dataclasses.replace(plan, storage_data=offer)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        offers: list[_Offer] = [plan.storage_data for plan in plans]
        damage = sorted({each for offer in offers for each in offer.damage}, reverse=True)
        common = [id for id in offers[0].ids if all(id in offer.ids for offer in offers)]
        if not common and damage:
            raise series.unusable(self._source, damage)
        if not common:
            raise OSError(
                f"the ranks see different snapshots in {self._source}, which must be on a file "
                "system that they share"
            )
        if self._plain is None:
            chosen = self._with_id(common[0])
            for number, cause in damage:
                if number > chosen.number:
                    _log.warning("Snapshot %d is left out, because %s", number, cause)
            _log.info("Loading snapshot %d in %s", chosen.number, chosen.place)
        return [dataclasses.replace(plan, storage_data=common[0]) for plan in plans]

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        if self._plain is not None:
            return self._plain.read_data(plan, planner)
        snapshot = self._with_id(plan.storage_data)
        if snapshot.id != self._planned.id:
            plan = self._plan_again(snapshot, planner)
        for name, items in self._by_file(plan).items():
            with snapshot.open(name, self._ranges(items)) as part:
                for item in items:
                    self._load(item, part, planner)
        future: Future[None] = Future()
        future.set_result(None)
        return future

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return "://" not in os.fspath(checkpoint_id)

    @staticmethod
    def _find(path: str) -> series.Found:
        found = series.find(path)
        if found.snapshots or not os.path.exists(os.path.join(path, directory.MANIFEST)):
            return found
        return series.Found([directory.DiskSnapshot(0, path)], [])

    def _give_up_newest(self, error: DamagedError) -> None:
        self._found.damage.append((self._found.snapshots.pop(0).number, str(error)))

    def _with_id(self, id: str) -> Snapshot:
        return next(each for each in self._found.snapshots if each.id == id)

    def _read_metadata(self, snapshot: Snapshot) -> Metadata:
        if _records.METADATA not in snapshot.sizes:
            raise ValueError(
                f"the snapshots in {self._source} are not those of torch.distributed.checkpoint; "
                "give it a directory of its own"
            )
        metadata: Metadata = pickle.loads(read_whole(snapshot, _records.METADATA))
        return metadata

    def _plan_again(self, snapshot: Snapshot, planner: LoadPlanner) -> LoadPlan:
        if not hasattr(planner, "metadata"):
            raise TypeError(
                f"a {type(planner).__name__} cannot go back to snapshot {snapshot.number}; remove "
                f"the newer ones from {self._source}"
            )
        planner.metadata = self._metadata = self._read_metadata(snapshot)
        return planner.finish_plan(planner.create_local_plan())

    def _by_file(self, plan: LoadPlan) -> dict[str, list[ReadItem]]:
        items = defaultdict(list)
        for item in plan.items:
            items[self._metadata.storage_data[item.storage_index].relative_path].append(item)
        return items

    def _ranges(self, items: list[ReadItem]) -> list[Range]:
        places = (self._metadata.storage_data[item.storage_index] for item in items)
        return sorted({(place.offset, place.length) for place in places})

    def _load(self, item: ReadItem, part: memoryview, planner: LoadPlanner) -> None:
        place = self._metadata.storage_data[item.storage_index]
        record = part[place.offset : place.offset + place.length]
        if item.type == LoadItemType.BYTE_IO:
            return planner.load_bytes(item, io.BytesIO(record))
        if (layout := getattr(place, _records.LAYOUT, None)) is None:
            tensor = torch.load(io.BytesIO(record), map_location="cpu", weights_only=True)
        else:
            start, dtype, shape = layout
            tensor = _tensor_bytes.view(record[start:], dtype, shape)
        for dimension, (start, length) in enumerate(zip(item.storage_offsets, item.lengths)):
            if length != tensor.size(dimension):
                tensor = tensor.narrow(dimension, start, length)
        target = planner.resolve_tensor(item).detach()
        if target.size() != tensor.size():
            raise ValueError(
                f"{item.storage_index.fqn} has the shape {tuple(tensor.size())} in the snapshot, "
                f"but {tuple(target.size())} here"
            )
        target.copy_(tensor)
        planner.commit_tensor(item, target)


def _is_plain_checkpoint(path: str) -> bool:
    return os.path.exists(os.path.join(path, _records.METADATA))
