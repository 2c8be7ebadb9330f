"""The launcher as a child of this process."""

from __future__ import annotations

import codecs
import os
import selectors
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from horovod.runner import _executable


class Launcher:
    """One run of hvdrun. `env` replaces this process's variables, and `wrapper` starts workers.

    Output goes through Python's streams, which in a notebook are not descriptors 1 and 2.
    """

    def __init__(
        self,
        env: Mapping[str, str] | None = None,
        stdout: Any = None,
        stderr: Any = None,
        wrapper: Sequence[str] = (),
    ) -> None:
        self._env, self._stdout, self._stderr, self._wrapper = env, stdout, stderr, wrapper
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._stopped = False

    def run(self, options: list[str], worker: list[str]) -> tuple[int, str]:
        """Returns the launcher's status and the end of its stderr."""
        command = [_executable.find(), *options, "--", *self._wrapper, *worker]
        pipe = subprocess.PIPE
        with self._lock:
            if self._stopped:
                raise RuntimeError("the job was stopped before it had started")
            process = self._process = subprocess.Popen(
                command, env=self._env, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe
            )
        try:
            last_errors = self._relay(process)
        except BaseException:
            process.terminate()
            raise
        finally:
            process.communicate()
        return process.returncode, last_errors

    def stop(self) -> None:
        """From another thread, makes run() end the job and return."""
        with self._lock:
            if self._process is not None and not self._stopped:
                self._process.terminate()
            self._stopped = True

    def _relay(self, process: subprocess.Popen[bytes]) -> str:
        assert process.stdout is not None and process.stderr is not None
        decoder, last_errors = codecs.getincrementaldecoder("utf-8"), ""
        with selectors.DefaultSelector() as selector:
            for pipe in (process.stdout, process.stderr):
                selector.register(pipe, selectors.EVENT_READ, decoder("replace"))
            while selector.get_map():
                for key, _ in selector.select():
                    data = os.read(key.fd, 1 << 16)
                    text = key.data.decode(data, not data)
                    if key.fileobj is process.stderr:
                        last_errors = (last_errors + text)[-2000:]
                        _show(text, self._stderr or sys.stderr)
                    else:
                        _show(text, self._stdout or sys.stdout)
                    if not data:
                        selector.unregister(key.fileobj)
        return last_errors


def _show(text: str, stream: Any) -> None:
    if stream is not None:
        encoding = getattr(stream, "encoding", None) or "utf-8"
        stream.write(text.encode(encoding, "replace").decode(encoding))
        stream.flush()
