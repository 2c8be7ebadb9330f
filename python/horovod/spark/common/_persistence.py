"""save() and load(), in the layout that Spark's pipelines expect of a stage.

`metadata` is Spark's usual line of JSON, with our format version. `objects` is a Parquet table of
the packed parameters in chunks, since a model can be larger than a line or a cell may be.
"""

from __future__ import annotations

import posixpath
from typing import Any, Protocol

from pyspark.ml.util import (
    DefaultParamsReader,
    DefaultParamsWriter,
    MLReadable,
    MLReader,
    MLWritable,
    MLWriter,
)

from horovod.spark.common._job import require_version

_FORMAT_VERSION = 1
_VERSION_KEY = "hvdrunFormatVersion"
_CHUNK_BYTES = 8 << 20
# These belong to a cluster, and a store may hold credentials.
_UNSAVED = ("store", "backend")


class Codec(Protocol):
    """A framework's way to pickle values that hold its models."""

    def pack(self, values: dict[str, Any]) -> bytes: ...

    def unpack(self, data: bytes) -> dict[str, Any]: ...


class Persistent(MLReadable, MLWritable):
    _packer: Codec

    def write(self) -> Any:
        return _Writer(self)

    @classmethod
    def read(cls) -> Any:
        return _Reader(cls)


class _Writer(MLWriter):
    def __init__(self, instance: Any) -> None:
        super().__init__()
        self._instance = instance
        # Packed now, since overwrite() deletes the old copy before saveImpl() could fail.
        values = {p.name: v for p, v in instance._paramMap.items() if p.name not in _UNSAVED}
        self._data = instance._packer.pack(values)

    def saveImpl(self, path: str) -> None:
        data = self._data
        starts = range(0, len(data), _CHUNK_BYTES)
        chunks = [(start, bytearray(data[start : start + _CHUNK_BYTES])) for start in starts]
        rows = self.sc.parallelize(chunks, len(chunks))
        table = self.sparkSession.createDataFrame(rows, "start long, chunk binary")
        table.write.parquet(posixpath.join(path, "objects"))
        extra = {_VERSION_KEY: _FORMAT_VERSION, "objectBytes": len(data)}
        DefaultParamsWriter.saveMetadata(self._instance, path, self.sc, extra, paramMap={})


class _Reader(MLReader):
    def __init__(self, kind: Any) -> None:
        super().__init__()
        self._kind = kind

    def load(self, path: str) -> Any:
        metadata = DefaultParamsReader.loadMetadata(path, self.sc)
        try:
            values = self._kind._packer.unpack(self._packed(path, metadata))
        except ValueError as error:
            raise ValueError(f"cannot load a {self._kind.__name__} from {path}: {error}") from error
        instance = self._kind()
        instance._resetUid(metadata["uid"])
        return instance.setParams(**values)

    def _packed(self, path: str, metadata: dict[str, Any]) -> bytes:
        saved_class = metadata["class"].rpartition(".")[2]
        if saved_class not in (base.__name__ for base in self._kind.__mro__):
            raise ValueError(f"it holds a {saved_class}")
        if _VERSION_KEY not in metadata:
            raise ValueError("it has no format version, so hvdrun did not save it")
        require_version(metadata[_VERSION_KEY], _FORMAT_VERSION)
        chunks = self.sparkSession.read.parquet(posixpath.join(path, "objects"))
        data = b"".join(chunk for _, chunk in sorted(chunks.toLocalIterator()))
        if len(data) != metadata["objectBytes"]:
            raise ValueError(f"`objects` has {len(data)} of {metadata['objectBytes']} bytes")
        return data
