"""A checkpoint is a `.keras` archive, which Keras can load, with members of our own added."""

from __future__ import annotations

import io
import json
import zipfile
from typing import Any, NamedTuple

from horovod.spark.common._job import Progress
from horovod.spark.keras import _codec

_RECORD, _SELECTION = "hvdrun.json", "hvdrun-selection"


class Selection(NamedTuple):
    """The file that the user's `checkpoint_callback` has kept so far, and its score."""

    data: bytes
    best: float | None


def write(model: Any, progress: Progress, selection: Selection | None) -> bytes:
    buffer, record = io.BytesIO(_codec.save_model(model)), progress.record()
    with zipfile.ZipFile(buffer, "a") as archive:
        if selection is not None:
            archive.writestr(_SELECTION, selection.data)
            record["best"] = selection.best
        archive.writestr(_RECORD, json.dumps(record))
    return buffer.getvalue()


def read(data: bytes) -> tuple[Progress, Selection | None]:
    """All but the model."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if _RECORD not in archive.namelist():
            raise ValueError("it has no format version, so hvdrun did not write it")
        record = json.loads(archive.read(_RECORD))
        progress = Progress.resumed(record)
        if _SELECTION not in archive.namelist():
            return progress, None
        return progress, Selection(archive.read(_SELECTION), record["best"])
