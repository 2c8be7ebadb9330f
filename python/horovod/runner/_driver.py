"""Runs the launcher on behalf of horovod.run."""

from __future__ import annotations

import os
import pickle
import sys
import tempfile
from pathlib import Path
from typing import Any

import cloudpickle

from horovod.runner._launcher import Launcher


def call(
    invocation: object, size: int, options: list[str], python: str, launcher: Launcher | None = None
) -> list[Any]:
    # The inner pickle may name modules that only this process's search path finds.
    path = [os.path.abspath(folder) for folder in sys.path]
    request = pickle.dumps((path, python == sys.executable, cloudpickle.dumps(invocation)))
    with tempfile.TemporaryDirectory(prefix="hvdrun-call-") as name:
        folder = Path(name)
        (folder / "request").write_bytes(request)
        worker = [python, "-m", "horovod.runner._worker"]
        options = [*options, "--no-torch-env", f"--call-dir={name}"]
        status, last_errors = (launcher or Launcher()).run(options, worker)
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
