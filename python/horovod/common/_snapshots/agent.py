"""Talks to the store in this host's agent. agent/snapshots/worker_requests.cpp is the other end."""

from __future__ import annotations

import contextlib
import json
import logging
import mmap
import os
import socket
import struct
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

from horovod.common._snapshots.directory import DiskSnapshot, whole_folders
from horovod.common._snapshots.parts import Range

_VARIABLE = "HVDRUN_SNAPSHOT_STORE"
_VERSION = 1
_LENGTH = struct.Struct("<I")
# The agent may have four buffers for each of two parts in each of two directories.
_MAX_MAPPINGS = 16


class Connection:
    """Serves one operation at a time. What the agent has lent it is returned with its next request,
    or when it closes."""

    def __init__(self, name: str, token: str) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        self._mappings: OrderedDict[int, mmap.mmap] = OrderedDict()
        try:
            self._socket.settimeout(None)  # The script may have set a default.
            self._socket.connect("\0" + name)
            # Any user could have taken the name of an agent that is gone.
            peer = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            if struct.unpack("3I", peer)[1] != os.geteuid():
                raise OSError("it is another user's")
            self.agent: str = self.request(token=token, version=_VERSION)["agent"]
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._socket.close()

    def request(self, **fields: Any) -> Any:
        text = json.dumps(fields).encode()
        self._socket.sendall(_LENGTH.pack(len(text)) + text, socket.MSG_NOSIGNAL)
        [length] = _LENGTH.unpack(self._receive(_LENGTH.size))
        answer = json.loads(self._receive(length))
        if "error" in answer:
            raise OSError(answer["error"])
        return answer

    def allocate(self, **fields: Any) -> memoryview:
        """Mappings are kept, since the agent recycles its buffers and a new mapping is slow."""
        with self._lent_file(op="allocate", **fields) as file:
            status = os.fstat(file)
            mapping = self._mappings.pop(status.st_ino, None)
            if mapping is None or len(mapping) != status.st_size:
                # The agent empties a buffer that it gives up, whose mapping is only address space.
                for inode in [key for key, old in self._mappings.items() if not old.size()]:
                    del self._mappings[inode]
                flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
                mapping = mmap.mmap(file, status.st_size, flags)
        self._mappings[status.st_ino] = mapping
        if len(self._mappings) > _MAX_MAPPINGS:
            self._mappings.popitem(last=False)
        return memoryview(mapping)

    def read(self, **fields: Any) -> memoryview:
        with self._lent_file(op="read", **fields) as file:
            return memoryview(mmap.mmap(file, 0, access=mmap.ACCESS_COPY))

    @contextlib.contextmanager
    def _lent_file(self, **fields: Any) -> Iterator[int]:
        self.request(**fields)
        _, files, _, _ = socket.recv_fds(self._socket, 1, 1)
        if not files:
            raise OSError("cannot take a snapshot's memory from the agent: too many open files")
        try:
            yield files[0]
        finally:
            os.close(files[0])

    def _receive(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := self._socket.recv(size - len(data), socket.MSG_WAITALL)):
                raise OSError("the agent has closed the connection to its snapshots")
            data += more
        return data


# A second thread, or a signal's handler, gets another connection and so never waits for a lock.
_idle: list[Connection] = []
_refused: set[str] = set()


def _close_in_child() -> None:
    while _idle:
        _idle.pop().close()


os.register_at_fork(after_in_child=_close_in_child)


@contextlib.contextmanager
def connection() -> Iterator[Connection]:
    try:
        taken = _idle.pop()
    except IndexError:
        name, _, token = os.environ[_VARIABLE].partition(" ")
        taken = Connection(name, token)
    try:
        yield taken
    except BaseException:
        taken.close()  # An answer may still be on its way.
        raise
    _idle.append(taken)


def is_available() -> bool:
    address = os.environ.get(_VARIABLE)
    if not address or address in _refused:
        return False
    try:
        with connection():
            return True
    except OSError as error:
        _refused.add(address)
        logging.getLogger("horovod").warning(
            "Snapshots go straight to disk, because the agent cannot keep them: %s", error
        )
        return False


def request(operation: str, directory: str, **fields: Any) -> Any:
    with connection() as agent:
        return agent.request(op=operation, directory=directory, **fields)


class MemorySnapshot:
    """A snapshot that the job's agents hold."""

    place = "memory"

    def __init__(self, directory: str, description: dict[str, Any]) -> None:
        self._directory, self._files = directory, description["files"]
        self.number: int = description["number"]
        self.id: str = description["id"]
        self.sizes: dict[str, int] = {name: file["size"] for name, file in self._files.items()}

    def verify(self, name: str, ranges: Sequence[Range]) -> None:
        """It has crossed no disk, and TLS has checked it on the network."""

    @contextlib.contextmanager
    def open(self, name: str, ranges: Sequence[Range]) -> Iterator[memoryview]:
        if not self.sizes[name]:
            yield memoryview(b"")
            return
        wanted = {"id": self.id, "name": name, "ranges": ranges, **self._files[name]}
        with connection() as agent, contextlib.ExitStack() as stack:
            try:
                part = agent.read(directory=self._directory, **wanted)
            except OSError as error:
                part = stack.enter_context(self._on_disk(name, error).open(name, ranges))
            yield part
            agent.request(op="open", directory=self._directory)  # This returns the part.

    def _on_disk(self, name: str, error: OSError) -> DiskSnapshot:
        """An agent that leaves the job has the snapshot written first."""
        folder = dict(whole_folders(self._directory)).get(self.number)
        if folder is not None and (written := DiskSnapshot(self.number, folder)).id == self.id:
            return written
        raise OSError(
            f"cannot read {name} of snapshot {self.number} of {self._directory}: {error}"
        ) from None


def snapshots(directory: str) -> list[MemorySnapshot]:
    return [MemorySnapshot(directory, each) for each in request("locate", directory)["snapshots"]]
