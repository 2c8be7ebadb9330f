"""Where estimators keep their training data, checkpoints and logs."""

from __future__ import annotations

import abc
import contextlib
import functools
import os
import posixpath
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable
from urllib.parse import urlsplit

import fsspec

from horovod.spark.common import _parquet

__all__ = ["DBFSLocalStore", "FilesystemStore", "HDFSStore", "LocalStore", "RemoteStore", "Store"]

_DBFS_PREFIXES = ("dbfs:/", "/dbfs/", "file:/dbfs/", "file:///dbfs/")


@dataclass(frozen=True)
class RemoteStore:
    """What the workers of one run need of a store."""

    train_data_path: str
    val_data_path: str
    test_data_path: str
    saving_runs: bool
    runs_path: str
    run_path: str
    checkpoint_path: str | None
    logs_path: str | None
    checkpoint_filename: str
    logs_subdir: str
    get_local_output_dir: Callable[[], AbstractContextManager[str]]
    sync: Callable[[str], None]


class Store(abc.ABC):
    """A layout of folders on a file system that the driver and all executors can reach.

    A subclass supplies the file system, and the translation between its paths and URLs.

    All access is through fsspec, so Spark needs no connector for the URL, and `storage_options`
    hold the credentials. A store holds:

    - `intermediate_train_data.<n>` and `intermediate_val_data.<n>`, the Parquet files. `train_path`
      and `val_path` move them.
    - `runs/<run_id>/checkpoint`, the latest checkpoint. `runs_path` and `checkpoint_filename` move
      it.
    - `runs/<run_id>/logs`, TensorBoard's logs if that is installed.

    With `save_runs=False` there are no checkpoints or logs.
    """

    def __init__(
        self,
        prefix_path: str | os.PathLike[str],
        train_path: str | None = None,
        val_path: str | None = None,
        test_path: str | None = None,
        runs_path: str | None = None,
        save_runs: bool = True,
        storage_options: Mapping[str, Any] | None = None,
        checkpoint_filename: str | None = None,
    ) -> None:
        self.storage_options = dict(storage_options or {})
        self._open(os.fspath(prefix_path))
        self.prefix_path = self.get_full_path(os.fspath(prefix_path))

        def folder(given: str | None, default: str) -> str:
            if given is None:
                return posixpath.join(self.prefix_path, default)
            return self.get_full_path(os.fspath(given)).rstrip("/")

        self._train_path = folder(train_path, "intermediate_train_data")
        self._val_path = folder(val_path, "intermediate_val_data")
        self._test_path = folder(test_path, "intermediate_test_data")
        self._runs_path = folder(runs_path, "runs")
        self._save_runs = save_runs
        self._checkpoint_filename = checkpoint_filename

    def _open(self, url: str) -> None:  # noqa: B027
        """Prepares whatever get_full_path() needs."""

    @staticmethod
    def create(prefix_path: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Store:
        """Makes the kind of store that suits the path."""
        path = os.fspath(prefix_path)
        if path.startswith("hdfs://"):
            return HDFSStore(path, *args, **kwargs)
        if "DATABRICKS_RUNTIME_VERSION" in os.environ and path.startswith(_DBFS_PREFIXES):
            return DBFSLocalStore(path, *args, **kwargs)
        return FilesystemStore(path, *args, **kwargs)

    @property
    @abc.abstractmethod
    def fs(self) -> Any:
        """The fsspec file system."""

    @abc.abstractmethod
    def get_full_path(self, path: str) -> str:
        """The URL of a path."""

    @abc.abstractmethod
    def get_localized_path(self, path: str) -> str:
        """The path, without a scheme, by which `fs` knows a URL."""

    def get_train_data_path(self, idx: int | None = None) -> str:
        return _numbered(self._train_path, idx)

    def get_val_data_path(self, idx: int | None = None) -> str:
        return _numbered(self._val_path, idx)

    def get_test_data_path(self, idx: int | None = None) -> str:
        return _numbered(self._test_path, idx)

    def saving_runs(self) -> bool:
        return self._save_runs

    def get_runs_path(self) -> str:
        return self._runs_path

    def get_run_path(self, run_id: str) -> str:
        if {"", ".", ".."} & set(run_id.split("/")):
            raise ValueError(f"run_id must name a folder inside {self._runs_path}, not {run_id!r}")
        return f"{self._runs_path}/{run_id}"

    def get_checkpoint_path(self, run_id: str) -> str | None:
        """The folder that holds the run's checkpoint."""
        return self.get_run_path(run_id) if self.saving_runs() else None

    def get_logs_path(self, run_id: str) -> str | None:
        if not self.saving_runs():
            return None
        return f"{self.get_run_path(run_id)}/{self.get_logs_subdir()}"

    def get_checkpoint_filename(self) -> str:
        return self._checkpoint_filename or "checkpoint"

    def get_logs_subdir(self) -> str:
        return "logs"

    def get_checkpoints(self, run_id: str, suffix: str = ".ckpt") -> list[str]:
        self.fs.invalidate_cache()
        names = self.fs.find(self.get_localized_path(self.get_run_path(run_id)))
        return sorted(name for name in names if name.endswith(suffix))

    def exists(self, path: str) -> bool:
        self.fs.invalidate_cache()  # Other processes write here.
        return bool(self.fs.exists(self.get_localized_path(path)))

    def read(self, path: str) -> bytes:
        with self.fs.open(self.get_localized_path(path), "rb") as file:
            return bytes(file.read())

    def write_text(self, path: str, text: str) -> None:
        with _replacing(self.fs, self.get_localized_path(path)) as draft:
            self.fs.pipe_file(draft, text.encode())

    def is_parquet_dataset(self, path: str) -> bool:
        try:
            self.get_parquet_dataset(path)
        except (FileNotFoundError, ValueError):
            return False
        return True

    def get_parquet_dataset(self, path: str) -> Any:
        """A `pyarrow.parquet.ParquetDataset`."""
        return _parquet.arrow_dataset(self.fs, self.get_localized_path(path))

    def get_local_output_dir_fn(self, run_id: str) -> Callable[[], AbstractContextManager[str]]:
        return functools.partial(tempfile.TemporaryDirectory, prefix="hvdrun-run-")

    def sync_fn(self, run_id: str) -> Callable[[str], None]:
        """A function that copies what is new in a local folder into the run's folder."""
        return _Sync(self, self.get_localized_path(self.get_run_path(run_id)))

    def to_remote(self, run_id: str, dataset_idx: int | None) -> RemoteStore:
        return RemoteStore(
            train_data_path=self.get_train_data_path(dataset_idx),
            val_data_path=self.get_val_data_path(dataset_idx),
            test_data_path=self.get_test_data_path(dataset_idx),
            saving_runs=self.saving_runs(),
            runs_path=self.get_runs_path(),
            run_path=self.get_run_path(run_id),
            checkpoint_path=self.get_checkpoint_path(run_id),
            logs_path=self.get_logs_path(run_id),
            checkpoint_filename=self.get_checkpoint_filename(),
            logs_subdir=self.get_logs_subdir(),
            get_local_output_dir=self.get_local_output_dir_fn(run_id),
            sync=self.sync_fn(run_id),
        )


def _numbered(path: str, index: int | None) -> str:
    return path if index is None else f"{path}.{index}"


@contextlib.contextmanager
def _replacing(fs: Any, path: str) -> Iterator[str]:
    """Gives a name to write under, so that a crash leaves the old file whole."""
    folder, name = posixpath.split(path)
    fs.makedirs(folder, exist_ok=True)
    draft = posixpath.join(folder, f".{name}.{uuid.uuid4().hex}")
    try:
        yield draft
    except BaseException:
        with contextlib.suppress(OSError):
            fs.rm_file(draft)
        raise
    fs.mv(draft, path)


class _Sync:
    def __init__(self, store: Store, folder: str) -> None:
        self._store, self._folder = store, folder
        self._copied: dict[Path, tuple[int, int]] = {}

    def __call__(self, local_folder: str) -> None:
        fs = self._store.fs
        for source in sorted(filter(Path.is_file, Path(local_folder).rglob("*"))):
            status = source.stat()
            version = (status.st_mtime_ns, status.st_size)
            if self._copied.get(source) != version:
                with _replacing(fs, f"{self._folder}/{source.relative_to(local_folder)}") as draft:
                    fs.put_file(str(source), draft)
                self._copied[source] = version


class FilesystemStore(Store):
    """A store at any URL that fsspec can write to, or at a plain path.

    The URL's package must be installed, such as `s3fs` for `s3://`.
    """

    def _open(self, url: str) -> None:
        self._fs, root = fsspec.core.url_to_fs(url, **self.storage_options)
        self._local = "://" not in url or url.startswith("file://")
        # What makes a URL of a path. It may hold a host, or a chain such as `simplecache::s3://`.
        if self._local:
            self._origin = "file://"
        elif url.rstrip("/").endswith(root):
            self._origin = url.rstrip("/").removesuffix(root)
        else:
            self._origin = url[: url.rindex("://") + len("://")]

    @property
    def fs(self) -> Any:
        return self._fs

    def get_full_path(self, path: str) -> str:
        if "://" not in path:
            return self._origin + (self.get_localized_path(path) if self._local else path)
        if not path.startswith(self._origin):
            raise ValueError(f"{path} is not on the store's file system, {self._origin}")
        return path

    def get_localized_path(self, path: str) -> str:
        return str(self.fs._strip_protocol(path.rpartition("::")[2] if "://" in path else path))


class LocalStore(FilesystemStore):
    """A store in a folder that all machines have mounted at the same path."""


class DBFSLocalStore(FilesystemStore):
    """A store on Databricks' file system, through its mount at /dbfs."""

    def __init__(self, prefix_path: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        super().__init__(self.normalize_path(os.fspath(prefix_path)), *args, **kwargs)

    @staticmethod
    def normalize_path(path: str) -> str:
        for prefix in _DBFS_PREFIXES:
            if path.startswith(prefix):
                return "/dbfs/" + path[len(prefix) :].lstrip("/")
        raise ValueError(f"{path} is not on DBFS: it must start with one of {_DBFS_PREFIXES}")

    def get_full_path(self, path: str) -> str:
        return "file://" + self.normalize_path(path)

    def get_localized_path(self, path: str) -> str:
        return self.normalize_path(path)

    def get_checkpoint_filename(self) -> str:
        return self._checkpoint_filename or "checkpoint.tf"


class HDFSStore(Store):
    """A store on HDFS, through libhdfs. Each process connects when it first needs to."""

    def __init__(
        self,
        prefix_path: str,
        host: str | None = None,
        port: int | None = None,
        user: str | None = None,
        kerb_ticket: str | None = None,
        driver: str = "libhdfs",
        extra_conf: Mapping[str, str] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if driver != "libhdfs":
            raise ValueError(f"PyArrow's only HDFS driver is 'libhdfs', not {driver!r}")
        url = urlsplit(prefix_path)
        if url.scheme not in ("", "hdfs") or not url.path.startswith("/"):
            raise ValueError(f"expected hdfs://[HOST[:PORT]]/PATH or /PATH, not {prefix_path!r}")
        self._origin = f"hdfs://{url.netloc}"
        # Not url.hostname, which would lower the case of a name service's id.
        named_host = url.netloc.rpartition("@")[2].removesuffix(f":{url.port}")
        self._connection = {
            "host": host or named_host or "default",
            "port": port or url.port or 0,
            "user": user or url.username,
            "kerb_ticket": kerb_ticket,
            "extra_conf": extra_conf,
        }
        super().__init__(prefix_path, *args, **kwargs)

    @property
    def fs(self) -> Any:
        return fsspec.filesystem("hdfs", **{**self._connection, **self.storage_options})

    def get_full_path(self, path: str) -> str:
        return path if path.startswith("hdfs://") else self._origin + path

    def get_localized_path(self, path: str) -> str:
        if not path.startswith("hdfs://"):
            return path
        return "/" + path.removeprefix("hdfs://").partition("/")[2]
