"""Runs the launcher on behalf of horovod.run."""

from __future__ import annotations

import codecs
import os
import pickle
import selectors
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import cloudpickle

from horovod.runner import _executable


def call(invocation: object, size: int, options: list[str], python: str) -> list[Any]:
    # The inner pickle may name modules that only this process's search path finds.
    path = [os.path.abspath(folder) for folder in sys.path]
    request = pickle.dumps((path, python == sys.executable, cloudpickle.dumps(invocation)))
    with tempfile.TemporaryDirectory(prefix="hvdrun-call-") as name:
        folder = Path(name)
        (folder / "request").write_bytes(request)
        launcher = [_executable.find(), *options, "--call-dir", name]
        status, last_errors = _relay([*launcher, "--", python, "-m", "horovod.runner._worker"])
        if status != 0:
            raise _failure(folder, status, last_errors)
        if (folder / "size").exists():  # An elastic job may end at any size.
            size = int((folder / "size").read_text())
        results = []
        for rank in range(size):
            returned, payload = _outcome(folder, rank)
            if not returned:
                raise RuntimeError(f"rank {rank} exited before its function returned\n{payload}")
            results.append(pickle.loads(payload))
        return results


def _outcome(folder: Path, rank: int) -> tuple[bool, Any]:
    """True and the pickled result, or False and a traceback, which may be empty."""
    try:
        returned, payload = pickle.loads((folder / f"result.{rank}").read_bytes())
    except (FileNotFoundError, EOFError, pickle.UnpicklingError):  # It died before, or in, writing.
        return False, ""
    return returned, payload


def _failure(folder: Path, status: int, last_errors: str) -> RuntimeError:
    report, failed_rank = folder / "failure", folder / "failed_rank"
    text = report.read_text(errors="replace") if report.exists() else last_errors
    message = f"the job ended with status {status}: {text.strip()}"
    if failed_rank.exists():
        rank = int(failed_rank.read_text())
        returned, traceback = _outcome(folder, rank)
        if not returned and traceback:
            message += f"\n\nOn rank {rank}:\n{traceback}"
    return RuntimeError(message)


def _relay(command: list[str]) -> tuple[int, str]:
    """Returns the command's status and the end of its stderr.

    Output goes through sys.stdout and sys.stderr, which in a notebook are not descriptors 1 and 2.
    """
    pipe, last_errors = subprocess.PIPE, ""
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe)
    assert process.stdout is not None and process.stderr is not None
    decoder = codecs.getincrementaldecoder("utf-8")
    try:
        with selectors.DefaultSelector() as selector:
            selector.register(
                process.stdout, selectors.EVENT_READ, (sys.stdout, decoder("replace"))
            )
            selector.register(
                process.stderr, selectors.EVENT_READ, (sys.stderr, decoder("replace"))
            )
            while selector.get_map():
                for key, _ in selector.select():
                    data = os.read(key.fd, 1 << 16)
                    text = key.data[1].decode(data, not data)
                    _show(text, key.data[0])
                    if key.fileobj is process.stderr:
                        last_errors = (last_errors + text)[-2000:]
                    if not data:
                        selector.unregister(key.fileobj)
    except BaseException:
        process.terminate()
        process.communicate()
        raise
    process.communicate()
    return process.returncode, last_errors


def _show(text: str, stream: Any) -> None:
    if stream is not None:
        encoding = getattr(stream, "encoding", None) or "utf-8"
        stream.write(text.encode(encoding, "replace").decode(encoding))
        stream.flush()
