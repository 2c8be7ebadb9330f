"""Jobs that stay alive and take turns, so that all contenders meet the same noise.

A benchmark starts one ResidentJob for each contender. Each rank runs a worker script that calls
serve(), and sleeps between requests.
"""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import Any

_TIMEOUT_SECONDS = 300


class ResidentJob:
    """Runs `command` and one more argument, a path that its ranks pass to serve()."""

    def __init__(self, command: Sequence[object], ranks: int, **variables: str) -> None:
        self._ranks = ranks
        self._connections: list[Connection[Any, Any]] = []
        self._folder = tempfile.TemporaryDirectory()
        path = str(Path(self._folder.name, "socket"))
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(path)
        self._listener.listen(ranks)
        self._listener.settimeout(0.1)
        self._words = [*map(str, command), path]
        self._process = subprocess.Popen(
            self._words, env={**os.environ, **variables}, stdin=subprocess.DEVNULL, stdout=2
        )

    def call(self, method: str, *arguments: Any) -> list[Any]:
        """Calls a method of the worker on all ranks. The results are in no particular order."""
        self.await_ranks()
        try:
            for connection in self._connections:
                connection.send((method, arguments))
            if not all(connection.poll(_TIMEOUT_SECONDS) for connection in self._connections):
                sys.exit(f"{' '.join(self._words)}: no answer to {method}")
            return [connection.recv() for connection in self._connections]
        except (EOFError, ConnectionError):
            sys.exit(f"{' '.join(self._words)}: failed in {method}")

    def await_ranks(self) -> None:
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while len(self._connections) < self._ranks:
            try:
                self._connections.append(Connection(self._listener.accept()[0].detach()))
            except socket.timeout:
                if self._process.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"{' '.join(self._words)}: did not start")

    def __enter__(self) -> ResidentJob:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        for connection in self._connections:
            connection.close()
        self._listener.close()
        if failure:
            self._process.terminate()
        self._process.wait(_TIMEOUT_SECONDS)
        self._folder.cleanup()


def serve(worker: object, path: str) -> None:
    """Answers a ResidentJob's calls with the methods of `worker`, until the benchmark is over."""
    with Client(path) as connection:
        while True:
            try:
                method, arguments = connection.recv()
            except EOFError:
                return
            connection.send(getattr(worker, method)(*arguments))
